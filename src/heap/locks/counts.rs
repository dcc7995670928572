//! Reading the agent's counts of each lock.

use crate::heap::check_tables::{LOCK_BITS, LOCKS, Lock};
use crate::heap::words::Words;
use crate::model::lock::Counts;
use crate::sys::clock;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

/// A lock is reported from the time at which it is among so many with the longest holds.
const LEADERS: usize = 1024;
const MAX_REPORTED: usize = 4096;

/// The sums of a lock, with the time in the unit of the time stamp counter.
#[derive(Clone, Copy, Default)]
struct Sums {
    acquisitions: u64,
    timed: u64,
    held: u64,
}

pub struct Counter {
    words: Words,
    /// The monotonic clock and the time stamp counter at one moment. The counter's rate is measured
    /// from there.
    origin: (u64, u64),
    /// What has been reported of each lock, by its offset.
    reported: FxHashMap<usize, Sums>,
    pub has_left_out: bool,
}

impl Counter {
    pub fn new(words: Words) -> Counter {
        Counter {
            words,
            origin: clock::now_and_time_stamp(),
            reported: FxHashMap::default(),
            has_left_out: false,
        }
    }

    /// What has changed since the last call, by the key of each lock.
    pub fn take(&mut self) -> Vec<(u64, Counts)> {
        let offsets = (0..1 << LOCK_BITS).map(|index| LOCKS + index * size_of::<Lock>());
        let locks = offsets.filter(|&lock| self.words.get(lock) != 0);
        let mut locks = Vec::from_iter(locks.map(|lock| (lock, self.sums(lock))));
        locks.sort_unstable_by_key(|(_, sums)| Reverse((sums.held, sums.acquisitions)));

        let (now, stamp) = clock::now_and_time_stamp();
        let unit = (now - self.origin.0) as f64 / stamp.saturating_sub(self.origin.1).max(1) as f64;
        let nanoseconds = |stamps: u64| (stamps as f64 * unit) as u64;

        let mut changes = Vec::new();
        for (rank, (lock, sums)) in locks.into_iter().enumerate() {
            let has_room = rank < LEADERS && self.reported.len() < MAX_REPORTED;
            if !has_room && !self.reported.contains_key(&lock) {
                self.has_left_out = true;
                continue;
            }

            let before = self.reported.insert(lock, sums).unwrap_or_default();
            let longest = self
                .words
                .at(lock + offset_of!(Lock, longest))
                .swap(0, Relaxed);
            let counts = Counts {
                acquisitions: sums.acquisitions.saturating_sub(before.acquisitions),
                timed: sums.timed.saturating_sub(before.timed),
                held: nanoseconds(sums.held.saturating_sub(before.held)),
                longest: nanoseconds(longest),
            };
            if counts != Counts::default() {
                changes.push((self.words.get(lock), counts));
            }
        }
        changes
    }

    fn sums(&self, lock: usize) -> Sums {
        Sums {
            acquisitions: self.words.get(lock + offset_of!(Lock, acquisitions)),
            timed: self.words.get(lock + offset_of!(Lock, timed)),
            held: self.words.get(lock + offset_of!(Lock, held)),
        }
    }
}
