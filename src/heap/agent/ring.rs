//! Writing records for rtop. The order of the records is the order in which their room was taken.

use crate::protocol::{BEGUN, RING, RING_SIZE, Record, WHOLE, event};
use crate::stack::{self, Extent};
use crate::{at, control, get, is_heard, kernel, set};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// How long exact tracking waits for an rtop that takes nothing from the ring. It does not wait again until it has.
const PATIENCE_MS: u64 = 300;

/// Returns whether the record was written.
#[inline(never)]
pub fn report(what: u8, function: usize, address: u64, size: u64) -> bool {
    // The real function may have taken long, or may have been entered in the parent of this process.
    if !is_heard() {
        return false;
    }
    let (pc, sp, fp): (u64, u64, u64);
    // SAFETY: it only reads registers. The frames above `sp` stay as they are until this function returns.
    unsafe {
        core::arch::asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp", out("rax") pc, out("rcx") sp,
            out("rdx") fp, options(nomem, preserves_flags));
    }
    let adds = what == event::ALLOCATED || what == event::MAPPED || what == event::REMAPPED;
    let frees = what == event::FREED || what == event::RESIZING;
    let tid = stack::tid();
    let extent =
        if adds || (frees && get(&control().wants_free_stacks) != 0) { Extent::above(sp, tid) } else { Extent::NONE };
    let length = (size_of::<Record>() as u64 + extent.length).next_multiple_of(64);
    // A lost free would pass for a leak, so allocations leave part of the ring to them.
    let Some(position) = reserve(length, if adds { RING_SIZE / 8 * 7 } else { RING_SIZE } as u64) else {
        if adds { &control().dropped_allocations } else { &control().dropped_frees }.0.fetch_add(1, Relaxed);
        return false;
    };
    let record: &Record = at(RING + ((position as usize % RING_SIZE) & !63));
    set(&record.lengths, length);
    record.stamp.store(position ^ BEGUN, Release);
    let copied = extent.copy(sp, tid, core::ptr::from_ref(record).addr() + size_of::<Record>());
    set(&record.lengths, copied << 32 | length);
    set(&record.what, tid << 32 | (function as u64) << 8 | u64::from(what));
    set(&record.address, address);
    set(&record.size, size);
    set(&record.pc, pc);
    set(&record.sp, sp);
    set(&record.fp, fp);
    record.stamp.store(position ^ WHOLE, Release);
    true
}

#[inline(always)]
fn reserve(length: u64, room: u64) -> Option<u64> {
    let control = control();
    loop {
        let (tail, head) = (control.tail.0.load(Acquire), get(&control.head.0));
        if head.wrapping_sub(tail).saturating_add(length) <= room {
            if control.head.0.compare_exchange_weak(head, head.wrapping_add(length), AcqRel, Relaxed).is_ok() {
                return Some(head);
            }
        } else if !awaits_room(tail) {
            return None;
        }
    }
}

#[cold]
fn awaits_room(tail: u64) -> bool {
    let control = control();
    let is_given_up = || get(&control.stalled_at.0) == tail.wrapping_add(1) || !is_heard();
    if get(&control.is_exact) != 0 && !kernel::wait(PATIENCE_MS, || get(&control.tail.0) != tail || is_given_up()) {
        set(&control.stalled_at.0, tail.wrapping_add(1));
    }
    get(&control.tail.0) != tail
}
