//! The fold: what each record does to a profile.
//!
//! Records may come from an untrusted file. Every id is checked here, so that readers of the
//! profile can index its tables without a check.

use super::history::Sample;
use super::pauses::Charge;
use super::{Cell, Counter, Deadlock, Invalid, MAX_TOTAL, Profile, Thread, check};
use crate::model::metric::{LOCK_BLAME, Metric, MetricKind};
use crate::model::record::{Record, Stuck};
use crate::model::{CellId, CounterId, MetricId, Micros, ObjectId, ThreadId};

const MAX_COUNTERS: usize = 64;
/// A thread's stopped time is capped at about 50 days, so that sums of them cannot overflow.
const MAX_STOPPED: Micros = u32::MAX as u64 * 1000;
/// So is one charge of blame.
const MAX_CHARGE: Micros = MAX_STOPPED;

impl Profile {
    /// Adds a record. After an error, the profile is not fit for use.
    pub fn apply(&mut self, record: Record) -> Result<(), Invalid> {
        match record {
            Record::Run(run) => {
                check(run.rate_hz > 0.0)?;
                self.run = run;
            }
            Record::Tick {
                elapsed,
                taken,
                due,
                lost,
            } => self.tick(elapsed, taken, due, lost)?,
            Record::Capture(capture) => self.quality.add_capture(capture),
            Record::CutCalls(count) => self.quality.add_cut_calls(count),
            Record::Note(note) => self.quality.notes.push(note),
            Record::End => self.quality.is_complete = true,

            Record::Module(module) => _ = self.code.modules.push(module),
            Record::Location(location) => self.code.add_location(location)?,
            Record::Stack { caller, location } => self.code.add_stack(caller, location)?,

            Record::Thread { pid, tid, name } => {
                self.threads
                    .push(Thread::new(pid, tid, name, self.clock.now));
            }
            Record::Rename { thread, name } => self.thread_mut(thread)?.name = name,
            Record::Member { thread, program } => {
                self.thread_mut(thread)?.program = Some(program.into());
            }
            Record::Exit(thread) => {
                self.thread_mut(thread)?.has_exited = true;
                self.switch_episode(thread, self.clock.now, None);
            }
            Record::Unknown(thread) => {
                check(self.threads.has(thread))?;
                self.switch_episode(thread, self.clock.now, None);
            }
            Record::Enter {
                thread,
                ago,
                stack,
                state,
            } => {
                let cell = self.cell_id(Cell {
                    thread,
                    stack,
                    state,
                })?;
                self.switch_episode(thread, self.clock.before(ago)?, Some(cell));
            }
            Record::Leave { thread, ago } => {
                check(self.threads.has(thread))?;
                self.leave_episode(thread, self.clock.before(ago)?);
            }
            Record::Spent {
                thread,
                ago,
                length,
                stack,
                state,
            } => {
                let end = self.clock.before(ago)?;
                let start = end.checked_sub(length).ok_or(Invalid)?;
                let cell = self.cell_id(Cell {
                    thread,
                    stack,
                    state,
                })?;
                self.spend(cell, start..end);
            }
            Record::Stay(stay) => self.add_stay(stay)?,
            Record::Stopped { thread, length } => self.add_stop(thread, length)?,

            Record::Object(object) => {
                check(object.lock.is_none_or(|lock| self.waits.objects.has(lock)))?;
                self.waits.add_object(object);
            }
            Record::Named { object, name } => {
                self.waits.objects.get_mut(object).ok_or(Invalid)?.name = Some(name);
            }
            Record::Waiters { object, count } => self.add_waiters(object, count)?,
            Record::Deadlock(cycle) => self.add_deadlock(cycle, false)?,
            Record::LikelyDeadlock(cycle) => self.add_deadlock(cycle, true)?,
            Record::Wakers => self.add_metric(Metric::wake_blame())?,

            Record::Metric { name, unit } => {
                let kind = MetricKind::Event;
                self.add_metric(Metric { name, unit, kind })?;
            }
            Record::Sample {
                metric,
                thread,
                stack,
                state,
                value,
            } => {
                self.add_sample(
                    Cell {
                        thread,
                        stack,
                        state,
                    },
                    Sample { metric, value },
                )?;
            }
            Record::Lost { metric, samples } => self.add_lost(metric, samples)?,

            Record::Counter { name, universal } => {
                check(self.counters.len() < MAX_COUNTERS)?;
                self.counters.push(Counter::new(name, universal));
            }
            Record::Missing { counter, why } => {
                self.counters.get_mut(counter).ok_or(Invalid)?.missing = Some(why);
            }
            Record::Count {
                counter,
                thread,
                amount,
                is_scaled,
            } => {
                self.add_count(counter, thread, amount, is_scaled)?;
            }

            Record::Resident(bytes) => self.add_resident(bytes),
            Record::Descriptors(descriptors) => self.add_descriptors(descriptors),
            Record::Opener(stack) => {
                check(self.code.stacks.has(stack))?;
                self.processes.opener = Some(stack);
            }
            Record::Children(children) => self.processes.unfollowed = children,
            Record::Title { pid, title } => _ = self.processes.titles.insert(pid, title),
            Record::Tasks(listing) => self.add_tasks(listing)?,
            Record::TaskWaits(waits) => self.add_task_waits(waits)?,
            Record::Crash(crash) => self.add_crash(crash)?,
            Record::Ended(ending) => self.processes.ending = Some(ending),

            Record::Heap {
                interval,
                from_start,
                checked,
                strays,
            } => {
                self.start_heap(interval, from_start, checked)?;
                self.heap_mut()?.strays = strays;
            }
            Record::Blocks { at, changes } => self.change_heap(at.min(MAX_TOTAL), changes)?,
            Record::Dropped { allocations, frees } => {
                self.heap_mut()?.add_dropped(allocations, frees)
            }
            Record::Leaks(leaks) => self.add_leaks(leaks)?,
            Record::Misuse(misuse) => self.add_misuse(misuse)?,
            Record::HeapEnd => self.heap_mut()?.is_tracking = false,

            Record::LockCheck => _ = self.lock_check.get_or_insert_default(),
            Record::LockGap(why) => self.add_lock_gap(why)?,
            Record::LockOrder(cycle) => self.add_lock_order(cycle)?,
            Record::LockCounts(counts) => self.add_lock_counts(counts)?,

            Record::Probe(about) => self.add_probe(about)?,
            Record::Hits(hits) => self.add_hits(hits)?,
            Record::SlowCall(call) => self.add_slow_call(call)?,
            Record::Covered { probe, coverage } => self.add_coverage(probe, coverage)?,
            Record::Remark { probe, text } => self.probes.add_remark(probe, text)?,
            Record::Unclosed(list) => self.set_unclosed(list)?,
            Record::ProbeEnd(probe) => self.probes.end(probe)?,
        }
        Ok(())
    }

    /// Checks the ids in a cell, and adds the cell if it is new.
    pub(super) fn cell_id(&mut self, cell: Cell) -> Result<CellId, Invalid> {
        check(self.threads.has(cell.thread))?;
        check(self.code.stacks.has(cell.stack))?;
        if let Some(object) = cell.state.object() {
            check(self.waits.objects.has(object))?;
        }
        Ok(self.cells.intern(cell))
    }

    pub(super) fn add_metric(&mut self, metric: Metric) -> Result<(), Invalid> {
        self.metrics.add(metric)?;
        self.values.add_column();
        Ok(())
    }

    fn thread_mut(&mut self, thread: ThreadId) -> Result<&mut Thread, Invalid> {
        self.threads.get_mut(thread).ok_or(Invalid)
    }

    fn tick(&mut self, elapsed: Micros, taken: u32, due: u32, lost: u64) -> Result<(), Invalid> {
        self.clock.advance(elapsed)?;
        for counter in self.counters.iter_mut() {
            counter.pass_time(self.clock.now);
        }

        if self.clock.is_in_window() && elapsed > 0 {
            self.quality.add_tick(taken, due, lost);
            self.waits.update_peaks();
            if taken > 0 {
                let counts = &mut self.processes.thread_counts;
                counts.add(self.clock.now, due.into());
            }
        } else {
            self.waits.postpone_peaks();
        }
        Ok(())
    }

    fn add_stop(&mut self, thread: ThreadId, length: Micros) -> Result<(), Invalid> {
        let length = self.clock.if_in_window(length);
        let thread = self.thread_mut(thread)?;
        thread.stopped_us = thread.stopped_us.saturating_add(length).min(MAX_STOPPED);
        Ok(())
    }

    fn add_waiters(&mut self, object: ObjectId, count: u32) -> Result<(), Invalid> {
        check(self.waits.objects.has(object))?;
        self.waits
            .raise_peak(object, self.clock.if_in_window(count));
        Ok(())
    }

    fn add_deadlock(&mut self, cycle: Vec<Stuck>, is_likely: bool) -> Result<(), Invalid> {
        for stuck in &cycle {
            check(self.threads.has(stuck.thread) && self.code.stacks.has(stuck.stack))?;
        }
        self.waits.deadlocks.push(Deadlock { cycle, is_likely });
        Ok(())
    }

    fn add_sample(&mut self, cell: Cell, sample: Sample) -> Result<(), Invalid> {
        check(self.metrics.has(sample.metric))?;
        let id = self.cell_id(cell)?;
        let at = self.clock.now;

        if sample.metric == LOCK_BLAME {
            let length = sample.value.min(MAX_CHARGE);
            self.pauses.add_charge(Charge { at, cell, length });
        }
        if self.clock.is_in_window() {
            self.values.add(&[sample.metric], id, sample.value);
            self.history.add_sample(id, sample, at);
        }
        Ok(())
    }

    fn add_lost(&mut self, metric: MetricId, samples: u64) -> Result<(), Invalid> {
        check(self.metrics.has(metric))?;
        self.quality
            .add_lost(metric, self.clock.if_in_window(samples));
        Ok(())
    }

    fn add_count(
        &mut self,
        counter: CounterId,
        thread: Option<ThreadId>,
        amount: u64,
        is_scaled: bool,
    ) -> Result<(), Invalid> {
        check(self.counters.has(counter))?;
        let amount = self.clock.if_in_window(amount);
        let now = self.clock.now;

        if let Some(thread) = thread {
            let thread = self.thread_mut(thread)?;
            if amount > 0 {
                thread.ran_at = now;
            }
        }
        self.counters[counter].add(thread, amount, is_scaled, now);
        Ok(())
    }

    fn add_resident(&mut self, bytes: u64) {
        if self.clock.is_in_window() {
            self.resident.add(self.clock.now, bytes);
        }
    }
}
