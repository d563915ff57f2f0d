# cmake -S . -B build -D CMAKE_PREFIX_PATH=$HOME/.local && cmake --build build

cmake_minimum_required(VERSION 3.16)
project(spinwire_examples C CXX)

find_package(spinwire 0.1 REQUIRED)

foreach(source gateway.cpp journal.c ring.c)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE spinwire::spinwire)
endforeach()
target_compile_features(gateway PRIVATE cxx_std_17)

add_executable(ping_pong ping_pong.c)
target_link_libraries(ping_pong PRIVATE spinwire::static)
