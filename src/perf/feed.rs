//! All that the kernel tells of the threads that we follow, in the order of time: clock samples,
//! switches, births and exits.
//!
//! Where we may, an event watches each whole CPU. That needs nothing for each thread, and samples a
//! brief thread as often as any other code. Otherwise each thread that runs is *attached*: it gets
//! events on every CPU, which the threads that it starts inherit.

use super::Access;
use super::cgroup::Cgroup;
use super::record::{self, Change, Format, Record};
use super::rings::{self, CpuRings, Rings, SMALLEST_RING};
use super::switch_limit::{self, SwitchLimit};
use super::switch_sampler::SwitchSampler;
use super::wakings::Wakings;
use crate::model::{Nanos, SECOND};
use crate::sys::perf::bindings::perf_event_attr;
use crate::sys::perf::{PerfEvent, Scope};
use crate::sys::{self, Tid};
use rustc_hash::FxHashMap;
use std::io;

/// A clock's period is longer or shorter at random by up to this fraction, so that no loop of the
/// target stays in step with it for long.
pub const JITTER: f64 = 0.125;
/// A new period starts the clock anew, so it is chosen only after this many samples.
pub const SAMPLES_FOR_A_PERIOD: u32 = 16;
/// On each CPU, the rings take this many descriptors, and so do the events of each thread.
const FILES_FOR_A_CPU: usize = 2;
/// The events that watch a whole CPU are kept under this thread id.
const ALL_THREADS: Tid = 0;

pub struct FeedOptions {
    pub access: Access,
    pub rate_hz: f64,
    pub pid: Tid,
    /// Whether the processes that the target starts are followed too.
    pub children: bool,
    /// How many descriptors the feed may use.
    pub files: usize,
}

struct Cpu {
    rings: CpuRings,
    /// How many records of switches it has made in the present window.
    switch_records: u64,
    /// A thread that we follow has been preempted on it in the present window.
    has_preempted: bool,
    switch_sampler: Option<SwitchSampler>,
}

impl Cpu {
    fn new(rings: CpuRings) -> Cpu {
        Cpu {
            rings,
            switch_records: 0,
            has_preempted: false,
            switch_sampler: None,
        }
    }
}

/// The events of one thread, or of all threads, on one CPU.
struct Events {
    clock: PerfEvent,
    switches: PerfEvent,
    /// How many samples the clock has taken with its present period.
    samples: u32,
}

/// The events on a set of threads, and their records. [`Feed::pull`] moves the records out of the
/// kernel's rings, and [`Feed::take_before`] hands them over in order.
pub struct Feed {
    options: FeedOptions,
    format: Format,
    period: Nanos,
    cgroup: Option<Cgroup>,
    cpus: Vec<Cpu>,
    /// By thread and CPU.
    events: FxHashMap<(Tid, u32), Events>,
    /// By thread: an event that does nothing and is not inherited. See [`Feed::anchor`].
    anchors: FxHashMap<Tid, PerfEvent>,
    /// Whether the caller wants samples from switches, and the size of each ring for them.
    wants_switch_samples: bool,
    switch_sample_ring: usize,
    /// Records that have left their rings, in the order of time.
    pulled: Vec<Record>,
    /// The start of the window in which the rate of switches is being measured.
    window_began: Nanos,
    switch_limit: SwitchLimit,
    /// With these, the feed has [`Change::Woke`] records too.
    pub wakings: Option<Wakings>,
}

impl Feed {
    pub fn open(options: FeedOptions) -> io::Result<Feed> {
        // The least that is of use is the rings and one set of events.
        let cpus = sys::own::online_cpus();
        if options.files < 2 * FILES_FOR_A_CPU * cpus {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }

        let rate_hz = rings::limit_rate(options.rate_hz);
        let rings = Rings::map(rate_hz)?;

        // A child may move to any cgroup, so events that follow children are not limited to one.
        let cgroup = if options.access.by_cpu && !options.children {
            Cgroup::of(options.pid)
        } else {
            None
        };

        let mut feed = Feed {
            options,
            format: Format {
                stack_bytes: rings.stack_bytes(),
                ..Format::STACKS
            },
            period: (SECOND as f64 / rate_hz) as Nanos,
            cgroup,
            cpus: rings.by_cpu.into_iter().map(Cpu::new).collect(),
            events: FxHashMap::default(),
            anchors: FxHashMap::default(),
            wants_switch_samples: false,
            switch_sample_ring: (rings.size / 2).max(SMALLEST_RING),
            pulled: Vec::new(),
            window_began: sys::clock::now(),
            switch_limit: SwitchLimit::new(),
            wakings: None,
        };

        // The kernel may have been built without events for cgroups.
        if feed.is_by_cpu()
            && let Err(error) = feed.add_events(ALL_THREADS)
        {
            log::debug!("cannot watch whole CPUs, and trying again without a cgroup: {error}");
            feed.cgroup = None;
            feed.add_events(ALL_THREADS)?;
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
        FILES_FOR_A_CPU * self.cpus.len()
    }

    /// Names the target, for a feed that was opened with the id of the target's parent.
    pub fn set_target(&mut self, pid: Tid) {
        if let Some(cgroup) = &mut self.cgroup {
            cgroup.pid = pid;
        }
    }

    /// Whether the target has left the cgroup that the events are limited to.
    pub fn has_lost_target(&self) -> bool {
        self.cgroup.as_ref().is_some_and(Cgroup::has_lost_process)
    }

    /// Opens events for a thread and for those that it starts.
    ///
    /// The events stay when the thread has exited, because its offspring would lose theirs with
    /// them.
    pub fn attach(&mut self, tid: Tid) -> io::Result<()> {
        if self.spare_files() < self.files_for_a_thread() {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        self.add_events(tid)
    }

    fn spare_files(&self) -> usize {
        let for_rings = FILES_FOR_A_CPU * self.cpus.len();
        let for_events = FILES_FOR_A_CPU * self.events.len();
        let used = for_rings + for_events + self.anchors.len();
        self.options.files.saturating_sub(used)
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
        match PerfEvent::open(attributes, Scope::Thread(tid)) {
            Ok(event) => {
                self.anchors.insert(tid, event);
            }
            // The thread may have exited since.
            Err(error) => log::debug!("cannot anchor the clock of thread {tid}: {error}"),
        }
    }

    /// Closes the anchor of a thread that has exited.
    pub fn forget(&mut self, tid: Tid) {
        self.anchors.remove(&tid);
    }

    /// Asks for [`Change::Leaving`] records, about as many as the clock takes samples. They come
    /// only from events on whole CPUs, and only while switches are recorded.
    pub fn want_switch_samples(&mut self, is_wanted: bool) {
        self.wants_switch_samples = is_wanted && self.is_by_cpu();
    }

    /// Opens the events of a thread on every CPU, or on none if one fails.
    fn add_events(&mut self, tid: Tid) -> io::Result<()> {
        let mut opened = Vec::new();
        for Cpu { rings, .. } in &self.cpus {
            let events = self.open_events(tid, rings)?;
            opened.push(((tid, rings.cpu), events));
        }

        self.events.extend(opened);
        Ok(())
    }

    fn open_events(&self, tid: Tid, rings: &CpuRings) -> io::Result<Events> {
        // The clock also tells of births and exits, of `exec`, and of new code.
        let with_kernel = self.options.access.with_kernel;
        let mut clock = self.format.clock(jittered(self.period), with_kernel);
        clock.set_task(1);
        clock.set_comm(1);
        clock.set_mmap(1);
        let clock = self.open_event(clock, tid, rings.cpu)?;
        clock.write_to(&rings.samples)?;

        let mut switches = record::dummy();
        switches.set_context_switch(1);
        switches.set_disabled(self.switch_limit.is_paused().into());
        let switches = self.open_event(switches, tid, rings.cpu)?;
        switches.write_to(&rings.switches)?;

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
        PerfEvent::open(attributes, Scope::ThreadOnCpu(tid, cpu)).or_else(|error| {
            // Before Linux 5.13, child processes inherit what threads do.
            log::trace!("retrying an event on thread {tid} without inherit_thread: {error}");
            attributes.set_inherit_thread(0);
            PerfEvent::open(attributes, Scope::ThreadOnCpu(tid, cpu))
        })
    }

    /// Empties the rings. Of the processes that are not `wanted`, only births are kept. Records of
    /// lost or throttled samples are always kept.
    pub fn pull(&mut self, wanted: impl Fn(Tid) -> bool) {
        let first_new = self.pulled.len();
        self.pull_samples(&wanted);
        let has_overflowed = self.pull_switches(&wanted);

        if let Some(wakings) = &mut self.wakings {
            wakings.pull(&mut self.pulled);
        }

        self.jitter(first_new);
        self.pulled.sort_by_key(|record| record.at);
        self.limit_switch_rate(has_overflowed);
    }

    fn pull_samples(&mut self, wanted: &impl Fn(Tid) -> bool) {
        for cpu in &mut self.cpus {
            cpu.rings.samples.drain(|fields| {
                if let Some(record) = self.format.parse(fields, wanted)
                    && is_kept(&record, wanted)
                {
                    self.pulled.push(record);
                }
            });

            if let Some(sampler) = &mut cpu.switch_sampler {
                sampler.pull(wanted, &mut self.pulled);
            }
        }
    }

    /// Returns whether a ring has overflowed.
    fn pull_switches(&mut self, wanted: &impl Fn(Tid) -> bool) -> bool {
        let mut has_overflowed = false;
        for cpu in &mut self.cpus {
            cpu.rings.switches.drain(|fields| {
                cpu.switch_records += 1;
                let Some(record) = self.format.parse(fields, wanted) else {
                    return;
                };

                if matches!(record.change, Change::Lost(_)) {
                    has_overflowed = true;
                } else if is_kept(&record, wanted) {
                    cpu.has_preempted |= matches!(record.change, Change::Preempted);
                    self.pulled.push(record);
                }
            });
        }
        has_overflowed
    }

    /// Takes the pulled records from before `time`. The caller must have read `time` from the clock
    /// before the last pull began. Later records stay, because a record that precedes one of them
    /// may still be in another ring.
    pub fn take_before(&mut self, time: Nanos) -> Vec<Record> {
        record::take_before(&mut self.pulled, time)
    }

    /// The records that have been pulled and not yet taken.
    pub fn pulled(&self) -> &[Record] {
        &self.pulled
    }

    /// Whether every switch is being recorded.
    pub fn has_switches(&self) -> bool {
        !self.switch_limit.is_paused()
    }

    /// Gives new periods to the clocks that are due for one, by the pulled records from `first` on.
    fn jitter(&mut self, first: usize) {
        for record in &self.pulled[first..] {
            let Change::Sample(sample) = &record.change else {
                continue;
            };
            let tid = if self.options.access.by_cpu {
                ALL_THREADS
            } else {
                record.tid
            };
            let Some(events) = self.events.get_mut(&(tid, sample.cpu)) else {
                continue;
            };

            events.samples += 1;
            if events.samples < SAMPLES_FOR_A_PERIOD {
                continue;
            }
            match events.clock.set_period(jittered(self.period)) {
                Ok(()) => events.samples = 0,
                Err(error) => log::trace!("a clock keeps its old period: {error}"),
            }
        }
    }

    /// Pauses or resumes the recording of switches, and starts a new window when one is over.
    fn limit_switch_rate(&mut self, has_overflowed: bool) {
        let now = sys::clock::now();
        let elapsed = now - self.window_began;
        let is_too_fast = |cpu: &Cpu| switch_limit::is_exceeded(cpu.switch_records, elapsed);
        let has_too_many = has_overflowed || self.cpus.iter().any(is_too_fast);

        let had_switches = self.has_switches();
        self.switch_limit.update(now, has_too_many);
        if self.has_switches() != had_switches {
            self.enable_or_disable_switches();
        }

        if elapsed >= switch_limit::WINDOW {
            self.adjust_switch_samplers(elapsed);
            self.window_began = now;
            for cpu in &mut self.cpus {
                cpu.switch_records = 0;
                cpu.has_preempted = false;
            }
        }
    }

    fn enable_or_disable_switches(&self) {
        for events in self.events.values() {
            if let Err(error) = events.switches.set_enabled(self.has_switches()) {
                log::debug!("cannot pause or resume the recording of switches: {error}");
            }
        }
    }

    /// Opens, adjusts or closes the samplers of switches, by the records of a window that has
    /// lasted for `elapsed`.
    fn adjust_switch_samplers(&mut self, elapsed: Nanos) {
        let is_wanted = self.wants_switch_samples && self.has_switches();
        for cpu in &mut self.cpus {
            if !is_wanted {
                cpu.switch_sampler = None;
                continue;
            }

            // A switch makes two records, and one switch is sampled for each period of the clock.
            let switches = cpu.switch_records as f64 / 2.0;
            let period = switches * self.period as f64 / elapsed as f64;

            if let Some(sampler) = &mut cpu.switch_sampler {
                sampler.adjust(period);
            } else if cpu.has_preempted {
                // A ring is spent only where the target has been preempted. Without one, probes
                // serve alone.
                let scope = whole_cpu(self.cgroup.as_ref(), cpu.rings.cpu);
                match SwitchSampler::open(self.format, scope, self.switch_sample_ring, period) {
                    Ok(sampler) => cpu.switch_sampler = Some(sampler),
                    Err(error) => log::trace!("cannot sample the switches of a CPU: {error}"),
                }
            }
        }
    }
}

fn is_kept(record: &Record, wanted: impl Fn(Tid) -> bool) -> bool {
    match record.change {
        Change::Born { .. } | Change::Lost(_) | Change::Throttled => true,
        _ => wanted(record.pid),
    }
}

fn whole_cpu(cgroup: Option<&Cgroup>, cpu: u32) -> Scope<'_> {
    match cgroup {
        Some(cgroup) => Scope::CgroupOnCpu(&cgroup.directory, cpu),
        None => Scope::Cpu(cpu),
    }
}

fn jittered(period: Nanos) -> Nanos {
    let deviation = JITTER * (2.0 * fastrand::f64() - 1.0);
    (period as f64 * (1.0 + deviation)) as Nanos
}
