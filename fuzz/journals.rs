#![no_main]

libfuzzer_sys::fuzz_target!(|files: &[u8]| spinwire_control::journal::fuzz(files));
