//! The fuzzer's entry. An input is taken for what its first bytes say it is.
#![no_main]

pub mod exercise;
mod patches;

use rstack_tools::analysis::suppress::Suppressions;
use rstack_tools::module::archive;
use rstack_tools::module::disk_cache::parts::Parts;
use std::fs::File;
use std::path::Path;

/// The type of an ELF file that is a core.
const CORE: u8 = 4;

fn as_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read(file.path());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let as_core = || as_file(bytes, |path| exercise::core(path, None, false));
    match bytes {
        [0x7f, b'E', b'L', b'F', ..] if bytes.get(16) == Some(&CORE) => as_core(),
        [0x7f, b'E', b'L', b'F', ..] => drop(exercise::elf(bytes.to_vec())),
        // This is a core that zstd has compressed.
        [0x28, 0xb5, ..] => as_core(),
        [0x89, ..] => drop(exercise::recording(bytes)),
        [b'{', ..] => drop(exercise::recording(&exercise::recording_of(bytes))),
        [b'P', b'K', ..] => as_file(bytes, |path| {
            archive::member_at(&File::open(path).unwrap(), bytes.len() as u64)
        }),
        [b'#', ..] => as_file(bytes, |path| Suppressions::open(path).is_ok()),
        [1, code @ ..] => exercise::code(code),
        [2, core, patches @ ..] => patches::exercise(*core, patches),
        [3, file @ ..] => drop(Parts::list(file.to_vec().into()).0.get("a")),
        _ => exercise::text(bytes),
    }
});
