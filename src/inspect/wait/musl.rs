//! Where musl's primitives keep their futexes and their holders.

use super::Kind;
use super::futex::{Futex, Meaning, Owner};
use libc::{FUTEX_TID_MASK, FUTEX_WAITERS};

/// `_m_type` and `_m_lock` in a mutex.
const MUTEX_TYPE: u64 = 0;
pub const MUTEX_FUTEX: u64 = 4;
/// With any of these bits of its type, a mutex keeps its holder in its futex.
const RECORDS_HOLDER: u32 = 15;
/// In `struct pthread`, the thread's id is this far before the state that a join waits on.
const TID_BEFORE_STATE: u64 = 8;

pub fn interpret(futex: &Futex, kind: Kind, is_thread: impl FnMut(u32) -> bool) -> Meaning {
    match kind {
        // On its way out of a condition variable, a thread takes its mutex back.
        Kind::Mutex | Kind::Condvar if futex.value & FUTEX_WAITERS != 0 => {
            let mutex = futex.within(MUTEX_FUTEX);
            let records_holder = mutex
                .word(MUTEX_TYPE)
                .is_some_and(|bits| bits & RECORDS_HOLDER != 0);
            let owner = if records_holder {
                Owner::At(futex.address)
            } else {
                Owner::NotRecorded
            };
            Meaning::at(Kind::Mutex, mutex.start).with_owner(owner)
        }
        Kind::Join => {
            let tid = futex.within(TID_BEFORE_STATE);
            let owner = if tid.word(0).is_some_and(is_thread) {
                Owner::At(tid.start)
            } else {
                Owner::Unknown
            };
            Meaning::unknown(kind).with_owner(owner)
        }
        Kind::Rwlock => {
            let is_written = futex.value & FUTEX_TID_MASK == FUTEX_TID_MASK;
            Meaning::at(kind, futex.address).with_owner(if is_written {
                Owner::NotRecorded
            } else {
                Owner::Readers
            })
        }
        _ => Meaning::unknown(kind),
    }
}
