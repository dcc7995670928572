//! Services of several processes.

use super::*;

const FAMILY: &str = "answers/family.c";
const MIB: f64 = 1024.0 * 1024.0;

fn locked_family() -> Running {
    let parent = start(fixture(FAMILY), "locked");
    for child in children_of(parent.pid()) {
        settle(child, 0);
    }
    parent
}

#[test]
fn children_are_dumped_with_their_titles_and_grouped_across_processes() {
    let parent = locked_family();
    let mut children = children_of(parent.pid());
    children.sort_unstable();

    let json = rstack(&format!("--children --group --json {parent}"))
        .ok()
        .json();
    let titles = list(&json["processes"])
        .iter()
        .map(|it| it["title"].as_str());
    let mut titles: Vec<_> = titles.collect();
    titles.sort_unstable();
    assert_eq!(
        titles,
        [
            None,
            Some("shop: worker 0 UPDATE"),
            Some("shop: worker 1 UPDATE")
        ]
    );
    assert_eq!(
        json["groups"],
        serde_json::json!([children, [parent.pid()]])
    );

    let text = rstack(&format!("--children --group {parent}")).ok().stdout;
    assert_eq!(text.matches("in XactLockTableWait (").count(), 1, "{text}");
    assert_has(&text, "shop: worker 1 UPDATE");
    assert_eq!(
        list(&rstack(&format!("--json {parent}")).json()["processes"]).len(),
        1
    );
}

#[test]
fn a_wait_for_a_row_is_a_lock_and_the_memory_is_that_of_the_whole_tree() {
    let parent = locked_family();
    let saved = Saved::of(format!("{parent} --children -d 1.5"));
    let cause = place("XactLockTableWait", FAMILY, "the row");
    assert_has(
        &saved.first_lines(),
        &format!("wait for a row lock in {cause}"),
    );

    let profile = saved.summary();
    finding(&profile, "unknown", "pg_blocking_pids");
    assert_near("RSS in MiB", number(&profile["rss_bytes"]) / MIB, 66.0, 6.0);
    let mut threads = list(&profile["threads"]).iter();
    assert!(threads.any(|thread| thread["title"] == "shop: worker 0 UPDATE"));
}

#[test]
fn an_idle_parent_points_to_its_busy_children() {
    let parent = start(fixture(FAMILY), "busy");
    let profile = summary(format!("{parent} -d 3 {}", heap::flag()));
    finding(&profile, "unknown", "add --children");
    finding(&profile, "unknown", "not those of its children");

    let saved = Saved::of(format!("{parent} --children -d 1.5"));
    let first = saved.first_lines();
    assert_has(&first, "run_query at family.c:");
    assert!(!first.contains("add --children"), "{first}");
}
