//! One sample of one thread, as soon as it is on a CPU. It stands in for a ptrace stop.

use super::Access;
use super::access::map_ring;
use super::record::{Change, Format, RawSample};
use crate::model::{MICROSECOND, Nanos};
use crate::sys::Tid;
use crate::sys::perf::{self, PerfEvent, Ring, Scope};
use std::io;
use std::time::Duration;

const RING_BYTES: usize = 128 << 10;
/// The kernel lengthens a clock's periods to 10 µs, all but the first of a new event. So this one
/// ends in the switch that gives the thread its CPU, and the sample has the very registers with
/// which the thread had left off.
const AT_ONCE: Nanos = 1;
/// Where no sample may fall in the kernel, the clock goes on until it finds the thread in user
/// space. Its interrupts must not take much of the time of a thread that stays in the kernel.
const USER_SPACE_PERIOD: Nanos = 50 * MICROSECOND;

/// An event on one thread that takes one sample each time that it is armed.
pub struct Probe {
    ring: Ring,
    /// When the thread was first given a CPU, if it was on none as the probe was armed.
    switched_in: Option<Nanos>,
    /// The thread has got or lost a CPU between the arming and the sample.
    has_switched: bool,
}

/// The result of a probe.
pub struct Probed {
    pub sample: RawSample,
    /// When the thread was given a CPU, if it was on none as the probe was armed.
    pub switched_in: Option<Nanos>,
}

impl Probe {
    /// Asks for a sample at the earliest moment that we may have.
    pub fn at_once(tid: Tid, access: Access) -> io::Result<Probe> {
        let delay = if access.with_kernel {
            AT_ONCE
        } else {
            USER_SPACE_PERIOD
        };

        let mut probe = Probe::open(tid, access, delay)?;
        probe.arm()?;
        Ok(probe)
    }

    /// A probe that takes its sample once the thread has run for `delay` after each [`Probe::arm`].
    pub fn open(tid: Tid, access: Access, delay: Nanos) -> io::Result<Probe> {
        let mut attributes = Format::STACKS.clock(delay, access.with_kernel);
        attributes.set_disabled(1);
        attributes.set_context_switch(1);
        attributes.wakeup_events = 1;

        let event = PerfEvent::open(attributes, Scope::Thread(tid))?;
        let ring = map_ring(event, RING_BYTES)?;
        Ok(Probe {
            ring,
            switched_in: None,
            has_switched: false,
        })
    }

    /// Asks for one sample. Call it again only when the last sample has been taken.
    pub fn arm(&mut self) -> io::Result<()> {
        self.switched_in = None;
        self.has_switched = false;
        self.ring.event().enable_once()
    }

    /// Whether a sample waits to be taken. It makes no system call.
    pub fn is_ready(&self) -> bool {
        // Records of switches are small, so only a sample fills this much.
        self.ring.waiting() > Format::STACKS.stack_bytes as usize / 2
    }

    /// Whether [`Probe::take`] has found that the thread got or lost a CPU before its sample.
    pub fn has_switched(&self) -> bool {
        self.has_switched
    }

    /// The sample, if it has come.
    pub fn take(&mut self) -> Option<Probed> {
        let mut sample = None;
        self.ring.drain(|fields| {
            // What the thread did after its sample does not matter.
            if sample.is_some() {
                return;
            }
            let Some(record) = Format::STACKS.parse(fields, |_| true) else {
                return;
            };

            match record.change {
                Change::Sample(taken) => sample = Some(*taken),
                Change::SwitchedIn if !self.has_switched => {
                    self.switched_in = Some(record.at);
                    self.has_switched = true;
                }
                _ => self.has_switched = true,
            }
        });

        Some(Probed {
            sample: sample?,
            switched_in: self.switched_in,
        })
    }

    /// Sleeps until one of the probes has its sample, or for at most `timeout`. It may return
    /// early.
    pub fn wait<'a>(probes: impl Iterator<Item = &'a Probe>, timeout: Duration) {
        perf::wait(probes.map(|probe| &probe.ring), timeout);
    }
}
