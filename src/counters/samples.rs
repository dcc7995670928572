//! Samples from the kernel's ring: the registers and the top of the stack at an event, unwound like
//! any other.

use super::event::Granted;
use crate::module::AddressSpace;
use crate::perf::RawSample;
use crate::sys::Tid;
use crate::sys::perf::Ring;
use crate::sys::perf::bindings::PERF_FORMAT_LOST;
use crate::unwind::{End, LateUnwinder, Stack};
use std::io;

/// A thread's stack at one occurrence of an event.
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

        Sample {
            tid,
            weight: granted.period().or(raw.period).unwrap_or(0),
            stack,
        }
    }
}

/// Starts to sample a thread, with a ring of `size` bytes for each kind of core.
pub fn open(granted: &Granted, tid: Tid, size: usize) -> io::Result<Vec<Ring>> {
    let open_with = |read_format: u32| {
        granted.open(tid, |attributes| {
            granted.configure_sampling(attributes);
            attributes.read_format = read_format.into();
            // With the watermark flag this field counts bytes, so we are woken at a quarter full.
            attributes.set_watermark(1);
            attributes.wakeup_events = (size / 4) as u32;
        })
    };

    let events = match open_with(PERF_FORMAT_LOST) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            log::debug!("thread {tid} has no count of lost samples, as before Linux 6.0: {error}");
            open_with(0)?
        }
        result => result?,
    };
    events
        .into_iter()
        .map(|event| Ring::map(event, size))
        .collect()
}
