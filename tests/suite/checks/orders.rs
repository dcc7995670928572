//! `--lock-check`.

use super::{checked, line_in, lines_by_sanitizer, play};
use crate::harness::*;
use serde_json::{Value, json};

const SOURCE: &str = "checks/orders.cpp";

fn scene(name: &str) -> Value {
    checked(&mut start(fixture(SOURCE), name), &heap::lock_check())
}

fn cycles(profile: &Value) -> Value {
    list(&profile["lock_order"])
        .iter()
        .map(|it| it["locks"].clone())
        .collect()
}

fn lock<'a>(profile: &'a Value, name: &str) -> &'a Value {
    let mut locks = list(&profile["locks"]).iter();
    locks
        .find(|it| it["name"] == name)
        .unwrap_or_else(|| panic!("{}", profile["locks"]))
}

#[test]
fn both_orders_are_reported_with_names_threads_and_lines() {
    let profile = scene("both");
    assert_eq!(cycles(&profile), json!([["accounts", "journal"]]));
    assert!(profile["heap"].is_null());

    let edges = list(&profile["lock_order"][0]["edges"]);
    let lines = Vec::from_iter(edges.iter().filter_map(|edge| line_in(SOURCE, edge)));
    assert_eq!(lines, ["transfer", "audit"].map(|it| line_of(SOURCE, it)));
    assert!(number(&edges[0]["tid"]) > 0.0 && edges[0]["tid"] != edges[1]["tid"]);

    assert_eq!(profile["findings"][0]["kind"], "lock-order");
    assert_has(
        &profile["findings"][0]["text"].to_string(),
        "accounts and journal are taken in both orders",
    );
}

#[test]
fn cycles_are_found_at_the_lines_that_tsan_names() {
    for (name, locks) in [
        ("both", json!(["accounts", "journal"])),
        ("three", json!(["accounts", "journal", "catalog"])),
        ("read-write", json!(["left_table", "right_table"])),
        ("outer-for-reading", json!(["accounts", "journal"])),
    ] {
        let profile = scene(name);
        assert_eq!(cycles(&profile), json!([locks]), "{name}");
        let edges = list(&profile["lock_order"][0]["edges"]).iter();
        let ours = Vec::from_iter(edges.filter_map(|edge| line_in(SOURCE, edge)));

        let (report, theirs) = lines_by_sanitizer(SOURCE, "thread", name);
        assert_has(&report, "lock-order-inversion");
        assert_eq!(ours, theirs[..list(&locks).len()], "{name}: {report}");
    }
}

#[test]
fn a_wait_on_a_condition_takes_its_mutex_again() {
    // In the second scene, the search for cycles runs between a thread's two steps.
    for name in ["wait", "long-wait"] {
        assert_eq!(cycles(&scene(name)), json!([["accounts", "journal"]]));
    }
    assert_eq!(cycles(&scene("inherited")), json!([["outer", "accounts"]]));
}

#[test]
fn orders_that_cannot_deadlock_get_no_report() {
    for name in [
        "try",
        "read-read",
        "outer",
        "alone",
        "three-by-two",
        "reused",
        "outer-from-before",
        "recursive-from-before",
        "handed-over",
        "outer-kept",
        "inherited-and-released",
    ] {
        let profile = scene(name);
        assert_eq!(cycles(&profile), json!([]), "{name}");

        let taken = list(&profile["locks"])
            .iter()
            .filter_map(|it| it["acquisitions"].as_u64());
        assert!(taken.sum::<u64>() >= 4, "{name}");
        assert!(
            !profile["notes"].to_string().contains("locks:"),
            "{}",
            profile["notes"]
        );
    }
}

#[test]
fn acquisitions_are_exact_and_holds_lie_between_the_programs_own_clocks() {
    let mut target = start(fixture(SOURCE), "count");
    let tool = heap::hook(&target, &format!("{} --export json=-", heap::lock_check()));
    let printed = play(&mut target);
    let profile = heap::end(tool).json();

    for (name, count) in [
        ("accounts", 100_000),
        ("left_table", 100_000),
        ("journal", 3),
    ] {
        let lock = lock(&profile, name);
        assert_eq!(
            [&lock["acquisitions"], &lock["timed_holds"]],
            [count, count],
            "{name}"
        );
    }

    let own = printed
        .split_whitespace()
        .map(|it| it.split_once('=').unwrap().1.parse().unwrap());
    let [outside, inside, longest]: [f64; 3] = Vec::from_iter(own).try_into().unwrap();
    let ours = |key: &str| number(&lock(&profile, "journal")[key]) / 1e3;
    let is_within = |time, low: f64, high: f64| (low * 0.995..high * 1.005).contains(&time);
    assert!(
        is_within(ours("held_ns"), inside, outside),
        "{printed} {}",
        ours("held_ns")
    );
    assert!(is_within(
        ours("longest_hold_ns"),
        longest,
        longest + outside - inside
    ));
}

#[test]
fn a_contended_lock_has_its_waits_and_its_counts_in_one_row() {
    let target = start(fixture("checks/bank.cpp"), "");
    let profile = summary(format!("{target} {} -d 1", heap::lock_check()));

    let rows = list(&profile["locks"])
        .iter()
        .filter(|it| it["name"] == "queue_lock");
    assert_eq!(rows.count(), 1);
    let lock = lock(&profile, "queue_lock");
    assert!(number(&lock["acquisitions"]) > 100.0, "{lock}");
    assert_eq!(cycles(&profile), json!([]));
}

#[test]
fn a_thread_that_is_cancelled_in_a_wait_runs_its_destructors() {
    assert!(number(&lock(&scene("cancel"), "catalog")["acquisitions"]) >= 2.0);
}

#[test]
fn a_program_that_forbids_the_time_stamp_counter_has_counts_and_no_times() {
    for name in ["no-clock", "no-clock-from-before"] {
        let profile = scene(name);
        let lock = lock(&profile, "accounts");
        assert_eq!(
            json!([lock["acquisitions"], lock["held_ns"]]),
            json!([1, null]),
            "{name}"
        );
    }
}

#[test]
fn a_command_is_checked_from_its_start_and_its_recording_has_the_same() {
    let path = scratch();
    let path = path.path().join("run");
    let program = fixture(SOURCE);
    let mut tool = start_rtop(&format!(
        "{} --save {} -- {} both",
        heap::lock_check(),
        path.display(),
        program.display()
    ));
    assert_eq!(tool.line(), "ready\n");
    play(&mut tool);

    let live = tool.finish().ok();
    let reopened = rtop(&format!("--open {}", path.display())).ok().stdout;
    for report in [live.stdout + &live.stderr, reopened] {
        assert_has(&report, "takes accounts while it holds journal");
        assert_has(&report, "Locks, by time held");
    }
}

#[test]
fn what_cannot_be_checked_is_said() {
    assert_has(
        &scene("robust")["notes"].to_string(),
        "robust or shared between processes",
    );

    let flags = heap::lock_check();
    let without_locks = start(fixture("heap/loop.c"), "1");
    let report = rtop(&format!("{without_locks} {flags} -d 50ms"))
        .ok()
        .stdout;
    assert_has(&report, "Could not tell the order of locks");
    rtop(&format!("{without_locks} {flags} --no-stop")).fails(2, "--no-stop forbids");

    let linked = start(fixture_with("heap/loop.c", "-static"), "1");
    rtop(&format!("{linked} {flags}")).fails(1, "cannot check the locks of process");
    assert!(summary(format!("{linked} -d 10ms"))["lock_order"].is_null());
}
