//! `pthread_mutex_t`, which has had one layout in every release. Its futex is its first field.

use crate::inspect::wait::Kind;
use crate::inspect::wait::futex::{Futex, Meaning, Owner, Structure};
use libc::{FUTEX_WAIT, FUTEX_WAITERS};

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
const KIND_LIMIT: u32 = 1024;
const USERS_LIMIT: u32 = 1 << 22;

/// The mutex that the thread waits for. It may be between two holders.
pub fn interpret(futex: &Futex) -> Option<Meaning> {
    let mutex = futex.within(0);
    let expects_contention = if has_holder_in_futex(mutex)? {
        futex.value & FUTEX_WAITERS != 0
    } else {
        futex.value == CONTENDED
    };
    expects_contention.then(|| describe(mutex))?
}

/// The same for a futex that may be anything else, and so must show that the mutex has a user.
pub fn in_use(futex: &Futex) -> Option<Meaning> {
    let mutex = futex.within(0);
    let waits_as_mutex = futex.operation == FUTEX_WAIT || has_holder_in_futex(mutex)?;
    interpret(futex)
        .filter(|_| waits_as_mutex && mutex.word(MUTEX.users).is_some_and(|users| users > 0))
}

/// `None` if the structure cannot be a mutex.
pub fn describe(mutex: Structure) -> Option<Meaning> {
    let users = mutex.word(MUTEX.users)?;
    let is_counted = users > 0 || mutex.word(MUTEX.owner)? == 0;
    if !mutex.start.is_multiple_of(8)
        || mutex.word(MUTEX.kind)? >= KIND_LIMIT
        || users >= USERS_LIMIT
        || !is_counted
    {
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
