//! Writing records for rtop. The order of the records is the order in which their room was taken.

use crate::check_tables::Damage;
use crate::protocol::{
    BEGUN, RECORD_ALIGNMENT, RING, RING_SIZE, Record, TICK_US, WAITING, WHOLE, event, hold_key,
};
use crate::shared::Shared;
use crate::stack::{self, Extent};
use crate::{get, set};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// For how many ticks a hook waits for an rtop that takes nothing from the ring. After that, no
/// hook waits again until rtop has taken something.
const EXACT_PATIENCE: u64 = 300_000 / TICK_US;
const SAMPLED_PATIENCE: u64 = 20_000 / TICK_US;
/// Spinning hooks take CPU time from rtop. So exact tracking waits for up to this many times
/// `EXACT_PATIENCE`, as long as `Control::pulse` shows that rtop is not suspended.
const EXTENSIONS: u32 = 10;

/// Writes a record of an [`event`] in the function at this position in the table. Returns whether
/// the record was written.
#[inline(never)]
pub fn report(what: u8, function: usize, address: u64, size: u64) -> bool {
    // rtop may have stopped listening since the hook was entered: the real function may have taken
    // long, or may have been entered in the parent of this process.
    let Some(shared) = Shared::enter() else {
        return false;
    };
    let control = shared.control();

    let adds = what == event::ALLOCATED || what == event::MAPPED || what == event::REMAPPED;
    let frees = what == event::FREED || what == event::RESIZING || what == event::OVERFLOWED;
    let orders = what == event::TAKEN;
    let wants_stack = adds || orders || (frees && get(&control.wants_free_stacks) != 0);
    let extent = if wants_stack {
        Extent::above(registers().sp, &shared)
    } else {
        Extent::NONE
    };
    let unpadded = size_of::<Record>() as u64 + extent.readable;
    let length = unpadded.next_multiple_of(RECORD_ALIGNMENT as u64);

    // A lost free would pass for a leak, so allocations leave part of the ring to them.
    let room = if adds || orders {
        RING_SIZE / 8 * 7
    } else {
        RING_SIZE
    };
    let Some(position) = reserve(&shared, length, room as u64) else {
        // Nothing is missed once rtop has left, and the hooks of locks keep counts of their own.
        if !shared.is_rtop_listening() {
            return false;
        } else if adds {
            control.dropped_allocations.0.fetch_add(1, Relaxed);
        } else if what < event::HOLDING {
            control.dropped_frees.0.fetch_add(1, Relaxed);
        }
        return false;
    };

    // The program can overwrite the shared memory, so the position is aligned once more.
    let offset = (position as usize % RING_SIZE) & !(RECORD_ALIGNMENT - 1);
    let record: &Record = shared.at(RING + offset);
    set(&record.lengths, extent.readable << 32 | length);
    record.stamp.store(position ^ BEGUN, Release);

    set(
        &record.what,
        stack::tid() << 32 | extent.missing_pages << 16 | (function as u64) << 8 | u64::from(what),
    );
    set(&record.address, address);
    set(&record.size, size);

    let Registers { pc, sp, fp } = registers();
    set(&record.pc, pc);
    set(&record.sp, sp);
    set(&record.fp, fp);
    extent.copy(sp, core::ptr::from_ref(record).addr() + size_of::<Record>());

    if extent.missing_pages == 0 && !is_held_up(&shared, record) {
        record.stamp.store(position ^ WHOLE, Release);
    } else {
        await_read(&shared, record, position);
    }
    true
}

/// Whether rtop wants the hook of this record to stand still, for the sake of a watchpoint.
#[inline(always)]
fn is_held_up(shared: &Shared, record: &Record) -> bool {
    let control = shared.control();
    let what = get(&record.what) as u8;
    if what == event::OVERFLOWED || what == event::WRITTEN {
        return Damage::block(get(&record.address)) == get(&control.watched.0);
    }

    let (hold, key) = (&control.hold.0, hold_key(what, get(&record.lengths) >> 32));
    get(hold) == key && hold.compare_exchange(key, 0, Relaxed, Relaxed).is_ok()
}

/// What rtop needs to start unwinding.
struct Registers {
    pc: u64,
    sp: u64,
    fp: u64,
}

#[inline(always)]
fn registers() -> Registers {
    let (pc, sp, fp);
    // SAFETY: it only reads registers. Without `nostack`, the calling function has its whole frame
    // in place by now.
    unsafe {
        core::arch::asm!(
            "lea rax, [rip]",
            "mov rcx, rsp",
            "mov rdx, rbp",
            out("rax") pc, out("rcx") sp, out("rdx") fp,
            options(nomem, preserves_flags),
        );
    }
    Registers { pc, sp, fp }
}

/// Takes `length` bytes of the ring, unless more than `room` would then be in use. Returns their
/// position.
#[inline(always)]
fn reserve(shared: &Shared, length: u64, room: u64) -> Option<u64> {
    let control = shared.control();
    loop {
        let tail = control.tail.0.load(Acquire);
        let head = get(&control.head.0);

        if head.wrapping_sub(tail).saturating_add(length) <= room {
            let end = head.wrapping_add(length);
            let shared_head = &control.head.0;
            let swapped = shared_head.compare_exchange_weak(head, end, AcqRel, Relaxed);
            if swapped.is_ok() {
                return Some(head);
            }
        } else if get(&control.is_exact) == 0 || !await_progress(shared, tail, || false) {
            return None;
        }
    }
}

/// Waits until rtop has taken the records that there are now, for as long as it makes progress.
#[inline(never)]
pub fn await_all_read() {
    let Some(shared) = Shared::enter() else {
        return;
    };
    let head = get(&shared.control().head.0);
    loop {
        let tail = get(&shared.control().tail.0);
        if tail >= head || !await_progress(&shared, tail, || false) {
            break;
        }
    }
}

/// Stands still while rtop reads the rest of the stack. Whichever side changes the stamp first
/// decides whether that read counts.
#[inline(always)]
fn await_read(shared: &Shared, record: &Record, position: u64) {
    record.stamp.store(position ^ WAITING, Release);

    let is_read = || get(&record.stamp) != position ^ WAITING;
    while !is_read() && await_progress(shared, get(&shared.control().tail.0), is_read) {}

    let _ = record
        .stamp
        .compare_exchange(position ^ WAITING, position ^ WHOLE, AcqRel, Relaxed);
}

/// Waits until rtop has moved on from `tail`, or until `is_done`. Returns whether either came
/// about.
#[inline(always)]
fn await_progress(shared: &Shared, tail: u64, is_done: impl Fn() -> bool) -> bool {
    let control = shared.control();
    let has_progressed = || is_done() || get(&control.tail.0) != tail;
    let is_given_up = || get(&control.stalled_at.0) == tail.wrapping_add(1);

    let is_exact = get(&control.is_exact) != 0;
    let patience = if is_exact {
        EXACT_PATIENCE
    } else {
        SAMPLED_PATIENCE
    };
    for _ in 0..EXTENSIONS {
        let pulse = get(&control.pulse.0);
        if shared.spin_until(patience, || has_progressed() || is_given_up()) {
            return has_progressed();
        }
        if !is_exact || get(&control.pulse.0) == pulse {
            break;
        }
    }

    set(&control.stalled_at.0, tail.wrapping_add(1));
    false
}
