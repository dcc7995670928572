//! What cannot be told is said, and never shown as a zero.

use super::*;

/// Both programs say it, and the report claims nothing about locks.
#[track_caller]
fn assert_unknown(target: &Running, part: &str) {
    finding(&dump(target), "unknown", part);
    let first = Saved::of(format!("{target} -d 1")).first_lines();
    assert_has(&first, part);
    assert!(!first.contains("No findings"), "{first}");
}

#[test]
fn the_futexes_of_a_stripped_program_are_of_no_known_kind() {
    let program = built_by(&format!(
        "strip -o fixture {}",
        example("rust_waits").display()
    ));
    let target = spawn(&mut servers::attachable(program)).ready().settled(0);
    assert_unknown(&target, "the code has no symbols");
}

#[test]
fn generated_code_without_names_gets_the_flag_that_gives_them() {
    let target = spawn(servers::attachable("node").arg(source("stacks/hot.js"))).ready();
    let profile = summary(format!("{target} -d 3"));
    finding(&profile, "unknown", "--perf-basic-prof");
}

#[test]
fn a_scan_after_an_attach_says_what_it_has_not_seen() {
    let target = start(fixture("answers/stall.c"), "lock");
    let saved = Saved::of(format!("{target} -d 1 --leaks {}", heap::flag()));
    assert_has(
        &saved.first_lines(),
        "that the process had before the attach",
    );
}

#[test]
fn missing_stacks_are_weighed_by_the_chosen_metric() {
    let target = start(fixture("parked.c"), "50 1 1").settled(1);
    let arguments = format!("{target} -d 2 --no-stop --metric cpu --export json=-");
    let profile = without_perf(RTOP, &arguments).ok().json();
    finding(&profile, "unknown", "100% of cpu has no stack");
}
