//! Where musl's primitives keep their futexes and their holders.

use super::futex::{Futex, Meaning, Owner};
use super::{Kind, PID_MAX_LIMIT};
use libc::{FUTEX_TID_MASK, FUTEX_WAITERS};

/// The offsets of `_m_type` and `_m_lock` in a mutex.
const MUTEX_TYPE: u64 = 0;
pub const MUTEX_FUTEX: u64 = 4;
/// With any of these bits of its type, a mutex keeps its holder in its futex.
const RECORDS_HOLDER: u32 = 15;
/// In `struct pthread`, the thread's id is this far before the state that a join waits on.
const TID_BEFORE_STATE: u64 = 8;
/// The futex of an rwlock counts its readers. A writer sets all of these bits instead.
const WRITE_LOCKED: u32 = FUTEX_TID_MASK;
/// The lock of a stream has this bit, and its holder's id.
const STREAM_HAS_WAITERS: u32 = 1 << 30;
/// That of malloc and others has this bit, and the number of threads that want it.
const INTERNAL_LOCK_IS_HELD: u32 = 1 << 31;

/// Interprets a wait inside one of musl's functions for this kind of primitive. `is_thread` says
/// whether the process has a thread with an id.
pub fn interpret(futex: &Futex, kind: Kind, is_thread: impl FnMut(u32) -> bool) -> Meaning {
    match kind {
        // On its way out of a condition variable, a thread takes its mutex back.
        Kind::Mutex | Kind::Condvar if futex.value & FUTEX_WAITERS != 0 => mutex(futex),
        Kind::Join => join(futex, is_thread),
        Kind::Rwlock => rwlock(futex),
        _ => Meaning::unknown(kind),
    }
}

/// One of musl's own locks, which wait in no function that it exports.
pub fn own_lock(futex: &Futex, mut is_thread: impl FnMut(u32) -> bool) -> Option<Meaning> {
    if futex.operation != libc::FUTEX_WAIT || futex.is_shared {
        return None;
    }

    let lock = Meaning::at(Kind::Mutex, futex.address);
    let rest = futex.value & FUTEX_TID_MASK;
    match futex.value & !FUTEX_TID_MASK {
        STREAM_HAS_WAITERS if is_thread(rest) => Some(lock.with_owner(Owner::At(futex.address))),
        INTERNAL_LOCK_IS_HELD if (1..PID_MAX_LIMIT).contains(&rest) => Some(lock),
        _ => None,
    }
}

fn mutex(futex: &Futex) -> Meaning {
    let mutex = futex.within(MUTEX_FUTEX);
    let owner = match mutex.word(MUTEX_TYPE) {
        Some(bits) if bits & RECORDS_HOLDER != 0 => Owner::At(futex.address),
        _ => Owner::NotRecorded,
    };
    Meaning::at(Kind::Mutex, mutex.start).with_owner(owner)
}

fn join(futex: &Futex, is_thread: impl FnMut(u32) -> bool) -> Meaning {
    let tid_address = futex.address.wrapping_sub(TID_BEFORE_STATE);
    let owner = if futex.word_at(tid_address).is_some_and(is_thread) {
        Owner::At(tid_address)
    } else {
        Owner::Unknown
    };
    Meaning::unknown(Kind::Join).with_owner(owner)
}

fn rwlock(futex: &Futex) -> Meaning {
    let owner = if futex.value & WRITE_LOCKED == WRITE_LOCKED {
        Owner::NotRecorded
    } else {
        Owner::Readers
    };
    Meaning::at(Kind::Rwlock, futex.address).with_owner(owner)
}
