//! Taking in the records of a perf feed: switches mark threads as due, births and exits change the
//! roster, and samples are unwound.

use super::budget::Expense;
use super::preemptions::Preemptions;
use super::remappings::{Remapping, Remappings};
use super::roster::Roster;
use crate::capture::{Capturer, Words};
use crate::model::{MILLISECOND, Nanos};
use crate::perf::{Change, Feed, RawSample, Record};
use crate::session::observation::{Activity, Purpose, Sample, Seen};
use crate::sys::{self, Tid};
use crate::unwind::{End, Stack};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::time::Duration;

/// Unwinding may take one part in this many of a CPU, and so much at a stretch. Samples beyond that
/// are passed over, and the next one of the same thread counts for them.
const UNWINDING_SHARE: u64 = 4;
const UNWINDING_BURST: i64 = 500 * MILLISECOND as i64;
const MAX_STRANGERS: usize = 4096;

/// A sample on its way to being a stack.
pub struct Taken {
    pub pid: Tid,
    pub tid: Tid,
    /// The member whose code it ran.
    pub code_of: Tid,
    pub raw: RawSample,
    pub purpose: Purpose,
    pub weight: u64,
    pub watched: Words,
}

pub struct Listener {
    pub feed: Feed,
    children: bool,
    /// The records up to this time have been taken in.
    pub heard_to: Nanos,
    /// Every switch is being recorded.
    pub has_switches: bool,
    /// Records have been lost, so births may have gone unheard.
    pub has_missed_births: bool,
    pub lost_samples: u64,
    pub taken: Vec<Taken>,
    pub preemptions: Preemptions,
    /// The threads that have exited, with the time. They stay on the roster until their samples are
    /// unwound.
    exits: BTreeMap<Tid, Nanos>,
    remappings: Remappings,
    may_have_remapped: bool,
    /// Processes that are known to be no children of ours. Any other might be one whose birth is in
    /// the next ring.
    strangers: FxHashSet<Tid>,
    unwinding_credit: i64,
    passed_over: FxHashMap<Tid, u64>,
}

impl Listener {
    pub fn new(feed: Feed, children: bool) -> Listener {
        Listener {
            feed,
            children,
            heard_to: sys::clock::now(),
            has_switches: true,
            has_missed_births: false,
            lost_samples: 0,
            taken: Vec::new(),
            preemptions: Preemptions::default(),
            exits: BTreeMap::new(),
            remappings: Remappings::default(),
            may_have_remapped: false,
            strangers: FxHashSet::default(),
            unwinding_credit: UNWINDING_BURST,
            passed_over: FxHashMap::default(),
        }
    }

    /// Takes in all that has happened until now. [`Listener::deliver`] has to follow.
    pub fn listen(&mut self, roster: &mut Roster) {
        let now = sys::clock::now();
        let earned = (now - self.heard_to) / UNWINDING_SHARE;
        self.unwinding_credit = UNWINDING_BURST.min(self.unwinding_credit + earned as i64);

        self.remappings.forget_old(self.heard_to);
        self.pull(roster);
        // Records from before a rest may still be waiting when it ends.
        let has_switches = self.feed.has_switches();
        self.has_switches &= has_switches;
        for record in self.feed.take_before(now) {
            self.take_in(record, roster);
        }
        self.has_switches = has_switches;
        self.heard_to = now;

        self.take_sampled_waits(roster);
        self.feed
            .want_switch_samples(self.preemptions.are_worth_sampling(now));
    }

    fn take_sampled_waits(&mut self, roster: &Roster) {
        for wait in self.preemptions.take(self.heard_to) {
            let Some(thread) = roster.threads.get(&wait.tid) else {
                continue;
            };
            self.taken.push(Taken {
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

    /// Whether the thread's exit has been heard of, and not yet delivered.
    pub fn has_exited(&self, tid: Tid) -> bool {
        self.exits.contains_key(&tid)
    }

    /// Empties the rings, so that they do not overflow while we do something else.
    pub fn pull(&mut self, roster: &mut Roster) {
        let had_switches = self.feed.has_switches();
        self.feed
            .pull(|pid| roster.follows(pid) || (self.children && !self.strangers.contains(&pid)));
        if had_switches && !self.feed.has_switches() {
            self.has_switches = false;
            self.preemptions.forget();
            roster.lose_switches();
        }
    }

    fn take_in(&mut self, record: Record, roster: &mut Roster) {
        if let Some(remapping) = Remapping::of(&record).filter(|_| roster.follows(record.pid)) {
            self.remap(remapping, roster);
        }

        let Record {
            at,
            pid,
            tid,
            change,
        } = record;
        let activity = match change {
            Change::Lost(samples) => return self.lose(samples, roster),
            Change::Throttled => return self.lost_samples += 1,
            Change::Born {
                parent_pid,
                parent_tid,
            } => {
                if roster.follows(parent_pid) {
                    self.anchor(parent_tid, roster);
                }
                return self.take_birth(pid, tid, parent_pid, at, roster);
            }
            _ if !roster.follows(pid) => return self.add_stranger(pid),
            Change::Sample(raw) => return self.take_sample(pid, tid, *raw, roster),
            Change::Leaving(raw) if self.has_switches => return self.preemptions.hold(tid, *raw),
            Change::Leaving(_) => return,
            Change::Mapped(..) => return self.may_have_remapped = true,
            Change::Executed => {
                // The thread that called `exec` has taken over the id of the process.
                roster
                    .members
                    .entry(pid)
                    .and_modify(|member| member.listed = None);
                return self.may_have_remapped = true;
            }
            Change::Exited => {
                self.exits.insert(tid, at);
                return;
            }
            Change::SwitchedIn => Activity::OnCpu,
            Change::Preempted => Activity::Preempted,
            Change::Slept => Activity::Asleep,
        };

        if let Some(thread) = roster
            .threads
            .get_mut(&tid)
            .filter(|_| self.has_switches && !self.has_exited(tid))
        {
            self.preemptions
                .switch(tid, thread.switches.activity(), activity, at);
            thread.switches.switch(activity, at);
            roster.due.insert(tid);
        }
    }

    fn lose(&mut self, samples: u64, roster: &mut Roster) {
        self.lost_samples += samples;
        self.has_missed_births = true;
        self.remappings = Remappings::default();
        self.may_have_remapped = true;
        roster
            .members
            .values_mut()
            .for_each(|member| member.listed = None);
    }

    fn anchor(&mut self, tid: Tid, roster: &Roster) {
        if roster.threads.contains_key(&tid) {
            self.feed.anchor(tid);
        }
    }

    fn add_stranger(&mut self, pid: Tid) {
        if self.strangers.len() >= MAX_STRANGERS {
            self.strangers.clear();
        }
        self.strangers.insert(pid);
    }

    fn take_birth(&mut self, pid: Tid, tid: Tid, parent_pid: Tid, at: Nanos, roster: &mut Roster) {
        // A process in another pid namespace than ours has no id.
        if self.children && pid > 0 && roster.follows(parent_pid) && !roster.follows(pid) {
            self.strangers.remove(&pid);
            self.may_have_remapped = true;
            roster.newborn.insert(pid);
            roster.forks.insert(pid, (roster.code_of(parent_pid), at));
        }
        if roster.follows(pid) {
            roster.add_born(pid, tid, at, self.has_switches);
        }
    }

    fn take_sample(&mut self, pid: Tid, tid: Tid, raw: RawSample, roster: &Roster) {
        let code_of = roster.code_of(pid);
        self.taken.push(Taken {
            pid,
            tid,
            code_of,
            raw,
            purpose: Purpose::Running,
            weight: 1,
            watched: Words::new(),
        });
    }

    fn remap(&mut self, remapping: Remapping, roster: &mut Roster) {
        roster
            .forks
            .retain(|&pid, &mut (parent, _)| ![pid, parent].contains(&remapping.pid));
        self.remappings.add(remapping);
    }

    /// Unwinds the samples that have been taken, and then ends the threads that have exited.
    /// Returns the CPU time that the unwinding took.
    pub fn deliver(&mut self, roster: &mut Roster, capturer: &mut Capturer) -> Nanos {
        let cost = if self.taken.is_empty() {
            0
        } else {
            self.unwind(roster, capturer)
        };

        for (tid, at) in std::mem::take(&mut self.exits) {
            self.feed.forget(tid);
            let Some(mut thread) = roster.remove_thread(tid) else {
                continue;
            };
            roster.observe(
                thread.pid,
                tid,
                Seen::Ended {
                    at,
                    switched: thread.switches.take(at),
                },
            );
            capturer.forget(tid);
            self.passed_over.remove(&tid);
        }
        cost
    }

    fn unwind(&mut self, roster: &mut Roster, capturer: &mut Capturer) -> Nanos {
        let expense = Expense::begin();
        let mut unwound = Vec::new();

        // Where every new mapping is recorded, a module that was in its place stays there until one
        // comes.
        if std::mem::take(&mut self.may_have_remapped) || !self.feed.is_by_cpu() {
            capturer.doubt_modules();
        }
        for mut taken in self
            .taken
            .drain(..)
            .filter(|taken| roster.threads.contains_key(&taken.tid))
        {
            let spent = if unwound.is_empty() {
                0
            } else {
                expense.so_far()
            };
            let is_passed_over = spent as i64 > self.unwinding_credit && taken.watched.is_empty();
            match taken.purpose {
                Purpose::Running if is_passed_over => {
                    *self.passed_over.entry(taken.tid).or_default() += 1
                }
                Purpose::Running => {
                    taken.weight += self.passed_over.remove(&taken.tid).unwrap_or(0)
                }
                _ => {}
            }
            if is_passed_over {
                continue;
            }

            let stack = capturer.unwind_sample(taken.code_of, taken.tid, &taken.raw);
            let space = capturer.space(taken.code_of);
            let is_wrong =
                space.is_some_and(|space| self.remappings.contradict(&stack, taken.raw.at, space));
            unwound.push((
                if is_wrong {
                    Stack::missing(End::CodeChanged)
                } else {
                    stack
                },
                taken,
            ));
            self.may_have_remapped |= is_wrong;
        }
        let cost = expense.so_far();
        self.unwinding_credit -= cost as i64;

        // The names came from the code that is there now, which may have been mapped since the
        // sample.
        self.pull(roster);
        let unread: Vec<Remapping> = self
            .feed
            .pulled()
            .iter()
            .filter_map(Remapping::of)
            .collect();
        for (
            stack,
            Taken {
                pid,
                tid,
                code_of,
                raw,
                purpose,
                weight,
                watched,
            },
        ) in unwound
        {
            let is_stale = self.remappings.overtake(&stack, code_of, raw.at, &unread);
            let stack = if is_stale {
                Stack::missing(End::CodeChanged)
            } else {
                stack
            };
            roster.observe(
                pid,
                tid,
                Seen::Sample(Sample {
                    at: raw.at,
                    stack,
                    purpose,
                    weight,
                    stopped: Duration::ZERO,
                    watched,
                }),
            );
        }
        cost
    }
}
