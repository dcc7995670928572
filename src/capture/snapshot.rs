//! A thread's registers and some of its memory, from one instant.

use crate::arch::{OtherRegisters, Registers};
use crate::perf::RawSample;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::Memory;
use std::ops::Range;

#[derive(Clone)]
struct Part {
    /// What could be read of the range that was asked for.
    range: Range<u64>,
    is_whole: bool,
    /// Where it starts in the buffer.
    at: usize,
}

#[derive(Default)]
pub struct Snapshot {
    pub registers: Registers,
    /// Only under [`super::Settings::all_registers`].
    pub other_registers: Option<Box<OtherRegisters>>,
    parts: Vec<Part>,
    buffer: Vec<u8>,
    used: usize,
}

impl Snapshot {
    pub(super) fn of_sample(sample: RawSample) -> Option<Snapshot> {
        Some(Snapshot {
            registers: sample.registers?,
            other_registers: None,
            parts: vec![Part {
                range: sample.copied(),
                is_whole: false,
                at: 0,
            }],
            used: sample.stack.len(),
            buffer: sample.stack,
        })
    }

    /// Empties it, and keeps the buffer.
    pub(super) fn restart(&mut self, registers: Registers) {
        self.parts.clear();
        (self.registers, self.other_registers, self.used) = (registers, None, 0);
    }

    /// Adds as much as can be read from the start of each range. It takes one system call per range
    /// that falls short.
    pub(super) fn copy(&mut self, process: &Process, tid: Tid, mut ranges: &[Range<u64>]) {
        let length = |range: &Range<u64>| range.end.saturating_sub(range.start) as usize;
        let needed = self.used + ranges.iter().map(length).sum::<usize>();
        if needed > self.buffer.len() {
            // `resize` would touch every page, and most of a generous range is never read.
            let mut larger = vec![0; needed];
            larger[..self.used].copy_from_slice(&self.buffer[..self.used]);
            self.buffer = larger;
        }
        while !ranges.is_empty() {
            let mut left = process
                .read_ranges(tid, ranges, &mut self.buffer[self.used..])
                .unwrap_or(0);
            for (index, range) in ranges.iter().enumerate() {
                let copied = left.min(length(range));
                let is_whole = copied == length(range);
                self.parts.push(Part {
                    range: range.start..range.start + copied as u64,
                    is_whole,
                    at: self.used,
                });
                (self.used, left) = (self.used + copied, left - copied);
                if !is_whole || index + 1 == ranges.len() {
                    ranges = &ranges[index + 1..];
                    break;
                }
            }
        }
    }

    pub fn bytes(&self, range: Range<u64>) -> Option<&[u8]> {
        let part = self
            .parts
            .iter()
            .rfind(|part| part.range.start <= range.start && range.end <= part.range.end)?;
        self.buffer
            .get(part.at + (range.start - part.range.start) as usize..)?
            .get(..(range.end - range.start) as usize)
    }

    /// The bytes from `address` to the end of the copy that has it.
    pub fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        self.bytes(
            address
                ..self
                    .parts
                    .iter()
                    .rfind(|part| part.range.contains(&address))?
                    .range
                    .end,
        )
    }

    /// As [`Snapshot::bytes`], but empty for a range that was asked for and could not be read.
    pub(super) fn outcome(&self, range: Range<u64>) -> Option<&[u8]> {
        self.bytes(range.clone()).or_else(|| {
            self.parts
                .iter()
                .any(|part| part.range.start == range.start)
                .then_some(&[])
        })
    }

    /// The ranges that ended because we asked for no more, not because the memory did.
    pub(super) fn whole_ranges(&self) -> impl Iterator<Item = &Range<u64>> {
        self.parts
            .iter()
            .filter(|part| part.is_whole)
            .map(|part| &part.range)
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
        Some(u64::from_le_bytes(
            self.bytes(address..address.checked_add(8)?)?
                .try_into()
                .ok()?,
        ))
    }
}
