//! The fuzzer's entry. An input is taken for what its first bytes say it is.
#![no_main]

pub mod exercise;

/// The type of an ELF file that is a core.
const CORE: u8 = 4;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match bytes {
        [0x7f, b'E', b'L', b'F', ..] if bytes.get(16) == Some(&CORE) => {
            let path = std::env::temp_dir().join(format!("rstack-fuzz-{}", std::process::id()));
            std::fs::write(&path, bytes).unwrap();
            exercise::core(&path, None);
            std::fs::remove_file(path).unwrap();
        }
        [0x7f, b'E', b'L', b'F', ..] => drop(exercise::elf(bytes.to_vec())),
        [0x89, ..] => drop(exercise::recording(bytes)),
        [b'{', ..] => drop(exercise::recording(&exercise::recording_of(bytes))),
        _ => exercise::text(bytes),
    }
});
