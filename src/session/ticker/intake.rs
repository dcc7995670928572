//! Taking new processes and threads into the roster, and into the feed.

use super::Ticker;
use super::roster::Coverage;
use crate::Error;
use crate::counters::Hint;
use crate::model::Nanos;
use crate::perf;
use crate::session::observation::{Event, Origin};
use crate::sys::{self, Tid};
use crate::target::Process;
use std::sync::Arc;

/// Where a feed needs events for each thread, those of a small process get theirs at once, asleep
/// or not.
const FILES_FOR_SLEEPERS: usize = 256;

impl Ticker {
    pub(super) fn adopt(&mut self, process: Arc<Process>, origin: Origin) {
        self.events.push(Event::Process(Arc::clone(&process)));
        // Counters report on another thread, and the recorder must have heard of the process by
        // then.
        self.send();
        let _ = self
            .setup
            .hints
            .send(Hint::Process(Arc::clone(&process), origin == Origin::Old));

        self.capturer.follow_process(&process);
        self.usage.add(Arc::clone(&process), origin == Origin::Old);
        self.roster.add_member(process, origin);
    }

    /// A child that has exited already is none of our concern.
    fn adopt_child(&mut self, child: Process, origin: Origin) {
        match child.check_access() {
            Ok(()) if self.roster.members.len() >= self.setup.options.max_processes => {
                self.events.push(Event::Note(format!(
                    "some children are not followed: rtop {}",
                    Error::OutOfDescriptors
                )))
            }
            Ok(()) => self.adopt(Arc::new(child), origin),
            Err(error) if child.find_live_thread() => {
                self.events.push(Event::Note(error.to_string()))
            }
            Err(_) => {}
        }
    }

    /// A child that has exited before this is known by its records alone.
    pub(super) fn adopt_newborn(&mut self) {
        let Some((listener, _)) = self
            .perf
            .as_ref()
            .filter(|_| !self.roster.newborn.is_empty())
        else {
            return;
        };
        let is_alive = |tid: &Tid| {
            self.roster
                .threads
                .get(tid)
                .is_some_and(|thread| thread.gone_ticks == 0)
        };
        let mut pids: Vec<Tid> = self
            .roster
            .newborn
            .iter()
            .copied()
            .filter(is_alive)
            .collect();
        pids.retain(|&pid| !listener.has_exited(pid));
        pids.sort_unstable();

        let origin = Origin::After(listener.heard_to);
        for child in pids.into_iter().filter_map(|pid| Process::open(pid).ok()) {
            self.adopt_child(child, origin);
        }
    }

    pub(super) fn find_children(&mut self) {
        let hears_births = self.perf.as_mut().is_some_and(|(listener, _)| {
            !std::mem::take(&mut listener.has_missed_births) && listener.feed.is_by_cpu()
        });
        if self.setup.options.children && !(hears_births && self.last_tick.is_some()) {
            let origin = self.last_tick.map_or(self.first_origin, Origin::After);
            for child in self
                .births
                .new_children(self.load.read(), |pid| self.roster.follows(pid))
            {
                self.adopt_child(child, origin);
            }
        }
    }

    /// Returns whether every thread is known.
    pub(super) fn list_threads(&mut self, now: Nanos) -> bool {
        let covers_all = self
            .perf
            .as_ref()
            .is_some_and(|(listener, _)| listener.feed.is_by_cpu());
        let pids: Vec<Tid> = self.roster.members.keys().copied().collect();
        pids.into_iter()
            .filter(|&pid| !self.roster.list_threads(pid, now, covers_all))
            .count()
            == 0
    }

    /// Where the feed needs events for each thread, gives them to the threads that have run and
    /// have not inherited any.
    pub(super) fn attach_to_feed(&mut self) {
        let Some((listener, _)) = self
            .perf
            .as_mut()
            .filter(|(listener, _)| !listener.feed.is_by_cpu())
        else {
            return;
        };
        let few = FILES_FOR_SLEEPERS.min(self.setup.options.feed_files / 2)
            / listener.feed.files_for_a_thread();
        let takes_all = self.last_tick.is_none() && self.roster.threads.len() <= few;

        // The record of a new thread's birth has until the next tick to say that it has inherited
        // events.
        let is_wanted = |tid: &Tid| {
            let thread = &self.roster.threads[tid];
            thread.coverage == Coverage::NotYet && (takes_all || thread.ran_at.is_some())
        };
        for tid in self
            .roster
            .due
            .iter()
            .copied()
            .filter(is_wanted)
            .collect::<Vec<_>>()
        {
            match listener.feed.attach(tid) {
                Ok(()) => {
                    self.roster.cover(tid);
                    // It may have started a thread since the last listing, which has inherited
                    // nothing.
                    self.roster
                        .members
                        .entry(self.roster.threads[&tid].pid)
                        .and_modify(|member| member.listed = None);
                }
                Err(error) if sys::is_gone(&error) => {}
                Err(error) => {
                    self.roster
                        .threads
                        .entry(tid)
                        .and_modify(|thread| thread.coverage = Coverage::Refused);
                    let result = if self.setup.options.plan.may_stop {
                        "are stopped"
                    } else {
                        "have no stack"
                    };
                    let why = perf::why_refused(&error, false);
                    self.events.push(Event::Note(format!(
                        "some running threads {result}, because {why}"
                    )));
                }
            }
        }
    }
}
