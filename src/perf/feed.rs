//! All that the kernel tells of the threads that we follow, in the order of time: clock samples,
//! switches, births and exits.
//!
//! Each CPU has two rings, so that large samples cannot crowd out the switches. Where we may, an
//! event watches each whole CPU. It needs nothing for each thread, and samples a brief thread as
//! often as any other code. Otherwise each thread that runs gets events on every CPU, which the
//! threads that it starts inherit.

use super::Access;
use super::access::explain_ring;
use super::cgroup::Cgroup;
use super::record::{self, Change, Format, MAX_STACK_BYTES, Record};
use super::switch_sampler::SwitchSampler;
use crate::model::{MILLISECOND, Nanos, SECOND};
use crate::sys::perf::bindings::perf_event_attr;
use crate::sys::perf::{PerfEvent, Ring, Scope};
use crate::sys::{self, Tid};
use rustc_hash::FxHashMap;
use std::io;

/// The most samples in a second: of one CPU, and of all together unless that leaves each fewer than
/// the default.
const MAX_RATE_HZ: f64 = 2000.0;
const MAX_TOTAL_RATE_HZ: f64 = 10_000.0;
const DEFAULT_RATE_HZ: f64 = 99.0;
/// A clock's period is this much longer or shorter at random, so that no loop of the target stays
/// in step with it.
const JITTER: f64 = 0.125;
/// A new period starts the clock anew, so it is chosen only after this many samples.
const SAMPLES_FOR_A_PERIOD: u32 = 16;
/// A ring of samples should hold those of this long, within the bounds that follow.
const RING_SECONDS: f64 = 0.3;
const SMALLEST_RING: usize = 64 << 10;
const LARGEST_RING: usize = 16 << 20;
const RING_BUDGET: usize = 256 << 20;
const LARGEST_SWITCH_RING: usize = 512 << 10;
/// Switches are not recorded while a CPU makes more records than this in a second, each of which
/// delays a switch.
const MAX_SWITCH_RECORDS: u64 = 60_000;
const SWITCH_RATE_WINDOW: Nanos = 50 * MILLISECOND;
/// They are tried again after a rest, which doubles each time.
const FIRST_REST: Nanos = SECOND;
const LONGEST_REST: Nanos = 30 * SECOND;

pub struct FeedOptions {
    pub access: Access,
    pub rate_hz: f64,
    pub pid: Tid,
    pub children: bool,
    /// How many descriptors it may use.
    pub files: usize,
}

struct Cpu {
    number: u32,
    samples: Ring,
    switches: Ring,
    /// How many records of switches it has made in the present window.
    switch_records: u64,
    /// A thread that we follow has been preempted on it in the present window.
    has_preempted: bool,
    switch_sampler: Option<SwitchSampler>,
}

/// The events of one thread, or of all threads, on one CPU.
struct Events {
    clock: PerfEvent,
    switches: PerfEvent,
    /// How many samples the clock has taken with its present period.
    samples: u32,
}

pub struct Feed {
    options: FeedOptions,
    format: Format,
    period: Nanos,
    cgroup: Option<Cgroup>,
    cpus: Vec<Cpu>,
    /// By thread and CPU. Those of a whole CPU have the thread 0.
    events: FxHashMap<(Tid, u32), Events>,
    /// By thread: an event that does nothing and is not inherited. See [`Feed::anchor`].
    anchors: FxHashMap<Tid, PerfEvent>,
    /// Whether the caller wants samples from switches, and the size of each ring for them.
    wants_switch_samples: bool,
    switch_sample_ring: usize,
    /// Records that have left their rings, in the order of time.
    pulled: Vec<Record>,
    window_began: Nanos,
    /// Until when switches are not recorded, and for how long they will not be the next time.
    rests_until: Option<Nanos>,
    next_rest: Nanos,
}

impl Feed {
    pub fn open(options: FeedOptions) -> io::Result<Feed> {
        let cpus = sys::own::online_cpus();
        if options.files < 4 * cpus {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }

        let rate_hz = options
            .rate_hz
            .min((MAX_TOTAL_RATE_HZ / cpus as f64).clamp(DEFAULT_RATE_HZ, MAX_RATE_HZ));
        // Probes and sampled events need locked memory too.
        let budget = RING_BUDGET.min(sys::own::lockable_memory() / 2) / cpus * 4 / 5;
        let wanted = ((rate_hz.max(DEFAULT_RATE_HZ) * RING_SECONDS) as usize
            * MAX_STACK_BYTES as usize)
            .next_power_of_two()
            .min(budget);
        let mut size = 1 << wanted.clamp(SMALLEST_RING, LARGEST_RING).ilog2();
        let rings = loop {
            match map_rings(size) {
                Err(error)
                    if error.kind() == io::ErrorKind::OutOfMemory && size > SMALLEST_RING =>
                {
                    size /= 2
                }
                rings => break rings?,
            }
        };

        // A child may move to any cgroup.
        let is_limited = options.access.by_cpu && !options.children;
        let mut feed = Feed {
            format: Format {
                stack_bytes: MAX_STACK_BYTES.min(size as u32 / 8),
                ..Format::STACKS
            },
            period: (SECOND as f64 / rate_hz) as Nanos,
            cgroup: is_limited.then(|| Cgroup::of(options.pid)).flatten(),
            cpus: rings,
            events: FxHashMap::default(),
            anchors: FxHashMap::default(),
            wants_switch_samples: false,
            switch_sample_ring: (size / 2).max(SMALLEST_RING),
            pulled: Vec::new(),
            window_began: sys::clock::now(),
            rests_until: None,
            next_rest: FIRST_REST,
            options,
        };

        // The kernel may have been built without events for cgroups.
        if feed.is_by_cpu() && feed.add_events(0).is_err() {
            feed.cgroup = None;
            feed.add_events(0)?;
        }
        Ok(feed)
    }

    /// Whether it tells of every thread. Otherwise it tells of those that were attached, and of
    /// their offspring.
    pub fn is_by_cpu(&self) -> bool {
        self.options.access.by_cpu
    }

    pub fn access(&self) -> Access {
        self.options.access
    }

    /// The CPU time that a sample stands for, on average.
    pub fn period(&self) -> Nanos {
        self.period
    }

    /// How many descriptors a thread takes that is attached.
    pub fn files_for_a_thread(&self) -> usize {
        2 * self.cpus.len()
    }

    /// For a feed that was opened with the id of the target's parent.
    pub fn set_target(&mut self, pid: Tid) {
        self.cgroup.iter_mut().for_each(|cgroup| cgroup.pid = pid);
    }

    /// Whether the target has left the cgroup that the events are limited to.
    pub fn has_lost_target(&self) -> bool {
        self.cgroup.as_ref().is_some_and(Cgroup::is_left)
    }

    /// The events stay when the thread has exited, because its offspring would lose theirs with
    /// them.
    pub fn attach(&mut self, tid: Tid) -> io::Result<()> {
        if self.spare_files() < self.files_for_a_thread() {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        self.add_events(tid)
    }

    /// The rings take as many descriptors as a thread does.
    fn spare_files(&self) -> usize {
        self.options
            .files
            .saturating_sub(2 * self.events.len() + self.anchors.len() + self.files_for_a_thread())
    }

    /// Keeps the clock of a thread that starts others from leaving with one of them.
    ///
    /// If a child has inherited all of its parent's events, the kernel swaps the two sets at a
    /// switch between them, to save time. What the parent's clock has counted towards its next
    /// sample is then lost when the child exits, and a parent that forks more than once in a period
    /// is never sampled. One event that is not inherited prevents that.
    pub fn anchor(&mut self, tid: Tid) {
        if self.is_by_cpu() || self.anchors.contains_key(&tid) || self.spare_files() == 0 {
            return;
        }

        let mut attributes = record::dummy();
        attributes.set_disabled(1);
        // The thread may have exited since.
        self.anchors.extend(
            PerfEvent::open(attributes, Scope::Thread(tid))
                .ok()
                .map(|event| (tid, event)),
        );
    }

    /// Takes in that a thread has exited.
    pub fn forget(&mut self, tid: Tid) {
        self.anchors.remove(&tid);
    }

    /// Asks for [`Change::Leaving`] records, about as many as the clock takes samples. They come
    /// only from events on whole CPUs, and only while switches are recorded.
    pub fn want_switch_samples(&mut self, is_wanted: bool) {
        self.wants_switch_samples = is_wanted && self.is_by_cpu();
    }

    fn add_events(&mut self, tid: Tid) -> io::Result<()> {
        let on_cpu = |cpu: &Cpu| Ok(((tid, cpu.number), self.open_events(tid, cpu)?));
        let opened = self
            .cpus
            .iter()
            .map(on_cpu)
            .collect::<io::Result<Vec<_>>>()?;
        self.events.extend(opened);
        Ok(())
    }

    fn open_events(&self, tid: Tid, cpu: &Cpu) -> io::Result<Events> {
        let mut clock = self
            .format
            .clock(jittered(self.period), self.options.access.with_kernel);
        clock.set_task(1);
        clock.set_comm(1);
        clock.set_mmap(1);
        let clock = self.open_event(clock, tid, cpu.number)?;
        clock.write_to(&cpu.samples)?;

        let mut switches = record::dummy();
        switches.set_context_switch(1);
        switches.set_disabled(self.rests_until.is_some().into());
        let switches = self.open_event(switches, tid, cpu.number)?;
        switches.write_to(&cpu.switches)?;

        Ok(Events {
            clock,
            switches,
            samples: 0,
        })
    }

    fn open_event(
        &self,
        mut attributes: perf_event_attr,
        tid: Tid,
        cpu: u32,
    ) -> io::Result<PerfEvent> {
        if self.is_by_cpu() {
            return PerfEvent::open(attributes, whole_cpu(self.cgroup.as_ref(), cpu));
        }

        attributes.set_inherit(1);
        attributes.set_inherit_thread((!self.options.children).into());
        PerfEvent::open(attributes, Scope::ThreadOnCpu(tid, cpu)).or_else(|_| {
            // Before Linux 5.13, child processes inherit what threads do.
            attributes.set_inherit_thread(0);
            PerfEvent::open(attributes, Scope::ThreadOnCpu(tid, cpu))
        })
    }

    /// Empties the rings. Of the processes that are not `wanted`, only births are kept.
    pub fn pull(&mut self, wanted: impl Fn(Tid) -> bool) {
        let is_kept = |record: &Record| match record.change {
            Change::Born { .. } | Change::Lost(_) | Change::Throttled => true,
            _ => wanted(record.pid),
        };

        let (format, before) = (self.format, self.pulled.len());
        for cpu in &mut self.cpus {
            cpu.samples.drain(|fields| {
                self.pulled
                    .extend(format.parse(fields, &wanted).filter(is_kept))
            });
            if let Some(sampler) = &mut cpu.switch_sampler {
                sampler.pull(&wanted, &mut self.pulled);
            }
        }
        let is_lost = |record: &Record| matches!(record.change, Change::Lost(_));
        let mut has_overflowed = false;
        for cpu in &mut self.cpus {
            cpu.switches.drain(|fields| {
                cpu.switch_records += 1;
                match format.parse(fields, &wanted).filter(is_kept) {
                    Some(record) if is_lost(&record) => has_overflowed = true,
                    Some(record) => {
                        cpu.has_preempted |= matches!(record.change, Change::Preempted);
                        self.pulled.push(record);
                    }
                    None => {}
                }
            });
        }

        self.jitter(before);
        self.pulled.sort_by_key(|record| record.at);
        self.limit_switch_rate(has_overflowed);
    }

    /// Takes the pulled records from before a time at which no ring had been emptied yet. A later
    /// record may still have a predecessor in another ring.
    pub fn take_before(&mut self, time: Nanos) -> Vec<Record> {
        let later = self
            .pulled
            .split_off(self.pulled.partition_point(|record| record.at < time));
        std::mem::replace(&mut self.pulled, later)
    }

    /// The records that have been pulled and not yet taken.
    pub fn pulled(&self) -> &[Record] {
        &self.pulled
    }

    /// Whether every switch is being recorded.
    pub fn has_switches(&self) -> bool {
        self.rests_until.is_none()
    }

    /// Gives new periods to the clocks that are due for one, by the pulled records from `first` on.
    fn jitter(&mut self, first: usize) {
        for record in &self.pulled[first..] {
            let Change::Sample(sample) = &record.change else {
                continue;
            };
            let tid = if self.options.access.by_cpu {
                0
            } else {
                record.tid
            };
            let Some(events) = self.events.get_mut(&(tid, sample.cpu)) else {
                continue;
            };

            events.samples += 1;
            // A clock that keeps its old period is still a good one.
            if events.samples >= SAMPLES_FOR_A_PERIOD
                && events.clock.set_period(jittered(self.period)).is_ok()
            {
                events.samples = 0;
            }
        }
    }

    fn limit_switch_rate(&mut self, has_overflowed: bool) {
        let now = sys::clock::now();
        let elapsed = now - self.window_began;
        let most = self
            .cpus
            .iter()
            .map(|cpu| cpu.switch_records)
            .max()
            .unwrap_or(0);
        let is_too_fast = most * SECOND / elapsed.max(SWITCH_RATE_WINDOW) > MAX_SWITCH_RECORDS;

        let rests_until = match self.rests_until {
            None if is_too_fast || has_overflowed => Some(now + self.next_rest),
            until => until.filter(|&until| now < until),
        };
        if rests_until != self.rests_until {
            self.rests_until = rests_until;
            self.next_rest = LONGEST_REST.min(self.next_rest << u32::from(rests_until.is_some()));
            for events in self.events.values() {
                // The kernel never refuses this for an event that is open.
                let _ = events.switches.set_enabled(rests_until.is_none());
            }
        }

        if elapsed >= SWITCH_RATE_WINDOW {
            self.adjust_switch_samplers(elapsed);
            self.window_began = now;
            self.cpus.iter_mut().for_each(|cpu| cpu.switch_records = 0);
        }
    }

    /// Opens, adjusts or closes the samplers of switches, by the records of a window that has
    /// lasted for `elapsed`.
    fn adjust_switch_samplers(&mut self, elapsed: Nanos) {
        let is_wanted = self.wants_switch_samples && self.has_switches();
        for cpu in &mut self.cpus {
            // A switch makes two records.
            let period = cpu.switch_records as f64 / 2.0 * self.period as f64 / elapsed as f64;
            match &mut cpu.switch_sampler {
                _ if !is_wanted => cpu.switch_sampler = None,
                Some(sampler) => sampler.adjust(period),
                // Where the target has not been preempted, no ring is spent. Without one, probes
                // serve alone.
                None if cpu.has_preempted => {
                    let scope = whole_cpu(self.cgroup.as_ref(), cpu.number);
                    cpu.switch_sampler =
                        SwitchSampler::open(self.format, scope, self.switch_sample_ring, period)
                            .ok();
                }
                None => {}
            }
            cpu.has_preempted = false;
        }
    }
}

fn whole_cpu(cgroup: Option<&Cgroup>, cpu: u32) -> Scope<'_> {
    cgroup.map_or(Scope::Cpu(cpu), |cgroup| {
        Scope::CgroupOnCpu(&cgroup.directory, cpu)
    })
}

/// The rings belong to events on our own thread, which record nothing themselves and last as long
/// as we do.
fn map_rings(size: usize) -> io::Result<Vec<Cpu>> {
    let mut cpus = Vec::new();
    for number in 0..sys::own::configured_cpus() as u32 {
        let map = |size: usize| {
            let mut attributes = record::dummy();
            attributes.set_disabled(1);
            Ring::map(
                PerfEvent::open(attributes, Scope::ThreadOnCpu(0, number))?,
                size,
            )
            .map_err(explain_ring)
        };
        if is_online(number) {
            let switches = map((size / 4).min(LARGEST_SWITCH_RING))?;
            cpus.push(Cpu {
                number,
                samples: map(size)?,
                switches,
                switch_records: 0,
                has_preempted: false,
                switch_sampler: None,
            });
        }
    }
    Ok(cpus)
}

/// A CPU that cannot be turned off has no such file.
fn is_online(cpu: u32) -> bool {
    std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/online"))
        .map_or(true, |state| state.starts_with(b"1"))
}

fn jittered(period: Nanos) -> Nanos {
    (period as f64 * (1.0 + JITTER * (2.0 * fastrand::f64() - 1.0))) as Nanos
}
