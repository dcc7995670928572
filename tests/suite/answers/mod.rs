//! Incidents, and whether the first lines name their cause.

mod crashes;
mod families;
mod growth;
mod guards;
mod own_code;
mod stalls;
mod unknowns;
mod wakers;

use crate::harness::*;
use serde_json::Value;
use tempfile::TempDir;

/// The cause has to be within so many lines of a report.
const FIRST_LINES: usize = 15;

/// A run of rtop, to be read in several ways.
struct Saved(TempDir);

impl Saved {
    fn new() -> Saved {
        Saved(scratch())
    }

    /// Records with these arguments until rtop ends by itself.
    fn of(arguments: impl std::fmt::Display) -> Saved {
        let saved = Saved::new();
        rtop(&format!("{} {arguments}", saved.flag())).ok();
        saved
    }

    fn flag(&self) -> String {
        format!("--save {}/run", self.0.path().display())
    }

    fn opened(&self) -> String {
        format!("--open {}/run", self.0.path().display())
    }

    fn summary(&self) -> Value {
        summary(self.opened())
    }

    fn first_lines(&self) -> String {
        let report = rtop(&self.opened()).ok().stdout;
        let lines: Vec<&str> = report.lines().take(FIRST_LINES).collect();
        lines.join("\n")
    }
}

/// The findings of a kind, in a summary or in a process of a dump.
fn findings<'a>(profile: &'a Value, kind: &str) -> Vec<&'a Value> {
    let all = list(&profile["findings"]).iter();
    all.filter(|finding| finding["kind"] == kind).collect()
}

/// The finding of this kind whose text has `part`.
#[track_caller]
fn finding<'a>(profile: &'a Value, kind: &str, part: &str) -> &'a Value {
    let has_part = |finding: &&Value| finding["text"].as_str().unwrap().contains(part);
    let found = findings(profile, kind).into_iter().find(has_part);
    found.unwrap_or_else(|| {
        let texts = list(&profile["findings"]).iter().map(|it| &it["text"]);
        panic!("no {kind} with {part:?} in {:#?}", Vec::from_iter(texts))
    })
}

/// "compact at stall.c:24", for the line of a fixture that has this comment.
fn place(function: &str, fixture: &str, comment: &str) -> String {
    let file = rstack_tools::text::file_name(fixture);
    format!("{function} at {file}:{}", line_of(fixture, comment))
}

fn tokio_service(mode: &str) -> Running {
    spawn(servers::attachable(example("tokio_service")).arg(mode)).ready()
}

#[test]
fn the_report_on_the_demo_leads_with_the_code_that_holds_its_lock() {
    let target = start(fixture("demo.c"), "");
    let saved = Saved::of(format!("{target} -d 2"));

    let first = saved.first_lines();
    assert_has(
        &first,
        "wait for accounts_lock, held in write_ledger at demo.c:",
    );
    assert_has(&first, "  transfer at demo.c:");
    assert!(
        !first.contains("futex") && !first.contains("nanosleep"),
        "{first}"
    );

    let profile = saved.summary();
    let lock = finding(&profile, "lock", "accounts_lock");
    assert!(functions(lock).contains(&"write_ledger"), "{lock}");
}

#[test]
fn a_deadlock_comes_before_every_other_finding_in_both_programs() {
    let target = start(fixture("waits/deadlock.c"), "2").settled(0);
    for profile in [dump(&target), summary(format!("{target} -d 1"))] {
        let first = &profile["findings"][0];
        assert_eq!(
            first,
            finding(&profile, "deadlock", "in take at deadlock.c:")
        );
    }
}

/// A machine that other tests overload does starve a server, and that is said.
#[test]
fn a_healthy_redis_server_raises_no_alarm() {
    let directory = scratch();
    let (server, _) = servers::redis(directory.path());
    for profile in [summary(format!("{server} -d 4")), dump(&server)] {
        let all = list(&profile["findings"]);
        assert_eq!(all.len(), findings(&profile, "starved").len(), "{all:?}");
    }
}
