//! The fuzzer's entry. The variable `FUZZ_KIND` says what an input is taken for.
#![no_main]

pub mod exercise;
mod patches;

use rstack_tools::analysis::suppress::Suppressions;
use rstack_tools::module::archive;
use rstack_tools::module::disk_cache::parts::Parts;
use std::fs::File;
use std::path::Path;
use std::sync::LazyLock;

/// An address without unwind rules takes a search through up to 4,000 instructions, and a damaged file has hundreds of
/// them. The kind `code` covers that search.
const MAX_BARE: usize = 4;

static KIND: LazyLock<String> = LazyLock::new(|| std::env::var("FUZZ_KIND").unwrap());

fn as_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read(file.path());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match (KIND.as_str(), bytes) {
        ("elf" | "go", _) => drop(exercise::elf(bytes.to_vec(), MAX_BARE)),
        ("recordings", [b'{', ..]) => drop(exercise::recording(&exercise::recording_of(bytes))),
        ("recordings", _) => drop(exercise::recording(bytes)),
        ("text", _) => exercise::text(bytes),
        ("files", _) => as_file(bytes, |path| {
            archive::member_at(&File::open(path).unwrap(), bytes.len() as u64);
            Parts::list(bytes.to_vec().into()).0.get("a");
            Suppressions::open(path).is_ok()
        }),
        ("code", _) => exercise::code(bytes),
        ("cores", _) => as_file(bytes, |path| exercise::core(path, None)),
        ("patches", [core, patches @ ..]) => patches::exercise(*core, patches),
        ("patches", []) => {}
        (kind, _) => panic!("there is no kind of input called {kind}"),
    }
});
