//! Damaged input costs what was damaged, and never a panic or a hang.

#[path = "../../fuzz/exercise.rs"]
mod exercise;

use crate::harness::*;
use crate::values::{c_program, cpp_program};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Runs `test` on seeded variations of `original`, with some bytes in `places` overwritten and
/// sometimes its end cut.
fn with_damage(original: &[u8], places: &[Range<usize>], cases: u32, test: impl Fn(Vec<u8>)) {
    let value = prop_oneof![any::<u8>(), Just(0), Just(0xff), Just(0x80)];
    let edits = prop::collection::vec(
        (
            prop::sample::select(places.to_vec()).prop_flat_map(|place| place),
            value,
            1..9_usize,
        ),
        1..12,
    );
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let result = runner.run(
        &(edits, prop::option::weighted(0.1, 0..original.len())),
        |(edits, cut)| {
            let mut bytes = original.to_vec();
            edits.into_iter().for_each(|(at, value, length)| {
                bytes[at..]
                    .iter_mut()
                    .take(length)
                    .for_each(|byte| *byte = value)
            });
            bytes.truncate(cut.unwrap_or(usize::MAX));
            test(bytes);
            Ok(())
        },
    );
    result.unwrap();
}

/// Where the headers and each section of an ELF file are.
fn parts(file: &[u8]) -> Vec<(Vec<u8>, Range<usize>)> {
    let elf = rstack_tools::elf::Elf::parse(file.to_vec().into()).unwrap();
    let sections = elf
        .sections
        .iter()
        .filter(|section| !section.bytes.is_empty())
        .map(|section| {
            let start = section.bytes.as_ptr().addr() - elf.bytes().as_ptr().addr();
            (section.name.to_vec(), start..start + section.bytes.len())
        });
    sections
        .chain([
            (Vec::new(), 0..800),
            (Vec::new(), file.len() - 64 * elf.sections.len()..file.len()),
        ])
        .collect()
}

#[test]
fn any_damage_to_an_elf_file() {
    let go = built_by("go build -ldflags='-s -w' -o fixture $F/stacks/go/chain.go");
    for (program, cases) in [
        (fixture("stacks/chain.c"), 1000),
        (fixture_with("stacks/chain.cpp", "-gz"), 200),
        (go, 30),
    ] {
        let file = &*fs::read(program).unwrap().leak();
        assert!(exercise::elf(file.to_vec(), usize::MAX) > 10);
        let places: Vec<_> = parts(file).into_iter().map(|(_, place)| place).collect();
        with_damage(file, &places, cases, |bytes| {
            _ = exercise::elf(bytes, usize::MAX)
        });
    }
}

/// A core of a static program, so that no case waits for a library's debug information.
fn small_core(program: &Path) -> (tempfile::TempDir, PathBuf) {
    let target = spawn(
        command(program)
            .env("MALLOC_ARENA_MAX", "1")
            .env("RUST_MIN_STACK", "65536"),
    )
    .ready()
    .settled(0);
    crate::cores::gcore(target.pid())
}

#[test]
fn any_damage_to_a_core() {
    let (_directory, core) = small_core(&cpp_program("g++ -O0 -static"));
    let file = &*fs::read(&core).unwrap().leak();
    assert!(exercise::core(&core, None) > 10);
    // The headers, the notes that we read, and all memory that is not zero.
    let used = (0..file.len() - 64)
        .step_by(64)
        .map(|at| at..at + 64)
        .filter(|place| file[place.clone()] != [0; 64]);
    let notes = (0..file.len() - 400)
        .filter(|&at| file[at..].starts_with(b"CORE\0"))
        .map(|at| at - 12..at + 360);
    for places in [
        notes.chain([0..64, 64..1024]).collect::<Vec<_>>(),
        used.collect(),
    ] {
        with_damage(file, &places, 300, |bytes| {
            fs::write(&core, bytes).unwrap();
            exercise::core(&core, None);
        });
    }
}

#[test]
fn a_core_whose_last_mapping_claims_terabytes() {
    let (_directory, core) = small_core(&cpp_program("g++ -O0 -static"));
    let mut file = fs::read(&core).unwrap();

    // The main thread's stack is the highest writable segment. Its size in memory follows that in the file.
    let segments = rstack_tools::elf::Elf::parse(file.clone().into())
        .unwrap()
        .segments;
    let stack = segments.iter().rfind(|it| it.is_load() && it.writable);
    let sizes = [stack.unwrap().memory_size.to_le_bytes(); 2];
    let headers = &file[..64 + 56 * segments.len()];
    let at = memchr::memmem::rfind(headers, sizes.as_flattened()).unwrap();
    file[at + 8..at + 16].copy_from_slice(&(1u64 << 46).to_le_bytes());
    fs::write(&core, file).unwrap();

    let report = rstack(&format!("--memory --json --core {}", core.display())).ok();
    assert!(number(&report.process()["memory"]["heap"]["used_blocks"]) > 0.0);
}

#[test]
fn any_damage_to_the_description_of_variables() {
    let rust = built_by(
        "rustc --edition 2021 -g -C opt-level=1 -C target-feature=+crt-static $F/values/values.rs -o fixture",
    );
    for (program, cases) in [
        (c_program("gcc -O2 -static"), 500),
        (cpp_program("clang++ -O2 -static"), 200),
        (rust, 30),
    ] {
        let (directory, core) = small_core(&program);
        let (file, copy) = (
            &*fs::read(program).unwrap().leak(),
            directory.path().join("program"),
        );
        let is_about_variables = |name: &[u8]| {
            [&b".debug_info"[..], b".debug_abbrev", b".debug_loc"]
                .iter()
                .any(|start| name.starts_with(start))
        };
        let places: Vec<_> = parts(file)
            .into_iter()
            .filter(|(name, _)| is_about_variables(name))
            .map(|(_, place)| place)
            .collect();
        with_damage(file, &places, cases, |bytes| {
            fs::write(&copy, bytes).unwrap();
            assert!(exercise::core(&core, Some(&copy)) > 0);
        });
    }
}

#[test]
fn any_damage_to_a_recording() {
    [1, 2, 3, 4, 5, 8, 9, 10]
        .into_iter()
        .for_each(damage_recording);
}

fn damage_recording(version: u32) {
    let file = crate::recordings::released(version);
    with_damage(&file, &[0..64, 0..file.len()], 200, |bytes| {
        _ = exercise::recording(&bytes)
    });
    // A checksum stops accidents, so the records themselves are varied too.
    let records = exercise::records_of(&file);
    let digits: Vec<_> = (0..records.len())
        .filter(|&at| records[at].is_ascii_digit())
        .map(|at| at..at + 1)
        .collect();
    assert!(exercise::recording(&exercise::recording_of(&records)));
    with_damage(&records, &digits, 300, |damaged| {
        let as_digits = damaged.iter().zip(&records).map(|(&new, &old)| {
            if new != old && old.is_ascii_digit() {
                b'1' + new % 9
            } else {
                old
            }
        });
        exercise::recording(&exercise::recording_of(&as_digits.collect::<Vec<u8>>()));
    });
}

#[test]
fn any_damage_to_machine_code() {
    let file = fs::read(fixture("stacks/chain.c")).unwrap();
    let mut sections = parts(&file).into_iter();
    let (_, place) = sections.find(|(name, _)| name == b".text").unwrap();
    let code = &file[place];

    let all = 0..code.len();
    with_damage(code, &[all], 200, |bytes| exercise::code(&bytes));
}

#[test]
fn any_text_from_proc_or_a_symbol_table() {
    let samples: [&[u8]; 6] = [
        b"*('a.c'::b::c)->d[e.f[0x1]].0",
        b"1000-2000 r-xp 00003000 fe:01 42    /a b/x\\012y (deleted)\n3000-4000 rw-p 0 00:00 0 \n",
        b"7 (a) Z 1\n(b) S 1 7 7 0 -1 4194560 0 0 0 0 0 0 0 0 20 0 1 0 5",
        b"7 0x1 0x2 0x3 0x4 0x5 0x6 0x10 0x20\n",
        b"_ZN4shop5QueueINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEE4leafERKS6_b.isra.0",
        b"<app::Pool<fn() -> T> as core::ops::Drop>::operator()<(a)>::drop",
    ];
    samples.iter().for_each(|sample| {
        with_damage(
            sample,
            std::slice::from_ref(&(0..sample.len())),
            500,
            |bytes| exercise::text(&bytes),
        )
    });
}

#[test]
fn a_damaged_module_costs_its_own_names_only() {
    let file = &*fs::read(fixture("stacks/chain.c")).unwrap().leak();
    let section = |name: &[u8]| {
        parts(file)
            .into_iter()
            .find(|(found, _)| *found == name)
            .unwrap()
            .1
    };
    let damages = [
        (section(b".debug_info"), "debug information is corrupt"),
        (section(b".debug_line"), "debug information is corrupt"),
        (40..48, "section headers are corrupt"),
    ];
    for (place, warning) in damages {
        let (directory, mut bytes) = (scratch(), file.to_vec());
        bytes[place].fill(0xee);
        fs::write(directory.path().join("bytes"), bytes).unwrap();
        // Written by another process, since a file that one of our threads has open cannot be run.
        shell(
            directory.path(),
            "install bytes program; truncate -s 20G program",
        );
        let target = start(directory.path().join("program"), "").settled(1);
        let output = rstack(&format!("-j {target}")).ok();
        assert_has(&output.stderr, warning);
        assert_chain(named(&output.process()["threads"], "blocked"), &["pause"]);
    }
}

#[test]
fn a_debug_file_that_is_truncated_while_we_have_it_mapped() {
    let directory = scratch();
    let script = "gcc -O2 -g -pthread $F/waits/contention.c -o program; objcopy --only-keep-debug program program.debug
                  objcopy -S --add-gnu-debuglink=program.debug program";
    shell(directory.path(), script);
    let mut target = start(directory.path().join("program"), "sleeps");
    let tool = start_rtop(&format!("{target} -d 2 --export folded=-"));
    until("it has the file mapped", || {
        fs::read_to_string(format!("/proc/{tool}/maps"))
            .unwrap()
            .contains("program.debug")
    });
    shell(directory.path(), "truncate -s 0 program.debug");
    target.nudge();
    let output = tool.finish().ok();
    assert!(
        output.stdout.contains("usleep") && output.stderr.contains("program"),
        "{output:?}"
    );
}
