//! Clock samples of many processes, with the records that tell which code each has: births, `exec`s,
//! mappings and exits. A process may be gone by the time that its samples are read.

use super::Access;
use super::record::{self, Callchain, Change, Format, Record};
use super::rings::{self, CpuRings, Rings};
use crate::model::{Nanos, SECOND};
use crate::sys::Tid;
use crate::sys::perf::bindings::perf_event_attr;
use crate::sys::perf::{self, PerfEvent, Scope};
use std::fs::File;
use std::io;
use std::time::Duration;

pub struct WideFeed {
    format: Format,
    with_kernel: bool,
    period: Nanos,
    rings: Vec<CpuRings>,
    of_cpus: Vec<PerfEvent>,
    of_threads: Vec<PerfEvent>,
    /// Records that have left their rings, in the order of time.
    pulled: Vec<Record>,
    has_seen_outsiders: bool,
}

impl WideFeed {
    /// A feed that watches nothing yet.
    pub fn open(access: Access, rate_hz: f64) -> io::Result<WideFeed> {
        let rate_hz = rings::limit_rate(rate_hz);
        let rings = Rings::map(rate_hz)?;
        Ok(WideFeed {
            format: Format {
                stack_bytes: rings.stack_bytes(),
                callchain: match access.with_kernel {
                    true => Callchain::Kernel,
                    false => Callchain::None,
                },
                with_cgroup: tells_cgroups(),
                ..Format::STACKS
            },
            with_kernel: access.with_kernel,
            period: (SECOND as f64 / rate_hz) as Nanos,
            rings: rings.by_cpu,
            of_cpus: Vec::new(),
            of_threads: Vec::new(),
            pulled: Vec::new(),
            has_seen_outsiders: false,
        })
    }

    /// The CPU time that a sample stands for.
    pub fn period(&self) -> Nanos {
        self.period
    }

    /// Watches all that runs, or all that runs in the cgroup of this directory and below it. That
    /// takes the place of what was watched before.
    pub fn watch_cpus(&mut self, cgroup: Option<&File>) -> io::Result<()> {
        self.of_cpus.clear();
        for rings in &self.rings {
            let scope = match cgroup {
                Some(directory) => Scope::CgroupOnCpu(directory, rings.cpu),
                None => Scope::Cpu(rings.cpu),
            };

            // With a ring of their own, samples cannot crowd out what tells of the code.
            let clock = PerfEvent::open(self.clock(), scope)?;
            clock.write_to(&rings.samples)?;
            let changes = PerfEvent::open(telling_of_code(record::dummy()), scope)?;
            changes.write_to(&rings.switches)?;
            self.of_cpus.extend([clock, changes]);
        }
        Ok(())
    }

    /// Watches a thread and all that it starts. It takes a descriptor for each CPU.
    pub fn watch_thread(&mut self, tid: Tid) -> io::Result<()> {
        let mut attributes = telling_of_code(self.clock());
        attributes.set_inherit(1);

        let mut events = Vec::new();
        for rings in &self.rings {
            let event = PerfEvent::open(attributes, Scope::ThreadOnCpu(tid, rings.cpu))?;
            event.write_to(&rings.samples)?;
            events.push(event);
        }
        self.of_threads.extend(events);
        Ok(())
    }

    fn clock(&self) -> perf_event_attr {
        self.format.clock(self.period, self.with_kernel)
    }

    /// How many descriptors the threads would take with one more.
    pub fn files_with_another_thread(&self) -> usize {
        self.of_threads.len() + self.rings.len()
    }

    /// Closes the events of the threads that have exited with all their offspring.
    pub fn close_unused(&mut self) {
        let are_unused = perf::wait_for_events(self.of_threads.iter(), Duration::ZERO);
        let mut are_unused = are_unused.into_iter();
        self.of_threads.retain(|_| are_unused.next() == Some(false));
    }

    pub fn unwatch_threads(&mut self) {
        self.of_threads.clear();
    }

    /// Sleeps for this long, or until a ring is half full.
    pub fn wait(&self, timeout: Duration) {
        let rings = self.rings.iter().flat_map(|it| [&it.samples, &it.switches]);
        perf::wait(rings, timeout);
    }

    /// Empties the rings. Returns whether any record of a birth or of code may have been lost.
    pub fn pull(&mut self) -> bool {
        // The kernel has no id for a process outside our pid namespace. Its samples stay unread.
        let outsiders = std::cell::Cell::new(self.has_seen_outsiders);
        let is_visible = |pid: Tid| {
            outsiders.set(outsiders.get() || pid == 0);
            pid > 0
        };

        let mut has_lost_changes = false;
        let shares_ring = self.of_cpus.is_empty();
        for cpu in &mut self.rings {
            for (ring, has_samples) in [(&mut cpu.samples, true), (&mut cpu.switches, false)] {
                ring.drain(|fields| {
                    let Some(record) = self.format.parse_with_names(fields, is_visible) else {
                        return;
                    };

                    let is_loss = matches!(record.change, Change::Lost(_));
                    has_lost_changes |= is_loss && (shares_ring || !has_samples);
                    let is_kept = if is_loss { has_samples } else { record.pid > 0 };
                    if is_kept {
                        self.pulled.push(record);
                    }
                });
            }
        }

        self.has_seen_outsiders = outsiders.get();
        self.pulled.sort_by_key(|record| record.at);
        has_lost_changes
    }

    /// Whether any sample has been of a process outside our pid namespace.
    pub fn has_seen_outsiders(&self) -> bool {
        self.has_seen_outsiders
    }

    /// As [`super::Feed::take_before`].
    pub fn take_before(&mut self, time: Nanos) -> Vec<Record> {
        record::take_before(&mut self.pulled, time)
    }

    /// The records that have been pulled and not yet taken.
    pub fn pulled(&self) -> &[Record] {
        &self.pulled
    }
}

/// Whether the kernel can say in a sample which cgroup its thread is in.
fn tells_cgroups() -> bool {
    let format = Format {
        with_cgroup: true,
        ..Format::STACKS
    };
    let mut attributes = format.clock(SECOND, false);
    attributes.set_disabled(1);
    PerfEvent::open(attributes, Scope::Thread(perf::OWN_THREAD)).is_ok()
}

fn telling_of_code(mut attributes: perf_event_attr) -> perf_event_attr {
    attributes.set_task(1);
    attributes.set_comm(1);
    attributes.set_mmap(1);
    attributes.set_mmap2(1);
    attributes
}
