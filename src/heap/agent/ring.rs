//! Writing records for rtop. The order of the records is the order in which their room was taken.

use crate::arch::registers;
use crate::check_tables::Damage;
use crate::check_tables::mark::WANTS_PROOF;
use crate::protocol::{
    BEGUN, Control, RECORD_ALIGNMENT, RING, RING_SIZE, Record, TICK_US, WAITING, WHOLE, event,
    hold_key,
};
use crate::shared::Shared;
use crate::stack::Registers;
use crate::stack::{self, Extent};
use crate::{get, precedent, set};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// For how many ticks a hook waits for an rtop that takes nothing from the ring. After that, no
/// hook waits again until rtop has taken something.
const EXACT_PATIENCE: u64 = 300_000 / TICK_US;
const SAMPLED_PATIENCE: u64 = 20_000 / TICK_US;
/// Spinning hooks take CPU time from rtop. So exact tracking waits for up to this many times
/// `EXACT_PATIENCE`, as long as `Control::pulse` shows that rtop is not suspended.
const EXTENSIONS: u32 = 10;

/// What has come of an attempt at writing a record. Any other value is the position of a record whose
/// hook has to wait for rtop.
const WRITTEN: u64 = 1;
const REFUSED: u64 = 2;
const FULL: u64 = 3;
/// The ring is fetched so many bytes ahead, since rtop's core has its lines.
const FETCH_AHEAD: u64 = 512;

/// Writes a record of an [`event`] in the function at this position in the table. Returns whether
/// the record was written.
///
/// The steps are functions side by side, so that none adds its frame to another's.
#[inline(always)]
pub fn report(what: u8, function: usize, address: u64, size: u64) -> bool {
    loop {
        match write((function as u64) << 8 | u64::from(what), address, size) {
            WRITTEN => return true,
            REFUSED => return false,
            FULL if await_room(what) => {}
            FULL => return false,
            position => return await_read(position),
        }
    }
}

fn adds_memory(what: u8) -> bool {
    what == event::ALLOCATED || what == event::MAPPED || what == event::REMAPPED
}

/// `what` is the lowest two bytes of [`Record::what`].
#[inline(never)]
fn write(what: u64, address: u64, size: u64) -> u64 {
    // rtop may have stopped listening since the hook was entered: the real function may have taken
    // long, or may have been entered in the parent of this process.
    let Some(shared) = Shared::enter() else {
        return REFUSED;
    };
    let control = shared.control();

    // Little is kept in variables here, since each one that is spilled makes every hook deeper.
    let mut extent = Extent::NONE;
    let mut number = 0;
    if wants_stack(control, what as u8) {
        extent = Extent::above(registers().sp, &shared);
        if extent.missing_pages == 0 && get(&control.is_exact) != 0 {
            number = precedent::find(&shared, what >> 8, registers().sp, extent.readable);
        }
    }
    let copied = if number == 0 { extent.readable } else { 0 };
    let length = (size_of::<Record>() as u64 + copied).next_multiple_of(RECORD_ALIGNMENT as u64);

    // A lost free would pass for a leak, so allocations leave part of the ring to them.
    let room = if adds_memory(what as u8) || what as u8 == event::TAKEN {
        RING_SIZE / 8 * 7
    } else {
        RING_SIZE
    };
    let Some(position) = reserve(&shared, length, room as u64) else {
        return FULL;
    };

    shared.prefetch(offset_of_record(position + FETCH_AHEAD));
    let record: &Record = shared.at(offset_of_record(position));
    set(&record.lengths, copied << 32 | length);
    record.stamp.store(position ^ BEGUN, Release);

    set(
        &record.what,
        stack::tid() << 32 | extent.missing_pages << 16 | what,
    );
    set(&record.address, address);
    set(&record.size, size);
    if number == 0 {
        let Registers { pc, sp, fp } = registers();
        set(&record.pc, pc);
        set(&record.sp, sp);
        set(&record.fp, fp);
        extent.copy(sp, core::ptr::from_ref(record).addr() + size_of::<Record>());
    } else {
        set(&record.pc, 0);
        set(&record.fp, number - 1);
    }

    if extent.missing_pages != 0 || is_held_up(&shared, record, extent.readable) {
        return position;
    }
    record.stamp.store(position ^ WHOLE, Release);
    WRITTEN
}

#[inline(always)]
fn wants_stack(control: &Control, what: u8) -> bool {
    let frees = what == event::FREED || what == event::RESIZING || what == event::OVERFLOWED;
    adds_memory(what) || what == event::TAKEN || (frees && get(&control.wants_free_stacks) != 0)
}

/// The program can overwrite the shared memory, so the position is aligned once more.
#[inline(always)]
fn offset_of_record(position: u64) -> usize {
    RING + ((position as usize % RING_SIZE) & !(RECORD_ALIGNMENT - 1))
}

/// Whether rtop wants the hook of this record to stand still, for a watchpoint or a proof.
#[inline(always)]
fn is_held_up(shared: &Shared, record: &Record, depth: u64) -> bool {
    let control = shared.control();
    let what = get(&record.what) as u8;
    if what == event::OVERFLOWED || what == event::WRITTEN {
        return Damage::block(get(&record.address)) == get(&control.watched.0);
    }

    if what == event::TAKEN {
        return get(&record.address) & WANTS_PROOF != 0;
    }

    let (hold, key) = (&control.hold.0, hold_key(what, depth));
    get(hold) == key && hold.compare_exchange(key, 0, Relaxed, Relaxed).is_ok()
}

/// Takes `length` bytes of the ring, unless more than `room` would then be in use. Returns their
/// position.
#[inline(always)]
fn reserve(shared: &Shared, length: u64, room: u64) -> Option<u64> {
    let control = shared.control();
    loop {
        let tail = control.tail.0.load(Acquire);
        let head = get(&control.head.0);

        if head.wrapping_sub(tail).saturating_add(length) > room {
            return None;
        }

        let (shared_head, end) = (&control.head.0, head.wrapping_add(length));
        if shared_head
            .compare_exchange_weak(head, end, AcqRel, Relaxed)
            .is_ok()
        {
            return Some(head & !(RECORD_ALIGNMENT as u64 - 1));
        }
    }
}

/// In exact tracking, waits until rtop has made room. Otherwise the record counts as dropped.
#[inline(never)]
fn await_room(what: u8) -> bool {
    let Some(shared) = Shared::enter() else {
        return false;
    };
    let control = shared.control();
    let tail = control.tail.0.load(Acquire);
    let has_room = get(&control.head.0).wrapping_sub(tail) < RING_SIZE as u64 / 2;
    if has_room || (get(&control.is_exact) != 0 && await_progress(&shared, tail, || false)) {
        return true;
    }

    // Nothing is missed once rtop has left, and the hooks of locks keep counts of their own.
    if shared.is_rtop_listening() && what < event::HOLDING {
        let dropped = if adds_memory(what) {
            &control.dropped_allocations
        } else {
            &control.dropped_frees
        };
        dropped.0.fetch_add(1, Relaxed);
    }
    false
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

/// Stands still while rtop reads the rest of the stack, or sets a watchpoint. Whichever side changes
/// the stamp first decides whether that counts. Returns whether rtop gets the record.
#[inline(never)]
fn await_read(position: u64) -> bool {
    let Some(shared) = &Shared::enter() else {
        return false;
    };
    let record: &Record = shared.at(offset_of_record(position));
    let stamp = &record.stamp;
    if stamp
        .compare_exchange(position ^ BEGUN, position ^ WAITING, AcqRel, Relaxed)
        .is_err()
    {
        return false;
    }

    let is_read = || get(&record.stamp) != position ^ WAITING;
    while !is_read() && await_progress(shared, get(&shared.control().tail.0), is_read) {}

    let _ = stamp.compare_exchange(position ^ WAITING, position ^ WHOLE, AcqRel, Relaxed);
    true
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
