//! The rings of a probe, read as one stream in the order of time.

use crate::perf::access::map_ring;
use crate::perf::record::{Change, Format};
use crate::perf::rings::is_online;
use crate::perf::tracepoint::Hit;
use crate::sys;
use crate::sys::perf::bindings::perf_event_attr;
use crate::sys::perf::{self, PerfEvent, Ring, Scope};
use std::io;
use std::time::Duration;

const SMALLEST_RING: usize = 64 << 10;
const LARGEST_RING: usize = 8 << 20;
/// The most for one set of rings, on all CPUs together.
const BUDGET: usize = 64 << 20;
/// A record has at most so many bytes beside its stack.
const RECORD_OVERHEAD: usize = 512;

/// How large rings should be.
#[derive(Clone, Copy)]
pub enum Room {
    Usual,
    /// For a few hits with their whole stacks.
    Few,
    /// For a few hits whose records do not matter.
    Least,
}

#[derive(Default)]
pub struct Batch {
    /// The oldest comes first. A hit of another process is one of a child that shares the traps.
    pub hits: Vec<Hit>,
    pub lost: u64,
    /// Records may be missing among these, whether or not they are counted yet.
    pub has_holes: bool,
}

struct CpuRing {
    cpu: u32,
    ring: Ring,
    /// With more bytes in it, a record may not fit. `None` if such a record goes to another ring.
    full_at: Option<usize>,
}

pub struct Rings {
    format: Format,
    rings: Vec<CpuRing>,
    /// Hits that came while the rings were read. An earlier one may still be in a ring.
    held_back: Vec<Hit>,
}

impl Rings {
    pub fn new(format: Format) -> Rings {
        Rings {
            format,
            rings: Vec::new(),
            held_back: Vec::new(),
        }
    }

    /// Adds a ring for each CPU, and returns their size. `largest_stack` is that of the records which
    /// are lost if they do not fit.
    pub fn add_set(
        &mut self,
        mut attributes: perf_event_attr,
        scope: impl Fn(u32) -> Scope<'static>,
        room: Room,
        largest_stack: Option<u32>,
    ) -> io::Result<usize> {
        let cpus = (0..sys::own::configured_cpus() as u32).filter(|&cpu| is_online(cpu));
        let cpus = Vec::from_iter(cpus);
        // The run's own samples need locked memory too.
        let affordable = BUDGET.min(sys::own::lockable_memory() / 4) / cpus.len().max(1);
        let mut size = match room {
            Room::Usual => 1 << affordable.clamp(SMALLEST_RING, LARGEST_RING).ilog2(),
            Room::Few | Room::Least => SMALLEST_RING,
        };

        loop {
            // With the watermark flag this field counts bytes.
            attributes.set_watermark(1);
            attributes.wakeup_events = (size / 8) as u32;
            let open = |&cpu: &u32| {
                Ok(CpuRing {
                    cpu,
                    ring: map_ring(PerfEvent::open(attributes, scope(cpu))?, size)?,
                    full_at: largest_stack.map(|it| size - it as usize - RECORD_OVERHEAD),
                })
            };

            match cpus.iter().map(open).collect::<io::Result<Vec<_>>>() {
                Ok(rings) => {
                    self.rings.extend(rings);
                    return Ok(size);
                }
                Err(error)
                    if error.kind() == io::ErrorKind::OutOfMemory && size > SMALLEST_RING =>
                {
                    log::debug!("a probe cannot have rings of {size} bytes: {error}");
                    size /= 2;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Each ring with its CPU, in the order in which they were added.
    pub fn by_cpu(&self) -> impl ExactSizeIterator<Item = (u32, &Ring)> {
        self.rings.iter().map(|it| (it.cpu, &it.ring))
    }

    pub fn take(&mut self, timeout: Duration) -> Batch {
        perf::wait(self.rings.iter().map(|it| &it.ring), timeout);

        let began = sys::clock::now();
        let mut batch = Batch {
            hits: std::mem::take(&mut self.held_back),
            ..Batch::default()
        };
        for CpuRing { ring, full_at, .. } in &mut self.rings {
            batch.has_holes |= full_at.is_some_and(|bytes| ring.waiting() > bytes);
            ring.drain(|fields| {
                let Some(record) = self.format.parse(fields, |_| true) else {
                    return;
                };
                match record.change {
                    Change::Sample(sample) => batch.hits.push(Hit {
                        pid: record.pid,
                        tid: record.tid,
                        sample: *sample,
                    }),
                    Change::Lost(count) if full_at.is_some() => batch.lost += count,
                    _ => {}
                }
            });
        }

        batch.has_holes |= batch.lost > 0;
        batch.hits.sort_by_key(|hit| hit.sample.at);
        let complete = batch.hits.partition_point(|hit| hit.sample.at < began);
        self.held_back = batch.hits.split_off(complete);
        batch
    }
}
