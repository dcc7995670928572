//! The walk of glibc's heap, against glibc's own counts. These run on every version that we test.

use super::*;
use crate::cores::gcore;

/// `mallinfo` counts what threads have cached as used, and that is a few blocks here.
#[track_caller]
fn assert_counts(target: &mut Running, heap: &Value) {
    let [used, free] = target.ask();
    assert_near("used", number(&heap["used_bytes"]), used, used / 100.0);
    assert_near(
        "free",
        number(&heap["free_bytes"]),
        free,
        free / 100.0 + 20e3,
    );
    assert_eq!(heap["inconsistent_bytes"], 0);
}

#[track_caller]
fn assert_archive(process: &Value, count: u64) {
    let heap = &process["memory"]["heap"];
    assert_eq!(heap["holders"][0]["path"], "archive -> map node -> Invoice");
    assert_eq!(heap["holders"][0]["blocks"], 2 * count);
    assert_eq!(heap["types"][0]["type"], "Invoice");
    assert_eq!(heap["types"][0]["blocks"], count);
    assert_eq!(heap["types"][0]["guessed"], false);
    assert_eq!(
        findings(process, "unknown") + &findings(process, "misuse"),
        ""
    );
}

#[test]
fn a_map_that_grew_before_we_came_is_the_first_holder_live_and_in_a_core() {
    let mut target = grown("", "archive 300000").settled(0);
    let live = explain(&target);
    assert_archive(&live, 300_000);
    assert_has(
        &findings(&live, "memory"),
        "archive holds 68.7 MiB in 600,000 blocks",
    );

    let memory = &live["memory"];
    assert_counts(&mut target, &memory["heap"]);
    assert_eq!(
        memory["heap"]["holders"][0]["also_reached_from"][0],
        "latest"
    );
    assert!(
        number(&memory["heap"]["unreachable_bytes"]) < 2000.0,
        "{memory}"
    );

    let rss = number(&memory["rss_bytes"]);
    let kernels: f64 = status_of(target.pid(), "VmRSS")
        .trim_end_matches(" kB")
        .parse()
        .unwrap();
    assert_near("RSS", rss, kernels * 1024.0, rss / 50.0);
    let areas = list(&memory["mappings"])
        .iter()
        .map(|it| number(&it["rss_bytes"]));
    assert_near("the areas", areas.sum(), rss, 1000.0);
    assert_eq!(memory["mappings"][0]["name"], "heap");

    let (_directory, core) = gcore(target.pid());
    let saved = explain(format!("--core {}", core.display()));
    assert_archive(&saved, 300_000);
    assert_eq!(saved["memory"]["rss_bytes"], Value::Null);
}

#[test]
fn a_static_program_and_an_arena_without_brk_read_the_same() {
    let is_static = system::can_link("libc.a").then_some(("-static", "archive 30000"));
    for (flags, scene) in [("-no-pie", "archive 30000"), ("", "scattered 30000")]
        .into_iter()
        .chain(is_static)
    {
        let mut target = grown(flags, scene).settled(0);
        let process = explain(&target);
        assert_archive(&process, 30_000);
        assert_counts(&mut target, &process["memory"]["heap"]);
    }
}

#[test]
fn stranded_and_cached_blocks_are_told_apart() {
    for flags in ["", "-no-pie"] {
        let mut target = grown(flags, "fragments").settled(0);
        let process = explain(&target);
        let heap = &process["memory"]["heap"];
        assert_counts(&mut target, heap);
        assert_has(&findings(&process, "memory"), "is free but still resident");

        assert_eq!(row(&heap["holders"], "root", "kept")["blocks"], 1 << 15);
        assert!(number(&heap["cached"]["blocks"]) >= 1.0, "{heap}");
        let free = number(&heap["cached"]["blocks"]) + number(&heap["stranded"]["blocks"]);
        assert_near("free blocks", free, 32768.0, 20.0);
        assert_eq!(heap["unreachable_bytes"], 0, "{}", heap["unreachable"]);
    }
}

#[test]
fn an_arena_of_several_heaps_is_walked_and_its_thread_is_the_holder() {
    let mut target = grown("", "thread 1600000").settled(0);
    let heap = &explain(&target)["memory"]["heap"];
    assert_counts(&mut target, heap);
    assert_eq!(heap["arenas"], 2);
    assert_eq!(heap["holders"][0]["tid"], target.thread_named("hoarder"));
    assert_near("blocks", number(&heap["holders"][0]["blocks"]), 1.6e6, 3.0);
}

#[test]
fn blocks_with_pages_of_their_own_count_and_the_resident_one_comes_first() {
    let mut target = grown("", "untouched").settled(0);
    let heap = &explain(&target)["memory"]["heap"];
    assert_counts(&mut target, heap);
    assert_eq!(heap["holders"][0]["root"], "kept");

    let untouched = row(&heap["holders"], "root", "untyped");
    assert!(number(&untouched["bytes"]) >= f64::from(1 << 30));
    assert!(number(&untouched["resident_bytes"]) < f64::from(5 << 20));
}

#[test]
fn an_overflow_is_a_finding_and_the_rest_is_still_explained() {
    let target = grown("", "overflow 20000").settled(0);
    let process = explain(&target);
    let misuse = findings(&process, "misuse");
    assert_has(&misuse, "reads 0x4141414141414141");
    assert_has(&misuse, "past the end of the 5000-byte block");

    let heap = &process["memory"]["heap"];
    assert_eq!(heap["types"][0]["blocks"], 40_000);
    assert_eq!(heap["inconsistent_bytes"], 5008);
}

#[test]
fn a_heap_that_changes_under_us_is_neither_corrupt_nor_leaked() {
    let target = grown("", "busy 100000");
    for flags in ["", "", "", "", "", "--consistent"] {
        let process = explain(format!("{target} {flags}"));
        let heap = &process["memory"]["heap"];
        assert_eq!(findings(&process, "misuse"), "");
        assert!(
            !findings(&process, "memory").contains("since nothing points to it"),
            "{process}"
        );
        let is_sure = |lost: &&Value| lost["doubt"].is_null() && number(&lost["bytes"]) > 100e3;
        assert_eq!(list(&heap["unreachable"]).iter().find(is_sure), None);
        assert_eq!(heap["types"][0]["blocks"], 100_000, "{}", heap["types"]);
        assert_eq!(process["memory"]["consistent"], !flags.is_empty());

        // A thread that is stopped within `free` has a chunk in its hands.
        if !flags.is_empty() {
            assert!(number(&heap["unreachable_bytes"]) < 20e3, "{heap}");
            assert!(number(&process["memory"]["paused_us"]) > 0.0);
        }
    }
    assert!(target.is_free());
}

#[test]
fn an_old_leak_stands_out_in_a_heap_that_changes() {
    let target = grown("", "busy-leak 20000");
    let lost = &explain(&target)["memory"]["heap"]["unreachable"][0];
    assert_eq!(
        (&lost["path"], &lost["doubt"]),
        (&"Letter -> text".into(), &Value::Null)
    );
    assert_near("blocks", number(&lost["blocks"]), 40_000.0, 100.0);
}
