# find_package(spinwire) gives spinwire::spinwire, the shared library, and spinwire::static.

if(TARGET spinwire::spinwire)
  return()
endif()

# From this file's place, so that the prefix may be moved. /lib may be a link to /usr/lib.
get_filename_component(_spinwire_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_spinwire_prefix "${_spinwire_prefix}/../../.." ABSOLUTE)

add_library(spinwire::spinwire SHARED IMPORTED)
set_target_properties(spinwire::spinwire PROPERTIES
  IMPORTED_LOCATION "${_spinwire_prefix}/lib/libspinwire.so.0"
  IMPORTED_SONAME libspinwire.so.0
  INTERFACE_INCLUDE_DIRECTORIES "${_spinwire_prefix}/include")

add_library(spinwire::static STATIC IMPORTED)
set_target_properties(spinwire::static PROPERTIES
  IMPORTED_LOCATION "${_spinwire_prefix}/lib/libspinwire.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_spinwire_prefix}/include"
  INTERFACE_LINK_LIBRARIES "pthread;dl;m")

unset(_spinwire_prefix)
