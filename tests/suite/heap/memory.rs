//! Injection and the hooks touch only memory that is free, and leave next to none behind.

use super::{play, tracked, under};
use crate::harness::*;

const EXACT: &str = "--heap-interval 1";
/// Less than a signal frame takes on any CPU.
const LITTLE_ROOM: u32 = 800;
/// What a hook may add to the depth of a call, in bytes.
const MAX_HOOK_DEPTH: f64 = 256.0;
/// The part of that which may be in use while the real allocator runs.
const MAX_DEPTH_ABOVE_ALLOCATOR: f64 = 160.0;

fn cramped(place: &str, room: u32) -> Running {
    start(
        fixture_with("heap/cramped.c", "-Wl,-z,now"),
        &format!("{place} {room}"),
    )
    .settled(0)
}

fn kib(target: &Running, key: &str) -> u64 {
    status_of(target.pid(), key)
        .trim_end_matches(" kB")
        .parse()
        .unwrap()
}

/// A signal's frame goes below the stack pointer, which is where ours must not.
#[track_caller]
fn assert_a_signal_overwrites(mut target: Running) {
    signal(target.pid(), libc::SIGUSR1);
    until("the signal's frame is noticed", || target.ask()[0] > 0.0);
}

#[test]
fn nothing_is_written_below_the_stack_of_a_coroutine_or_a_handler() {
    let mut random = fastrand::Rng::with_seed(3);
    for place in ["pool", "heap", "local", "alternate", "grown"] {
        let mut target = cramped(place, LITTLE_ROOM);

        let profile = tracked(&mut target, EXACT, |target| {
            assert_eq!(target.ask()[0], 0.0, "{place}")
        });
        assert_eq!(
            under(&profile["heap"]["sites"], "allocate", "alloc_space"),
            100.0,
            "{place}"
        );
        (0..4).for_each(|round| heap::come_and_go(&target, round, &mut random));

        assert_eq!(target.ask()[0], 0.0, "{place}");
        // The kernel knows where an alternate stack ends.
        if place != "alternate" {
            assert_a_signal_overwrites(target);
        }
    }
}

#[test]
fn a_thread_without_unused_stack_is_not_borrowed() {
    let mut target = cramped("narrow", LITTLE_ROOM);
    rtop(&format!("{target} {} -d 10ms", heap::flag()))
        .fails(1, "end of its own stack that it has never used");
    assert_eq!(target.ask()[0], 0.0);
    assert_a_signal_overwrites(target);

    let mut roomy = cramped("narrow", 40 << 10);
    rtop(&format!("{roomy} {} -d 10ms", heap::flag())).ok();
    assert_eq!(roomy.ask()[0], 0.0);
}

#[test]
fn the_hooks_use_none_of_a_stack_that_is_nearly_full_and_say_so() {
    let mut target = cramped("full", 400);
    let [_, depth] = target.ask();

    let profile = tracked(&mut target, EXACT, |target| {
        assert_eq!(target.ask()[1], depth)
    });
    let heap = &profile["heap"];
    assert_eq!(
        [
            number(&heap["dropped_allocations"]),
            number(&heap["dropped_frees"])
        ],
        [1.0, 1.0]
    );
    assert_has(&profile["notes"].to_string(), "of its stack left");

    signal(target.pid(), libc::SIGUSR1);
    assert_eq!(target.finish().signal, Some(libc::SIGSEGV));
}

#[test]
fn a_hook_adds_little_to_the_depth_of_a_call() {
    for place in ["pool", "full"] {
        let mut target = cramped(place, 8 << 10);
        let [_, cached] = target.ask();

        // A block in the quarantine is not in the thread's cache, so the allocator itself goes deeper.
        let keeper = fixture_with("heap/cramped.c", "-Wl,-z,now -DKEEP");
        let [_, uncached] = start(keeper, &format!("{place} 8192")).settled(0).ask();

        for (flags, untracked, most) in [
            ("--heap-check", uncached, MAX_DEPTH_ABOVE_ALLOCATOR),
            ("--heap-interval 1", cached, MAX_HOOK_DEPTH),
            ("--heap-interval 2", cached, MAX_HOOK_DEPTH),
        ] {
            let mut depth = 0.0;
            tracked(&mut target, flags, |target| depth = target.ask()[1]);
            assert!(
                depth > untracked && depth <= untracked + most,
                "{untracked} became {depth} in {place} with {flags}"
            );
        }
    }
}

#[test]
fn a_guard_page_within_a_threads_own_stack_is_not_read() {
    for way in ["early", "mprotect", "mmap", "madvise"] {
        let mut target = start(fixture("heap/fenced.c"), way);

        let profile = tracked(&mut target, EXACT, play);
        assert_eq!(
            under(
                &profile["heap"]["sites"],
                "serve_below_fence",
                "inuse_space"
            ),
            2468.0,
            "{way}"
        );

        signal(target.pid(), libc::SIGUSR1);
        until("reading the page crashes it", || !target.is_alive());
    }
}

#[test]
fn only_the_agent_stays_mapped_however_often_we_come() {
    let mut target = cramped("grown", 8 << 10);
    let before = kib(&target, "VmSize");

    tracked(&mut target, EXACT, |target| {
        assert!(kib(target, "VmSize") > before + (13 << 10))
    });
    let after_one = kib(&target, "VmSize");
    assert!(after_one < before + 512, "{before} KiB became {after_one}");

    // What a killed rtop leaves goes with the next one.
    drop(heap::track(&target, EXACT));
    (0..10).for_each(|_| _ = tracked(&mut target, "", |_| {}));
    assert_eq!(kib(&target, "VmSize"), after_one);
}

#[test]
fn the_agent_has_its_name_in_a_profile() {
    let mut target = start(fixture("heap/loop.c"), "300000");
    let tool = heap::track(&target, &format!("{EXACT} --export folded=-"));
    (0..3).for_each(|_| _ = target.ask());

    let stacks = Folded::parse(&heap::end(tool).stdout);
    let in_hooks = stacks
        .0
        .iter()
        .filter(|(stack, _)| stack.iter().any(|name| name == "rtop_hooks"));
    assert!(
        in_hooks
            .into_iter()
            .any(|(stack, _)| stack.iter().any(|name| name == "descend")),
        "{stacks:?}"
    );
}
