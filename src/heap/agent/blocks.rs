//! The table of the blocks that have a tail, and of those that are in the quarantine.
//!
//! Only the thread that has a block in its hands changes that block's key, but any thread may give
//! the place of a tail to a newer block. A block in the quarantine never loses its place.

use crate::check_tables::{BUSY, Group, HAS_TAIL, IS_HELD, Tail, group_of};
use crate::shared::Shared;
use crate::{get, set};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// What the table has of a block. No tail has either of the two special values.
pub const UNKNOWN: Tail = Tail(0);
pub const HELD: Tail = Tail(u64::MAX);

/// Takes a block's tail out of the table. A block in the quarantine stays, and gives [`HELD`].
#[inline(always)]
pub fn take_tail(shared: &Shared, address: u64) -> Tail {
    let group: &Group = shared.at(group_of(address));
    for (key, tail) in group.keys.iter().zip(&group.tails) {
        let found = key.load(Acquire);
        if found == address | IS_HELD {
            return HELD;
        }
        if found == address | HAS_TAIL {
            let tail = Tail(get(tail));
            let is_ours = key.compare_exchange(found, 0, AcqRel, Relaxed).is_ok();
            return if is_ours { tail } else { UNKNOWN };
        }
    }
    UNKNOWN
}

/// Takes a block out, whatever it is there as. Returns whether it was in the quarantine.
#[inline(always)]
pub fn remove(shared: &Shared, address: u64) -> bool {
    let group: &Group = shared.at(group_of(address));
    for key in &group.keys {
        let found = get(key);
        if found & !BUSY == address {
            let is_ours = key.compare_exchange(found, 0, AcqRel, Relaxed).is_ok();
            return is_ours && found & BUSY == IS_HELD;
        }
    }
    false
}

/// Takes a block out only if it is in the quarantine, and returns whether it was.
#[inline(always)]
pub fn remove_held(shared: &Shared, address: u64) -> bool {
    let group: &Group = shared.at(group_of(address));
    let held = address | IS_HELD;
    let mut keys = group.keys.iter();
    keys.any(|key| get(key) == held && key.compare_exchange(held, 0, AcqRel, Relaxed).is_ok())
}

/// Enters a block that is not in the table, as [`HAS_TAIL`] or as [`IS_HELD`]. Returns whether there
/// was room.
#[inline(always)]
pub fn add(shared: &Shared, address: u64, state: u64, tail: Tail) -> bool {
    let group: &Group = shared.at(group_of(address));
    for wanted in [0, HAS_TAIL] {
        for (key, place) in group.keys.iter().zip(&group.tails) {
            let found = get(key);
            if found & BUSY != wanted || key.compare_exchange(found, BUSY, AcqRel, Relaxed).is_err()
            {
                continue;
            }

            set(place, tail.0);
            key.store(address | state, Release);
            if found != 0 {
                shared.checks().displaced_tails.0.fetch_add(1, Relaxed);
            }
            return true;
        }
    }
    false
}
