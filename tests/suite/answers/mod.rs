//! Incidents, and whether the first lines name their cause.

mod crashes;
mod families;
mod growth;
mod guards;
mod own_code;
mod stalls;
mod unknowns;
mod wakers;

use crate::harness::answers::*;
use crate::harness::*;
use serde_json::Value;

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
