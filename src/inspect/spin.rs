//! Whether a running thread is only trying to get a lock that another has.

use super::flow;
use crate::arch::machine::Step;
use crate::symbol::Resolved;
use crate::unwind::Frame;

/// How many instructions a loop that waits for a lock has at most, with those around it.
const LOOP_SIZE: usize = 32;

/// The ends of the names of functions that are called only once a lock has been found taken.
const CONTENDED: [&str; 14] = [
    "::lock_contended",
    "::read_contended",
    "::write_contended",
    "RawMutex::lock_slow",
    "::lock_shared_slow",
    "::lock_exclusive_slow",
    "::lock_upgradable_slow",
    "::wait_for_readers",
    "__lll_lock_wait",
    "__lll_lock_wait_private",
    "SpinLock::SlowLock()",
    "sync.(*Mutex).lockSlow",
    "ObjectMonitor::TrySpin(JavaThread*)",
    "perform_spin_delay",
];
/// PostgreSQL's name is the end of too many others.
const POSTGRES_SPINLOCK: &str = "s_lock";
/// The loops of the heap's agent wait for rtop, and not for a lock of the program.
const OUR_AGENT: &str = "rtop_agent::";

/// Whether all that runs in this frame, or is called from it, is such trying.
pub fn is_spinning(frame: &Frame, names: &Resolved) -> bool {
    let functions = || {
        names
            .calls
            .iter()
            .filter_map(|call| call.function.as_deref())
    };
    let is_contended =
        |name: &str| name == POSTGRES_SPINLOCK || CONTENDED.iter().any(|end| name.ends_with(end));
    if functions().any(is_contended) {
        return true;
    }
    !frame.is_return_address
        && !functions().any(|name| name.starts_with(OUR_AGENT))
        && follows_pause(frame, functions().any(mentions_lock))
}

/// Whether the frame gives up its CPU without waiting for anything.
pub fn yields(names: &Resolved) -> bool {
    let function = names.calls.last().and_then(|call| call.function.as_deref());
    function.is_some_and(|name| name.ends_with("sched_yield"))
}

/// A lock's fast path may be part of the same loop, but has an atomic instruction where the waiting
/// has a `pause`. A loop that leads to no such instruction waits for something else, unless its name
/// says otherwise, as that of a ticket lock may.
fn follows_pause(frame: &Frame, is_named_lock: bool) -> bool {
    let reached = flow::reachable(frame, LOOP_SIZE);
    let last = reached.iter().find(|it| it.closes_loop);
    let backwards = std::iter::successors(last, |it| Some(&reached[it.after?]));

    let is_atomic = |step: Step| matches!(step, Step::Atomic { .. });
    let mut steps = backwards.map(|it| it.step);
    let telling =
        steps.find(|&step| matches!(step, Step::Pause | Step::Call(_)) || is_atomic(step));
    telling == Some(Step::Pause) && (is_named_lock || reached.iter().any(|it| is_atomic(it.step)))
}

/// Whether "lock" is one of the words of a name, as it is not in `block` or `clock`.
fn mentions_lock(name: &str) -> bool {
    let mut words = name.split(|letter: char| !letter.is_ascii_alphabetic());
    words.any(|word| word == "lock" || word == "spinlock" || word.contains("Lock"))
}
