//! Allocators that are part of the program, whose code gets detours.

use super::counts::assert_exact;
use super::{play, tracked, under};
use crate::harness::servers::attachable;
use crate::harness::*;
use serde_json::Value;

const EXACT: &str = "--heap-interval 1";

fn notes(profile: &Value) -> String {
    profile["notes"].to_string()
}

#[test]
fn exact_tracking_matches_with_jemalloc_or_tcmalloc_linked_in() {
    for flags in [
        heap::STATIC_JEMALLOC,
        "-no-pie -l:libjemalloc.a -ldl",
        "-l:libtcmalloc_minimal.a",
    ] {
        let program = fixture_with("heap/counted.cpp", flags);
        assert_exact(&program, "", EXACT);
        assert_exact(&program, "", "--heap-check");
    }
}

#[test]
fn exact_tracking_matches_in_a_static_program() {
    for flags in ["-static", "-static-pie"] {
        let program = fixture_with("heap/counted.cpp", flags);
        assert_exact(&program, "", "--heap-check");

        let arguments = format!(
            "{} {EXACT} --export json=- -- {} once",
            heap::flag(),
            program.display()
        );
        let profile = rtop(&arguments).json();
        assert_eq!(
            under(&profile["heap"]["sites"], "allocate_all()", "inuse_objects"),
            1700.0
        );
    }
}

#[test]
fn an_allocator_of_the_programs_own_is_tracked_however_it_is_compiled() {
    for flags in ["-O1", "-O2 -fcf-protection"] {
        let program = built_by(&format!(
            "gcc -c -g -fno-builtin -fno-inline -falign-functions=16 -fstack-protector-all {flags} $F/heap/strict_allocator.c
            g++ -std=c++17 -O2 -g -pthread $F/heap/counted.cpp strict_allocator.o -o fixture"
        ));
        assert_exact(&program, "", EXACT);
    }
}

/// Its symbols are in a debug file alone.
fn rust_program(feature: &str, dependency: &str) -> std::path::PathBuf {
    built_by(&format!(
        "printf '[workspace]\\n[package]\\nname = \"global\"\\nedition = \"2024\"\\n' >Cargo.toml
        printf '[[bin]]\\nname = \"global\"\\npath = \"%s\"\\n' $F/heap/global_allocator.rs >>Cargo.toml
        printf '[features]\\njemalloc = []\\nmimalloc = []\\n[profile.release]\\nlto = true\\ndebug = true\\n' >>Cargo.toml
        printf '[dependencies]\\nallocator = {{ {dependency} }}\\n' >>Cargo.toml
        cargo build -q --release --features {feature} --target-dir $F/../target/tmp/{feature}
        cp $F/../target/tmp/{feature}/release/global fixture
        objcopy --only-keep-debug fixture fixture.debug
        objcopy --strip-all fixture bare && objcopy --add-gnu-debuglink=fixture.debug bare fixture"
    ))
}

#[track_caller]
fn assert_rust_is_exact(allocator: &str, dependency: &str, statistic: &str) {
    let program = rust_program(allocator, dependency);
    let mut target = spawn(&mut attachable(&program)).ready();
    let mut own = [0.0; 2];
    let profile = tracked(&mut target, "--heap-check --leaks", |target| {
        own = target.ask()
    });

    let sites = &profile["heap"]["sites"];
    let ours = ["inuse_space", "alloc_space"].map(|it| under(sites, "global::allocate_all", it));
    assert_eq!(ours, own, "{}", notes(&profile));
    assert_eq!(under(sites, "global::allocate_all", "mmap_space"), 0.0);
    assert_eq!(list(&profile["heap"]["misuses"]).len(), 0);
    assert!(!notes(&profile).contains("no hook"), "{}", notes(&profile));
    assert!(number(&profile["totals"]["leaked_space"]) <= own[0]);
    assert_eq!(heap::changed_code(target.pid()), 0);
    target.ask();

    let heap = &dump(format!("--memory {target}"))["memory"]["heap"];
    assert_eq!(heap["allocator"], allocator);
    assert!(number(&named(&heap["statistics"], statistic)["bytes"]) > own[0]);

    let mut bare = spawn(&mut attachable(program.with_file_name("bare"))).ready();
    let profile = tracked(&mut bare, "", |_| ());
    assert_has(
        &notes(&profile),
        &format!("a built-in allocator ({allocator})"),
    );
}

#[test]
fn exact_tracking_matches_for_rust_on_jemalloc() {
    assert_rust_is_exact(
        "jemalloc",
        r#"package = "tikv-jemallocator", version = "=0.8.0""#,
        "active",
    );
}

#[test]
fn exact_tracking_matches_for_rust_on_mimalloc() {
    assert_rust_is_exact(
        "mimalloc",
        r#"package = "mimalloc", version = "=3.7.3""#,
        "committed",
    );
}

#[test]
fn awkward_first_instructions_are_undone_or_the_entry_is_left_and_named() {
    let mut target = start(fixture("heap/prologues.c"), "");
    let profile = tracked(&mut target, EXACT, |target| {
        assert_eq!(target.ask(), [0.0, 1.0])
    });

    let sites = &profile["heap"]["sites"];
    let ours = ["inuse_space", "alloc_space"].map(|it| under(sites, "allocate_all", it));
    assert_eq!(ours, [32_800.0, 32_805.0]);
    assert_has(
        &notes(&profile),
        "je_calloc (its first instructions overwrite an argument)",
    );
    assert_eq!(heap::changed_code(target.pid()), 0);
    assert_eq!(target.ask(), [0.0, 1.0]);
}

#[test]
fn a_function_that_only_has_an_allocators_name_is_not_patched() {
    let mut target = start(fixture_with("heap/prologues.c", "-DNAMESAKE"), "");
    let profile = tracked(&mut target, "", |target| {
        assert_eq!(heap::changed_code(target.pid()), 0)
    });
    assert_has(&notes(&profile), "je_malloc is not tracked");
}

#[test]
fn what_cannot_be_proved_safe_is_refused() {
    let refusals = [
        (
            fixture_with("heap/prologues.c", "-DBAD_FREE"),
            "je_free (it jumps back among its first instructions)",
        ),
        (
            built_by(
                "gcc -O2 -s -fno-builtin -pthread $F/heap/plain.c $F/heap/strict_allocator.c -o fixture",
            ),
            "needs the program's symbols",
        ),
    ];
    for (program, why) in refusals {
        let target = start(program, "");
        rtop(&format!("{target} {} -d 1", heap::flag())).fails(1, why);
        assert!(target.is_free() && heap::agents(target.pid()).is_empty());
    }
}

#[test]
fn patched_code_comes_through_attaches_and_kills_and_is_restored() {
    let mut target = heap::restless_with(heap::STATIC_JEMALLOC, "");
    let mut random = fastrand::Rng::with_seed(21);
    (0..=25).for_each(|round| heap::come_and_go(&target, round, &mut random));

    assert_eq!(target.ask()[0], 0.0);
    assert_eq!(heap::changed_code(target.pid()), 0);
    assert_eq!(heap::agents(target.pid()).len(), 1);
}

#[test]
fn a_way_in_is_hooked_or_said_and_makes_no_false_leak() {
    let profile = tracked(
        &mut start(fixture_with("heap/ways_in.c", "-lmimalloc"), ""),
        "--leaks",
        play,
    );
    let (sites, leaks) = (&profile["heap"]["sites"], &profile["heap"]["leaks"]);
    assert_eq!(
        under(sites, "lose_by_own_function", "inuse_space"),
        50_000.0
    );
    assert_eq!(under(sites, "free_by_own_function", "inuse_space"), 0.0);
    assert_eq!(under(leaks, "free_by_own_function", "bytes"), 0.0);

    let program = fixture_with("heap/ways_in.c", "-DWITHOUT_HOOK -lmimalloc");
    let profile = tracked(&mut start(program, ""), "--leaks", play);
    assert_has(&notes(&profile), "through mi_cfree, where there is no hook");
    assert_has(&notes(&profile), "there was no scan for leaks");
}
