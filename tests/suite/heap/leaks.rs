//! `--leaks` on blocks that are kept in unusual ways, and on memory that is only reserved.

use super::{play, tracked, under};
use crate::harness::*;
use serde_json::Value;

const REACHABLE: &str = "heap/reachable.c";

/// The first function of each entry, with a field of it.
fn by_function<'a>(entries: &'a Value, field: &str) -> Vec<(&'a str, &'a Value)> {
    let mut pairs: Vec<_> = list(entries)
        .iter()
        .map(|entry| (functions(entry)[0], &entry[field]))
        .collect();
    pairs.sort_by_key(|&(function, _)| function);
    pairs
}

#[test]
fn a_block_that_can_still_be_reached_is_never_plainly_leaked() {
    let directory = scratch();
    let recording = directory.path().join("run").display().to_string();
    let profile = tracked(
        &mut start(fixture(REACHABLE), ""),
        &format!("--leaks --save {recording}"),
        play,
    );
    let heap = &profile["heap"];

    let leaks = &heap["leaks"];
    assert_eq!(
        [
            under(leaks, "lose_plain", "bytes"),
            under(leaks, "lose_in_thread", "objects")
        ],
        [10_000.0, 3.0],
        "{heap}"
    );
    assert_eq!(
        profile["totals"]["leaked_space"],
        10_000 + 3 * 992,
        "{leaks}"
    );

    let mut doubts = by_function(&heap["possible_leaks"], "reason");
    doubts.dedup();
    let doubts: Vec<_> = doubts
        .into_iter()
        .map(|(function, reason)| (function, reason.as_str().unwrap()))
        .collect();
    let expected = [
        ("keep_before_start", "interior"),
        ("keep_inverted", "disguised"),
        ("keep_middle", "interior"),
        ("keep_past_end", "interior"),
        ("keep_shifted", "disguised"),
        ("keep_tagged", "disguised"),
        ("keep_unaligned", "disguised"),
        ("keep_while_suspended", "below-stack-pointer"),
    ];
    assert_eq!(doubts, expected);

    let text = rtop(&format!("--open {recording}")).ok().stdout;
    assert_has(&text, "Leaks: 12.7 KiB in 13 blocks");
    assert_has(&text, "that the program may still reach\n");
}

#[test]
fn registers_that_cannot_be_read_put_as_many_blocks_in_doubt() {
    let profile = tracked(
        &mut start(fixture(REACHABLE), "registers"),
        "--leaks",
        |target| {
            play(target);
            // A timeout that has only just begun may start over, so a thread that has just woken
            // would be stopped.
            std::thread::sleep(std::time::Duration::from_millis(50));
        },
    );
    let heap = &profile["heap"];

    assert_eq!(
        by_function(&heap["leaks"], "objects"),
        [("lose_plain", &4.into())],
        "{heap}"
    );
    assert_eq!(under(&heap["possible_leaks"], "lose_plain", "objects"), 6.0);
    assert!(
        by_function(&heap["possible_leaks"], "reason")
            .contains(&("keep_in_register", &"registers".into()))
    );
}

#[test]
fn a_build_with_address_sanitizer_is_scanned_although_it_reserves_terabytes() {
    let program = fixture_with("heap/leaky.c", "-fsanitize=address");
    let mut target = spawn(command(program).env("ASAN_OPTIONS", "detect_leaks=0")).ready();
    let profile = tracked(&mut target, "--leaks", play);

    // Its allocator has pointers to its blocks, so how many of them are found is not our concern
    // here.
    assert!(profile["heap"]["leaks"].is_array(), "{}", profile["notes"]);
    assert!(
        !profile["heap"]["possible_leaks"]
            .to_string()
            .contains("unread"),
        "{}",
        profile["heap"]
    );
    assert_eq!(under(&profile["heap"]["leaks"], "keep_all", "bytes"), 0.0);
}
