//! The end of a tick: telling the recorder, planning the next tick, and dropping what has exited.

use super::looks::LookSummary;
use super::pace::TickCost;
use super::{Ending, Ticker};
use crate::capture::Words;
use crate::counters::Hint;
use crate::model::{Nanos, SECOND, record};
use crate::perf::Feed;
use crate::session::observation::{Event, Tick};
use crate::stop::cuts;
use crate::sys::{self, Tid};
use crate::target::DescriptorShortage;
use crate::{Error, Result};
use log::{debug, trace};
use std::mem::take;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// After so many ticks in a row that ran out of descriptors, sampling ends.
const MAX_TICKS_SHORT_OF_FILES: u32 = 5;

impl Ticker {
    /// Queues all that has been observed since the last tick. `cpu_total` is [`Tick::used`].
    pub(super) fn queue_events(
        &mut self,
        summary: &LookSummary,
        watched: Vec<(Tid, Words)>,
        cpu_total: Option<Nanos>,
    ) {
        for thread in &summary.newly_active {
            self.send_hint(Hint::Active(thread.pid, thread.tid));
        }
        self.queue_news_of_stops(summary);

        let reader = self.perf.as_mut().map(|perf| &mut perf.reader);
        let lost = reader.map_or(0, |reader| take(&mut reader.lost_samples));
        let tick = Tick {
            at: sys::clock::now(),
            spacing: self.spacing(),
            observations: take(&mut self.roster.observations),
            watched,
            used: cpu_total,
            threads: self.roster.threads.len() as u32,
            pending: summary.pending.len() as u32,
            lost,
            has_wakings: self.feed().is_some_and(|feed| feed.wakings.is_some()),
        };
        trace!(
            "tick: {} threads, {} due, {} pending, {} observations, {lost} samples lost",
            tick.threads,
            self.roster.due.len(),
            tick.pending,
            tick.observations.len()
        );
        self.events.push(Event::Tick(tick));
    }

    fn queue_news_of_stops(&mut self, summary: &LookSummary) {
        if summary.has_stopped_running && !self.has_reported_stops {
            debug!("a running thread has been stopped for its stack, for the first time");
            self.has_reported_stops = true;
            self.events.push(Event::Capture(record::Capture::Ptrace));
        }

        for (pid, refusal) in self.capturer.take_new_refusals() {
            let note = format!("running threads of process {pid} cannot be stopped: {refusal}");
            debug!("{note}");
            self.events.push(Event::Note(note));
        }
        self.events
            .extend(cuts::take_new().into_iter().map(Event::Cut));
    }

    pub(super) fn plan_next_tick(&mut self, began: Instant, summary: &LookSummary) {
        // One of the machine's runnable threads is our own.
        let runnable_on_machine = self.load.runnable_lately(began).saturating_sub(1);
        let cost = TickCost {
            exempt_cpu: Duration::from_nanos(take(&mut self.unwinding_time)),
            mean_stop: summary.time_stopped / summary.stops.max(1),
            runnable_in_target: summary.runnable(),
            runnable_on_machine: runnable_on_machine as usize,
        };

        if let Some(why) = self.pace.end_tick(began, &cost) {
            debug!(
                "the rate is lowered {why}: a tick every {:?}",
                self.pace.interval()
            );
            let note = format!("the sampling rate was lowered {why}; times are still measured");
            self.events.push(Event::Note(note));
        }
    }

    /// If the tick ran out of descriptors, gives up the files that are kept open for speed. It is
    /// an error if that does not help.
    pub(super) fn check_descriptors(&mut self, shortage: DescriptorShortage) -> Result<()> {
        if !shortage.has_occurred() {
            self.ticks_short_of_files = 0;
            return Ok(());
        }

        debug!("a tick ran out of descriptors, so no file is kept open between looks");
        self.capturer.close_files();
        // A thread whose files could not be opened has been taken for gone.
        self.roster.relist_all();

        self.ticks_short_of_files += 1;
        if self.ticks_short_of_files >= MAX_TICKS_SHORT_OF_FILES {
            return Err(Error::OutOfDescriptors);
        }
        Ok(())
    }

    /// Drops what has exited. Returns an ending if the ticker cannot go on.
    pub(super) fn close_tick(
        &mut self,
        woke: Nanos,
        shortage: DescriptorShortage,
    ) -> Option<Ending> {
        self.roster.forget_old_children(woke);
        self.read_crashes();
        self.drop_exited_processes(shortage);

        if self.has_target_exited() {
            debug!("the target has exited");
            self.queue_final_cpu_total();
            self.setup
                .shared
                .has_target_exited
                .store(true, Ordering::SeqCst);
            return Some(Ending::RunIsOver);
        }

        let last_tick = self.last_tick.replace(woke);
        let is_new_second = last_tick.is_some_and(|last| last / SECOND != woke / SECOND);
        if is_new_second && self.feed().is_some_and(Feed::has_lost_target) {
            debug!("the target has moved to another cgroup, so a new ticker reopens the feed");
            return Some(Ending::Paused);
        }
        None
    }

    fn drop_exited_processes(&mut self, shortage: DescriptorShortage) {
        self.roster.processes.retain(|&pid, followed| {
            if !followed.tids.is_empty() {
                return true;
            }

            // It may have threads that we do not know of. Without descriptors, we cannot tell.
            followed.listed_count = None;
            if followed.process.find_live_thread() || shortage.has_occurred() {
                return true;
            }

            debug!("process {pid} has exited");
            self.capturer.forget_process(pid);
            self.cpu_clocks.remove(pid);
            crate::lock(&self.setup.shared.heap).forget_child(pid);
            self.events.push(Event::ProcessGone(pid));
            false
        });
    }

    /// The run of a command that we started ends with that command, even if its children live on.
    fn has_target_exited(&self) -> bool {
        let processes = &self.roster.processes;
        let has_root = processes.contains_key(&self.setup.root.pid());
        processes.is_empty() || (self.setup.options.is_ours && !has_root)
    }

    /// Once a command and all its children have exited, the kernel has their exact total for us.
    /// `/proc` rounds the time of collected children to hundredths of a second, and may not have
    /// been read lately.
    fn queue_final_cpu_total(&mut self) {
        let options = &self.setup.options;
        let is_family_gone =
            options.is_ours && options.children && self.roster.processes.is_empty();
        if is_family_gone && let Some(total) = sys::clock::of_exited_child(self.setup.root.pid()) {
            self.events.push(Event::Used(total.as_nanos() as Nanos));
        }
    }
}
