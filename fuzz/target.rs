//! The fuzzer's entry. An input is taken for what its first bytes say it is.
#![no_main]

pub mod exercise;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match bytes {
        [0x7f, b'E', b'L', b'F', ..] => drop(exercise::elf(bytes.to_vec())),
        [0x89, ..] => drop(exercise::recording(bytes)),
        [b'{', ..] => drop(exercise::recording(&exercise::recording_of(bytes))),
        _ => exercise::text(bytes),
    }
});
