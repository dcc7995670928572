//! A hook's use of the memory that is shared with rtop, and its waits for rtop.

use crate::check_tables::{CHECKS, Checks};
use crate::protocol::{Control, OWNER_MASK};
use crate::{get, set, slot, switch};
use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

/// A guard that keeps the shared memory mapped. It is never held across a call of the program's
/// allocator, which may take any time or never return.
pub struct Shared {
    start: usize,
}

impl Shared {
    /// `None` unless rtop listens. Once it does not, the hooks pass every call straight through.
    #[inline(always)]
    pub fn enter() -> Option<Shared> {
        slot().users.fetch_add(1, SeqCst);
        let is_on = switch().is_on.load(SeqCst) != 0;
        let shared = Shared {
            start: get(&switch().shared) as usize,
        };

        // A hook can be preempted between those two loads for so long that a new rtop gives up
        // waiting for it, and abandons the old memory.
        let is_on = is_on && shared.start != 0;
        if is_on && !shared.is_rtop_listening() {
            set(&switch().is_on, 0);
            return None;
        }
        is_on.then_some(shared)
    }

    /// The same if the memory has at least this size. A hook that has waited for long may come
    /// from a run with other checks.
    #[inline(always)]
    pub fn enter_with(size: usize) -> Option<Shared> {
        Shared::enter().filter(|_| get(&switch().shared_size) >= size as u64)
    }

    /// The memory of this size, whether or not rtop listens. Only a command may ask, since nothing
    /// else unmaps it.
    #[inline(always)]
    pub fn of_command(size: usize) -> Option<Shared> {
        slot().users.fetch_add(1, SeqCst);
        let start = get(&switch().shared) as usize;
        Some(Shared { start }).filter(|_| start != 0 && get(&switch().shared_size) >= size as u64)
    }

    /// Starts to fetch the cache line at an offset, for writing.
    #[inline(always)]
    pub fn prefetch(&self, offset: usize) {
        crate::arch::prefetch(self.start + offset);
    }

    #[inline(always)]
    pub fn address_of(&self, offset: usize) -> u64 {
        (self.start + offset) as u64
    }

    /// The memory must have been entered with a size that has them.
    #[inline(always)]
    pub fn checks(&self) -> &Checks {
        self.at(CHECKS)
    }

    /// What lies at an offset in the shared memory. `T` must consist of atomics.
    #[inline(always)]
    pub fn at<T>(&self, offset: usize) -> &T {
        // SAFETY: the memory is mapped while `self` lives, and callers pass aligned offsets within
        // it.
        unsafe { &*((self.start + offset) as *const T) }
    }

    #[inline(always)]
    pub fn control(&self) -> &Control {
        self.at(0)
    }

    #[inline(always)]
    pub fn is_rtop_listening(&self) -> bool {
        get(&self.control().owner) & OWNER_MASK != 0
    }

    /// Spins until `is_done`, for about so many ticks at most, and while rtop listens. Returns
    /// whether it came true.
    ///
    /// A hook may not ask for the time, and the program can forbid even the time stamp counter. So
    /// each waiting thread counts `pause` instructions, and advances the shared `Control::clock`
    /// after a tick's worth. Threads that wait side by side advance it only once for each tick.
    #[inline(always)]
    pub fn spin_until(&self, ticks: u64, is_done: impl Fn() -> bool) -> bool {
        let clock = &self.control().clock.0;
        let end = get(clock).wrapping_add(ticks);

        loop {
            let now = get(clock);
            if now >= end || !self.is_rtop_listening() {
                return false;
            }

            for _ in 0..get(&self.control().pauses_per_tick) {
                if is_done() {
                    return true;
                }
                core::hint::spin_loop();
            }
            let _ = clock.compare_exchange(now, now + 1, Relaxed, Relaxed);
        }
    }
}

impl Drop for Shared {
    #[inline(always)]
    fn drop(&mut self) {
        slot().users.fetch_sub(1, Release);
    }
}
