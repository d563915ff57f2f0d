#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| spinwire_control::key::fuzz(file));
