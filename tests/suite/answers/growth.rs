//! What grows beside the heap.

use super::*;

const GROWING: &str = "answers/growing.c";

/// The fixture takes at most 50 a second.
#[track_caller]
fn assert_rate(text: &Value) {
    let after_sign = text.as_str().unwrap().split_once('+').unwrap().1;
    let rate: f64 = after_sign.split_once("/s").unwrap().0.parse().unwrap();
    assert!((5.0..=55.0).contains(&rate), "{text}");
}

#[test]
fn leaking_descriptors_get_their_kind_and_the_code_that_opens_them() {
    for (what, function, kind) in [
        ("files", "open_log", "/dev/null"),
        ("sockets", "open_socket", "TCP sockets"),
    ] {
        let target = start(fixture(GROWING), what);
        let saved = Saved::of(format!("{target} -d 5"));
        assert_rate(&finding(&saved.summary(), "descriptors", kind)["text"]);

        if with_perf_by_cpu() {
            let opener = place(function, GROWING, &format!("the {what}"));
            assert_has(&saved.first_lines(), &format!("opened in {opener}"));
        }
    }
}

#[test]
fn a_process_that_may_open_no_more_is_told_by_both_programs() {
    let target = start(fixture(GROWING), "full");
    finding(
        &dump(&target),
        "descriptors",
        "64 are open, and the limit is 64",
    );

    let profile = summary(format!("{target} -d 1"));
    finding(&profile, "descriptors", "at the limit");
    assert_eq!(profile["descriptors"]["count"], 64);
}

#[test]
fn threads_that_pile_up_are_shown_where_they_wait() {
    let target = start(fixture(GROWING), "threads");
    let profile = summary(format!("{target} -d 4"));
    let cause = place("handler", GROWING, "the threads");
    assert_rate(&finding(&profile, "growing", &cause)["text"]);
}

#[test]
fn page_faults_tell_where_the_memory_grows() {
    if !with_perf_samples() {
        return;
    }
    let target = start(fixture(GROWING), "untracked");
    let profile = summary(format!("{target} -d 4 -e page-faults"));
    let text = &finding(&profile, "growing", "of the page faults are in ")["text"];
    assert_has(text.as_str().unwrap(), "grower at growing.c:");
}

#[test]
fn memory_that_grows_outside_malloc_is_still_a_finding() {
    let record = |what| {
        let target = start(fixture(GROWING), what);
        summary(format!("{target} -d 4 {}", heap::flag()))
    };
    finding(&record("untracked"), "growing", "outside the tracked heap");

    let profile = record("mappings");
    let cause = place("map_segment", GROWING, "the mappings");
    finding(&profile, "growing", &format!("mapped in {cause}"));

    let site = &profile["heap"]["sites"][0];
    let mean_rate = number(&site["mmap_space"]) / number(&profile["duration_s"]);
    let rate = number(&site["mmap_growth_per_s"]);
    assert_near(
        "the growth of the mappings",
        rate,
        mean_rate,
        mean_rate / 2.0,
    );
}
