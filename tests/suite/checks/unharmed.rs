//! The checks leave correct programs as they were, and find nothing in them.

use crate::harness::postgres::Postgres;
use crate::harness::*;
use serde_json::Value;
use std::sync::atomic::{AtomicBool, Ordering};

/// Runs both checks, and returns the summary.
#[track_caller]
fn assert_clean(target: impl std::fmt::Display, more: &str) -> Value {
    let profile = summary(format!(
        "{target} {} --heap-check --lock-check {more}",
        heap::flag()
    ));
    assert_eq!(heap::faults(&profile), [0; 0]);
    assert_eq!(
        profile["heap"]["checks_writes_after_free"], true,
        "{}",
        profile["notes"]
    );
    assert!(number(&profile["totals"]["alloc_objects"]) > 0.0);
    profile
}

#[test]
fn a_busy_program_comes_through_attaches_and_kills() {
    let (mut target, mut random) = (
        start(fixture("checks/bank.cpp"), ""),
        fastrand::Rng::with_seed(4),
    );
    (0..18).for_each(|round| heap::check_and_go(&target, round, &mut random));

    assert_eq!(target.ask()[0], 0.0);
    assert_eq!(heap::hooked_words(target.pid()), 0);
    assert!(!heap::is_tracked(target.pid()));
}

#[test]
fn registers_and_errno_come_through_the_draining_of_the_quarantine() {
    let target = start(fixture("heap/registers.c"), "signals");
    let mut random = fastrand::Rng::with_seed(5);
    (0..9).for_each(|round| heap::check_and_go(&target, round, &mut random));
    assert_has(
        &target.finish().ok().stdout,
        "vectors=0 red-zone=0 errno=0 signals=0",
    );
}

#[test]
fn a_program_that_forks_and_loads_libraries_comes_through() {
    let mut target = heap::restless("fork");
    assert_clean(&target, "--leaks -d 500ms");
    assert_eq!(target.ask()[0], 0.0);
}

#[test]
fn redis_comes_through_under_load() {
    let directory = scratch();
    let (server, port) = servers::redis(directory.path());
    let load = servers::redis_load(port, 1 << 30);

    assert_clean(&server, "-d 1");
    assert!(load.is_alive());
    drop(load);
    let output = servers::redis_load(port, 1000).finish().ok();
    assert!(!output.stdout.to_lowercase().contains("error"));
}

#[test]
fn memcached_comes_through_under_load() {
    let (server, port) = servers::memcached();
    let is_over = AtomicBool::new(false);

    let output = std::thread::scope(|scope| {
        for client in 0..3 {
            let (is_over, mut random) = (&is_over, fastrand::Rng::with_seed(client as u64));
            scope.spawn(move || {
                while !is_over.load(Ordering::SeqCst) {
                    servers::use_memcached(port, client, &mut random);
                }
            });
        }
        let flags = "--heap-check --lock-check -d 2 --export json=-";
        let output = rtop(&format!("{server} {} {flags}", heap::flag()));
        is_over.store(true, Ordering::SeqCst);
        output
    });

    let profile = output.ok().json();
    assert_eq!(heap::faults(&profile), [0; 0]);
    let taken = list(&profile["locks"])
        .iter()
        .filter_map(|it| it["acquisitions"].as_u64());
    assert!(taken.sum::<u64>() > 1000);
    servers::use_memcached(port, 0, &mut fastrand::Rng::with_seed(9));
}

#[test]
fn postgresql_comes_through_under_load() {
    let directory = scratch();
    let server = Postgres::start(directory.path());
    let load = server.load(2, 5);

    assert_clean(server.pid(), "--children -d 2");
    assert_has(&load.finish().ok().stdout, "failed transactions: 0 ");
}
