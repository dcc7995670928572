//! Our end of the memory that is shared with the agent. Nothing in it is trusted.

use super::Options;
use super::protocol::{self, BEGUN, Control, RING, RING_SIZE, Record, SHARED, Slot, WHOLE};
use crate::arch::Registers;
use crate::sys::Tid;
use crate::sys::shared::{Presence, Shared};
use crate::unwind::Memory;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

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
    pub stack: &'a [AtomicU64],
}

impl Entry<'_> {
    pub fn registers(&self) -> Registers {
        Registers::at(self.pc, self.sp).with_fp(Some(self.fp))
    }
}

impl Memory for Entry<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.sp).filter(|offset| offset % 8 == 0)?;
        Some(self.stack.get((offset / 8) as usize)?.load(Relaxed))
    }
}

/// The ring's head, for a thread that does not take from it.
pub struct Head(Arc<Shared>);

impl Head {
    pub fn get(&self) -> u64 {
        self.0.words()[(SHARED + offset_of!(Control, head)) / 8].load(Acquire)
    }
}

pub struct Channel {
    shared: Arc<Shared>,
    presence: Option<Presence>,
    tail: u64,
}

impl Channel {
    /// Fills a new memfd.
    pub fn new(file: File, agent: &[u8], options: Options) -> io::Result<Channel> {
        let shared = Arc::new(Shared::new(file, protocol::REGION_SIZE)?);
        let put = |offset: usize, bytes: &[u8]| shared.file().write_all_at(bytes, offset as u64);
        put(0, agent)?;
        if options.is_exact() {
            put(protocol::FILTER, &vec![protocol::REPORT_ALL; 1 << protocol::BUCKET_BITS])?;
        } else {
            // Evenly spaced quantiles of the exponential distribution, by which sampling has no memory.
            let draw = |index: usize| {
                (-((index as f64 + 0.5) / protocol::DRAW_COUNT as f64).ln() * options.interval as f64) as u64
            };
            let draws: Vec<u64> = (0..protocol::DRAW_COUNT).map(draw).collect();
            put(protocol::DRAWS, &draws.iter().flat_map(|draw| draw.to_ne_bytes()).collect::<Vec<_>>())?;
            let mut slots = vec![[0; size_of::<Slot>()]; 1 << protocol::SLOT_BITS];
            for slot in &mut slots {
                slot[offset_of!(Slot, countdown)..][..8]
                    .copy_from_slice(&draws[fastrand::usize(..draws.len())].to_ne_bytes());
                slot[offset_of!(Slot, random)..][..8].copy_from_slice(&fastrand::u64(..).to_ne_bytes());
            }
            put(protocol::SLOTS, slots.as_flattened())?;
        }
        let presence = Some(Presence::new(Arc::clone(&shared), SHARED + offset_of!(Control, owner))?);
        let channel = Channel { shared, presence, tail: 0 };
        channel.control(offset_of!(Control, is_exact)).store(options.is_exact().into(), Relaxed);
        channel.control(offset_of!(Control, wants_free_stacks)).store(options.check.into(), Relaxed);
        Ok(channel)
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        &self.shared.words()[(SHARED + offset) / 8]
    }

    pub fn take_memory(&self) {
        self.shared.allocate(SHARED);
    }

    pub fn head(&self) -> Head {
        Head(Arc::clone(&self.shared))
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
            if stamp == WHOLE && is_sane {
                let what = field(offset_of!(Record, what));
                handle(&Entry {
                    event: what as u8,
                    function: usize::from((what >> 8) as u8),
                    tid: (what >> 32) as Tid,
                    address: field(offset_of!(Record, address)),
                    size: field(offset_of!(Record, size)),
                    pc: field(offset_of!(Record, pc)),
                    sp: field(offset_of!(Record, sp)),
                    fp: field(offset_of!(Record, fp)),
                    stack: &words[size_of::<Record>() / 8..][..copied / 8],
                });
            } else if !is_last {
                break;
            }
            // Without a length, the next record is found by its stamp.
            self.tail += if is_sane && (stamp == WHOLE || stamp == BEGUN) { length as u64 } else { 64 };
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
        self.shared.release(SHARED);
    }
}
