//! `pthread_rwlock_t`.

use super::only;
use crate::inspect::wait::futex::{Futex, LONG_ALIGNMENT, Meaning, Owner, Structure};
use crate::inspect::wait::{Kind, PID_MAX_LIMIT};

/// The offsets of fields, and the algorithm that uses them.
pub struct Layout {
    algorithm: Algorithm,
    /// The count of readers, or the word that has it.
    readers: u64,
    reader_futex: u64,
    writer_futex: u64,
    /// The counts of waiting readers and writers. The later algorithm leaves these fields zero.
    queued_readers: u64,
    queued_writers: u64,
    /// The id of the thread that holds the lock for writing.
    writer: u64,
}

#[derive(PartialEq, Eq)]
enum Algorithm {
    /// Waiters count themselves under an inner lock.
    Queues,
    /// The lock is in a read phase or in a write phase.
    Phases,
}

/// Up to 2.24.
static WITH_QUEUES: Layout = Layout {
    algorithm: Algorithm::Queues,
    readers: 4,
    reader_futex: 8,
    writer_futex: 12,
    queued_readers: 16,
    queued_writers: 20,
    writer: 24,
};
/// From 2.25 on. A writer that waits for the readers to leave uses the readers' futex too.
static WITH_PHASES: Layout = Layout {
    algorithm: Algorithm::Phases,
    readers: 0,
    reader_futex: 8,
    writer_futex: 12,
    queued_readers: 16,
    queued_writers: 20,
    writer: 24,
};

/// The offset of the inner lock of the earlier algorithm.
const INNER_LOCK: u64 = 0;

/// Bits of `__readers`.
const WRITE_PHASE: u32 = 1;
const READERS_WAITING: u32 = 4;
/// The only bits of the two futexes of the later algorithm.
const FUTEX_STATE: u32 = 1;
const FUTEX_USED: u32 = 2;

/// `known` is the layout that the process was last seen to have.
pub fn interpret(futex: &Futex, known: &mut Option<&'static Layout>) -> Option<Meaning> {
    let fitting = [&WITH_QUEUES, &WITH_PHASES]
        .into_iter()
        .filter(|layout| layout.fits(futex) == Some(true));
    *known = only(fitting).or(*known);

    let layout = (*known)?;
    let lock = layout.lock_of(futex)?;
    let readers = lock.word(layout.readers)?;
    let is_read = match layout.algorithm {
        Algorithm::Queues => readers > 0,
        Algorithm::Phases => readers & WRITE_PHASE == 0,
    };

    let owner = if is_read {
        Owner::Readers
    } else {
        Owner::At(lock.field(layout.writer))
    };
    Some(Meaning::at(Kind::Rwlock, lock.start).with_owner(owner))
}

impl Layout {
    /// The lock is aligned to 8 bytes, so the futex's alignment and its value tell which field it
    /// is.
    fn lock_of<'a>(&self, futex: &'a Futex) -> Option<Structure<'a>> {
        let is_aligned = futex.address.is_multiple_of(LONG_ALIGNMENT);
        let offset = match self.algorithm {
            // This may as well be the inner lock, which is the first field. A waiter there is not
            // counted.
            Algorithm::Queues
                if is_aligned && super::is_low_level_lock(futex) && !self.is_queued(futex)? =>
            {
                return None;
            }
            // Neither futex can have this value, so the thread waits on `__readers` itself.
            Algorithm::Phases if futex.value & !FUTEX_STATE != FUTEX_USED => {
                if !is_aligned || futex.value & READERS_WAITING == 0 {
                    return None;
                }
                self.readers
            }
            _ if is_aligned => self.reader_futex,
            _ => self.writer_futex,
        };
        Some(futex.within(offset))
    }

    /// Whether the count that goes with the futex has a waiter in it. Both counts lie equally far
    /// from their futexes.
    fn is_queued(&self, futex: &Futex) -> Option<bool> {
        let count = futex.within(self.reader_futex).word(self.queued_readers)?;
        Some((1..PID_MAX_LIMIT).contains(&count))
    }

    /// `None` if the fields cannot be found or read.
    fn fits(&self, futex: &Futex) -> Option<bool> {
        let lock = self.lock_of(futex)?;
        Some(match self.algorithm {
            Algorithm::Queues => {
                self.is_queued(futex)?
                    && lock.word(INNER_LOCK)? <= super::mutex::CONTENDED
                    && self.is_held(lock)?
            }
            Algorithm::Phases => {
                let has_no_counts = lock.word(self.queued_readers) == Some(0)
                    && lock.word(self.queued_writers) == Some(0);
                has_no_counts && futex.operation == libc::FUTEX_WAIT_BITSET
            }
        })
    }

    /// Whether it has readers or a writer, and not both.
    fn is_held(&self, lock: Structure) -> Option<bool> {
        let has_readers = lock.word(self.readers)? != 0;
        let has_writer = lock.word(self.writer)? != 0;
        Some(has_readers != has_writer)
    }
}
