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

/// What a wait inside a certain function is.
pub struct Rule {
    /// A part of the function's name, as [`matches`] takes it.
    pub pattern: &'static str,
    pub kind: Kind,
    pub access: Option<Access>,
    pub family: Family,
}

impl Rule {
    const fn new(pattern: &'static str, kind: Kind, family: Family) -> Rule {
        Rule {
            pattern,
            kind,
            access: None,
            family,
        }
    }

    const fn rwlock(pattern: &'static str, access: Access, family: Family) -> Rule {
        Rule {
            access: Some(access),
            ..Rule::new(pattern, Kind::Rwlock, family)
        }
    }
}

pub const PTHREAD_ONCE: &str = "pthread_once";

/// The innermost frame that matches a rule decides, by the first rule that it matches.
const RULES: &[Rule] = {
    use {Access::Read, Access::Write, Family::*, Kind::*};
    &[
        Rule::new("pthread_mutex_", Mutex, Pthread),
        // These wait only for a lock inside the condition variable.
        Rule::new("pthread_cond_signal", Condvar, Opaque),
        Rule::new("pthread_cond_broadcast", Condvar, Opaque),
        Rule::new("pthread_cond_", Condvar, Pthread),
        Rule::rwlock("pthread_rwlock_rdlock", Read, Pthread),
        Rule::rwlock("pthread_rwlock_timedrdlock", Read, Pthread),
        Rule::rwlock("pthread_rwlock_clockrdlock", Read, Pthread),
        Rule::rwlock("pthread_rwlock_", Write, Pthread),
        Rule::new("pthread_join", Join, Pthread),
        Rule::new("pthread_clockjoin", Join, Pthread),
        Rule::new("pthread_timedjoin", Join, Pthread),
        Rule::new("pthread_barrier_wait", Barrier, Pthread),
        Rule::new(PTHREAD_ONCE, Once, Plain),
        Rule::new("^mtx_lock", Mutex, Pthread),
        Rule::new("^mtx_timedlock", Mutex, Pthread),
        Rule::new("^cnd_", Condvar, Pthread),
        Rule::new("^thrd_join", Join, Pthread),
        Rule::new("^sem_", Semaphore, Plain),
        Rule::new("^new_sem_wait", Semaphore, Plain),
        Rule::new("^cxa_guard_acquire", Once, Plain),
        Rule::new("__atomic_futex_unsigned", Future, Opaque),
        Rule::new("std::__atomic_semaphore", Semaphore, Plain),
        Rule::new("std::latch::", Barrier, Plain),
        Rule::new("std::__tree_barrier", Barrier, Opaque),
        Rule::new("mutex::futex::Mutex", Mutex, Plain),
        Rule::new("futex_mutex::Mutex", Mutex, Plain),
        Rule::rwlock("::read_contended", Read, RustStd),
        Rule::rwlock("::write_contended", Write, RustStd),
        Rule::new("condvar::futex::Condvar", Condvar, Plain),
        Rule::new("futex_condvar::Condvar", Condvar, Plain),
        Rule::new("once::futex::Once", Once, Plain),
        Rule::new("thread_parking::futex::Parker", Park, Opaque),
        Rule::new("std::thread::park", Park, Opaque),
        Rule::new("std::thread::functions::park", Park, Opaque),
        Rule::new("Thread>::park", Park, Opaque),
        Rule::new("Thread::park", Park, Opaque),
        Rule::new("raw_mutex::RawMutex", Mutex, ParkingLot),
        Rule::rwlock("::lock_shared_slow", Read, ParkingLot),
        Rule::rwlock("::lock_upgradable_slow", Read, ParkingLot),
        Rule::rwlock("::lock_exclusive_slow", Write, ParkingLot),
        Rule::rwlock("::wait_for_readers", Write, ParkingLot),
        Rule::new("parking_lot::condvar::Condvar", Condvar, ParkingLot),
        Rule::new("raw_condvar::RawCondvar", Condvar, ParkingLot),
        Rule::new("parking_lot::once::Once", Once, ParkingLot),
        Rule::new("^runtime.lock2", Mutex, Plain),
        Rule::new("^runtime.notesleep", Park, Opaque),
        Rule::new("^runtime.notetsleep", Park, Opaque),
        Rule::new("absl::Mutex::", Mutex, Opaque),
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
    // These are for a CPython that we cannot read.
    ("^take_gil", Kind::Mutex),
    ("^PyEval_RestoreThread", Kind::Mutex),
    ("^PyThread_acquire_lock", Kind::Semaphore),
];

/// `restart_syscall` does not say which call it goes on with. The end of a name among so many of
/// the innermost does.
const RESTARTABLE: [(&str, Kind); 2] = [("poll", Kind::Poll), ("nanosleep", Kind::Sleep)];
const NAMES_ASKED_FOR_RESTART: usize = 12;

/// A pattern that starts with `^` must start the name, but for underscores. Any other may be
/// anywhere in it.
fn matches(name: &str, pattern: &str) -> bool {
    match pattern.strip_prefix('^') {
        Some(start) => name.trim_start_matches('_').starts_with(start),
        None => name.contains(pattern),
    }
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
    /// No name tells, but the code that waits is that of the `Mutex` of Rust's std.
    pub is_rust_mutex: bool,
    /// The call that the kernel has restarted, if it is not a futex wait.
    pub restarted: Option<Kind>,
}

impl Clues {
    /// `names` are innermost first.
    pub fn of(names: &[String], libc: Libc) -> Clues {
        let rule = names.iter().find_map(|name| rule_for(name));
        let outer = match rule.map(|rule| rule.kind) {
            Some(Kind::Condvar | Kind::Park) => names.iter().find_map(|name| outer_kind(name)),
            _ => None,
        };

        let mut innermost = names.iter().take(NAMES_ASKED_FOR_RESTART);
        Clues {
            rule,
            outer,
            libc,
            is_nameless: names.is_empty(),
            is_rust_mutex: false,
            restarted: innermost.find_map(|name| restarted_kind(name)),
        }
    }

    pub fn is_in_glibc_mutex(&self) -> bool {
        let is_pthread_mutex =
            |rule: &Rule| rule.kind == Kind::Mutex && rule.family == Family::Pthread;
        self.libc == Libc::Glibc && self.rule.is_some_and(is_pthread_mutex)
    }
}

/// Whether a function takes a lock, and has not got it yet for all that its name tells.
pub fn takes_lock(name: &str) -> bool {
    rule_for(name).is_some_and(|rule| rule.kind.is_lock())
}

/// Whether a function unlocks for a while what its caller has a guard for.
pub fn lends_lock(name: &str) -> bool {
    const LENDERS: [&str; 5] = [
        "Condvar",
        "condition_variable",
        "::unlocked",
        "::bump",
        "upgrade",
    ];
    is_condvar_of_libc(name) || LENDERS.iter().any(|part| name.contains(part))
}

pub fn is_condvar_of_libc(name: &str) -> bool {
    matches(name, "pthread_cond_") || matches(name, "^cnd_")
}

fn rule_for(name: &str) -> Option<&'static Rule> {
    RULES.iter().find(|rule| matches(name, rule.pattern))
}

fn outer_kind(name: &str) -> Option<Kind> {
    let mut known = BUILT_ON_OTHERS.iter();
    known.find_map(|&(pattern, kind)| matches(name, pattern).then_some(kind))
}

fn restarted_kind(name: &str) -> Option<Kind> {
    let mut known = RESTARTABLE.iter();
    known.find_map(|&(ending, kind)| name.ends_with(ending).then_some(kind))
}
