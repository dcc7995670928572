//! Injection leaves the target as it was, whatever becomes of rtop.

use super::{tracked, under};
use crate::harness::*;
use rstack_tools::inject::{self, Gadgets, Requirements};
use rstack_tools::module::{AddressSpace, Catalog, Placed};
use rstack_tools::target::Process;
use std::sync::Arc;
use std::time::Duration;

const UNHARMED: &str = "vectors=0 red-zone=0 errno=0 signals=0 settings=0\n";

/// Before 2.34 the library's file had its version in its name.
const LIBC: &[&str] = &["/libc.so", "/libc-2."];

fn module(process: &Arc<Process>, names: &[&str]) -> Placed {
    let mappings = process.mappings().unwrap();
    let mapping = mappings
        .iter()
        .find(|mapping| {
            names
                .iter()
                .any(|name| mapping.path.to_string_lossy().contains(name))
        })
        .unwrap();
    AddressSpace::new(Arc::clone(process), Arc::new(Catalog::default()))
        .module_at(mapping.range.start)
        .unwrap()
}

#[test]
fn registers_errno_and_signals_come_through_attaches_and_kills() {
    let (target, mut random) = (
        start(fixture("heap/registers.c"), "signals"),
        fastrand::Rng::with_seed(1),
    );
    (0..24).for_each(|round| heap::come_and_go(&target, round, &mut random));
    assert_eq!(target.finish().ok().stdout, UNHARMED);
}

#[test]
fn a_thread_restores_itself_when_its_tracer_vanishes_in_mid_call() {
    let target = start(fixture("heap/registers.c"), "signals");
    let process = Arc::new(Process::open(target.pid()).unwrap());
    let gadgets = Gadgets::find(&module(&process, LIBC), &process).unwrap();
    let loader = module(&process, &["/ld-"]);
    let requirements = Requirements {
        gadgets,
        loader: Some(loader),
        avoided: Vec::new(),
        calls: Vec::new(),
        force: true,
    };
    for _ in 0..20 {
        // It is neither given back nor sent anywhere.
        let pid = inject::borrow(&process, &Arc::default(), requirements.clone(), |thread| {
            Ok(thread.syscall(libc::SYS_getpid, [0; 6])?)
        });
        assert_eq!(pid.unwrap(), target.pid() as u64);
    }
    assert_eq!(target.finish().ok().stdout, UNHARMED);
}

/// Calls `strtod` on a number that is out of range, the usual way. Returns whether the call ended
/// as it should.
fn call_plainly(pid: i32) -> bool {
    let libc = module(&Arc::new(Process::open(pid).unwrap()), LIBC);
    let symbols = shell(
        "/".as_ref(),
        &format!("nm -D {} | grep ' strtod@'", libc.module.name),
    );
    let strtod = libc.bias + u64::from_str_radix(&symbols[..16], 16).unwrap();
    let mut frame = ptrace_do::TracedProcess::attach(pid)
        .unwrap()
        .next_frame()
        .unwrap();
    let text = frame.query_registers().unwrap().stack_pointer() - 20_000;
    frame.write_memory(text, b"1e999\0").unwrap();
    frame
        .invoke_remote(strtod as usize, 0, &[text, 0])
        .is_ok_and(|(registers, _)| registers.program_counter() == 0)
}

#[test]
fn the_same_fixture_is_harmed_by_a_plain_remote_call() {
    let target = start(fixture("heap/registers.c"), "");
    // Now and then the thread is between two rounds, or in code that has no need of what is
    // overwritten.
    (0..5).for_each(|_| _ = call_plainly(target.pid()));
    assert_has(
        &target.finish().stdout,
        "vectors=1 red-zone=1 errno=1 signals=0",
    );
    let target = start(fixture("heap/registers.c"), "signals");
    until("a signal is taken for the call's return", || {
        !target.is_alive() || !call_plainly(target.pid())
    });
    assert_ne!(target.finish().stdout.split(' ').nth(3), Some("signals=0"));
}

/// How long a sleep took, in ms, in which `disturb` was run over and over.
fn disturbed_sleep(call: &str, length: u32, mut disturb: impl FnMut(&Running)) -> f64 {
    let mut target = start(fixture("heap/sleeper.c"), &format!("{call} {length}")).settled(0);
    let written = || {
        std::fs::read_to_string(format!("/proc/{target}/io"))
            .unwrap()
            .lines()
            .nth(1)
            .map(str::to_owned)
    };
    let (before, start) = (written(), std::time::Instant::now());
    while written() == before {
        assert!(
            start.elapsed() < DEADLINE / 4,
            "{call} starts over each time"
        );
        disturb(&target);
    }
    let line = target.line();
    line.strip_prefix("result=0 ms=")
        .unwrap_or_else(|| panic!("{call}: {line}"))
        .trim()
        .parse()
        .unwrap()
}

#[test]
fn a_sleep_goes_on_with_the_time_that_is_left() {
    for call in ["nanosleep", "poll", "epoll_wait"] {
        let took = disturbed_sleep(call, 1500, |target| {
            // The timeout of `epoll_wait` would start over, so rtop must catch the thread within 3 ms
            // of a wake-up. It has three chances, and refuses if it gets no CPU in time for any.
            let output = eventually("rtop catches the thread", || {
                let output = rtop(&format!("{target} {} -d 10ms", heap::flag()));
                let has_missed = output.code == Some(1) && output.stderr.contains(" in 5 s");
                (call != "epoll_wait" || !has_missed).then_some(output)
            });
            output.ok();
        });
        assert!(took >= 1499.0, "{call} took {took} ms");
    }
}

#[test]
fn threads_that_allocate_and_load_libraries_come_through() {
    let (mut target, mut random) = (heap::restless(""), fastrand::Rng::with_seed(2));
    (0..30).for_each(|round| heap::come_and_go(&target, round, &mut random));
    assert_eq!(target.ask()[0], 0.0);
    assert_eq!(heap::agents(target.pid()).len(), 1);
    let maps = std::fs::read_to_string(format!("/proc/{target}/maps")).unwrap();
    assert!(!maps.contains(" rw-s "), "{maps}");
}

#[test]
fn blocked_calls_come_through() {
    let mut target = start(fixture("harm/blocking_calls.c"), "").settled(1);
    (0..5).for_each(|_| _ = rtop(&format!("{target} {} -d 10ms", heap::flag())).ok());
    assert_eq!(target.ask()[0], 0.0);
}

#[test]
fn children_exit_and_stay_out_of_the_profile() {
    let profile = tracked(&mut heap::restless("fork"), "--heap-interval 1", |target| {
        assert_eq!(target.ask()[0], 0.0)
    });
    let sites = &profile["heap"]["sites"];
    assert!(
        under(sites, "allocate", "alloc_space") > 0.0
            && under(sites, "in_child", "alloc_space") == 0.0
    );
}

#[test]
fn the_target_runs_on_past_a_suspended_or_killed_rtop_and_can_be_tracked_again() {
    let mut target = start(fixture("heap/loop.c"), "300000");
    let tool = heap::track(&target, "--heap-interval 1 --export json=-");
    signal(tool.pid(), libc::SIGTSTP);
    until("rtop is suspended", || {
        status_of(tool.pid(), "State").starts_with('T')
    });
    target.ask();
    rtop(&format!("{target} {}", heap::flag())).fails(1, "another rtop is tracking it");
    signal(tool.pid(), libc::SIGCONT);
    std::thread::sleep(Duration::from_millis(10));
    let output = heap::end(tool);
    let counted = number(&output.json()["heap"]["dropped_allocations"])
        + number(&output.json()["totals"]["alloc_objects"]);
    // `printf` takes a buffer.
    assert_near("tracked and dropped", counted, 300_000.0, 1.0);
    assert_has(&output.stderr, "were dropped");
    drop(heap::track(&target, "--heap-interval 1"));
    target.ask();
    assert!(heap::hooked_words(target.pid()) > 0);
    let profile = tracked(&mut target, "--heap-interval 1", |target| _ = target.ask());
    assert_eq!(
        (
            number(&profile["totals"]["alloc_objects"]),
            heap::hooked_words(target.pid())
        ),
        (300_000.0, 0)
    );
}
