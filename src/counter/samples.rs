//! Samples from the kernel's ring: the registers and the top of the stack at an event, unwound like any other.

use super::event::{FREQUENCY, Granted};
use crate::module::AddressSpace;
use crate::perf::RawSample;
use crate::perf::record::{Callchain, Format};
use crate::sys::Tid;
use crate::sys::perf::{Ring, bindings as perf};
use crate::unwind::{End, LateUnwinder, Stack};
use std::io;

/// How much of the stack the kernel copies. A deeper stack is cut.
const STACK_BYTES: u32 = 32 << 10;
pub const SMALLEST_RING: usize = 128 << 10;

pub struct Sample {
    pub tid: Tid,
    /// How many events it stands for.
    pub weight: u64,
    /// With the kernel's frames on top, if that is where the event happened.
    pub stack: Stack,
}

impl Sample {
    pub fn unwind(
        raw: &RawSample,
        tid: Tid,
        granted: &Granted,
        unwinder: &mut LateUnwinder,
        space: &mut AddressSpace,
    ) -> Sample {
        let mut stack = match raw.registers {
            Some(registers) => unwinder.unwind(registers, raw, space),
            None => Stack::missing(End::Unsupported),
        };
        stack.add_kernel_addresses(&raw.callchain);
        Sample { tid, weight: granted.period().or(raw.period).unwrap_or(0), stack }
    }
}

/// Asking a software event for its period would sample each occurrence, so only a frequency's samples say theirs.
pub fn format(granted: &Granted) -> Format {
    Format {
        stack_bytes: STACK_BYTES,
        with_period: granted.period().is_none(),
        callchain: if granted.with_kernel { Callchain::Kernel } else { Callchain::None },
    }
}

/// Makes an event one that takes samples.
pub fn configure(granted: &Granted, attributes: &mut perf::perf_event_attr) {
    format(granted).apply(attributes);
    // The frequency shares the period's field.
    attributes.sample_period = granted.period().unwrap_or(FREQUENCY);
    attributes.set_freq(granted.period().is_none().into());
}

pub fn open(granted: &Granted, tid: Tid, size: usize) -> io::Result<Vec<Ring>> {
    let events = granted.open(tid, |attributes| {
        configure(granted, attributes);
        attributes.set_watermark(1);
        attributes.wakeup_events = (size / 4) as u32;
    })?;
    events.into_iter().map(|event| Ring::map(event, size)).collect()
}
