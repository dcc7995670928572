//! Our end of the memory that is shared with the agent. Nothing in it is trusted.

use super::Options;
use super::protocol::{self, BEGUN, Control, PAGE, RING, RING_SIZE, Record, WAITING, WHOLE};
use crate::arch::Registers;
use crate::sys::Tid;
use crate::sys::shared::{Presence, Shared};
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

pub struct Entry<'a> {
    pub event: u8,
    pub function: usize,
    /// As the target's pid namespace has it.
    pub tid: Tid,
    pub address: u64,
    pub size: u64,
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// The stack as far as the hook has copied it, and what we have read of the rest while the hook waited.
    copied: &'a [AtomicU64],
    rest: &'a [u8],
}

impl Entry<'_> {
    pub fn registers(&self) -> Registers {
        Registers::at(self.pc, self.sp).with_fp(Some(self.fp))
    }

    pub fn stack_size(&self) -> u64 {
        (size_of_val(self.copied) + self.rest.len()) as u64
    }
}

impl Memory for Entry<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.sp).filter(|offset| offset % 8 == 0)?;
        let index = (offset / 8) as usize;

        match self.copied.get(index) {
            Some(word) => Some(word.load(Relaxed)),
            None => self.rest.as_chunks().0.get(index - self.copied.len()).copied().map(u64::from_ne_bytes),
        }
    }
}

/// The ring's head, for a thread that does not take from it.
pub struct Head(Arc<Shared>);

impl Head {
    pub fn get(&self) -> u64 {
        self.0.words()[offset_of!(Control, head) / 8].load(Acquire)
    }
}

pub struct Channel {
    process: Arc<Process>,
    shared: Arc<Shared>,
    presence: Option<Presence>,
    tail: u64,
    /// The rest of the current record's stack.
    rest: Vec<u8>,
    /// When a hook last wanted us to read its stack.
    pub last_request: Option<Instant>,
}

/// What goes into new memory and takes long to find out. The borrowed thread waits only briefly for us to fill that
/// memory, so this is gathered before it is borrowed.
pub struct Survey {
    pauses_per_tick: u64,
    guards: Vec<u64>,
}

impl Survey {
    pub fn of(process: &Process) -> Survey {
        Survey { pauses_per_tick: pauses_per_tick(), guards: guards_of(process) }
    }
}

/// Where the unreadable mappings start.
fn guards_of(process: &Process) -> Vec<u64> {
    let mappings = process.mappings().unwrap_or_default();
    mappings.iter().filter(|mapping| !mapping.readable).map(|mapping| mapping.range.start).collect()
}

impl Channel {
    /// Fills new memory, for the command with this ticket.
    pub fn new(
        process: &Arc<Process>,
        shared: Shared,
        options: Options,
        survey: &Survey,
        ticket: u64,
    ) -> io::Result<Channel> {
        let shared = Arc::new(shared);
        let presence =
            Some(Presence::new(Arc::clone(&shared), offset_of!(Control, owner), offset_of!(Control, pulse))?);
        let process = Arc::clone(process);
        let channel = Channel { process, shared, presence, tail: 0, rest: Vec::new(), last_request: None };

        // Evenly spaced quantiles of the exponential distribution, by which sampling has no memory.
        for (index, draw) in channel.shared.words()[protocol::DRAWS / 8..][..protocol::DRAW_COUNT].iter().enumerate() {
            let quantile = (index as f64 + 0.5) / protocol::DRAW_COUNT as f64;
            draw.store((-quantile.ln() * options.interval as f64) as u64, Relaxed);
        }

        let settings = [
            (offset_of!(Control, is_exact), options.is_exact().into()),
            (offset_of!(Control, wants_free_stacks), options.check.into()),
            (offset_of!(Control, ticket), ticket),
            (offset_of!(Control, seed), fastrand::u64(..)),
            (offset_of!(Control, pauses_per_tick), survey.pauses_per_tick),
        ];
        for (offset, value) in settings {
            channel.control(offset).store(value, Release);
        }
        channel.mark_guards(&survey.guards);
        Ok(channel)
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        &self.shared.words()[offset / 8]
    }

    /// Tells the hooks of the unreadable pages that are there by now. They see later ones being made.
    pub fn note_guards(&self) {
        self.mark_guards(&guards_of(&self.process));
    }

    fn mark_guards(&self, guards: &[u64]) {
        for &start in guards {
            let (offset, bit) = protocol::guard_bit(start);
            self.shared.words()[offset / 8].fetch_or(bit, Release);
        }
    }

    pub fn take_memory(&self) {
        self.shared.allocate();
    }

    pub fn head(&self) -> Head {
        Head(Arc::clone(&self.shared))
    }

    /// Spins until there is a record to take, for at most `patience`. Returns whether there is one.
    pub fn spin_for_record(&self, patience: Duration) -> bool {
        let start = Instant::now();
        let stamp = &self.shared.words()[(RING + self.tail as usize % RING_SIZE) / 8];

        while ![WHOLE, WAITING].contains(&(stamp.load(Acquire) ^ self.tail)) {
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

    /// Shows an exiting process that waits for us that we are at work.
    pub fn beat(&self) {
        self.control(offset_of!(Control, heartbeat)).fetch_add(1, Relaxed);
    }

    /// Allocations and frees for which the ring had no room, so far.
    pub fn dropped(&self) -> [u64; 2] {
        [offset_of!(Control, dropped_allocations), offset_of!(Control, dropped_frees)]
            .map(|offset| self.control(offset).load(Relaxed))
    }

    /// Hands over the records before the position `end`, and returns how many bytes that was. It stops at one that is
    /// still being written, unless it `is_last`.
    pub fn take(&mut self, end: u64, is_last: bool, mut handle: impl FnMut(&Entry)) -> u64 {
        let (start, mut published, mut fetched) = (self.tail, self.tail, self.tail);
        let end = start + end.saturating_sub(start).min(RING_SIZE as u64);
        while self.tail < end {
            fetched = fetched.max(self.tail);
            while fetched < end.min(self.tail + FETCH_AHEAD) {
                self.shared.prefetch(RING + fetched as usize % RING_SIZE);
                fetched += 64;
            }
            let words = &self.shared.words()[(RING + self.tail as usize % RING_SIZE) / 8..];
            let field = |offset: usize| words[offset / 8].load(Relaxed);
            let stamp = words[0].load(Acquire) ^ self.tail;
            let lengths = field(offset_of!(Record, lengths));
            let (copied, length) = ((lengths >> 32) as usize, lengths as u32 as usize);
            let is_sane = length.is_multiple_of(64)
                && (size_of::<Record>() + copied..=size_of::<Record>() + protocol::MAX_STACK).contains(&length);
            if (stamp == WHOLE || stamp == WAITING) && is_sane {
                let what = field(offset_of!(Record, what));
                let missing = usize::from((what >> 16) as u16) * PAGE;
                let mut rest = 0;
                if missing > 0 {
                    self.last_request = Some(Instant::now());
                }
                if stamp == WAITING {
                    self.rest.resize(missing.min(protocol::MAX_STACK), 0);
                    rest = self.process.read(field(offset_of!(Record, sp)).wrapping_add(copied as u64), &mut self.rest);

                    // This lets the hook go on. If it has already, then its stack may have changed under the read.
                    if words[0].compare_exchange(self.tail ^ WAITING, self.tail ^ WHOLE, AcqRel, Relaxed).is_err() {
                        rest = 0;
                    }
                }
                handle(&Entry {
                    event: what as u8,
                    function: usize::from((what >> 8) as u8),
                    tid: (what >> 32) as Tid,
                    address: field(offset_of!(Record, address)),
                    size: field(offset_of!(Record, size)),
                    pc: field(offset_of!(Record, pc)),
                    sp: field(offset_of!(Record, sp)),
                    fp: field(offset_of!(Record, fp)),
                    copied: &words[size_of::<Record>() / 8..][..copied / 8],
                    rest: &self.rest[..rest],
                });
            } else if !is_last {
                break;
            }
            // Without a length, the next record is found by its stamp.
            self.tail += if is_sane && [BEGUN, WAITING, WHOLE].contains(&stamp) { length as u64 } else { 64 };
            if self.tail - published >= PUBLISH_EVERY {
                self.control(offset_of!(Control, tail)).store(self.tail, Release);
                published = self.tail;
            }
        }
        self.control(offset_of!(Control, tail)).store(self.tail, Release);
        self.tail - start
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.stop_listening();
        self.shared.release();
    }
}

/// A hook may neither sleep nor ask for the time, so it counts these. Their length differs tenfold between CPUs.
fn pauses_per_tick() -> u64 {
    const PAUSES: u64 = 200;
    const TRIALS: usize = 5;

    let trial = |_| {
        let start = Instant::now();
        (0..PAUSES).for_each(|_| std::hint::spin_loop());
        start.elapsed().as_nanos() as u64
    };
    let nanoseconds = (0..TRIALS).map(trial).min().unwrap_or(0);
    (PAUSES * protocol::TICK_US * 1000 / nanoseconds.max(PAUSES)).max(1)
}
