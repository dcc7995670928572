//! What a futex wait means. The kernel knows only an address and a value; the frames above tell which primitive it
//! is, and that tells where the primitive keeps its holder.

use super::{Access, Evidence, Kind};
use crate::arch::syscall::Syscall;
use libc::{
    FUTEX_CMD_MASK, FUTEX_LOCK_PI, FUTEX_LOCK_PI2, FUTEX_PRIVATE_FLAG, FUTEX_TID_MASK, FUTEX_WAIT, FUTEX_WAITERS,
};

/// Whose implementation a function belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    Pthread,
    RustStd,
    ParkingLot,
    /// One that keeps the futex at its own address, and no holder.
    Plain,
    /// One whose futex says nothing of where the object is.
    Opaque,
}

struct Rule(&'static str, Kind, Option<Access>, Family);

/// Parts of function names. The innermost frame that has one decides.
const RULES: &[Rule] = {
    use {Family::*, Kind::*};
    const READ: Option<Access> = Some(Access::Read);
    const WRITE: Option<Access> = Some(Access::Write);
    &[
        Rule("pthread_mutex_", Mutex, None, Pthread),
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
    pattern
        .strip_prefix('^')
        .map_or_else(|| name.contains(pattern), |start| name.trim_start_matches('_').starts_with(start))
}

/// What the names of a stack's innermost frames tell.
#[derive(Clone, Copy, Default)]
pub struct Clues {
    rule: Option<&'static Rule>,
    outer: Option<Kind>,
    pub is_musl: bool,
    /// No frame has a name, as in a stripped static program.
    is_nameless: bool,
    /// The call that the kernel has restarted, if it is not a futex wait.
    pub restarted: Option<Kind>,
}

impl Clues {
    /// `names` are innermost first.
    pub fn of(names: &[String], is_musl: bool) -> Clues {
        let rule_of = |name: &String| RULES.iter().find(|rule| matches(name, rule.0));
        let outer_of =
            |name: &String| BUILT_ON_OTHERS.iter().find(|(pattern, _)| matches(name, pattern)).map(|&(_, kind)| kind);
        let restarted = |name: &String| {
            [("poll", Kind::Poll), ("nanosleep", Kind::Sleep)].into_iter().find(|(word, _)| name.ends_with(word))
        };
        let rule = names.iter().find_map(rule_of);
        Clues {
            rule,
            outer: names
                .iter()
                .find_map(outer_of)
                .filter(|_| rule.is_some_and(|rule| matches!(rule.1, Kind::Condvar | Kind::Park))),
            is_musl,
            is_nameless: names.is_empty(),
            restarted: names.iter().take(12).find_map(restarted).map(|(_, kind)| kind),
        }
    }
}

/// Where the holder's id is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    NotRecorded,
    /// At this offset from the futex.
    At(i64),
    Readers,
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meaning {
    pub kind: Kind,
    pub access: Option<Access>,
    pub address: Option<u64>,
    pub owner: Owner,
    /// Threads of other processes may hold it.
    pub is_shared: bool,
}

/// Bits of glibc's `__kind`.
const ROBUST: u32 = 16;
const PRIORITY_INHERITING: u32 = 32;

/// `is_thread` says whether the process has a thread with an id.
pub fn interpret(call: &Syscall, evidence: &Evidence, clues: Clues, mut is_thread: impl FnMut(u32) -> bool) -> Meaning {
    let (futex, operation, value) = (call.args[0], call.int(1) & FUTEX_CMD_MASK, call.args[2] as u32);
    let word = |offset| evidence.window.as_ref().and_then(|window| window.word(offset));
    let is_shared = call.int(1) & FUTEX_PRIVATE_FLAG == 0;
    let meaning = |kind, start: Option<i64>, owner| Meaning {
        kind,
        access: clues.rule.and_then(|rule| rule.2).filter(|_| kind == Kind::Rwlock),
        address: start.map(|start| futex.wrapping_add_signed(start)),
        owner,
        is_shared,
    };
    if operation == FUTEX_LOCK_PI || operation == FUTEX_LOCK_PI2 {
        return meaning(Kind::Mutex, Some(if clues.is_musl { -4 } else { 0 }), Owner::At(0));
    }
    if let Some(kind) = clues.outer {
        // The inner primitive's address is near the outer one's, and serves to tell one from another.
        return meaning(kind, clues.rule.filter(|rule| rule.3 != Family::Opaque).map(|_| 0), Owner::NotRecorded);
    }
    // glibc: the futex, a count, the holder, the number of users, the kind.
    let is_glibc_mutex = futex % 8 == 0 && word(16).is_some_and(|kind| kind < 1024) && !clues.is_musl;
    let is_robust = is_glibc_mutex
        && value & FUTEX_WAITERS != 0
        && word(16).is_some_and(|kind| kind & (ROBUST | PRIORITY_INHERITING) != 0);
    let glibc_mutex = meaning(Kind::Mutex, Some(0), Owner::At(if is_robust { 0 } else { 8 }));
    // glibc's own locks, in malloc and stdio, wait just as a mutex does, and record no thread id.
    let is_plain_lock = operation == FUTEX_WAIT && value == 2;
    // An initialiser is the user's own code, and may wait for anything while `pthread_once` is on the stack.
    let is_inside_initialiser = |rule: &&Rule| rule.0 == "pthread_once" && !clues.is_musl && value & 3 != 1;
    let Some(&Rule(_, kind, access, family)) = clues.rule.filter(|rule| !is_inside_initialiser(rule)) else {
        let has_holder =
            word(8).is_some_and(&mut is_thread) && word(12).is_some_and(|users| (1..1 << 20).contains(&users));
        return match () {
            _ if clues.is_nameless && has_holder && is_glibc_mutex && (is_plain_lock || is_robust) => glibc_mutex,
            _ if clues.is_nameless && is_shared && value > 2 && word(0) == Some(value) && is_thread(value) => {
                meaning(Kind::Join, None, Owner::At(0))
            }
            _ if is_plain_lock && !clues.is_musl => meaning(Kind::Mutex, Some(0), Owner::NotRecorded),
            _ => meaning(Kind::Futex, Some(0), Owner::NotRecorded),
        };
    };
    match (family, kind) {
        (Family::Pthread, Kind::Mutex | Kind::Condvar) if clues.is_musl && value & FUTEX_WAITERS != 0 => {
            // musl: the kind, then the futex, which holds the holder unless the mutex is of the plain kind.
            let records_holder = word(-4).is_some_and(|kind| kind & 15 != 0);
            meaning(Kind::Mutex, Some(-4), if records_holder { Owner::At(0) } else { Owner::NotRecorded })
        }
        // musl's `struct pthread` has the thread's id two words before the state that a join waits on.
        (Family::Pthread, Kind::Join) if clues.is_musl => {
            meaning(kind, None, if word(-8).is_some_and(is_thread) { Owner::At(-8) } else { Owner::NotRecorded })
        }
        (Family::Pthread, Kind::Rwlock) if clues.is_musl => meaning(
            kind,
            Some(0),
            if value & FUTEX_TID_MASK == FUTEX_TID_MASK { Owner::NotRecorded } else { Owner::Readers },
        ),
        (Family::Pthread, _) if clues.is_musl => meaning(kind, None, Owner::NotRecorded),
        // To sleep for ever, glibc waits on a zero in its own frame.
        (Family::Pthread, Kind::Mutex)
            if value == 0 && operation != FUTEX_WAIT && futex.wrapping_sub(evidence.sp) < 256 =>
        {
            meaning(kind, None, Owner::Refused)
        }
        (Family::Pthread, Kind::Mutex) if is_glibc_mutex && (is_robust || value == 2) => glibc_mutex,
        // On its way out of a wait, a thread takes its mutex back.
        (Family::Pthread, Kind::Condvar)
            if is_glibc_mutex && (is_robust || is_plain_lock) && word(12).is_some_and(|users| users > 0) =>
        {
            glibc_mutex
        }
        // glibc has a futex for each of two groups of waiters. They are at 40 in the layout that counts each group's
        // waiters 24 bytes before, and at 32 in the later one.
        (Family::Pthread, Kind::Condvar) => {
            let group = (futex % 8) as i64;
            let counts = word(-24).zip(word(-4 - group)).map(|(in_group, all)| (in_group >> 1, all >> 3));
            let is_older = value == 0 && counts.is_some_and(|(in_group, all)| (1..=all).contains(&in_group));
            meaning(kind, Some(-group - if is_older { 40 } else { 32 }), Owner::NotRecorded)
        }
        (Family::Pthread, Kind::Join) => {
            meaning(kind, None, if value > 2 || is_thread(value) { Owner::At(0) } else { Owner::NotRecorded })
        }
        (Family::Pthread, Kind::Barrier) => meaning(kind, Some(-4), Owner::NotRecorded),
        // glibc: the readers at 0, the phase at 8, the writers' futex at 12, the writer's id at 24.
        (Family::Pthread, Kind::Rwlock) => {
            let start = match (futex % 8, value) {
                (4, _) => -12,
                (_, 2 | 3) => -8,
                _ => 0,
            };
            let is_write_phase = word(start).is_some_and(|readers| readers & 1 == 1);
            meaning(kind, Some(start), if is_write_phase { Owner::At(start + 24) } else { Owner::Readers })
        }
        (Family::RustStd, _) => {
            meaning(kind, Some(if access == Some(Access::Write) { -4 } else { 0 }), Owner::NotRecorded)
        }
        // Each thread sleeps on a futex of its own, in a record that starts with the address of the lock.
        (Family::ParkingLot, _) => {
            let key = word(-32).zip(word(-28)).map(|(low, high)| u64::from(high) << 32 | u64::from(low));
            let key = key
                .filter(|key| (1 << 16..1 << 47).contains(key))
                .map(|key| if kind == Kind::Rwlock { key & !1 } else { key });
            Meaning { address: key, ..meaning(kind, None, Owner::NotRecorded) }
        }
        (Family::Opaque, _) => meaning(kind, None, Owner::NotRecorded),
        _ => meaning(kind, Some(0), Owner::NotRecorded),
    }
}
