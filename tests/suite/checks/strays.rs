//! Writes after a free and past the end of a block, and `--perturb`.

use super::{checked, line_in, lines_by_sanitizer, play};
use crate::harness::*;
use serde_json::{Value, json};

const SOURCE: &str = "checks/strays.cpp";
const LIBRARIES: [&str; 3] = [
    "libjemalloc.so.2",
    "libtcmalloc_minimal.so.4",
    "libmimalloc.so.2",
];
/// A name of this length leaves spare bytes with every allocator, so its overflow is harmless.
const ODD_LENGTH: u64 = 29;

fn flags() -> String {
    format!("{} --heap-check", heap::flag())
}

fn start_with(allocator: &str, arguments: &str) -> Running {
    let mut program = command(fixture(SOURCE));
    program
        .args(arguments.split(' '))
        .env("LD_PRELOAD", allocator);
    spawn(program.env("NAME_LENGTH", ODD_LENGTH.to_string())).ready()
}

/// glibc's, and those that can replace it here.
fn allocators() -> Vec<&'static str> {
    let can_load = possible(
        system::can_load_host_libraries(),
        "a glibc that can load other allocators",
    );
    [""].into_iter()
        .chain(LIBRARIES.into_iter().filter(|_| can_load))
        .collect()
}

fn line(comment: &str) -> u64 {
    line_of(SOURCE, comment)
}

/// The kind, the size, the offset and the bytes of each misuse, and the lines of its allocation and
/// its free.
fn gists(profile: &Value) -> Value {
    let gist = |misuse: &Value| {
        let [allocated, free] = ["allocated", "free"].map(|key| line_in(SOURCE, &misuse[key]));
        json!([
            misuse["kind"],
            misuse["size"],
            misuse["offset"],
            misuse["bytes"],
            allocated,
            free
        ])
    };
    list(&profile["heap"]["misuses"]).iter().map(gist).collect()
}

#[test]
fn a_write_after_free_is_found_in_the_quarantine_and_as_the_block_leaves_it() {
    let expected = json!([[
        "write-after-free",
        40,
        8,
        "3412",
        line("opened"),
        line("closed")
    ]]);
    for allocator in allocators() {
        for scene in ["after-free", "after-free-busy", "after-free-elsewhere"] {
            let profile = checked(&mut start_with(allocator, scene), &flags());
            assert_eq!(gists(&profile), expected, "{scene} with {allocator}");
        }
    }

    let profile = checked(&mut start_with("", "after-free-old"), &flags());
    assert_eq!(
        gists(&profile),
        json!([["write-after-free", null, 8, "3412", null, line("closed")]])
    );
    assert_has(
        &profile["findings"][0]["text"].to_string(),
        "a block from before the attach",
    );
}

#[test]
fn an_overflow_is_found_at_the_free_and_in_a_block_that_stays() {
    let expected =
        |free: Option<u64>| json!([["overflow", ODD_LENGTH, ODD_LENGTH, "00", line("made"), free]]);
    for allocator in allocators() {
        let found = |scene| gists(&checked(&mut start_with(allocator, scene), &flags()));
        assert_eq!(
            found("overflow"),
            expected(Some(line("dropped"))),
            "{allocator}"
        );
        assert_eq!(
            found("overflow-resized"),
            expected(Some(line("grown"))),
            "{allocator}"
        );
        assert_eq!(found("overflow-live"), expected(None), "{allocator}");
    }
}

#[test]
fn a_string_that_is_too_long_is_found_in_a_small_block_that_stays() {
    let profile = checked(&mut start(fixture(SOURCE), "long-name"), &flags());
    assert_eq!(
        gists(&profile),
        json!([["overflow", 24, 24, "6e6e00", line("made"), null]])
    );
}

#[test]
fn a_block_of_glibc_has_a_tail_although_it_would_have_no_spare_byte() {
    let profile = checked(&mut start(fixture(SOURCE), "overflow"), &flags());
    assert_eq!(
        gists(&profile),
        json!([["overflow", 24, 24, "00", line("made"), line("dropped")]])
    );
}

/// Lets a scene go on until a recording has the writer of its fault.
fn hunted(scene: &str) -> Value {
    let (directory, mut target) = (scratch(), start_with("", &format!("{scene} again")));
    let path = directory.path().join("run");
    let tool = heap::hook(&target, &format!("{} --save {}", flags(), path.display()));
    target.nudge();

    let misuse = || {
        let output = rtop(&format!("--open {} --export json=-", path.display()));
        let profile: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
        profile["heap"]["misuses"][0].clone()
    };
    until("the writer is caught", || !misuse()["writer"].is_null());

    let report = heap::end(tool).stdout;
    assert_eq!(report.matches("Heap misuse").count(), 1, "{report}");
    assert_has(&report, "written by LWP");
    misuse()
}

#[test]
fn a_watchpoint_catches_the_writer_at_the_lines_that_asan_names() {
    if !possible(is_root(), "root") {
        return;
    }

    for (scene, kind, keys) in [
        (
            "after-free",
            "heap-use-after-free",
            &["writer", "free", "allocated"][..],
        ),
        (
            "after-free-busy",
            "heap-use-after-free",
            &["writer", "free", "allocated"],
        ),
        (
            "after-free-elsewhere",
            "heap-use-after-free",
            &["writer", "free", "allocated"],
        ),
        ("overflow", "heap-buffer-overflow", &["writer", "allocated"]),
        (
            "overflow-live",
            "heap-buffer-overflow",
            &["writer", "allocated"],
        ),
    ] {
        let (report, theirs) = lines_by_sanitizer(SOURCE, "address", scene);
        assert_has(&report, kind);

        let misuse = hunted(scene);
        let ours = Vec::from_iter(keys.iter().filter_map(|key| line_in(SOURCE, &misuse[key])));
        assert_eq!(ours, theirs[..keys.len()], "{scene}");
    }
}

#[test]
fn correct_uses_of_the_heap_get_no_report() {
    for allocator in allocators() {
        for scene in ["whole", "behave", "unseen", "shrunk"] {
            let mut target = start_with(allocator, scene);
            let profile = checked(&mut target, &flags());
            assert_eq!(gists(&profile), json!([]), "{scene} with {allocator}");
            assert_eq!(
                profile["heap"]["checks_overflows"], true,
                "{}",
                profile["notes"]
            );

            // It frees blocks from the time of the check, some with their sizes.
            play(&mut target);
        }
    }
}

#[test]
fn a_block_that_has_shrunk_unseen_is_filled_only_as_far_as_it_goes() {
    let profile = checked(
        &mut start_with("", "shrunk"),
        &format!("{} --perturb 1", flags()),
    );
    assert_eq!(gists(&profile), json!([]));
}

#[test]
fn a_check_that_would_be_wrong_or_harmful_is_left_out_with_the_reason() {
    if !possible(
        system::can_load_host_libraries(),
        "a glibc that can load jemalloc",
    ) {
        return;
    }

    let built = |flags: &str| {
        fixture_with(
            "checks/sizes.c",
            &format!("{flags} -Wl,--no-as-needed -ljemalloc -ldl"),
        )
    };
    let plugin = built("-DPLUGIN -shared -fPIC");
    for (way, reason) in [
        ("-DCOPIED", "through a copy of its address"),
        ("-DHOST", "uses nallocx"),
        ("-DARENA", "may make arenas of its own"),
    ] {
        let profile = checked(&mut start(built(way), plugin.to_str().unwrap()), &flags());
        assert_eq!(gists(&profile), json!([]), "{way}");
        assert_has(&profile["notes"].to_string(), reason);
    }
}

#[test]
fn blocks_that_keep_more_than_their_size_from_other_uses_do_not_pile_up() {
    let pages = |target: &mut Running| play(target).trim().parse::<f64>().unwrap();
    for allocator in allocators() {
        let mut target = start_with(allocator, "waste");
        let before = pages(&mut target);

        let tool = heap::hook(&target, &flags());
        let grown_mib = (pages(&mut target) - before) / 256.0;
        assert!(grown_mib < 64.0, "{grown_mib} MiB with {allocator}");
        heap::end(tool);
    }
}

#[test]
fn a_freed_block_keeps_its_contents_and_a_second_free_does_no_harm() {
    let profile = checked(&mut start_with("", "read-after-free"), &flags());
    assert_eq!(gists(&profile), json!([]));

    let profile = checked(&mut start_with("", "twice"), &flags());
    assert_eq!(
        gists(&profile),
        json!([[
            "double-free",
            40,
            null,
            null,
            line("opened"),
            line("closed")
        ]])
    );
}

#[test]
fn the_quarantine_is_given_back_and_is_all_that_a_killed_rtop_costs() {
    const QUARANTINE: f64 = (6 << 20) as f64;
    let in_use = |target: &mut Running| play(target).trim().parse::<f64>().unwrap();
    let mut target = start_with("", "in-use");
    let before = in_use(&mut target);

    let tool = heap::hook(&target, &flags());
    in_use(&mut target);
    assert!(in_use(&mut target) > before + 1e6);
    let notes = heap::end(tool).stderr;
    assert!(!notes.contains("quarantine"), "{notes}");
    assert_near(
        "in use after a detach",
        in_use(&mut target),
        before,
        10_000.0,
    );

    let tool = heap::hook(&target, &flags());
    (0..3).for_each(|_| _ = in_use(&mut target));
    drop(tool);
    let lost = in_use(&mut target) - before;
    assert!((1e6..QUARANTINE).contains(&lost), "{lost}");
}

#[test]
fn an_idle_process_with_another_allocator_is_said_to_lose_the_quarantine_and_a_busy_one_does_not() {
    for allocator in allocators().into_iter().skip(1).take(1) {
        let profile = checked(&mut start_with(allocator, "in-use"), &flags());
        assert_has(&profile["notes"].to_string(), "MiB in the quarantine");

        let mut busy = start_with(allocator, "read-after-free again");
        let tool = heap::hook(&busy, &format!("{} -d 300ms --export json=-", flags()));
        busy.nudge();
        let notes = tool.finish().ok().json()["notes"].to_string();
        assert!(!notes.contains("quarantine"), "{notes}");
    }
}

#[test]
fn perturb_fills_as_glibc_does_and_small_blocks_too() {
    for allocator in allocators() {
        let mut target = start_with(allocator, "peek");
        let tool = heap::track(&target, "--perturb 0xa5");
        assert_eq!(
            play(&mut target),
            "5a 00 09 5a a5, ".repeat(2),
            "{allocator}"
        );
        assert_has(&heap::end(tool).stderr, "changes what a program does");

        let mut target = start_with(allocator, "peek");
        let tool = heap::hook(&target, &flags());
        assert!(!play(&mut target).contains("a5"));
        heap::end(tool);
    }
}

#[test]
fn what_cannot_be_checked_is_said() {
    let mut target = start(fixture_with(SOURCE, "-static"), "overflow-live");
    let profile = checked(&mut target, &flags());
    assert_eq!(profile["heap"]["checks_overflows"], false);
    assert_has(
        &profile["notes"].to_string(),
        "are not looked for, since the allocator is built into",
    );
    rtop(&format!("{target} {} --perturb 1", heap::flag())).fails(1, "--perturb is not possible");

    for wrong in ["0", "256", "-1", "0x", "x"] {
        rtop(&format!("{target} --perturb={wrong}")).fails(2, "from 1 to 255");
    }
    rtop(&format!("{target} --perturb 7 --heap-interval 4k")).fails(2, "can only be 1");
}
