//! The handlers of pthread's locks. They keep what each thread holds, count and time the holds, and
//! tell rtop of each order of locks that is new.

use crate::call::{Arguments, Outcome, PASS_ON, call, done, report};
use crate::check_tables::mark::{DOUBTFUL, FOR_READING, INHERITED, RWLOCK, WANTS_PROOF};
use crate::check_tables::{
    CHECKS, Checks, HANDOVER_BITS, HANDOVERS, Hold, LOCK_BITS, LOCKS, LOCKS_END, LOW_BITS, Lock,
    MAX_HOLDS, ORDER_BITS, ORDERS, Order, THREAD_BITS, THREADS, Thread, position,
};
use crate::hookable::traits;
use crate::protocol::{Function, SPREAD, event};
use crate::pthread::{self, is_nested, life_of};
use crate::shared::Shared;
use crate::{get, set, stack, switch, thread_pointer};
use core::mem::offset_of;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// How many places of a table are tried for a key.
const PROBES: usize = 16;
/// So many times in a run a hook waits while rtop looks at its inherited holds.
const MAX_PROOFS: u64 = 200;

#[inline(never)]
pub extern "C" fn take(function: &Function, arguments: &Arguments) -> Outcome {
    let result = call(function, arguments);
    if pthread::is_taken(result) {
        let mut lock = marked(function, arguments[0]);
        if function.has(traits::READS) {
            lock |= FOR_READING;
        }
        let order = add_hold(lock, now(), !function.has(traits::GIVES_UP));
        if order != 0 {
            return tell_order(function, order, done(result));
        }
    }
    done(result)
}

#[inline(never)]
pub extern "C" fn release(function: &Function, address: u64) -> Outcome {
    let lock = marked(function, address);
    if !is_nested(lock) && remove_hold(lock) == 0 {
        return tell_release(function, lock, false);
    }
    PASS_ON
}

/// A thread can be cancelled in this call, which unwinds its stack, so no frame of ours may be left
/// there. The mutex counts as taken again at once, and that hold is not timed.
#[inline(never)]
pub extern "C" fn lend(function: &Function, mutex: u64) -> Outcome {
    if is_nested(mutex) {
        return PASS_ON;
    }
    match remove_hold(mutex) {
        0 => tell_release(function, mutex, true),
        lock => take_back(function, lock),
    }
}

#[inline(always)]
fn take_back(function: &Function, mutex: u64) -> Outcome {
    match add_hold(mutex, 0, true) {
        0 => PASS_ON,
        order => tell_order(function, order, PASS_ON),
    }
}

#[inline(never)]
pub extern "C" fn prctl(option: u64, value: u64) -> Outcome {
    const PR_SET_SECCOMP: u32 = 22;
    const PR_SET_TSC: u32 = 26;
    const SECCOMP_MODE_STRICT: u64 = 1;

    let option = option as u32;
    if option == PR_SET_TSC || (option == PR_SET_SECCOMP && value == SECCOMP_MODE_STRICT) {
        set(&switch().has_clock, 0);
    }
    PASS_ON
}

#[inline(always)]
fn marked(function: &Function, address: u64) -> u64 {
    if function.has(traits::RWLOCK) {
        address | RWLOCK
    } else {
        address
    }
}

#[inline(always)]
fn now() -> u64 {
    if get(&switch().has_clock) == 0 {
        return 0;
    }
    crate::arch::clock()
}

/// The entry with this key in a table whose entries start with their keys. It is made if need be.
#[inline(always)]
fn entry<T>(shared: &Shared, (table, bits): (usize, u32), key: u64) -> Option<&T> {
    let first = position(key, bits);
    (first..first + PROBES).find_map(|index| {
        let offset = table + (index & ((1 << bits) - 1)) * size_of::<T>();
        let place: &AtomicU64 = shared.at(offset);
        if get(place) == 0 {
            let _ = place.compare_exchange(0, key, Relaxed, Relaxed);
        }
        (get(place) == key).then(|| shared.at(offset))
    })
}

#[inline(always)]
fn own_thread(shared: &Shared) -> Option<&Thread> {
    let thread: &Thread = entry(shared, (THREADS, THREAD_BITS), thread_pointer())?;
    if get(&thread.tid) != stack::tid() {
        set(&thread.tid, stack::tid());
        set(&thread.count, 0);
    }
    Some(thread)
}

#[inline(always)]
fn counts_of(shared: &Shared, lock: u64) -> Option<&Lock> {
    entry(shared, (LOCKS, LOCK_BITS), lock & (LOW_BITS | RWLOCK))
}

#[inline(always)]
fn handovers_of(shared: &Shared, lock: u64) -> &AtomicU64 {
    shared.at(HANDOVERS + 8 * position(lock & LOW_BITS, HANDOVER_BITS))
}

/// The lock itself guards its counts, unless it is held for reading.
#[inline(always)]
fn add_to(count: &AtomicU64, amount: u64, lock: u64) {
    if lock & FOR_READING == 0 {
        set(count, get(count).wrapping_add(amount));
    } else {
        count.fetch_add(amount, Relaxed);
    }
}

impl Thread {
    #[inline(always)]
    fn held(&self) -> impl DoubleEndedIterator<Item = &Hold> + ExactSizeIterator {
        self.holds.iter().take(get(&self.count) as usize)
    }

    #[inline(always)]
    fn find(&self, lock: u64) -> Option<&Hold> {
        let mut latest_first = self.held().rev();
        latest_first.find(|hold| (get(&hold.lock) ^ lock) & LOW_BITS == 0)
    }

    /// The last hold takes the place of the one that is removed.
    #[inline(always)]
    fn remove(&self, hold: &Hold) {
        if let Some(last) = self.held().next_back() {
            set(&hold.lock, get(&last.lock));
            set(&hold.life, get(&last.life));
            set(&hold.since, get(&last.since));
            set(&hold.handovers, get(&last.handovers));
            set(&self.count, get(&self.count) - 1);
        }
    }
}

impl Hold {
    #[inline(always)]
    fn is_doubtful(&self, shared: &Shared) -> bool {
        get(handovers_of(shared, get(&self.lock))) != get(&self.handovers)
    }

    /// The lock as rtop is told of it.
    #[inline(always)]
    fn told(&self, shared: &Shared) -> u64 {
        let doubt = if self.is_doubtful(shared) {
            DOUBTFUL
        } else {
            0
        };
        get(&self.lock) | doubt
    }
}

/// Notes that the thread holds a lock. Returns the hash of the order in which it has taken its
/// locks if rtop should be told of that, and otherwise 0.
#[inline(never)]
extern "C" fn add_hold(lock: u64, since: u64, may_wait: bool) -> u64 {
    let Some(shared) = Shared::enter_with(LOCKS_END) else {
        return 0;
    };
    match counts_of(&shared, lock) {
        Some(counts) => add_to(&counts.acquisitions, 1, lock),
        None => _ = shared.checks().uncounted.0.fetch_add(1, Relaxed),
    }
    if is_nested(lock) {
        return 0;
    }

    let Some(thread) = own_thread(&shared) else {
        shared.checks().unordered.0.fetch_add(1, Relaxed);
        return 0;
    };
    let life = life_of(lock, &shared.checks().lives.0);
    let mut is_held_already = false;
    if let Some(earlier) = thread.find(lock) {
        // Only a reader can hold a lock twice. Any other hold was ended by another thread.
        is_held_already = get(&earlier.lock) == lock && lock & FOR_READING != 0;
        if !is_held_already {
            thread.remove(earlier);
        }
    }
    if get(&thread.count) as usize >= MAX_HOLDS
        && let Some(doubtful) = thread.held().find(|hold| hold.is_doubtful(&shared))
    {
        thread.remove(doubtful);
    }

    let count = get(&thread.count);
    let Some(hold) = thread.holds.get(count as usize) else {
        shared.checks().unordered.0.fetch_add(1, Relaxed);
        return 0;
    };
    set(&hold.lock, lock);
    set(&hold.life, life);
    set(&hold.since, since);
    set(&hold.handovers, get(handovers_of(&shared, lock)));
    set(&thread.count, count + 1);
    if count == 0 || is_held_already || !may_wait {
        return 0;
    }
    let has_lifeless = &shared.checks().has_lifeless;
    if get(has_lifeless) == 0 && thread.held().any(|hold| get(&hold.life) == 0) {
        set(has_lifeless, 1);
    }
    if life == 0 {
        return 0;
    }

    let hash = thread.held().fold(0, |hash, hold| {
        mixed(mixed(hash, hold.told(&shared)), get(&hold.life))
    });
    if is_told(&shared, hash) { 0 } else { hash }
}

/// It is never 0.
#[inline(always)]
fn mixed(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(23) ^ word).wrapping_mul(SPREAD).max(1)
}

#[inline(always)]
fn order_of(shared: &Shared, hash: u64) -> &Order {
    shared.at(ORDERS + position(hash, ORDER_BITS) * size_of::<Order>())
}

/// Whether rtop has been told of this for the calling thread, or for as many others as it needs.
#[inline(always)]
fn is_told(shared: &Shared, hash: u64) -> bool {
    let order = order_of(shared, hash);
    let tids = || order.tids.iter().map(get);
    get(&order.hash) == hash
        && (tids().any(|tid| tid == stack::tid()) || tids().all(|tid| tid != 0))
}

#[inline(never)]
extern "C" fn note_told(hash: u64) {
    let Some(shared) = Shared::enter_with(LOCKS_END) else {
        return;
    };
    let order = order_of(&shared, hash);
    if get(&order.hash) != hash {
        order.tids.iter().for_each(|tid| set(tid, 0));
        set(&order.hash, hash);
    }
    if let Some(free) = order.tids.iter().find(|tid| get(tid) == 0) {
        set(free, stack::tid());
    }
}

/// Adds 1 to the count at this offset in the [`Checks`].
#[inline(never)]
extern "C" fn count_loss(field: usize) {
    if let Some(shared) = Shared::enter_with(LOCKS_END) {
        shared.at::<AtomicU64>(CHECKS + field).fetch_add(1, Relaxed);
    }
}

/// The address and the size of a record.
#[repr(C)]
struct Told(u64, u64);

/// The record of one of the thread's holds, or zeros. That of the latest has the number of the others.
#[inline(never)]
extern "C" fn record_of_hold(index: usize) -> Told {
    let Some(shared) = Shared::enter_with(LOCKS_END) else {
        return Told(0, 0);
    };
    let thread = own_thread(&shared);
    let Some((thread, hold)) = thread.and_then(|it| Some((it, it.held().nth(index)?))) else {
        return Told(0, 0);
    };
    if index + 1 < get(&thread.count) as usize {
        return Told(hold.told(&shared), get(&hold.life));
    }

    let has_inherited = thread
        .held()
        .take(index)
        .any(|it| get(&it.lock) & INHERITED != 0);
    let wants_proof = has_inherited && shared.checks().proofs.0.fetch_add(1, Relaxed) < MAX_PROOFS;
    let mark = if wants_proof { WANTS_PROOF } else { 0 };
    Told(
        hold.told(&shared) | mark,
        (index as u64) << 48 | get(&hold.life),
    )
}

/// Reports all that the thread holds. The latest lock comes last, with the stack. It passes the outcome
/// on, so that its caller can leave the stack first.
#[inline(never)]
extern "C" fn tell_order(function: &Function, hash: u64, outcome: Outcome) -> Outcome {
    for index in 0..MAX_HOLDS {
        let Told(lock, size) = record_of_hold(index);
        let event = if size > LOW_BITS {
            event::TAKEN
        } else {
            event::HOLDING
        };
        if lock == 0 || !report(event, function, lock, size) {
            count_loss(offset_of!(Checks, unordered));
            break;
        }
        if size > LOW_BITS {
            note_told(hash);
            break;
        }
    }
    outcome
}

/// Returns the lock with the marks of its hold, or 0 if the thread was not seen to take it.
#[inline(never)]
extern "C" fn remove_hold(lock: u64) -> u64 {
    let Some(shared) = Shared::enter_with(LOCKS_END) else {
        return lock;
    };
    let Some(thread) = own_thread(&shared) else {
        return lock;
    };
    let Some(hold) = thread.find(lock) else {
        return 0;
    };

    let (lock, since) = (get(&hold.lock), get(&hold.since));
    thread.remove(hold);
    let end = now();
    if since != 0
        && end != 0
        && let Some(counts) = counts_of(&shared, lock)
    {
        let length = end.saturating_sub(since);
        add_to(&counts.timed, 1, lock);
        add_to(&counts.held, length, lock);
        if length > get(&counts.longest) {
            counts.longest.fetch_max(length, Relaxed);
        }
    }
    lock
}

/// The thread has held the lock since before the attach, or another thread has taken it. In the first
/// case the lock was an outer one to all that this thread has done. In the second, the other thread's
/// hold is over.
#[inline(never)]
extern "C" fn tell_release(function: &Function, lock: u64, is_lent: bool) -> Outcome {
    let hash = note_handover(lock);
    if hash != 0 && report(event::RELEASING, function, lock, 0) {
        note_told(hash);
    } else if hash != 0 {
        count_loss(offset_of!(Checks, lost_releases));
    }

    if is_lent {
        take_back(function, lock | INHERITED)
    } else {
        PASS_ON
    }
}

/// Returns a hash of the release if rtop should be told of it, and otherwise 0.
#[inline(never)]
extern "C" fn note_handover(lock: u64) -> u64 {
    let Some(shared) = Shared::enter_with(LOCKS_END) else {
        return 0;
    };
    handovers_of(&shared, lock).fetch_add(1, Relaxed);

    let hash = mixed(mixed(0, stack::tid()), lock);
    if is_told(&shared, hash) { 0 } else { hash }
}
