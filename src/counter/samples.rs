//! Samples from the kernel's ring: the registers and the top of the stack at an event, unwound like any other.

use super::event::{FREQUENCY, Granted};
use crate::arch::{self, Registers};
use crate::module::AddressSpace;
use crate::sys::Tid;
use crate::sys::perf::{Ring, bindings as perf};
use crate::unwind::{End, LateUnwinder, Memory, Stack};
use std::io;

/// How much of the stack the kernel copies. A deeper stack is cut.
const STACK_BYTES: u32 = 32 << 10;
pub const SMALLEST_RING: usize = 128 << 10;

pub struct Sample {
    pub tid: Tid,
    /// How many events it stands for.
    pub weight: u64,
    pub stack: Stack,
    /// Addresses in the kernel, innermost first, if that is where the event happened.
    pub kernel: Vec<u64>,
}

pub enum Entry {
    Sample(Sample),
    Lost(u64),
}

/// Makes an event one that takes samples.
pub fn configure(granted: &Granted, attributes: &mut perf::perf_event_attr) {
    attributes.sample_type =
        (perf::PERF_SAMPLE_CALLCHAIN | perf::PERF_SAMPLE_REGS_USER | perf::PERF_SAMPLE_STACK_USER).into();
    // The frequency shares the period's field. Asking a software event for its period would sample each occurrence.
    attributes.sample_period = granted.period().unwrap_or(FREQUENCY);
    if granted.period().is_none() {
        attributes.set_freq(1);
        attributes.sample_type |= u64::from(perf::PERF_SAMPLE_PERIOD);
    }
    (attributes.sample_regs_user, attributes.sample_stack_user) = (arch::PERF_REGISTERS, STACK_BYTES);
    attributes.set_exclude_callchain_user(1);
    attributes.set_exclude_callchain_kernel((!granted.with_kernel).into());
}

pub fn open(granted: &Granted, tid: Tid, size: usize) -> io::Result<Vec<Ring>> {
    let events = granted.open(tid, |attributes| {
        configure(granted, attributes);
        attributes.set_watermark(1);
        attributes.wakeup_events = (size / 4) as u32;
    })?;
    events.into_iter().map(|event| Ring::map(event, size)).collect()
}

/// The fields of a record, in order.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn word(&mut self) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.bytes(8)?.first_chunk()?))
    }

    fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..length as usize)
    }
}

struct Copied<'a> {
    start: u64,
    bytes: &'a [u8],
}

impl Memory for Copied<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes.get(address.checked_sub(self.start)? as usize..)?.first_chunk()?))
    }
}

#[derive(Default)]
pub struct Decoder(LateUnwinder);

impl Decoder {
    /// Starts on the records of one ring, which are at most a few milliseconds old.
    pub fn begin(&mut self) {
        self.0.begin();
    }

    pub fn decode(&mut self, record: &[u8], granted: &Granted, tid: Tid, space: &mut AddressSpace) -> Option<Entry> {
        let mut fields = Fields(record);
        match fields.word()? as u32 {
            perf::PERF_RECORD_LOST => return fields.word().and_then(|_| fields.word()).map(Entry::Lost),
            perf::PERF_RECORD_SAMPLE => {}
            _ => return None,
        }
        let weight = granted.period().or_else(|| fields.word())?;
        let depth = fields.word()?;
        // The highest values are markers, not addresses.
        let kernel =
            (0..depth).map_while(|_| fields.word()).filter(|&address| address < perf::PERF_CONTEXT_MAX).collect();
        let is_native = fields.word()? == u64::from(perf::PERF_SAMPLE_REGS_ABI_64);
        let registers = is_native.then(|| Registers::of_perf_sample(|| fields.word())).flatten();
        let copied = registers.and_then(|registers| {
            let bytes = fields.word().and_then(|size| fields.bytes(size))?;
            Some(Copied { start: registers.sp(), bytes: bytes.get(..fields.word()? as usize)? })
        });
        let stack = registers
            .zip(copied)
            .map_or(Stack::missing(End::Unsupported), |(registers, copied)| self.0.unwind(registers, &copied, space));
        Some(Entry::Sample(Sample { tid, weight, stack, kernel }))
    }
}
