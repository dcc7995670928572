//! What a futex wait means. The kernel knows only an address and a value; the frames above tell
//! which primitive it is, and that tells where the primitive keeps its holder.

use super::clues::{Clues, Family, PTHREAD_ONCE};
use super::futex::{Futex, Meaning, Owner};
use super::glibc::{self, Layouts};
use super::{Access, Kind, musl, rust};
use crate::module::Libc;
use std::ops::Range;

/// The offsets of `state` and `writer_notify` in the `RwLock` of Rust's std. Readers wait on the
/// first, and writers on the second.
const RUST_RWLOCK_STATE: u64 = 0;
const RUST_RWLOCK_WRITER_NOTIFY: u64 = 4;

/// In parking_lot each thread sleeps on a futex of its own. These are the offsets in its
/// `ThreadData` of that futex, and of the key that it is parked on, which is the lock's address.
const PARKING_LOT_FUTEX: u64 = 32;
const PARKING_LOT_KEY: u64 = 0;
/// A writer that waits for readers parks on the address of the lock plus this bit.
const PARKING_LOT_AWAITS_READERS: u64 = 1;

const USER_ADDRESSES: Range<u64> = 1 << 16..crate::arch::USER_ADDRESS_LIMIT;

/// `is_thread` says whether the process has a thread with an id.
pub fn interpret(
    futex: &Futex,
    clues: Clues,
    layouts: &mut Layouts,
    is_thread: impl FnMut(u32) -> bool,
) -> Meaning {
    let is_musl = clues.libc == Libc::Musl;

    // The kernel itself requires such a futex to hold the id of its holder.
    if futex.inherits_priority() {
        let offset = if is_musl {
            musl::MUTEX_FUTEX
        } else {
            glibc::MUTEX_FUTEX
        };
        let mutex = futex.within(offset);
        return Meaning::at(Kind::Mutex, mutex.start).with_owner(Owner::At(futex.address));
    }

    let Some(rule) = clues.rule else {
        return by_contents(futex, clues, is_thread);
    };
    // An initialiser is the user's own code, and may wait for anything while `pthread_once` is on
    // the stack.
    if rule.pattern == PTHREAD_ONCE && !is_musl && !glibc::is_once(futex) {
        return by_contents(futex, clues, is_thread);
    }

    let kind = rule.kind;
    match (clues.outer, rule.family) {
        (_, Family::Opaque) => Meaning::unknown(clues.outer.unwrap_or(kind)),
        // The inner primitive's address is near the outer one's, and serves to tell one from
        // another.
        (Some(outer), _) => Meaning::at(outer, futex.address),
        (None, Family::Plain) => Meaning::at(kind, futex.address),
        (None, Family::Pthread) => match clues.libc {
            Libc::Glibc => layouts
                .interpret(futex, kind)
                .unwrap_or(Meaning::unknown(kind)),
            Libc::Musl => musl::interpret(futex, kind, is_thread),
            Libc::Unknown => Meaning::unknown(kind),
        },
        (None, Family::RustStd) => Meaning::at(kind, rust_rwlock_address(futex, rule.access)),
        (None, Family::ParkingLot) => Meaning {
            address: parking_lot_address(futex, kind),
            ..Meaning::unknown(kind)
        },
    }
}

fn rust_rwlock_address(futex: &Futex, access: Option<Access>) -> u64 {
    let offset = match access {
        Some(Access::Write) => RUST_RWLOCK_WRITER_NOTIFY,
        _ => RUST_RWLOCK_STATE,
    };
    futex.within(offset).start
}

fn parking_lot_address(futex: &Futex, kind: Kind) -> Option<u64> {
    let key = futex.within(PARKING_LOT_FUTEX).long(PARKING_LOT_KEY)?;
    if !USER_ADDRESSES.contains(&key) {
        return None;
    }

    match kind {
        Kind::Rwlock => Some(key & !PARKING_LOT_AWAITS_READERS),
        _ => Some(key),
    }
}

/// Interprets a wait in no function that we know. In a stripped static program, the object itself
/// may tell what it is.
fn by_contents(futex: &Futex, clues: Clues, mut is_thread: impl FnMut(u32) -> bool) -> Meaning {
    if clues.is_nameless
        && let Some(meaning) = glibc::recognise(futex, &mut is_thread)
    {
        return meaning;
    }

    if clues.libc == Libc::Musl
        && let Some(meaning) = musl::own_lock(futex, &mut is_thread)
    {
        return meaning;
    }
    if clues.is_rust_mutex && rust::waits_as_mutex(futex) {
        return Meaning::at(Kind::Mutex, futex.address);
    }

    // glibc's own locks, in malloc and stdio, wait just as a mutex does, and record no thread id.
    let is_lock = clues.libc != Libc::Musl && glibc::is_low_level_lock(futex);
    let kind = if is_lock { Kind::Mutex } else { Kind::Futex };
    Meaning::at(kind, futex.address)
}
