//! Which primitive a thread waits in, as the names of its innermost frames tell.

use super::{Access, Kind};
use crate::module::Libc;

/// Whose implementation a function belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Pthread,
    RustStd,
    ParkingLot,
    /// One that keeps the futex at its own address, and no holder.
    Plain,
    /// One whose futex says nothing of where the object is.
    Opaque,
}

/// A part of a function's name, and what a wait in that function is.
pub struct Rule(pub &'static str, pub Kind, pub Option<Access>, pub Family);

/// Parts of function names. The innermost frame that has one decides.
const RULES: &[Rule] = {
    use {Family::*, Kind::*};
    const READ: Option<Access> = Some(Access::Read);
    const WRITE: Option<Access> = Some(Access::Write);
    &[
        Rule("pthread_mutex_", Mutex, None, Pthread),
        // These wait only for a lock inside the condition variable.
        Rule("pthread_cond_signal", Condvar, None, Opaque),
        Rule("pthread_cond_broadcast", Condvar, None, Opaque),
        Rule("pthread_cond_", Condvar, None, Pthread),
        Rule("pthread_rwlock_rdlock", Rwlock, READ, Pthread),
        Rule("pthread_rwlock_timedrdlock", Rwlock, READ, Pthread),
        Rule("pthread_rwlock_clockrdlock", Rwlock, READ, Pthread),
        Rule("pthread_rwlock_", Rwlock, WRITE, Pthread),
        Rule("pthread_join", Join, None, Pthread),
        Rule("pthread_clockjoin", Join, None, Pthread),
        Rule("pthread_timedjoin", Join, None, Pthread),
        Rule("pthread_barrier_wait", Barrier, None, Pthread),
        Rule("pthread_once", Once, None, Plain),
        Rule("^mtx_lock", Mutex, None, Pthread),
        Rule("^mtx_timedlock", Mutex, None, Pthread),
        Rule("^cnd_", Condvar, None, Pthread),
        Rule("^thrd_join", Join, None, Pthread),
        Rule("^sem_", Semaphore, None, Plain),
        Rule("^new_sem_wait", Semaphore, None, Plain),
        Rule("^cxa_guard_acquire", Once, None, Plain),
        Rule("__atomic_futex_unsigned", Future, None, Opaque),
        Rule("std::__atomic_semaphore", Semaphore, None, Plain),
        Rule("std::latch::", Barrier, None, Plain),
        Rule("std::__tree_barrier", Barrier, None, Opaque),
        Rule("mutex::futex::Mutex", Mutex, None, Plain),
        Rule("futex_mutex::Mutex", Mutex, None, Plain),
        Rule("::read_contended", Rwlock, READ, RustStd),
        Rule("::write_contended", Rwlock, WRITE, RustStd),
        Rule("condvar::futex::Condvar", Condvar, None, Plain),
        Rule("futex_condvar::Condvar", Condvar, None, Plain),
        Rule("once::futex::Once", Once, None, Plain),
        Rule("thread_parking::futex::Parker", Park, None, Opaque),
        Rule("std::thread::park", Park, None, Opaque),
        Rule("std::thread::functions::park", Park, None, Opaque),
        Rule("Thread>::park", Park, None, Opaque),
        Rule("Thread::park", Park, None, Opaque),
        Rule("raw_mutex::RawMutex", Mutex, None, ParkingLot),
        Rule("::lock_shared_slow", Rwlock, READ, ParkingLot),
        Rule("::lock_upgradable_slow", Rwlock, READ, ParkingLot),
        Rule("::lock_exclusive_slow", Rwlock, WRITE, ParkingLot),
        Rule("::wait_for_readers", Rwlock, WRITE, ParkingLot),
        Rule("parking_lot::condvar::Condvar", Condvar, None, ParkingLot),
        Rule("parking_lot::once::Once", Once, None, ParkingLot),
        Rule("^runtime.lock2", Mutex, None, Plain),
        Rule("^runtime.notesleep", Park, None, Opaque),
        Rule("^runtime.notetsleep", Park, None, Opaque),
        Rule("absl::Mutex::", Mutex, None, Opaque),
    ]
};

/// Primitives that are built on a condition variable, a semaphore or a parked thread.
const BUILT_ON_OTHERS: &[(&str, Kind)] = &[
    ("sync::barrier::Barrier", Kind::Barrier),
    ("std::sync::mpmc::", Kind::Channel),
    ("crossbeam_channel::", Kind::Channel),
    ("^cxa_guard_acquire", Kind::Once),
    ("__call_once", Kind::Once),
    ("__shared_mutex_base::", Kind::Rwlock),
    ("__assoc_sub_state::", Kind::Future),
    // CPython's interpreter lock.
    ("^take_gil", Kind::Mutex),
    ("^PyEval_RestoreThread", Kind::Mutex),
    ("^PyThread_acquire_lock", Kind::Semaphore),
];

/// A pattern that starts with `^` must start the name, but for underscores.
fn matches(name: &str, pattern: &str) -> bool {
    pattern.strip_prefix('^').map_or_else(
        || name.contains(pattern),
        |start| name.trim_start_matches('_').starts_with(start),
    )
}

/// What the names of a stack's innermost frames tell.
#[derive(Clone, Copy, Default)]
pub struct Clues {
    pub rule: Option<&'static Rule>,
    /// The primitive that is built on the one that `rule` names.
    pub outer: Option<Kind>,
    pub libc: Libc,
    /// No frame has a name, as in a stripped static program.
    pub is_nameless: bool,
    /// The call that the kernel has restarted, if it is not a futex wait.
    pub restarted: Option<Kind>,
}

impl Clues {
    pub fn is_in_glibc_mutex(&self) -> bool {
        self.libc == Libc::Glibc
            && matches!(self.rule, Some(Rule(_, Kind::Mutex, _, Family::Pthread)))
    }

    /// `names` are innermost first.
    pub fn of(names: &[String], libc: Libc) -> Clues {
        let rule_of = |name: &String| RULES.iter().find(|rule| matches(name, rule.0));
        let outer_of = |name: &String| {
            BUILT_ON_OTHERS
                .iter()
                .find(|(pattern, _)| matches(name, pattern))
                .map(|&(_, kind)| kind)
        };
        let restarted = |name: &String| {
            [("poll", Kind::Poll), ("nanosleep", Kind::Sleep)]
                .into_iter()
                .find(|(word, _)| name.ends_with(word))
        };
        let rule = names.iter().find_map(rule_of);
        Clues {
            rule,
            outer: names
                .iter()
                .find_map(outer_of)
                .filter(|_| rule.is_some_and(|rule| matches!(rule.1, Kind::Condvar | Kind::Park))),
            libc,
            is_nameless: names.is_empty(),
            restarted: names
                .iter()
                .take(12)
                .find_map(restarted)
                .map(|(_, kind)| kind),
        }
    }
}
