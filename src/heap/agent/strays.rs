//! What the allocator's hooks do to bring out stray writes: tails, the quarantine, and the filling
//! of `--perturb`.

use crate::arch::fill;
use crate::blocks::{self, HELD, UNKNOWN};
use crate::call::{Outcome, PASS_ON, call, done, report};
use crate::check_tables::{Damage, HAS_TAIL, MAX_HELD_SIZE, STRAYS_END, Tail};
use crate::hookable::USABLE_SIZE;
use crate::hookable::traits::{ALIGNS, DEFERS, FILLS, HAS_TAILS, ZEROES};
use crate::protocol::{Function, event};
use crate::quarantine::{self, IS_DAMAGED};
use crate::shared::Shared;
use crate::{get, set, table};

/// `--perturb` fills no more of a block, since a program may never touch the rest.
const MAX_FILLED: u64 = 1 << 20;

#[inline(always)]
pub fn usable_size(address: u64) -> u64 {
    call(&table().functions[USABLE_SIZE], &[address, 0, 0, 0, 0, 0])
}

/// Whether the tables have room for this address. Tiny blocks of some allocators are less aligned,
/// and a wrong `delete` can be too.
#[inline(always)]
fn is_plain(address: u64) -> bool {
    address != 0 && address.is_multiple_of(8) && address < IS_DAMAGED.min(1 << 48)
}

/// Fills a new block from the offset `kept` on, and gives it a tail.
#[inline(never)]
pub extern "C" fn prepare(function: &Function, address: u64, size: u64, kept: u64) {
    let has_tail = function.has(HAS_TAILS) && is_plain(address);
    let usable = if has_tail { usable_size(address) } else { 0 };
    let mark = |traits, mark| if function.has(traits) { mark } else { 0 };
    let marks = mark(ZEROES, Tail::IS_ZEROED) | mark(ALIGNS, Tail::IS_ALIGNED);
    let tail = Tail::new(size, usable, marks);

    let Some(shared) = Shared::enter_with(STRAYS_END) else {
        return;
    };
    let byte = get(&table().fill) as u8;
    if byte != 0 && function.has(FILLS) {
        // SAFETY: the block is new, and so large.
        unsafe {
            fill(
                address + kept,
                size.saturating_sub(kept).min(MAX_FILLED),
                !byte,
            )
        };
    }

    // An older block at this address may have been freed by a call that has no hook.
    blocks::remove(&shared, address);
    if tail.length() != 0 {
        for offset in size..size + tail.length() {
            // SAFETY: the allocator has said that these bytes belong to the block.
            unsafe { ((address + offset) as *mut u8).write_volatile(tail.byte()) };
        }
        blocks::add(&shared, address, HAS_TAIL, tail);
    }

    let should_drain = quarantine::is_draining(&shared);
    drop(shared);
    if should_drain {
        quarantine::drain();
    }
}

/// Takes a block's tail out of the table.
#[inline(never)]
extern "C" fn take_tail(address: u64, leaves_quarantine: bool) -> u64 {
    let Some(shared) = Shared::enter_with(STRAYS_END).filter(|_| is_plain(address)) else {
        return UNKNOWN.0;
    };
    let tail = blocks::take_tail(&shared, address);
    if tail == HELD && leaves_quarantine {
        blocks::remove_held(&shared, address);
    }
    tail.0
}

#[inline(never)]
extern "C" fn damage_of_tail(address: u64, tail: u64) -> Damage {
    let tail = Tail(tail);
    if tail == UNKNOWN || tail == HELD {
        return Damage::NONE;
    }

    // Calls that have no hook may have resized or replaced the block. glibc gives 0 if an overflow has
    // reached the next block's header.
    let usable = usable_size(address);
    if usable != 0 && !tail.fits(usable) {
        return Damage::NONE;
    }

    let start = address + tail.size();
    // SAFETY: the block is as large as when it got the tail.
    let found = |offset: u64| unsafe { ((start + offset) as *const u8).read_volatile() };
    Damage::find(address, (0, tail.length()), found, |_| tail.byte())
}

#[inline(always)]
fn check_tail(function: &Function, address: u64, tail: Tail) {
    let damage = damage_of_tail(address, tail.0);
    if damage.place != 0 {
        report(event::OVERFLOWED, function, damage.place, damage.bytes);
    }
}

/// Checks a block that goes to `realloc`. If it is in the quarantine, `realloc` takes it over.
#[inline(always)]
pub fn end_life(function: &Function, address: u64) {
    check_tail(function, address, Tail(take_tail(address, true)));
}

#[inline(never)]
pub extern "C" fn free(function: &Function, address: u64) -> Outcome {
    if address == 0 {
        return PASS_ON;
    }
    let tail = Tail(take_tail(address, false));
    check_tail(function, address, tail);
    let is_reported = report(event::FREED, function, address, 0);

    // The allocator has not seen the first free, and gets just one when the block's time is over.
    if tail == HELD {
        return done(0);
    }
    if !is_reported || !function.has(DEFERS) || !is_plain(address) {
        return PASS_ON;
    }

    let size = retire(address, tail.0);
    if size == 0 {
        return PASS_ON;
    }
    let leaving = quarantine::exchange(address, size);
    if leaving.place == address {
        quarantine::drain();
        return PASS_ON;
    }

    if leaving.place & IS_DAMAGED != 0 {
        report(
            event::WRITTEN,
            function,
            leaving.place ^ IS_DAMAGED,
            leaving.bytes,
        );
    }
    if leaving.place != 0 {
        quarantine::free(Damage::block(leaving.place & !IS_DAMAGED));
    }
    done(0)
}

/// Fills a block that is being freed. Returns its usable size if it may wait in the quarantine, and
/// otherwise 0.
#[inline(never)]
extern "C" fn retire(address: u64, tail: u64) -> u64 {
    const IS_MMAPPED: u64 = 2;

    // glibc aborts with a message if it is given what is no block, whereas asking for the size of that
    // reads anywhere. So the size is not asked for if the address or the header rules the block out.
    let is_glibc = get(&table().allocator) == 0;
    if is_glibc && !address.is_multiple_of(16) {
        return 0;
    }
    // SAFETY: glibc's `free` reads this word too.
    let header = || unsafe { ((address - 8) as *const u64).read_volatile() };
    let is_ruled_out = is_glibc && (header() > MAX_HELD_SIZE || header() & IS_MMAPPED != 0);
    let byte = get(&table().fill) as u8;
    if is_ruled_out && byte == 0 {
        return 0;
    }

    let size = usable_size(address);
    if byte != 0 {
        // SAFETY: the program has given the block up, and the allocator has not got it yet.
        unsafe { fill(address, size.min(MAX_FILLED), byte) };
    }

    let is_unfit = is_ruled_out || size > MAX_HELD_SIZE || wastes_room(address, size, Tail(tail));
    if is_unfit { 0 } else { size }
}

/// Whether a block may keep far more than its size from other uses, for the sake of its alignment.
/// Without a tail we do not know whether that was asked for, and go by the start of a page.
#[inline(always)]
fn wastes_room(address: u64, size: u64, tail: Tail) -> bool {
    let alignment = address & address.wrapping_neg();
    let least = match tail {
        UNKNOWN => 4096,
        _ if tail.0 & Tail::IS_ALIGNED != 0 => 256,
        _ => u64::MAX,
    };
    alignment >= least && alignment / 4 > size
}

/// A program that asks for a block's whole size may use all of it, so the block loses its tail.
#[inline(never)]
pub extern "C" fn measure(address: u64) -> Outcome {
    if let Some(shared) = Shared::enter_with(STRAYS_END)
        && blocks::take_tail(&shared, address) != UNKNOWN
        && get(&shared.checks().has_measured) == 0
    {
        set(&shared.checks().has_measured, 1);
    }
    PASS_ON
}
