#![no_main]
#![allow(dead_code, reason = "the command uses the rest")]

#[path = "../tools/decrypt/capture.rs"]
mod capture;
#[path = "../tools/decrypt/chain.rs"]
mod chain;
#[path = "../tools/decrypt/fuzz.rs"]
mod fuzz;
#[path = "../tools/decrypt/keys.rs"]
mod keys;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    fuzz::decrypt(file);
});
