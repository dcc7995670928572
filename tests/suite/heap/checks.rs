//! `--leaks` and `--heap-check`.

use super::{play, tracked, under};
use crate::harness::*;
use serde_json::{Value, json};

const LOST: [(&str, f64); 4] = [
    ("lose_plain", 10_000.0),
    ("lose_list", 720.0),
    ("lose_cycle", 608.0),
    ("lose_child", 448.0),
];

#[track_caller]
fn assert_leaks(profile: &Value, lost: &[(&str, f64)]) {
    let leaks = &profile["heap"]["leaks"];
    let found: Vec<_> = lost
        .iter()
        .map(|&(function, _)| (function, under(leaks, function, "bytes")))
        .collect();
    assert_eq!(found, lost, "{}", profile["notes"]);
    assert_eq!(
        number(&profile["totals"]["leaked_space"]),
        lost.iter().map(|(_, bytes)| bytes).sum::<f64>(),
        "{leaks}"
    );
}

#[test]
fn unreachable_blocks_are_told_from_referenced_ones() {
    let (directory, mut target) = (scratch(), start(fixture("heap/leaky.c"), ""));
    let recording = directory.path().join("run");
    let profile = tracked(
        &mut target,
        &format!("--leaks --save {}", recording.display()),
        play,
    );
    assert_leaks(&profile, &LOST);
    assert_eq!(
        list(&profile["heap"]["leaks"])
            .iter()
            .find(|leak| functions(leak)[0] == "make_link")
            .unwrap()["indirect"],
        true
    );
    assert_has(&profile["notes"].to_string(), "paused the process for");
    assert!(target.is_free());
    // The list's head is suppressed by its caller, and its links go with it.
    let file = directory.path().join("lsan.supp");
    let text = "# Known leaks\r\n\r\n  leak:^lose_pl*n$ \r\nrace:other\r\nleak:lose_list  # by design\r\nleak:^cycle";
    let utf16: Vec<u8> = "\u{feff}"
        .encode_utf16()
        .chain(text.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    let open = format!(
        "--open {} --suppressions {}",
        recording.display(),
        file.display()
    );
    for bytes in [
        text.as_bytes(),
        format!("\u{feff}{text}").as_bytes(),
        &utf16,
    ] {
        std::fs::write(&file, bytes).unwrap();
        assert_leaks(&summary(&open), &LOST[2..]);
    }
    assert_has(
        &rtop(&open).ok().stdout,
        "Leaks: 1.0 KiB in 3 blocks that nothing reachable points to, among those allocated since \
         the attach; 10.5 KiB suppressed",
    );
    std::fs::write(&file, "leak:a\nlose_plain\n").unwrap();
    rtop(&open).fails(1, "line 2 is not leak:PATTERN");
}

#[test]
fn a_command_is_scanned_as_it_exits() {
    let output = rtop(&format!(
        "{} --leaks --export json=- -- {} once",
        heap::flag(),
        fixture("heap/leaky.c").display()
    ));
    assert_leaks(&output.ok().json(), &LOST);
}

#[test]
fn a_scan_finds_no_leak_in_a_busy_program_and_harms_no_blocked_call() {
    let mut busy = heap::restless("");
    for _ in 0..5 {
        assert_leaks(
            &summary(format!("{busy} {} --leaks -d 200ms", heap::flag())),
            &[],
        );
    }
    let mut blocked = start(fixture("harm/blocking_calls.c"), "").settled(1);
    rtop(&format!("{blocked} {} --leaks -d 100ms", heap::flag())).ok();
    assert_eq!((busy.ask()[0], blocked.ask()[0]), (0.0, 0.0));
}

/// Each misuse, and the signal that ended the program.
fn misuses(error: &str, preload: &str) -> (Vec<Value>, Option<i32>) {
    let target = spawn(
        command(fixture("heap/misuse.cpp"))
            .arg(error)
            .env("LD_PRELOAD", preload),
    )
    .ready();
    let tool = heap::track(&target, "--heap-check --export json=-");
    let Output { signal, stderr, .. } = target.finish();
    assert!(!stderr.contains("cannot be preloaded"), "{stderr}");
    let gist = |misuse: &Value| {
        let place = |key: &str| misuse[key]["frames"][0]["function"].clone();
        json!([
            misuse["kind"],
            misuse["allocated_with"],
            misuse["freed_with"],
            place("allocated"),
            place("first_free"),
            place("free")
        ])
    };
    (
        list(&tool.finish().ok().json()["heap"]["misuses"])
            .iter()
            .map(gist)
            .collect(),
        signal,
    )
}

#[test]
fn a_double_free_is_reported_with_three_stacks_also_if_the_program_aborts() {
    let expected = json!([
        "double-free",
        null,
        null,
        "make_block()",
        "first_owner()",
        "second_owner()"
    ]);
    assert_eq!(misuses("twice", ""), (vec![expected.clone()], None));
    // This block is too large for the quarantine, so glibc sees both frees.
    assert_eq!(
        misuses("twice-large", ""),
        (vec![expected], Some(libc::SIGABRT))
    );
    let output = rtop(&format!(
        "{} --heap-check -- {} twice-large",
        heap::flag(),
        fixture("heap/misuse.cpp").display()
    ));
    let report = output.exits(128 + libc::SIGABRT).stdout;
    [
        "double free of 100000 bytes",
        "first freed by LWP",
        "second_owner at misuse.cpp",
    ]
    .into_iter()
    .for_each(|part| assert_has(&report, part));
}

#[test]
fn mismatches_are_reported_and_correct_code_is_not() {
    for allocator in ["", "libtcmalloc_minimal.so.4"] {
        if !allocator.is_empty()
            && !possible(
                system::can_load_host_libraries(),
                "a glibc that can load tcmalloc",
            )
        {
            continue;
        }
        let expected = [
            json!([
                "mismatch",
                "new[]",
                "delete",
                "make_array()",
                null,
                "plain_delete()"
            ]),
            json!([
                "mismatch",
                "new",
                "free",
                "make_one()",
                null,
                "first_owner()"
            ]),
            json!([
                "mismatch",
                "malloc",
                "delete[]",
                "make_block()",
                null,
                "array_delete()"
            ]),
        ];
        assert_eq!(misuses("mixed", allocator).0, expected);
        assert_eq!(misuses("none", allocator), (vec![], None));
    }
    assert_eq!(
        misuses("cookie", "").0,
        [json!([
            "mismatch",
            "new[]",
            "delete",
            "make_objects()",
            null,
            "plain_delete()"
        ])]
    );
}
