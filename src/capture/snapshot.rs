//! A thread's registers and some of its memory, from one instant.

use super::{Words, word_range};
use crate::arch::{self, OtherRegisters, Registers, WORD_SIZE};
use crate::perf::RawSample;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::Memory;
use std::io;
use std::ops::Range;

/// One range of memory in a snapshot.
#[derive(Clone)]
struct Part {
    /// What could be read of the range that was asked for.
    range: Range<u64>,
    is_whole: bool,
    /// Where it starts in the buffer.
    offset: usize,
}

#[derive(Default)]
pub struct Snapshot {
    pub registers: Registers,
    /// Only under [`super::Settings::all_registers`].
    pub other_registers: Option<Box<OtherRegisters>>,
    parts: Vec<Part>,
    buffer: Vec<u8>,
    /// How much of the buffer the parts take up.
    used: usize,
    /// A copy failed for lack of permission.
    is_refused: bool,
}

impl Snapshot {
    pub fn of_sample(sample: RawSample) -> Option<Snapshot> {
        Some(Snapshot {
            registers: sample.registers?,
            other_registers: None,
            parts: vec![Part {
                range: sample.copied(),
                is_whole: false,
                offset: 0,
            }],
            used: sample.stack.len(),
            buffer: sample.stack,
            is_refused: false,
        })
    }

    /// Empties the snapshot for another thread or instant, and keeps its buffer.
    pub(super) fn restart(&mut self, registers: Registers) {
        self.registers = registers;
        self.other_registers = None;
        self.parts.clear();
        self.used = 0;
        self.is_refused = false;
    }

    /// Adds as much as can be read from the start of each range. It takes one system call, and one
    /// more after each range that falls short.
    pub(super) fn copy(&mut self, process: &Process, tid: Tid, mut ranges: &[Range<u64>]) {
        self.reserve(ranges.iter().map(length).sum());

        while !ranges.is_empty() {
            let copied = match process.read_ranges(tid, ranges, &mut self.buffer[self.used..]) {
                Ok(copied) => copied,
                Err(error) => {
                    log::trace!("cannot copy the stack of thread {tid}: {error}");
                    self.is_refused |= error.kind() == io::ErrorKind::PermissionDenied;
                    0
                }
            };
            ranges = self.add_parts(ranges, copied);
        }
    }

    fn reserve(&mut self, additional: usize) {
        let needed = self.used + additional;
        if needed > self.buffer.len() {
            // `resize` would touch every page, and most of a generous range is never read.
            let mut larger = vec![0; needed];
            larger[..self.used].copy_from_slice(&self.buffer[..self.used]);
            self.buffer = larger;
        }
    }

    /// Records that one read of `ranges` has put `copied` bytes in the buffer. Returns the ranges
    /// after the one in which it ended.
    fn add_parts<'a>(&mut self, ranges: &'a [Range<u64>], mut copied: usize) -> &'a [Range<u64>] {
        for (index, range) in ranges.iter().enumerate() {
            let size = copied.min(length(range));
            let is_whole = size == length(range);
            self.parts.push(Part {
                range: range.start..range.start + size as u64,
                is_whole,
                offset: self.used,
            });
            self.used += size;
            copied -= size;

            if !is_whole {
                return &ranges[index + 1..];
            }
        }
        &[]
    }

    /// How many bytes have been copied.
    pub fn size(&self) -> usize {
        self.used
    }

    pub(super) fn is_refused(&self) -> bool {
        self.is_refused
    }

    /// `None` unless one part has the whole range.
    pub fn bytes(&self, range: Range<u64>) -> Option<&[u8]> {
        let covers = |part: &&Part| part.range.start <= range.start && range.end <= part.range.end;
        let part = self.parts.iter().rfind(covers)?;

        let offset = part.offset + (range.start - part.range.start) as usize;
        self.buffer
            .get(offset..)?
            .get(..(range.end - range.start) as usize)
    }

    /// The bytes from `address` to the end of the part that has it.
    pub fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        let part = self
            .parts
            .iter()
            .rfind(|part| part.range.contains(&address))?;
        self.bytes(address..part.range.end)
    }

    /// As [`Snapshot::bytes`], but empty for a range that was asked for and could not be read.
    pub(super) fn bytes_if_requested(&self, range: Range<u64>) -> Option<&[u8]> {
        if let Some(bytes) = self.bytes(range.clone()) {
            return Some(bytes);
        }

        let was_requested = self
            .parts
            .iter()
            .any(|part| part.range.start == range.start);
        was_requested.then_some(&[])
    }

    /// The values of the 32-bit words at these addresses, as far as they were copied.
    pub(super) fn words(&self, addresses: &[u64]) -> Words {
        let with_value = |&address: &u64| {
            let bytes = self.bytes(word_range(address))?.first_chunk()?;
            Some((address, u32::from_le_bytes(*bytes)))
        };
        addresses.iter().filter_map(with_value).collect()
    }

    /// The values of the registers, and of the stack as far as it is within these addresses.
    pub(super) fn values_within(&self, addresses: Range<u64>) -> Vec<u64> {
        let start = addresses.start.max(self.registers.sp());
        let slots = (start..addresses.end).step_by(WORD_SIZE as usize);
        let registers = arch::named_registers(&self.registers, None).into_iter();

        let registers = registers.filter_map(|(_, value)| value);
        registers
            .chain(slots.map_while(|slot| self.word(slot)))
            .collect()
    }

    /// The ranges that ended because we asked for no more, not because the memory did.
    pub(super) fn whole_ranges(&self) -> impl Iterator<Item = &Range<u64>> {
        let whole = self.parts.iter().filter(|part| part.is_whole);
        whole.map(|part| &part.range)
    }

    /// A copy without the spare room.
    pub(super) fn compact(&self) -> Snapshot {
        Snapshot {
            other_registers: self.other_registers.clone(),
            parts: self.parts.clone(),
            buffer: self.buffer[..self.used].to_vec(),
            ..*self
        }
    }
}

impl Memory for Snapshot {
    fn word(&self, address: u64) -> Option<u64> {
        let bytes = self.bytes(address..address.checked_add(WORD_SIZE)?)?;
        Some(u64::from_le_bytes(*bytes.first_chunk()?))
    }
}

fn length(range: &Range<u64>) -> usize {
    range.end.saturating_sub(range.start) as usize
}
