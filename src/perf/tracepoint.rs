//! The stacks with which threads pass one of the kernel's tracepoints, on any CPU. It takes root.

use super::access::map_ring;
use super::record::{Change, Format, RawSample};
use super::rings::is_online;
use crate::sys::perf::bindings::{PERF_TYPE_TRACEPOINT, perf_event_attr};
use crate::sys::perf::{PerfEvent, Ring, Scope};
use crate::sys::{self, Tid};
use std::ffi::CString;
use std::io;

/// A thread that has passed the tracepoint.
pub struct Hit {
    pub pid: Tid,
    pub tid: Tid,
    pub sample: RawSample,
}

/// An open tracepoint. Dropping it takes the kernel some tens of milliseconds.
pub struct Tracepoint {
    format: Format,
    rings: Vec<Ring>,
}

impl Tracepoint {
    /// `filter` tests the tracepoint's fields, in the language of the kernel's event tracing. Each
    /// CPU has room for about `room` hits, each with `stack_bytes` of its stack.
    pub fn open(name: &str, filter: &str, stack_bytes: u32, room: usize) -> io::Result<Tracepoint> {
        let format = Format {
            stack_bytes,
            with_traced: true,
            ..Format::STACKS
        };
        let mut attributes = perf_event_attr {
            type_: PERF_TYPE_TRACEPOINT,
            config: sys::tracefs::tracepoint_id(name)?,
            ..Default::default()
        };
        attributes.sample_period = 1;
        attributes.set_disabled(1);
        format.apply(&mut attributes);

        let filter = CString::new(filter)?;
        let size = (room * stack_bytes as usize).next_power_of_two();
        let mut rings = Vec::new();
        for cpu in (0..sys::own::configured_cpus() as u32).filter(|&cpu| is_online(cpu)) {
            let event = PerfEvent::open(attributes, Scope::Cpu(cpu))?;
            event.set_filter(&filter)?;

            let ring = map_ring(event, size)?;
            ring.event().set_enabled(true)?;
            rings.push(ring);
        }
        Ok(Tracepoint { format, rings })
    }

    /// The hits in the wanted processes since the last call, oldest first. It makes no system call.
    pub fn take_hits(&mut self, is_wanted: impl Fn(Tid) -> bool) -> Vec<Hit> {
        let mut hits = Vec::new();
        for ring in &mut self.rings {
            ring.drain(|fields| {
                if let Some(record) = self.format.parse(fields, &is_wanted)
                    && let Change::Sample(sample) = record.change
                {
                    hits.push(Hit {
                        pid: record.pid,
                        tid: record.tid,
                        sample: *sample,
                    });
                }
            });
        }
        hits.sort_by_key(|hit| hit.sample.at);
        hits
    }
}
