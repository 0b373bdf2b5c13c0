#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    moebius::fuzzing::saved_chat(input);
});
