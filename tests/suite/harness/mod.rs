//! What tests and benchmarks share: building fixtures, running targets and tools, and reading their
//! output.
//!
//! Every wait has a deadline, and every child is ended and reaped.

pub mod answers;
pub mod audit;
mod build;
pub mod cgroup;
pub mod heap;
mod output;
mod peers;
pub mod postgres;
mod process;
pub mod runtimes;
pub mod servers;
mod skip;
pub mod system;

pub use build::*;
pub use output::*;
pub use peers::*;
pub use process::*;
pub use skip::possible;

use std::time::{Duration, Instant};

/// The values of `--capture` for the two ways of reading running threads, as far as this machine
/// has both.
pub const CAPTURES: [&str; 2] = ["auto", "ptrace"];

/// Far more than anything takes, even on a busy machine.
pub const DEADLINE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(
            start.elapsed() < DEADLINE / 2,
            "gave up waiting until {what}"
        );
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(100)),
        );
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// If the whole machine stands still for a while, rtop says that it has no samples of that time, and
/// the figures by function lack it. Such a run is made again, though only twice.
pub fn without_pause<T>(run: impl Fn() -> T, wall: impl Fn(&T) -> Folded) -> T {
    let is_whole = |result: &T| {
        let wall = wall(result);
        wall.under("[no stack: not-sampled]") <= 0.03 * wall.total()
    };
    let mut runs = std::iter::repeat_with(&run).take(2);
    runs.find(is_whole).unwrap_or_else(&run)
}

pub fn is_root() -> bool {
    rstack_tools::sys::own::uid() == 0
}

/// Whether perf events can give us stacks.
pub fn with_perf_samples() -> bool {
    possible(rstack_tools::perf::Access::find(0).is_ok(), "perf_event")
}

/// Whether we can act as another user, who has the perf events that most machines allow.
pub fn as_ordinary_user_with_perf() -> bool {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid");
    possible(
        is_root() && level.is_ok_and(|level| level == "2\n"),
        "root, to act as another user, and kernel.perf_event_paranoid at 2",
    )
}

/// Whether perf events may watch whole CPUs, the kernel included.
pub fn with_perf_by_cpu() -> bool {
    possible(
        rstack_tools::perf::Access::find(0).is_ok_and(|access| access.by_cpu),
        "root or CAP_PERFMON",
    )
}

/// A program for which `perf_event_open` is forbidden. `arguments` are split at spaces.
pub fn without_perf(program: &str, arguments: &str) -> Output {
    run(command(fixture("counters/no_perf.c"))
        .arg(program)
        .args(arguments.split_whitespace()))
}

pub fn with_namespaces() -> bool {
    possible(
        is_root() && run(command("unshare").args(["-mpf", "true"])).code == Some(0),
        "root, and namespaces",
    )
}

#[track_caller]
pub fn assert_near(what: &str, value: f64, expected: f64, tolerance: f64) {
    assert!(
        (value - expected).abs() <= tolerance,
        "{what} is {value:.2}, not within {tolerance:.2} of {expected:.2}"
    );
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
