//! One tick, step by step. The comment of the parent module walks through it.

use super::holder_probes;
use super::looks::{Conditions, LookSummary, Looks};
use super::queue_probes::TickTiming;
use super::{Ending, Ticker};
use crate::Result;
use crate::capture::{Words, read_words};
use crate::model::Nanos;
use crate::perf::Feed;
use crate::session::observation::Spacing;
use crate::sys::{self, Tid};
use crate::target::DescriptorShortage;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// How long a tick waits for its stops. Those that come later go to a later tick.
const STOP_WAIT: Duration = Duration::from_millis(2);
/// The feed's rings are emptied after so many looks, since they would overflow during thousands.
const LOOKS_BETWEEN_PULLS: usize = 256;

impl Ticker {
    /// `is_last` says that a pause or the end of the run follows, so the CPU clocks are read, the
    /// threads listed and the sweeps made whatever their budgets say. Returns an ending if the tick
    /// has found that the ticker cannot go on.
    pub(super) fn tick(&mut self, began: Instant, is_last: bool) -> Result<Option<Ending>> {
        let woke = sys::clock::now();
        let shortage = DescriptorShortage::watch();

        // These two are read first, so that the feed's records and the looks, which are read later,
        // include every switch and all the CPU time that led to these values.
        let watched = self.read_watched_words();
        let cpu_total = self.read_cpu_total_if_due(woke, is_last);

        let keeps_snapshots = self.setup.shared.wants_snapshots.load(Ordering::Relaxed);
        self.capturer.keep_snapshots(keeps_snapshots);
        if let Some(perf) = &mut self.perf {
            perf.reader.samples.keeps_snapshots = keeps_snapshots;
            perf.reader.read(&mut self.roster);
            perf.reader.pace_wakings();
            perf.queue_probes
                .collect(&self.roster, &mut perf.reader.samples);
        }

        self.follow_newborn();
        self.search_for_children();
        self.unwind_samples();

        if is_last {
            self.roster.renew_listing_budgets();
        }
        let are_all_listed = self.list_threads(woke);
        self.attach_threads_to_feed();

        let conditions = self.conditions(began, woke, is_last, cpu_total.is_some());
        let summary = self.look_at_threads(conditions);
        self.probe(&summary.runnable_in_feed, woke);
        self.cpu_clocks.read_baselines();
        self.read_tracepoints(woke);

        // The recorder gives the part of the total that no thread accounts for to threads that came
        // and went unseen. That would be wrong if we had skipped a thread.
        let is_complete = are_all_listed && !summary.has_put_off_sweep;
        let cpu_total = if is_complete { cpu_total } else { None };
        self.queue_events(&summary, watched, cpu_total);

        self.plan_next_tick(began, &summary);
        self.check_descriptors(shortage)?;
        Ok(self.close_tick(woke, shortage))
    }

    pub(super) fn spacing(&self) -> Spacing {
        let looks = self.pace.interval().as_nanos() as Nanos;
        Spacing {
            looks,
            running: self.feed().map_or(looks, Feed::period),
            misses_brief_threads: self.feed().is_some_and(|feed| !feed.is_by_cpu()),
        }
    }

    /// The owner words of each process's contended locks. The recorder chooses which those are.
    fn read_watched_words(&mut self) -> Vec<(Tid, Words)> {
        if let Some(new_list) = crate::lock(&self.setup.shared.to_watch).take() {
            for (&pid, followed) in &mut self.roster.processes {
                let its_own = new_list.iter().filter(|&&(owner, _)| owner == pid);
                followed.watched = its_own.map(|&(_, address)| address).collect();
                self.capturer.watch(pid, followed.watched.clone());
            }
        }

        let mut words = Vec::new();
        for (&pid, followed) in &self.roster.processes {
            if !followed.watched.is_empty() {
                words.push((pid, read_words(&followed.process, &followed.watched)));
            }
        }
        words
    }

    /// The CPU time that the processes have used by their own clocks, or `None` if this tick does
    /// not read it. The total is of use only if some CPU time may be in no thread's account, and
    /// only if no sweep of this tick will be put off. The last tick always reads it.
    fn read_cpu_total_if_due(&mut self, now: Nanos, is_last: bool) -> Option<Nanos> {
        let processes = || self.roster.processes.values();
        let may_have_missed_time =
            self.roster.has_lost_thread || processes().any(|one| !one.is_fully_recorded);
        let can_see_all =
            processes().all(|one| one.is_fully_recorded || one.dormancy.budget.allows(now));
        let is_due = may_have_missed_time && can_see_all && self.cpu_clocks.budget.allows(now);
        if !is_due && !is_last {
            return None;
        }

        self.roster.has_lost_thread = false;
        Some(self.cpu_clocks.read_total())
    }

    fn conditions(
        &mut self,
        began: Instant,
        woke: Nanos,
        is_last: bool,
        needs_exact_totals: bool,
    ) -> Conditions {
        let preempts_at_random = self.pace.preempts_at_random(began);
        let options = &self.setup.options;
        let reader = self.perf.as_ref().map(|perf| &perf.reader);
        Conditions {
            woke,
            last_woke: self.last_tick.unwrap_or(woke),
            spacing: self.spacing(),
            cpu: sys::own::cpu(),
            preempts_at_random,
            is_last,
            needs_exact_totals,
            feed: self.feed().map(Feed::access),
            switches_known_until: reader.and_then(|reader| reader.switches_known_until()),
            lacks_kernel: self.feed().is_some_and(|feed| !feed.access().with_kernel),
            may_stop: options.plan.may_stop,
            has_schedules: self.has_schedules,
            samples_events: !options.sampled.events.is_empty(),
        }
    }

    /// Looks at the threads that are due, and at those that may have run unnoticed.
    fn look_at_threads(&mut self, conditions: Conditions) -> LookSummary {
        let due = self.due_threads_in_order();
        let mut looks = Looks {
            roster: &mut self.roster,
            capturer: &mut self.capturer,
            own_cpus: &self.own_cpus,
            conditions,
            summary: LookSummary::default(),
        };

        for (index, tid) in due.into_iter().enumerate() {
            looks.look(tid);
            if (index + 1).is_multiple_of(LOOKS_BETWEEN_PULLS)
                && let Some(perf) = &mut self.perf
            {
                perf.reader.pull(looks.roster);

                // The pull may have turned the records of switches off. The sweep must know that,
                // or it would count on them to tell when a dormant thread wakes.
                if perf.reader.switches_known_until().is_none() {
                    looks.conditions.switches_known_until = None;
                }
            }
        }

        looks.sweep();
        looks.await_pending(STOP_WAIT.min(self.pace.interval() / 2));
        looks.summary
    }

    /// The order is random, because our work in a tick disturbs the threads that are looked at
    /// late, and that must not always hit the same ones. Threads that have had no look yet come
    /// first, since they may exit soon.
    fn due_threads_in_order(&self) -> Vec<Tid> {
        let mut due: Vec<Tid> = self.roster.due.iter().copied().collect();
        if self.last_tick.is_some() {
            fastrand::shuffle(&mut due);
            due.sort_by_key(|tid| self.roster.threads[tid].looks > 0);
        }
        due
    }

    /// Asks for single samples of some of the `runnable` threads.
    fn probe(&mut self, runnable: &[Tid], woke: Nanos) {
        let interval = self.spacing().looks;
        let Some(perf) = &mut self.perf else {
            return;
        };

        let roster = &mut self.roster;
        holder_probes::probe(
            &mut perf.holder_probes,
            runnable,
            woke,
            roster,
            &mut perf.reader,
        );

        let timing = TickTiming { woke, interval };
        let preemptions = &perf.reader.preemptions;
        perf.queue_probes
            .probe(runnable, timing, roster, &self.capturer, preemptions);

        self.unwind_samples();
    }
}
