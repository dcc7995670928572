//! Our end of the memory that is shared with the agent. The target can write anything there, so
//! nothing in it is trusted.

use super::check_tables::{CHECKS, Checks, LOW_BITS};
use super::hookable::{FUNCTIONS, Family};
use super::protocol::{
    self, BEGUN, Control, MAX_STACK, PAGE, RECORD_ALIGNMENT, RING, RING_SIZE, Record, WAITING,
    WHOLE,
};
use super::words::Words;
use super::{Options, mappings_or_none};
use crate::arch::Registers;
use crate::sys::Tid;
use crate::sys::shared::{LivenessFutex, Shared};
use crate::target::Process;
use crate::unwind::Memory;
use std::io;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

/// The agent is told of new room after this many bytes.
const PUBLISH_EVERY: u64 = 256 << 10;
/// The records are in another core's cache, so they are fetched this many bytes ahead.
const FETCH_AHEAD: u64 = 2048;
const CACHE_LINE: u64 = 64;

/// What a hook has reported in one record. As [`Memory`], it is the calling thread's stack.
pub struct HookCall<'a> {
    /// One of the [`protocol::event`]s.
    pub event: u8,
    /// A position in [`FUNCTIONS`].
    pub function: usize,
    /// The thread's id in the target's pid namespace.
    pub tid: Tid,
    pub address: u64,
    pub size: u64,
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// The stack as far as the hook has copied it.
    copied: &'a [AtomicU64],
    /// What we have read of the rest while the hook waited.
    rest: &'a [u8],
    /// The record, if its hook stands still until we have dealt with it.
    held: Option<&'a RecordView<'a>>,
}

impl HookCall<'_> {
    /// The family of the function whose hook was called.
    pub fn family(&self) -> Family {
        let row = FUNCTIONS.get(self.function);
        row.map_or(Family::Malloc, |row| row.family)
    }

    /// Whether the hook is still standing for a watchpoint or a proof.
    pub fn is_held(&self) -> bool {
        self.held.is_some_and(|record| record.state() == WAITING)
    }

    pub fn registers(&self) -> Registers {
        Registers::at(self.pc, self.sp).with_fp(Some(self.fp))
    }

    pub fn stack_size(&self) -> u64 {
        (size_of_val(self.copied) + self.rest.len()) as u64
    }
}

impl Memory for HookCall<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.sp)?;
        if !offset.is_multiple_of(8) {
            return None;
        }

        let index = (offset / 8) as usize;
        if let Some(word) = self.copied.get(index) {
            return Some(word.load(Relaxed));
        }
        let (rest, _) = self.rest.as_chunks();
        Some(u64::from_ne_bytes(*rest.get(index - self.copied.len())?))
    }
}

/// A number of calls to the allocator.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Calls {
    pub allocations: u64,
    pub frees: u64,
}

impl Calls {
    pub fn is_zero(self) -> bool {
        self == Calls::default()
    }
}

/// What [`Channel::take`] does about a record that a hook is still writing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unfinished {
    /// It stops there, and the next call goes on from there.
    Stop,
    /// It skips the record, since there will be no next call.
    Skip,
}

/// The settings for new shared memory that take long to find out. The borrowed thread waits only
/// briefly for us to fill that memory, so these are gathered before the thread is borrowed.
pub struct Survey {
    pauses_per_tick: u64,
    guards: Vec<u64>,
}

impl Survey {
    pub fn of(process: &Process) -> Survey {
        Survey {
            pauses_per_tick: pauses_per_tick(),
            guards: guards_of(process),
        }
    }
}

/// The reader of the ring. The hooks write records only as long as it listens.
pub struct Channel {
    process: Arc<Process>,
    shared: Arc<Shared>,
    /// This tells the hooks that we listen.
    presence: Option<LivenessFutex>,
    /// The position of the next record.
    tail: u64,
    /// The rest of the current record's stack.
    rest: Vec<u8>,
    /// When a hook last wanted us to read its stack.
    pub last_request: Option<Instant>,
}

impl Channel {
    /// Writes our settings into new shared memory, for the command with this ticket, and starts to
    /// listen.
    pub fn new(
        process: &Arc<Process>,
        shared: Shared,
        options: Options,
        survey: &Survey,
        ticket: u64,
    ) -> io::Result<Channel> {
        let shared = Arc::new(shared);
        let presence = LivenessFutex::new(
            Arc::clone(&shared),
            offset_of!(Control, owner),
            offset_of!(Control, pulse),
        )?;
        let channel = Channel {
            process: Arc::clone(process),
            shared,
            presence: Some(presence),
            tail: 0,
            rest: Vec::new(),
            last_request: None,
        };

        channel.fill_draws(options.interval);
        let settings = [
            (offset_of!(Control, is_exact), options.is_exact().into()),
            (offset_of!(Control, wants_free_stacks), options.check.into()),
            (offset_of!(Control, ticket), ticket),
            (offset_of!(Control, seed), fastrand::u64(..)),
            (offset_of!(Control, pauses_per_tick), survey.pauses_per_tick),
        ];
        for (offset, value) in settings {
            channel.word(offset).store(value, Release);
        }
        if options.shared_size() > CHECKS {
            let first_life = fastrand::u64(1..LOW_BITS / 2);
            channel
                .word(CHECKS + offset_of!(Checks, lives))
                .store(first_life, Release);
        }
        channel.mark_guards(&survey.guards);
        Ok(channel)
    }

    /// The distances between samples are evenly spaced quantiles of the exponential distribution.
    /// That distribution has no memory, so every byte has the same chance.
    fn fill_draws(&self, interval: u64) {
        for index in 0..protocol::DRAW_COUNT {
            let quantile = (index as f64 + 0.5) / protocol::DRAW_COUNT as f64;
            let distance = (-quantile.ln() * interval as f64) as u64;
            let draw = self.word(protocol::DRAWS + 8 * index);
            draw.store(distance, Relaxed);
        }
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.shared.words()[offset / 8]
    }

    /// Tells the hooks of the unreadable pages that the process has by now. The hooks of `mmap`,
    /// `mprotect` and `madvise` note those that it makes later.
    pub fn note_guards(&self) {
        self.mark_guards(&guards_of(&self.process));
    }

    fn mark_guards(&self, guards: &[u64]) {
        for &start in guards {
            let (offset, bit) = protocol::guard_bit(start);
            self.word(offset).fetch_or(bit, Release);
        }
    }

    /// Allocates the pages now, so that they are charged to our cgroup and not to the target's.
    pub fn allocate_memory(&self) {
        self.shared.allocate();
    }

    pub fn words(&self) -> Words {
        Words(Arc::clone(&self.shared))
    }

    /// The position up to which the records have been taken.
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// Spins until there is a record to take, for at most `patience`. Returns whether there is one.
    pub fn spin_for_record(&self, patience: Duration) -> bool {
        let start = Instant::now();
        let record = RecordView::at(&self.shared, self.tail);

        while !matches!(record.state(), WHOLE | WAITING) {
            if start.elapsed() > patience {
                return false;
            }
            std::hint::spin_loop();
        }
        true
    }

    /// From now on the hooks pass every call straight through.
    pub fn stop_listening(&mut self) {
        self.presence = None;
    }

    /// Shows a process that waits for us, at its start or its exit, that we are at work.
    pub fn beat(&self) {
        let heartbeat = self.word(offset_of!(Control, heartbeat));
        heartbeat.fetch_add(1, Relaxed);
    }

    /// The calls for which the ring had no room, so far.
    pub fn dropped(&self) -> Calls {
        let count = |offset| self.word(offset).load(Relaxed);
        Calls {
            allocations: count(offset_of!(Control, dropped_allocations)),
            frees: count(offset_of!(Control, dropped_frees)),
        }
    }

    /// Hands over the records before the position `end`, and returns how many bytes that was.
    pub fn take(
        &mut self,
        end: u64,
        unfinished: Unfinished,
        mut handle: impl FnMut(&HookCall),
    ) -> u64 {
        let start = self.tail;
        let end = start + end.saturating_sub(start).min(RING_SIZE as u64);
        let mut published = start;
        let mut fetched = start;

        while self.tail < end {
            fetched = fetched.max(self.tail);
            while fetched < end.min(self.tail + FETCH_AHEAD) {
                self.shared.prefetch(ring_offset(fetched));
                fetched += CACHE_LINE;
            }

            let Some(length) = self.take_one(unfinished, &mut handle) else {
                break;
            };
            self.tail += length as u64;

            if self.tail - published >= PUBLISH_EVERY {
                self.publish_tail();
                published = self.tail;
            }
        }

        self.publish_tail();
        self.tail - start
    }

    /// Hands over the record at the tail. Returns how far to move on, or `None` to stop here.
    #[inline]
    fn take_one(
        &mut self,
        unfinished: Unfinished,
        handle: &mut impl FnMut(&HookCall),
    ) -> Option<usize> {
        let record = RecordView::at(&self.shared, self.tail);
        let state = record.state();
        let lengths = match (state, record.lengths()) {
            (WHOLE | WAITING, Some(lengths)) => lengths,
            _ if unfinished == Unfinished::Stop => return None,
            (BEGUN, Some(lengths)) => return Some(lengths.record),
            // Without a length, the next record is found by its stamp.
            _ => return Some(RECORD_ALIGNMENT),
        };

        let what = record.field(offset_of!(Record, what));
        let sp = record.field(offset_of!(Record, sp));
        let missing = usize::from((what >> 16) as u16) * PAGE;
        if missing > 0 || (state == WAITING && what as u8 == protocol::event::TAKEN) {
            self.last_request = Some(Instant::now());
        }

        let mut rest_length = 0;
        let is_held = state == WAITING && missing == 0;
        if state == WAITING && !is_held {
            self.rest.resize(missing.min(MAX_STACK), 0);
            let rest_address = sp.wrapping_add(lengths.stack as u64);
            let length = self.process.read(rest_address, &mut self.rest);

            // If the hook has gone on already, its stack may have changed under the read.
            if record.release_hook() {
                rest_length = length;
            }
        }

        handle(&HookCall {
            event: what as u8,
            function: usize::from((what >> 8) as u8),
            tid: (what >> 32) as Tid,
            address: record.field(offset_of!(Record, address)),
            size: record.field(offset_of!(Record, size)),
            pc: record.field(offset_of!(Record, pc)),
            sp,
            fp: record.field(offset_of!(Record, fp)),
            copied: &record.words[size_of::<Record>() / 8..][..lengths.stack / 8],
            rest: &self.rest[..rest_length],
            held: is_held.then_some(&record),
        });
        if is_held {
            record.release_hook();
        }
        Some(lengths.record)
    }

    /// Gives the hooks the room of the records that we have taken.
    fn publish_tail(&self) {
        let tail = self.word(offset_of!(Control, tail));
        tail.store(self.tail, Release);
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.stop_listening();
        self.shared.release();
    }
}

/// A place in the ring at which there may be a [`Record`].
struct RecordView<'a> {
    position: u64,
    /// From there to the end of the shared memory.
    words: &'a [AtomicU64],
}

/// In bytes.
struct Lengths {
    stack: usize,
    record: usize,
}

impl RecordView<'_> {
    #[inline]
    fn at(shared: &Shared, position: u64) -> RecordView<'_> {
        RecordView {
            position,
            words: &shared.words()[ring_offset(position) / 8..],
        }
    }

    #[inline]
    fn stamp(&self) -> &AtomicU64 {
        &self.words[offset_of!(Record, stamp) / 8]
    }

    /// [`BEGUN`], [`WHOLE`] or [`WAITING`], or anything else if no hook has stamped it yet.
    #[inline]
    fn state(&self) -> u64 {
        self.stamp().load(Acquire) ^ self.position
    }

    #[inline]
    fn field(&self, offset: usize) -> u64 {
        self.words[offset / 8].load(Relaxed)
    }

    /// `None` if no hook can have written them.
    #[inline]
    fn lengths(&self) -> Option<Lengths> {
        const HEADER: usize = size_of::<Record>();

        let packed = self.field(offset_of!(Record, lengths));
        let stack = (packed >> 32) as usize;
        let record = packed as u32 as usize;
        let is_sane = record.is_multiple_of(RECORD_ALIGNMENT)
            && (HEADER + stack..=HEADER + MAX_STACK).contains(&record);
        is_sane.then_some(Lengths { stack, record })
    }

    /// Lets the hook that waits for us go on. Returns whether it was still waiting.
    fn release_hook(&self) -> bool {
        let waiting = self.position ^ WAITING;
        let whole = self.position ^ WHOLE;
        self.stamp()
            .compare_exchange(waiting, whole, AcqRel, Relaxed)
            .is_ok()
    }
}

/// The offset in the shared memory of a position in the ring.
#[inline]
fn ring_offset(position: u64) -> usize {
    RING + position as usize % RING_SIZE
}

/// Where the unreadable mappings start.
fn guards_of(process: &Process) -> Vec<u64> {
    mappings_or_none(process, "find its guard pages")
        .iter()
        .filter(|mapping| !mapping.readable)
        .map(|mapping| mapping.range.start)
        .collect()
}

/// A hook may neither sleep nor ask for the time, so it counts `pause` instructions. Their length
/// differs tenfold between CPUs, so it is measured here.
fn pauses_per_tick() -> u64 {
    const PAUSES: u64 = 200;
    const TRIALS: usize = 5;

    let trial = |_| {
        let start = Instant::now();
        for _ in 0..PAUSES {
            std::hint::spin_loop();
        }
        start.elapsed().as_nanos() as u64
    };
    let nanoseconds = (0..TRIALS).map(trial).min().unwrap_or(0);
    (PAUSES * protocol::TICK_US * 1000 / nanoseconds.max(PAUSES)).max(1)
}
