//! Cores that are compressed with zstd.

use crate::cores::{crashed, gcore};
use crate::harness::*;
use std::path::Path;

fn read(directory: &Path, name: &str) -> Output {
    let mut tool = command(RSTACK);
    tool.args(["--args", "--core", name]).current_dir(directory);
    run(tool.env("TMPDIR", directory.join("room")))
}

#[test]
fn a_compressed_core_reads_as_the_plain_one_and_leaves_no_file() {
    let target = start(fixture("cores/crash.c"), "").settled(1);
    let (directory, _) = gcore(target.pid());
    let directory = directory.path();
    shell(
        directory,
        r"mkdir room; zstd -q core -o whole; zstd --no-check < core > streamed
        { printf 'P*M\030\002\0\0\0xx'; head -c 20 core | zstd; tail -c +21 core | zstd; } > frames",
    );

    let plain = read(directory, "core").ok();
    assert_has(&plain.stdout, " in sleeper (");
    for name in ["whole", "streamed", "frames"] {
        let packed = read(directory, name).ok();
        assert_eq!(
            (&packed.stdout, &packed.stderr),
            (&plain.stdout, &plain.stderr)
        );
    }

    std::fs::remove_dir(directory.join("room")).unwrap();
    read(directory, "whole").fails(1, "set TMPDIR to another directory");
}

#[test]
fn a_compressed_file_that_is_damaged_or_no_core_says_so() {
    let target = start(fixture("cores/crash.c"), "").settled(1);
    let (directory, _) = gcore(target.pid());
    let directory = directory.path();
    shell(
        directory,
        "mkdir room; zstd -q core -o whole; head -c 9 whole > stub; echo words | zstd > words
        head -c 100M /dev/zero | zstd > zeros; zstd --long=30 < core > wide
        { head -c -4 whole; printf 1234; } > checksum; { cat whole; echo rubbish follows; } > trailer",
    );

    for (name, why) in [
        ("stub", "truncated within its first compressed block"),
        ("words", "it is not an ELF file"),
        ("zeros", "it is not an ELF file"),
        ("wide", "expand it with `zstd -d --long=31`"),
        ("checksum", "the checksum is wrong"),
        ("trailer", "its compressed data is corrupt"),
    ] {
        read(directory, name).fails(1, why);
    }
}

#[test]
fn a_compressed_core_that_is_cut_short_gives_what_it_has() {
    let Some((directory, core)) = crashed(&fixture("cores/crash.c"), "") else {
        return;
    };
    let script = format!("mkdir room; zstd < {} | head -c -100 > cut", core.display());
    shell(directory.path(), &script);

    let output = read(directory.path(), "cut").ok();
    assert_has(&output.stderr, "the core file is truncated");
    assert_has(&output.stdout, " in store (place=0x18, ");
}
