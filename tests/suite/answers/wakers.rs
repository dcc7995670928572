//! Blame from the threads that end waits, and the contention that no futex shows.

use super::guards::assert_likely_blame;
use super::*;
use crate::harness::postgres::Postgres;
use crate::harness::servers::rust_scene;

const SOURCE: &str = "waits/wakers.c";

/// On a busy machine, a producer often loses its CPU as it wakes a consumer, and the other consumers
/// then do wait for that call. Its turn must be much longer than that for its work to be the cause.
fn slow_producer(scene: &str) -> Running {
    start(fixture(SOURCE), &format!("{scene} 25000"))
}

fn with_wakers() -> bool {
    let has_our_ids = rstack_tools::sys::tracefs::has_our_ids();
    with_perf_by_cpu() && possible(has_our_ids, "the machine's own pid namespace")
}

/// Checks that a frame has most of the wake-blame, and that this is as much as was blocked.
#[track_caller]
fn assert_woken_by(target: &Running, options: &str, frame: &str, waiter: &str) {
    let record = || Saved::of(format!("{target} -d 2 {options}"));
    let saved = without_pause(record, |saved| folded(saved.opened()));
    let blamed = folded(format!("{} --metric wake-blame", saved.opened()));
    assert!(
        blamed.under(frame) > 0.8 * blamed.total(),
        "{frame}: {blamed:?}"
    );

    let profile = saved.summary();
    let threads = list(&profile["threads"]).iter();
    let blocked = |thread: &Value| number(&thread["off_cpu_us"]) - number(&thread["run_queue_us"]);
    let expected: f64 = threads.filter(|it| it["name"] == waiter).map(blocked).sum();
    assert_near(frame, blamed.total(), expected, expected / 10.0);
}

#[test]
fn a_slow_producer_is_blamed_for_each_kind_of_wait() {
    if with_wakers() {
        for scene in ["condvar", "semaphore", "pipe", "unix", "loopback"] {
            assert_woken_by(&slow_producer(scene), "", "produce_slowly", "consumer");
        }
        let channel = rust_scene("-O -g", "slow-pipeline");
        assert_woken_by(&channel, "", "guards::produce_slowly", "consumer");
    }
}

#[test]
fn what_a_waker_does_while_nobody_waits_is_not_blamed() {
    if with_wakers() {
        for turn_us in [20_000, 1000] {
            let target = start(fixture(SOURCE), &format!("tidy {turn_us}"));
            let blamed = folded(format!("{target} -d 3 --metric wake-blame"));
            let stand_ins = blamed.under("[waker, sampled outside the wait]");
            assert!(
                blamed.under("tidy_up") <= stand_ins + 0.1 * blamed.under("produce_slowly"),
                "{blamed:?}"
            );
            assert!(
                blamed.under("produce_slowly") > 0.5 * blamed.total(),
                "{blamed:?}"
            );
        }
    }
}

#[test]
fn timers_and_the_network_are_named() {
    if with_wakers() {
        // An emulator is so slow that a short wait is often over before rtop has looked at it.
        let wait_us = if system::is_emulated() { 25_000 } else { 3000 };
        for (scene, waiter) in [("timer", "napper"), ("network", "poller")] {
            let target = start(fixture(SOURCE), &format!("{scene} {wait_us}"));
            assert_woken_by(&target, "", &format!("[{scene}]"), waiter);
        }
    }
}

#[test]
fn another_process_is_named_or_followed() {
    if with_wakers() {
        let family = slow_producer("child");
        assert_woken_by(&family, "", "[process supplier]", "consumer");
        assert_woken_by(&family, "--children", "produce_slowly", "consumer");
    }
}

#[test]
fn a_run_that_cannot_learn_of_wakers_says_so_at_once() {
    let target = start(fixture(SOURCE), "timer");
    without_perf(RTOP, &format!("{target} --metric wake-blame"))
        .fails(1, "--metric wake-blame needs root");
}

#[test]
fn locks_without_guards_are_blamed_on_the_thread_that_releases_them() {
    if with_wakers() {
        let musl = built_by(&format!("musl-gcc -O2 -g -pthread $F/{SOURCE} -o fixture"));
        for (program, scene) in [(fixture(SOURCE), "stdio"), (musl, "mutex")] {
            let target = start(program, scene);
            assert_likely_blame(&target.to_string(), "slow_section");
        }

        for flags in ["-O -C strip=debuginfo", "-O -g --cfg lot"] {
            let target = rust_scene(flags, "convoy-unseen");
            assert_likely_blame(&target.to_string(), "guards::hidden_slow_section");
        }
    }
}

#[test]
fn a_stream_of_musl_names_its_holder() {
    let program = built_by(&format!("musl-gcc -O2 -g -pthread $F/{SOURCE} -o fixture"));
    let target = start(program, "stdio");
    let profile = summary(format!("{target} -d 2"));
    finding(&profile, "lock", ", held in write_slowly");
}

#[test]
fn spinning_is_contention_and_taking_a_free_lock_is_not() {
    let spun_share = |scene| {
        let target = start(fixture(SOURCE), scene);
        let profile = summary(format!("{target} -d 2"));
        let quick = named(&profile["threads"], "quick");
        (
            number(&quick["lock_wait_us"]) / number(&quick["cpu_us"]),
            profile,
        )
    };

    let (share, profile) = spun_share("spin");
    assert!((0.5..=1.0).contains(&share), "{share}");
    let lock = named(&profile["locks"], "spinlock");
    assert!(
        number(&lock["spin_us"]) > 0.9 * number(&lock["wait_us"]),
        "{lock}"
    );

    let (share, profile) = spun_share("spin-alone");
    assert!(
        share < 0.05 && findings(&profile, "lock").is_empty(),
        "{share}"
    );
}

#[test]
fn pgbench_on_one_row_is_a_lock_finding() {
    let directory = scratch();
    let postgres = Postgres::start(directory.path());
    // At its least scale, pgbench has one branch, which every transaction updates.
    let _load = postgres.load(8, 60);
    if !possible(is_root(), "root, to attach to a server's processes") {
        return;
    }

    let profile = summary(format!("{} --children -d 3", postgres.pid()));
    finding(&profile, "lock", "threads wait for a row lock");
    assert!(
        number(&profile["totals"]["lock_wait_us"]) > 3e6,
        "{}",
        profile["totals"]
    );
}
