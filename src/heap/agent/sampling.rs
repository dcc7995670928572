//! Which allocations are sampled, and which frees are therefore of interest.

use crate::protocol::{
    self, BUCKET_BITS, BUCKET_SIZE, DRAW_COUNT, REPORT_ALL, SHORT_SPREAD, SPREAD, Slot,
};
use crate::shared::Shared;
use crate::{at, get, set, slot, switch, thread_pointer};
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicU8, AtomicU64};

/// How many addresses a bucket holds.
const PLACES: u32 = 7;
/// Knuth's multiplier for a linear congruential generator of 64 bits.
const MULTIPLIER: u64 = 6_364_136_223_846_793_005;

#[inline(always)]
pub fn is_sampled(size: u64) -> bool {
    get(&switch().is_exact) != 0 || (!counts_down(slot(), size) && draw_next(size))
}

/// Takes a block off the distance to the next sample. Returns false if the block reaches that far.
///
/// A block counts one byte more than its size, so that an empty one can be sampled too. The hooks'
/// fast path does the same.
#[inline(always)]
fn counts_down(slot: &Slot, size: u64) -> bool {
    let left = get(&slot.countdown);
    if left > size {
        set(&slot.countdown, left - size - 1);
    }
    left > size
}

/// Draws the distance to the next sample. Returns whether this block is sampled. It is, unless the
/// countdown was at 0 only because the thread had never drawn a distance.
#[inline(never)]
fn draw_next(size: u64) -> bool {
    let Some(shared) = Shared::enter() else {
        return false;
    };
    let slot = slot();
    let draw = |previous: u64| {
        let random = previous.wrapping_mul(MULTIPLIER).wrapping_add(1);
        set(&slot.random, random);

        let index = (random >> 40) as usize % DRAW_COUNT;
        set(&slot.countdown, get(shared.at(protocol::DRAWS + 8 * index)));
    };

    if get(&slot.random) == 0 {
        draw(get(&shared.control().seed) ^ thread_pointer().wrapping_mul(SPREAD));
        if counts_down(slot, size) {
            return false;
        }
    }
    draw(get(&slot.random));
    true
}

fn bucket_of(address: u64) -> usize {
    ((address as u32).wrapping_mul(SHORT_SPREAD) >> (32 - BUCKET_BITS)) as usize
}

fn place(shared: &Shared, bucket: usize, index: u32) -> &AtomicU64 {
    shared.at(protocol::BUCKETS + BUCKET_SIZE * bucket + 8 * index as usize)
}

/// Notes a sampled block, so that its free is reported. Once a bucket has overflowed, every free in
/// it is.
#[inline(never)]
pub fn remember(address: u64) {
    let bucket = bucket_of(address);
    let taken: &AtomicU8 = at(protocol::FILTER + bucket);
    if taken.load(Acquire) & REPORT_ALL != 0 {
        return;
    }

    let Some(shared) = Shared::enter() else {
        return;
    };
    if (0..PLACES).any(|index| get(place(&shared, bucket, index)) == address) {
        return;
    }

    // Setting a place's bit claims the place, if the bit was clear.
    match (0..PLACES).find(|index| taken.fetch_or(1 << index, Acquire) >> index & 1 == 0) {
        Some(index) => set(place(&shared, bucket, index), address),
        None => _ = taken.fetch_or(REPORT_ALL, Release),
    }
}

/// Takes a block out of its bucket. Returns whether rtop may know the block.
#[inline(never)]
pub fn forget(address: u64) -> bool {
    let bucket = bucket_of(address);
    let taken: &AtomicU8 = at(protocol::FILTER + bucket);
    let bits = taken.load(Acquire);
    if address == 0 || bits == 0 || bits & REPORT_ALL != 0 {
        return address != 0 && bits != 0;
    }

    let Some(shared) = Shared::enter() else {
        return false;
    };
    let Some(index) = (0..PLACES).find(|&index| get(place(&shared, bucket, index)) == address)
    else {
        return false;
    };

    set(place(&shared, bucket, index), 0);
    taken.fetch_and(!(1 << index), Release);
    true
}

pub fn slots() -> &'static [Slot; 1 << protocol::SLOT_BITS] {
    at(protocol::SLOTS)
}

/// Forgets an earlier attach. Only what differs is written, so that pages which were never used
/// stay untouched.
pub fn reset(is_exact: bool) {
    let change = |word: &AtomicU64, value: u64| {
        if get(word) != value {
            set(word, value);
        }
    };

    for slot in slots() {
        change(&slot.countdown, 0);
        change(&slot.random, 0);
    }

    let filter: &[AtomicU64; (1 << BUCKET_BITS) / 8] = at(protocol::FILTER);
    let bits = if is_exact {
        u64::from_ne_bytes([REPORT_ALL; 8])
    } else {
        0
    };
    for word in filter {
        change(word, bits);
    }

    set(&switch().is_exact, is_exact.into());
}
