//! Children, programs that the loader has started, libraries that go, and mappings that stay.

use super::{play, tracked, under};
use crate::harness::*;

const EXACT: &str = "--heap-interval 1";

fn await_hooks(pid: i32) {
    until("the child is tracked", || heap::is_tracked(pid));
}

#[test]
fn children_are_tracked_old_and_new_and_one_that_exits_has_nothing_in_use() {
    let mut target = start(fixture("heap/workers.c"), "");
    let await_work = |pid: i32| {
        await_hooks(pid);
        let sleeps = || {
            status_of(pid, "voluntary_ctxt_switches")
                .parse::<u64>()
                .unwrap()
        };
        let before = sleeps();
        until("it has worked", || sleeps() > before + 300);
    };
    let profile = tracked(&mut target, &format!("{EXACT} --children"), |target| {
        await_work(target.child());
        play(target);
        await_work(target.child());
    });

    let sum = |function, field| under(&profile["heap"]["sites"], function, field);
    assert!(sum("first_worker", "alloc_space") > 0.0 && sum("later_worker", "alloc_space") > 0.0);
    assert_eq!(sum("first_worker", "inuse_space"), 0.0);
    assert_eq!(
        sum("later_worker", "inuse_space"),
        sum("later_worker", "alloc_space")
    );
    assert_eq!(heap::hooked_words(target.child()), 0);
}

#[test]
fn the_backends_of_postgresql_are_tracked_under_load() {
    if !possible(is_root(), "root") {
        return;
    }
    let directory = scratch();
    let server = postgres::Postgres::start(directory.path());
    let load = server.load(2, 6);
    let tool = heap::track(
        &server.pid(),
        &format!("{EXACT} --children --export json=-"),
    );
    assert!(!load.finish().ok().stderr.contains("error"));

    signal(tool.pid(), libc::SIGINT);
    let profile = tool.finish().ok().json();
    assert!(
        under(&profile["heap"]["sites"], "PostgresMain", "alloc_space") > 0.0,
        "{}",
        profile["notes"]
    );
}

#[test]
fn a_program_that_was_started_through_the_loader_is_tracked_and_has_its_globals() {
    let program = fixture("heap/loop.c");
    let headers = shell(program.parent().unwrap(), "readelf -l fixture");
    let loader = headers
        .split("interpreter: ")
        .nth(1)
        .unwrap()
        .split(']')
        .next()
        .unwrap();

    // A program that 2.17's loader starts in this way crashes by itself.
    let trial = format!("echo | {loader} ./fixture 1 || true");
    let does_run = shell(program.parent().unwrap(), &trial).contains("pairs=");
    if !possible(does_run, "a glibc whose loader can start this program") {
        return;
    }
    let mut target = spawn(command(loader).arg(&program).arg("1000")).ready();

    let profile = tracked(&mut target, EXACT, |target| _ = target.ask());
    assert_eq!(
        under(&profile["heap"]["sites"], "descend", "alloc_objects"),
        1000.0
    );
    assert_has(
        &rstack(&format!("{target} -p sink")).ok().stdout,
        "sink = 0x",
    );
}

#[test]
fn a_library_that_is_unloaded_at_once_keeps_its_frames() {
    let (host, plugin) = (fixture_with("heap/unloading.c", "-ldl"), heap::plugin());
    let command = format!("{} {}", host.display(), plugin.display());
    let profile = rtop(&format!(
        "{} {EXACT} --export json=- -- {command}",
        heap::flag()
    ))
    .json();

    let mut sites = list(&profile["heap"]["sites"]).iter();
    let site = sites.find(|it| it["inuse_space"] == 50_000).unwrap();
    assert_eq!(functions(site)[..2], ["plugin_allocates", "main"]);
}

#[test]
fn a_mapping_that_outlasts_munmap_or_mremap_still_counts() {
    let profile = tracked(&mut start(fixture("heap/mappings.c"), ""), EXACT, play);
    for (function, mib) in [
        ("failed_unmap_2", 2),
        ("failed_remap_4", 4),
        ("fail_to_grow", 0),
        ("moved_and_kept_6", 6),
    ] {
        assert_eq!(
            under(&profile["heap"]["sites"], function, "mmap_space"),
            f64::from(mib << 20),
            "{function}"
        );
    }
}

#[test]
fn the_few_faults_of_huge_pages_are_sampled() {
    let mut target = start(fixture("heap/mappings.c"), "huge");
    let huge = number(&dump(format!("--memory {target}"))["memory"]["huge_bytes"]);
    if !with_perf_samples() || !possible(huge > 0.0, "transparent huge pages") {
        return;
    }

    let tool = start_rtop(&format!(
        "{target} -e page-faults --metric page-faults --export folded=-"
    ))
    .sampling();
    tool.await_ticks(30);
    play(&mut target);
    let faults = Folded::parse(&heap::end(tool).stdout).under("touch_huge_pages");
    assert!(faults >= 20.0, "{faults}");
}
