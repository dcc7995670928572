//! Taking in the records of a perf feed: switches mark threads as due, births and exits change the
//! roster, and samples are queued for unwinding.

use super::preemptions::Preemptions;
use super::remappings::Remapping;
use super::roster::{Fork, Roster};
use super::samples::{PendingSample, SampleQueue};
use crate::capture::{Capturer, Words};
use crate::model::Nanos;
use crate::perf::{Change, Context, Feed, RawSample, Record};
use crate::session::observation::{Activity, Purpose, Seen, Waking};
use crate::sys::{self, Tid};
use log::{debug, trace};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::sync::LazyLock;

const MAX_UNRELATED_PIDS: usize = 4096;

static OWN_PID: LazyLock<Tid> = LazyLock::new(|| std::process::id() as Tid);

pub struct FeedReader {
    pub feed: Feed,
    follows_children: bool,
    /// The records up to this time have been taken in.
    pub read_until: Nanos,
    /// Every switch is being recorded. The feed turns that off for a while if there are too many.
    has_switches: bool,
    /// When the latest window of recorded wake-ups began.
    wakings_known_since: Nanos,
    /// Records have been lost, and some may have been of births.
    pub has_missed_births: bool,
    /// How many samples the kernel has dropped since the last tick.
    pub lost_samples: u64,
    pub samples: SampleQueue,
    pub preemptions: Preemptions,
    /// The threads that have exited, with the time. They stay on the roster until their samples are
    /// unwound.
    exits: BTreeMap<Tid, Nanos>,
    /// Processes that are known not to be children of the target. When children are followed, the
    /// records of any other unknown process are kept, because the record of its birth may be in a
    /// ring that has not been emptied yet.
    unrelated_pids: FxHashSet<Tid>,
}

impl FeedReader {
    pub fn new(feed: Feed, follows_children: bool) -> FeedReader {
        FeedReader {
            feed,
            follows_children,
            read_until: sys::clock::now(),
            has_switches: true,
            wakings_known_since: 0,
            has_missed_births: false,
            lost_samples: 0,
            samples: SampleQueue::new(),
            preemptions: Preemptions::default(),
            exits: BTreeMap::new(),
            unrelated_pids: FxHashSet::default(),
        }
    }

    /// `None` while switches are not recorded.
    pub fn switches_known_until(&self) -> Option<Nanos> {
        self.has_switches.then_some(self.read_until)
    }

    /// Whether the thread's exit has been read, and not yet flushed.
    pub fn has_exited(&self, tid: Tid) -> bool {
        self.exits.contains_key(&tid)
    }

    /// Takes in all that has happened until now. [`FeedReader::flush`] has to follow.
    pub fn read(&mut self, roster: &mut Roster) {
        let now = sys::clock::now();
        self.samples.earn_credit(now - self.read_until);
        self.samples.remappings.forget_old(self.read_until);
        self.pull(roster);

        // When the records of switches come on again, some from before they went off may still be
        // waiting. So switches count only from the next read on.
        let feed_has_switches = self.feed.has_switches();
        self.has_switches &= feed_has_switches;
        for record in self.feed.take_before(now) {
            self.take_record(record, roster);
        }
        if feed_has_switches && !self.has_switches {
            debug!("the records of switches are on again");
        }
        self.has_switches = feed_has_switches;
        self.read_until = now;

        self.queue_sampled_waits(roster);
        self.feed
            .want_switch_samples(self.preemptions.are_worth_sampling(now));
    }

    /// Begins or ends a window of recorded wake-ups. That is done only just before a tick's looks,
    /// so that a brief sleep which they find is as likely to end in a window as a long one.
    pub fn pace_wakings(&mut self) {
        if let Some(wakings) = &mut self.feed.wakings {
            wakings.pace();
            self.wakings_known_since = wakings.known_since().unwrap_or(self.wakings_known_since);
        }
    }

    /// Empties the rings without taking their records in, so that they do not overflow while we do
    /// something else.
    pub fn pull(&mut self, roster: &mut Roster) {
        let had_switches = self.feed.has_switches();
        let may_be_child = |pid| self.follows_children && !self.unrelated_pids.contains(&pid);
        self.feed
            .pull(|pid| roster.follows(pid) || may_be_child(pid));

        if had_switches && !self.feed.has_switches() {
            debug!("the records of switches are off, so the scheduler's totals serve alone");
            self.has_switches = false;
            self.preemptions.forget();
            roster.forget_switches();
        }
    }

    /// Unwinds the queued samples, and then ends the threads that have exited. Returns the CPU time
    /// that the unwinding took.
    pub fn flush(&mut self, roster: &mut Roster, capturer: &mut Capturer) -> Nanos {
        let mut cost = 0;
        if !self.samples.is_empty() {
            let unwound = self.samples.unwind(roster, capturer, &self.feed);
            cost = unwound.cost;

            // The stacks came from the code that is there now. Only the latest records tell whether
            // that has been mapped since the samples.
            self.pull(roster);
            self.samples.report(unwound, self.feed.pulled(), roster);
        }

        for (tid, at) in std::mem::take(&mut self.exits) {
            self.end_thread(tid, at, roster, capturer);
        }
        cost
    }

    fn end_thread(&mut self, tid: Tid, at: Nanos, roster: &mut Roster, capturer: &mut Capturer) {
        self.feed.forget(tid);
        let Some(mut thread) = roster.remove_thread(tid) else {
            return;
        };

        let switched = thread.switches.take(at);
        roster.observe(thread.pid, tid, Seen::Ended { at, switched });
        capturer.forget(tid);
        self.samples.forget_thread(tid);
    }

    fn take_record(&mut self, record: Record, roster: &mut Roster) {
        if let Some(remapping) = Remapping::of(&record)
            && roster.follows(record.pid)
        {
            self.take_remapping(remapping, roster);
        }

        let Record {
            at,
            pid,
            tid,
            change,
        } = record;
        match change {
            Change::Lost(samples) => self.take_loss(samples, roster),
            Change::Throttled => {
                trace!("the kernel has throttled the samples");
                self.lost_samples += 1;
            }
            Change::Born {
                parent_pid,
                parent_tid,
            } => {
                if roster.follows(parent_pid) && roster.threads.contains_key(&parent_tid) {
                    self.feed.anchor(parent_tid);
                }
                self.take_birth(pid, tid, parent_pid, at, roster);
            }
            Change::Woke { woken, context } => {
                let waking = Waking {
                    at,
                    pid,
                    tid,
                    context,
                    asleep_since: None,
                    known_since: self.wakings_known_since.min(at),
                };
                take_waking(woken, waking, roster);
            }
            _ if !roster.follows(pid) => self.note_unrelated(pid),
            Change::Sample(raw) => self.queue_clock_sample(pid, tid, *raw, roster),
            Change::Leaving(raw) if self.has_switches => self.preemptions.hold(tid, *raw),
            Change::Leaving(_) | Change::Named { .. } => {}
            Change::Mapped(..) | Change::Loaded(_) => self.samples.recheck_modules(),
            Change::Executed => {
                // The thread that called `exec` has taken over the id of the process.
                roster.relist(pid);
                self.samples.recheck_modules();
            }
            Change::Exited => {
                self.exits.insert(tid, at);
            }
            Change::SwitchedIn => self.take_switch(tid, Activity::OnCpu, at, roster),
            Change::Preempted => self.take_switch(tid, Activity::Preempted, at, roster),
            Change::Slept => self.take_switch(tid, Activity::Asleep, at, roster),
        }
    }

    fn take_switch(&mut self, tid: Tid, activity: Activity, at: Nanos, roster: &mut Roster) {
        let Some(thread) = roster.threads.get_mut(&tid) else {
            return;
        };
        if !self.has_switches || self.has_exited(tid) {
            return;
        }

        self.preemptions
            .switch(tid, thread.switches.activity(), activity, at);
        thread.switches.switch(activity, at);
        roster.due.insert(tid);
    }

    /// The records that the kernel dropped may have been of any kind, so all that we have concluded
    /// from the absence of a birth or a mapping is void.
    fn take_loss(&mut self, samples: u64, roster: &mut Roster) {
        trace!("a ring has overflowed, and {samples} samples are lost");
        self.lost_samples += samples;
        self.has_missed_births = true;
        self.samples.remappings.clear();
        self.samples.recheck_modules();
        roster.relist_all();
    }

    fn take_birth(&mut self, pid: Tid, tid: Tid, parent_pid: Tid, at: Nanos, roster: &mut Roster) {
        // A process in another pid namespace than ours has no id.
        let is_new_child = pid > 0 && roster.follows(parent_pid) && !roster.follows(pid);
        if self.follows_children && is_new_child {
            trace!("process {parent_pid} has a new child, {pid}");
            self.unrelated_pids.remove(&pid);
            self.samples.recheck_modules();
            roster.newborn.insert(pid);

            let fork = Fork {
                ancestor: roster.code_of(parent_pid),
                born_at: at,
            };
            roster.forks.insert(pid, fork);
        }

        if roster.follows(pid) {
            roster.add_born_thread(pid, tid, at, self.has_switches);
        }
    }

    /// Once a fork or its ancestor maps new code, the two no longer run the same.
    fn take_remapping(&mut self, remapping: Remapping, roster: &mut Roster) {
        let changed = remapping.pid;
        roster
            .forks
            .retain(|&pid, fork| pid != changed && fork.ancestor != changed);
        self.samples.remappings.add(remapping);
    }

    fn note_unrelated(&mut self, pid: Tid) {
        if self.unrelated_pids.len() >= MAX_UNRELATED_PIDS {
            self.unrelated_pids.clear();
        }
        self.unrelated_pids.insert(pid);
    }

    fn queue_clock_sample(&mut self, pid: Tid, tid: Tid, raw: RawSample, roster: &Roster) {
        self.samples.push(PendingSample {
            pid,
            tid,
            code_of: roster.code_of(pid),
            raw,
            purpose: Purpose::Running,
            weight: 1,
            watched: Words::new(),
        });
    }

    /// Queues the samples of preemptions whose lengths are known by now.
    fn queue_sampled_waits(&mut self, roster: &Roster) {
        for wait in self.preemptions.take_finished(self.read_until) {
            let Some(thread) = roster.threads.get(&wait.tid) else {
                continue;
            };
            self.samples.push(PendingSample {
                pid: thread.pid,
                tid: wait.tid,
                code_of: roster.code_of(thread.pid),
                purpose: wait.purpose(),
                weight: wait.length,
                raw: wait.sample,
                watched: Words::new(),
            });
        }
    }
}

/// A thread that we wake for a stop goes back into the same wait.
fn take_waking(woken: Tid, mut waking: Waking, roster: &mut Roster) {
    let Some(thread) = roster.threads.get(&woken) else {
        return;
    };
    if waking.context == Context::Thread && waking.pid == *OWN_PID {
        return;
    }

    if let Some((Activity::Asleep, since)) = thread.switches.activity() {
        waking.asleep_since = Some(since);
    }
    roster.observe(thread.pid, woken, Seen::Woken(waking));
}
