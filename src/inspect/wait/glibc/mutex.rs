//! `pthread_mutex_t`, which has had one layout in every release. Its futex is its first field.

use crate::inspect::wait::futex::{Futex, Meaning, Owner, Structure};
use crate::inspect::wait::{Kind, PID_MAX_LIMIT};
use libc::{FUTEX_WAIT, FUTEX_WAITERS};

/// The offset of `__lock`.
pub const MUTEX_FUTEX: u64 = 0;

/// The offsets of the other fields.
struct Layout {
    owner: u64,
    /// `__nusers`: the holder, and the threads that have lent the mutex to a condition variable.
    users: u64,
    kind: u64,
}

const MUTEX: Layout = Layout {
    owner: 8,
    users: 12,
    kind: 16,
};

/// The futex of a plain mutex that has waiters.
pub const CONTENDED: u32 = 2;

/// With either of these bits of `__kind`, the futex itself holds the holder's id.
const ROBUST: u32 = 16;
const PRIORITY_INHERITING: u32 = 32;
/// All the bits of `__kind` that glibc uses lie below this one.
const KIND_LIMIT: u32 = 1024;

/// The mutex that the thread waits for. It may be between two holders.
pub fn interpret(futex: &Futex) -> Option<Meaning> {
    let mutex = futex.within(MUTEX_FUTEX);
    let expects_contention = if has_holder_in_futex(mutex)? {
        futex.value & FUTEX_WAITERS != 0
    } else {
        futex.value == CONTENDED
    };
    if !expects_contention {
        return None;
    }

    describe(mutex)
}

/// The same for a futex that may be anything else, and so must show that the mutex has a user.
pub fn in_use(futex: &Futex) -> Option<Meaning> {
    let mutex = futex.within(MUTEX_FUTEX);
    let waits_as_mutex = futex.operation == FUTEX_WAIT || has_holder_in_futex(mutex)?;
    let meaning = interpret(futex)?;

    let is_in_use = waits_as_mutex && mutex.word(MUTEX.users)? > 0;
    is_in_use.then_some(meaning)
}

/// `None` if the structure cannot be a mutex.
pub fn describe(mutex: Structure) -> Option<Meaning> {
    let users = mutex.word(MUTEX.users)?;
    let is_counted = users > 0 || mutex.word(MUTEX.owner)? == 0;
    let is_possible = mutex.is_aligned()
        && mutex.word(MUTEX.kind)? < KIND_LIMIT
        && users < PID_MAX_LIMIT
        && is_counted;
    if !is_possible {
        return None;
    }

    let owner = if has_holder_in_futex(mutex)? {
        mutex.start
    } else {
        mutex.field(MUTEX.owner)
    };
    Some(Meaning::at(Kind::Mutex, mutex.start).with_owner(Owner::At(owner)))
}

/// When the kernel refuses a priority-inheriting mutex, glibc sleeps for ever on a zero in its own
/// frame.
pub fn is_refused(futex: &Futex) -> bool {
    futex.value == 0 && futex.is_in_own_frame()
}

fn has_holder_in_futex(mutex: Structure) -> Option<bool> {
    Some(mutex.word(MUTEX.kind)? & (ROBUST | PRIORITY_INHERITING) != 0)
}
