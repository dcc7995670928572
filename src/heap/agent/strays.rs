//! What the allocator's hooks do to bring out stray writes: tails, the quarantine, and the filling
//! of `--perturb`.

use crate::blocks::{self, HELD, UNKNOWN};
use crate::call::{Outcome, PASS_ON, call, done, report};
use crate::check_tables::{Damage, HAS_TAIL, MAX_HELD_SIZE, STRAYS_END, Tail};
use crate::hookable::USABLE_SIZE;
use crate::hookable::traits::{DEFERS, FILLS, HAS_TAILS, ZEROES};
use crate::protocol::{Function, PAGE, event};
use crate::quarantine::{self, IS_DAMAGED};
use crate::shared::Shared;
use crate::{get, table};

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
    address != 0 && address.is_multiple_of(8) && address < IS_DAMAGED
}

/// Fills a new block from the offset `kept` on, and gives it a tail.
#[inline(never)]
pub extern "C" fn prepare(function: &Function, address: u64, size: u64, kept: u64) {
    let has_tail = function.has(HAS_TAILS) && is_plain(address);
    let usable = if has_tail { usable_size(address) } else { 0 };
    let tail = Tail::new(size, usable, function.has(ZEROES));

    let Some(shared) = Shared::enter_with(STRAYS_END) else {
        return;
    };
    let byte = get(&shared.checks().fill) as u8;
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

/// # Safety
/// The memory is a block's, and the program has no right to its contents.
#[inline(always)]
unsafe fn fill(address: u64, length: u64, byte: u8) {
    // SAFETY: as the caller says.
    unsafe {
        core::arch::asm!(
            "rep stosb",
            inout("rdi") address => _,
            inout("rcx") length => _,
            in("al") byte,
            options(nostack, preserves_flags),
        );
    }
}

/// Takes a block's tail out of the table, unless the block is not the one that got the tail.
#[inline(never)]
extern "C" fn take_tail(address: u64, leaves_quarantine: bool) -> u64 {
    let Some(shared) = Shared::enter_with(STRAYS_END).filter(|_| is_plain(address)) else {
        return UNKNOWN.0;
    };
    let tail = blocks::take_tail(&shared, address);
    if tail == HELD && leaves_quarantine {
        blocks::remove_held(&shared, address);
    }
    drop(shared);

    // Nothing can fault within the block's first page, so the allocator is asked only beyond that.
    let end = || address % PAGE as u64 + tail.size() + tail.length();
    if tail != UNKNOWN && tail != HELD && end() > PAGE as u64 && !is_current(address, tail) {
        return UNKNOWN.0;
    }
    tail.0
}

/// Whether a block is as large as it was when it got this tail. It is not if calls that have no hook
/// have resized or replaced it. glibc gives 0 if an overflow has reached the next block's header.
#[inline(always)]
fn is_current(address: u64, tail: Tail) -> bool {
    let usable = usable_size(address);
    usable == 0 || Tail::new(tail.size(), usable, tail.is_zeroed()) == tail
}

#[inline(never)]
extern "C" fn damage_of_tail(address: u64, tail: u64) -> Damage {
    let tail = Tail(tail);
    if tail == UNKNOWN || tail == HELD {
        return Damage::NONE;
    }

    let start = address + tail.size();
    // SAFETY: `take_tail` has made sure that the tail is there.
    let found = |offset: u64| unsafe { ((start + offset) as *const u8).read_volatile() };
    let damage = Damage::find(address, (0, tail.length()), found, |_| tail.byte());
    if damage.place != 0 && is_current(address, tail) {
        damage
    } else {
        Damage::NONE
    }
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
    if size == 0 || size > MAX_HELD_SIZE {
        return PASS_ON;
    }
    let leaving = quarantine::exchange(address, size);
    if leaving.place == address {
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

/// Fills a block that is being freed, and returns its size, or 0 if that is not known or not needed.
#[inline(never)]
extern "C" fn retire(address: u64, tail: u64) -> u64 {
    let Some(shared) = Shared::enter_with(STRAYS_END) else {
        return 0;
    };
    let byte = get(&shared.checks().fill) as u8;
    let should_drain = quarantine::is_draining(&shared);
    drop(shared);

    let size = match Tail(tail) {
        UNKNOWN if is_left_to_glibc(address, byte != 0) => 0,
        UNKNOWN => usable_size(address),
        tail => tail.size(),
    };
    if byte != 0 {
        // SAFETY: the program has given the block up, and the allocator has not got it yet.
        unsafe { fill(address, size.min(MAX_FILLED), byte) };
    }
    if should_drain {
        quarantine::drain();
    }
    size
}

/// glibc aborts with a message if it is given what is no block, whereas asking for the size of that
/// reads anywhere. So the size is not asked for if the address or the header rules the block out.
#[inline(always)]
fn is_left_to_glibc(address: u64, is_filled: bool) -> bool {
    // SAFETY: glibc's `free` reads this word too.
    let header = || unsafe { ((address - 8) as *const u64).read_volatile() };
    get(&table().allocator) == 0
        && (!address.is_multiple_of(16) || (!is_filled && header() > MAX_HELD_SIZE))
}

/// A program that asks for a block's whole size may use all of it, so the block loses its tail.
#[inline(never)]
pub extern "C" fn measure(address: u64) -> Outcome {
    if let Some(shared) = Shared::enter_with(STRAYS_END) {
        blocks::take_tail(&shared, address);
    }
    PASS_ON
}
