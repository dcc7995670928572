//! Taking new processes and threads into the roster, and into the feed.

use super::Ticker;
use super::thread::Coverage;
use crate::Error;
use crate::counters::Hint;
use crate::model::Nanos;
use crate::perf::{self, Feed};
use crate::session::observation::{Event, Origin};
use crate::sys::{self, Tid};
use crate::target::Process;
use log::{debug, trace};
use std::sync::Arc;

/// Where a feed needs events for each thread, the threads of a small process get theirs at once,
/// asleep or not. A process is small if that takes at most so many descriptors.
const FILES_FOR_SLEEPERS: usize = 256;

impl Ticker {
    pub(super) fn follow_process(&mut self, process: Arc<Process>, origin: Origin) {
        debug!("following process {}, of origin {origin:?}", process.pid());
        let is_old = origin == Origin::Old;

        // Counters report on another thread, and the recorder must have heard of the process by
        // then.
        self.events.push(Event::Process(Arc::clone(&process)));
        self.send_events();
        self.send_hint(Hint::Process(Arc::clone(&process), is_old));

        self.capturer.follow_process(&process);
        self.cpu_clocks.add(Arc::clone(&process), is_old);
        self.roster.add_process(process, origin);
    }

    /// Follows a child if we can, and otherwise tells the user why not.
    fn try_to_follow_child(&mut self, child: Process, origin: Origin) {
        let pid = child.pid();
        if let Err(error) = child.check_access() {
            debug!("child {pid} is not followed: {error}");
            // One that has exited already is not worth a note.
            if child.find_live_thread() {
                self.events.push(Event::Note(error.to_string()));
            }
            return;
        }

        let limit = self.setup.options.max_processes;
        if self.roster.processes.len() >= limit {
            debug!("child {pid} is not followed: we have descriptors for only {limit} processes");
            let note = format!(
                "some children are not followed: rtop {}",
                Error::OutOfDescriptors
            );
            self.events.push(Event::Note(note));
            return;
        }

        let child = Arc::new(child);
        self.follow_process(Arc::clone(&child), origin);
        crate::lock(&self.setup.shared.heap).add_child(&child);
    }

    /// Follows the children whose births the feed has told of. One that has exited by now stays
    /// known by its records alone.
    pub(super) fn follow_newborn(&mut self) {
        let Some(perf) = &self.perf else {
            return;
        };

        let is_alive = |pid: &Tid| {
            let main_thread = self.roster.threads.get(pid);
            main_thread.is_some_and(|thread| thread.gone_ticks == 0)
                && !perf.reader.has_exited(*pid)
        };
        let mut pids: Vec<Tid> = self
            .roster
            .newborn
            .iter()
            .copied()
            .filter(is_alive)
            .collect();
        pids.sort_unstable();

        let origin = Origin::After(perf.reader.read_until);
        for pid in pids {
            match Process::open(pid) {
                Ok(child) => self.try_to_follow_child(child, origin),
                Err(error) => debug!("child {pid} is not followed: {error}"),
            }
        }
    }

    /// Searches `/proc` for new children, unless the feed has told of every birth since the last
    /// tick.
    pub(super) fn search_for_children(&mut self) {
        let mut has_read_all_births = false;
        if let Some(perf) = &mut self.perf {
            let has_missed_births = std::mem::take(&mut perf.reader.has_missed_births);
            has_read_all_births = !has_missed_births && perf.reader.feed.is_by_cpu();
        }
        if !self.setup.options.children || (has_read_all_births && self.last_tick.is_some()) {
            return;
        }

        let origin = self
            .last_tick
            .map_or(self.origin_of_first_children, Origin::After);
        let newest_id = self.load.read().map(|load| load.newest_id);
        let known = std::mem::take(&mut *crate::lock(&self.setup.options.known_children));
        for child in known {
            if !self.roster.follows(child.pid()) {
                self.try_to_follow_child(child, origin);
            }
        }

        let children = self
            .child_finder
            .find_new(newest_id, |pid| self.roster.follows(pid));
        for child in children {
            self.try_to_follow_child(child, origin);
        }
    }

    /// Finds the new threads of each process. Returns whether every thread is known now.
    pub(super) fn list_threads(&mut self, now: Nanos) -> bool {
        let coverage = if self.feed().is_some_and(Feed::is_by_cpu) {
            Coverage::Covered
        } else {
            Coverage::NotYet
        };

        let pids: Vec<Tid> = self.roster.processes.keys().copied().collect();
        let mut are_all_listed = true;
        for pid in pids {
            are_all_listed &= self.roster.list_threads(pid, now, coverage);
        }
        are_all_listed
    }

    /// Where the feed needs events for each thread, gives them to the threads that have run and
    /// have not inherited any.
    pub(super) fn attach_threads_to_feed(&mut self) {
        let Some(feed) = self.feed().filter(|feed| !feed.is_by_cpu()) else {
            return;
        };
        let files_for_sleepers = FILES_FOR_SLEEPERS.min(self.setup.options.feed_files / 2);
        let is_small = self.roster.threads.len() <= files_for_sleepers / feed.files_for_a_thread();
        let takes_sleepers = self.last_tick.is_none() && is_small;

        // A new thread has no `ran_at` before its first look. So the record of its birth has until
        // the next tick to say that it has inherited events.
        let needs_events = |tid: &Tid| {
            let thread = &self.roster.threads[tid];
            thread.coverage == Coverage::NotYet && (takes_sleepers || thread.ran_at.is_some())
        };
        let tids: Vec<Tid> = self
            .roster
            .due
            .iter()
            .copied()
            .filter(needs_events)
            .collect();
        for tid in tids {
            self.attach_thread(tid);
        }
    }

    fn attach_thread(&mut self, tid: Tid) {
        let Some(perf) = &mut self.perf else {
            return;
        };
        match perf.reader.feed.attach(tid) {
            Ok(()) => {
                debug!("thread {tid} is attached to the feed");
                self.roster.cover(tid);
                // It may have started a thread since the last listing, which has inherited nothing.
                self.roster.relist(self.roster.threads[&tid].pid);
            }
            Err(error) if sys::is_gone(&error) => {
                trace!("thread {tid} exited before it had events")
            }
            Err(error) => self.leave_out_of_feed(tid, &error),
        }
    }

    fn leave_out_of_feed(&mut self, tid: Tid, error: &std::io::Error) {
        debug!("thread {tid} is left out of the feed: {error}");
        if let Some(thread) = self.roster.threads.get_mut(&tid) {
            thread.coverage = Coverage::Refused;
        }

        let result = if self.setup.options.plan.may_stop {
            "are stopped"
        } else {
            "have no stack"
        };
        let why = perf::why_refused(error, false);
        let note = format!("some running threads {result}, because {why}");
        self.events.push(Event::Note(note));
    }
}
