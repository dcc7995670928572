//! Freed blocks wait here before the allocator gets them, each beside a copy of its contents.
//!
//! The blocks themselves are not changed, so a program that reads one finds what it has left there.

use crate::blocks;
use crate::call::call;
use crate::check_tables::quarantine::{DRAINING, OPEN};
use crate::check_tables::{BUSY, CELL_COUNT, CELLS, Cell, Class, Damage, IS_HELD, STRAYS_END};
use crate::hookable::FREE;
use crate::shared::Shared;
use crate::{get, set, table};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Puts a block into the quarantine. Returns the block that has to be freed now, as the place of a
/// [`Damage`] if it was written to. That is the oldest of its class, the block itself if it was not
/// taken, or 0.
#[inline(never)]
pub extern "C" fn exchange(address: u64, size: u64) -> Damage {
    let unharmed = |block| Damage {
        place: block,
        bytes: 0,
    };
    let Some(shared) = Shared::enter_with(STRAYS_END) else {
        return unharmed(address);
    };
    let checks = shared.checks();
    let class = Class::of_size(size);
    let Some(turns) = checks.turns.get(class.0) else {
        return unharmed(address);
    };
    if get(&checks.quarantine) != OPEN {
        return unharmed(address);
    }

    let turn = turns.0.fetch_add(1, Relaxed);
    let (cell, copy) = class.place(turn);
    let (cell, copy): (&Cell, u64) = (shared.at(cell), shared.address_of(copy));
    shared.prefetch(class.place(turn + 1).1);
    let old = cell.block.swap(BUSY, Acquire);
    if old == BUSY {
        return unharmed(address);
    }
    if !blocks::add(&shared, address, IS_HELD, blocks::UNKNOWN) {
        cell.block.store(old, Release);
        return unharmed(address);
    }

    // The old block is no longer ours if the program has given it to `realloc`.
    let mut leaving = Damage::NONE;
    if old != 0 && blocks::remove_held(&shared, old) {
        let old_size = (get(&cell.stay) as u32 as u64).min(class.size() as u64);
        // SAFETY: the allocator has not got the old block yet, and the copy has room for it.
        leaving = unsafe { compare(old, copy, old_size) };
    }

    // SAFETY: the allocator has said that the block is this large, and its class has room for it.
    unsafe { copy_bytes(address, copy, size) };
    set(&cell.stay, turn << 32 | size);
    cell.block.store(address, Release);
    leaving
}

/// Set in the place of a block that was written to. No address has this bit.
pub const IS_DAMAGED: u64 = crate::protocol::SPARE_BIT;

/// # Safety
/// Both are readable for `size` bytes.
#[inline(always)]
unsafe fn compare(block: u64, copy: u64, size: u64) -> Damage {
    // SAFETY: as the caller says. Blocks and copies are aligned to words.
    let word =
        |start: u64, offset: u64| unsafe { ((start + offset) as *const u64).read_volatile() };
    // SAFETY: as the caller says.
    let byte = |start: u64, offset: u64| unsafe { ((start + offset) as *const u8).read_volatile() };

    let mut same = 0;
    while same + 8 <= size && word(block, same) == word(copy, same) {
        same += 8;
    }
    let damage = Damage::find(
        block,
        (same, size),
        |at| byte(block, at),
        |at| byte(copy, at),
    );
    Damage {
        place: if damage.place == 0 {
            block
        } else {
            damage.place | IS_DAMAGED
        },
        ..damage
    }
}

/// # Safety
/// The one is readable and the other writable for `size` bytes, and both are aligned to words.
#[inline(always)]
unsafe fn copy_bytes(from: u64, to: u64, size: u64) {
    let mut done = 0;
    while done + 8 <= size {
        // SAFETY: as the caller says. The accesses are volatile, or the compiler would call `memcpy`.
        unsafe { ((to + done) as *mut u64).write_volatile(((from + done) as *const u64).read()) };
        done += 8;
    }
    while done < size {
        // SAFETY: as above.
        unsafe { ((to + done) as *mut u8).write_volatile(((from + done) as *const u8).read()) };
        done += 1;
    }
}

#[inline(always)]
pub fn is_draining(shared: &Shared) -> bool {
    let checks = shared.checks();
    get(&checks.quarantine) == DRAINING && get(&checks.drained.0) < CELL_COUNT as u64
}

/// Frees all the blocks if rtop asks for that, in a hook of the allocator. rtop has just compared them.
#[inline(never)]
pub fn drain() {
    loop {
        let Some(shared) = Shared::enter_with(STRAYS_END).filter(is_draining) else {
            return;
        };
        let index = shared.checks().drained.0.fetch_add(1, Relaxed) as usize;
        if index >= CELL_COUNT {
            return;
        }

        let block = empty_cell(&shared, index);
        drop(shared);
        if block != 0 {
            free(block);
        }
    }
}

/// The same in a borrowed thread.
#[inline(always)]
pub fn drain_by_command(shared: &Shared) {
    for index in 0..CELL_COUNT {
        let block = empty_cell(shared, index);
        if block != 0 {
            free(block);
        }
    }
}

/// Returns the block that the cell had, or 0.
#[inline(always)]
fn empty_cell(shared: &Shared, index: usize) -> u64 {
    let cell: &Cell = shared.at(CELLS + index * size_of::<Cell>());
    let block = get(&cell.block);
    let is_taken = block > BUSY
        && cell
            .block
            .compare_exchange(block, 0, Acquire, Relaxed)
            .is_ok();

    if is_taken && blocks::remove_held(shared, block) {
        block
    } else {
        0
    }
}

#[inline(always)]
pub fn free(block: u64) {
    call(&table().functions[FREE], &[block, 0, 0, 0, 0, 0]);
}
