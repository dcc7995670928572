//! The samples that a clock cannot give: where threads wait for a CPU, and where the holders of
//! locks are.

use super::listener::{Listener, Taken};
use super::preemptions::Preemptions;
use super::roster::{Followed, Roster};
use crate::capture::{Capturer, HolderProbes, Words, read_words};
use crate::inspect::wait::OwnerField;
use crate::model::{MICROSECOND, Nanos};
use crate::perf::{Access, Probe};
use crate::session::observation::{Activity, BRIEF_WAIT, Purpose, Sample, Seen};
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::Position;
use crate::unwind::{End, Stack};
use rustc_hash::FxHashMap;
use std::time::Duration;

/// How many probes may wait for their threads to get a CPU. Each tick adds at most two.
const MAX_WAITING: usize = 8;
/// A thread saves up the right to a probe for at most so many intervals in the queue.
const MAX_UNPROBED: u64 = 4;
/// How many threads of a process are sampled in a tick for the locks that they may hold.
const MAX_HOLDERS: usize = 4;
/// A thread that lost its CPU no longer than this before we woke has probably lost it to us.
pub const OUR_WAKING: Nanos = 50 * MICROSECOND;

/// A probe on a thread that waits for a CPU.
struct Waiting {
    probe: Probe,
    pid: Tid,
    purpose: Purpose,
    /// How much waiting it stands for.
    weight: Nanos,
    armed_at: Nanos,
    /// The watched words from after the probe was armed, and when they had been read.
    words: Words,
    read_at: Nanos,
}

pub struct Probing {
    access: Access,
    waiting: FxHashMap<Tid, Waiting>,
    holders: HolderProbes,
}

/// What a tick has found of the threads that can run.
pub struct Runnable<'a> {
    pub tids: &'a [Tid],
    /// When the tick began, and the time between ticks.
    pub woke: Nanos,
    pub interval: Nanos,
}

impl Runnable<'_> {
    /// For how long a thread had been waiting for a CPU when the tick began. `None` if that is not
    /// known, as for one that has been woken.
    fn waited(&self, thread: &Followed) -> Option<Nanos> {
        match thread.switches.activity()? {
            (Activity::OnCpu, _) => Some(0),
            (Activity::Preempted, since) => Some(self.woke.saturating_sub(since + OUR_WAKING)),
            (Activity::Asleep, _) => None,
        }
    }
}

impl Probing {
    pub fn new(access: Access) -> Probing {
        Probing {
            access,
            waiting: FxHashMap::default(),
            holders: HolderProbes::default(),
        }
    }

    /// Hands the listener the samples of threads that have been given their CPU.
    pub fn collect(&mut self, roster: &Roster, listener: &mut Listener) {
        self.waiting.retain(
            |&tid,
             Waiting {
                 probe,
                 pid,
                 purpose,
                 weight,
                 armed_at,
                 words,
                 read_at,
             }| {
                let Some(probed) = probe.take() else {
                    return roster.threads.contains_key(&tid);
                };

                // Without a switch, the thread was running after all. With one, it has done nothing
                // since the words.
                if let Some(switched_in) = probed.switched_in {
                    let watched = if *read_at < switched_in {
                        std::mem::take(words)
                    } else {
                        Words::new()
                    };
                    // If the chosen wait was over before the probe was armed, the sample is from
                    // another, of any kind.
                    let is_late = roster
                        .threads
                        .get(&tid)
                        .is_some_and(|thread| thread.switches.had_got_cpu(*armed_at));
                    let weight = if is_late { 0 } else { *weight };
                    let (pid, raw) = (*pid, probed.sample);
                    listener.taken.push(Taken {
                        pid,
                        tid,
                        code_of: roster.code_of(pid),
                        raw,
                        purpose: *purpose,
                        weight,
                        watched,
                    });
                }
                false
            },
        );
    }

    /// Chooses one of the threads that wait for a CPU, and asks for its stack as it gets one.
    ///
    /// Only a sample in the kernel can come before the thread has moved on, so without those it
    /// does nothing.
    pub fn probe_queued(
        &mut self,
        runnable: &Runnable,
        roster: &mut Roster,
        capturer: &Capturer,
        sampled: &Preemptions,
    ) {
        if !self.access.with_kernel {
            return;
        }

        // A probe is dear, so a thread gets one only for each interval that it spends in the queue.
        let queued = |tid| {
            capturer
                .schedule(tid)
                .map_or(0, |schedule| schedule.queued_ns)
        };
        let is_candidate = |tid: &Tid| {
            roster
                .threads
                .get(tid)
                .is_some_and(|thread| match runnable.waited(thread) {
                    Some(0) => false,
                    _ if thread.switches.is_unstarted() => false,
                    waited => {
                        thread.looks == 1
                            || queued(*tid) + waited.unwrap_or(0)
                                >= thread.probed_to + runnable.interval
                    }
                })
        };
        let candidates: Vec<Tid> = runnable.tids.iter().copied().filter(is_candidate).collect();

        // A wait that has just begun is too often one that we caused by waking.
        let is_long = |tid: &Tid| {
            runnable
                .waited(&roster.threads[tid])
                .is_none_or(|waited| waited >= BRIEF_WAIT)
        };
        let unplaced: Vec<Tid> = candidates
            .iter()
            .copied()
            .filter(|tid| is_long(tid) && !sampled.has_sample(*tid))
            .collect();

        // It was chosen out of so many, and stands for an interval of each.
        if let Some(&tid) = fastrand::choice(&unplaced) {
            self.ask(tid, unplaced.len() as u64 * runnable.interval, roster);
            roster.threads.entry(tid).and_modify(|thread| {
                let lagging = queued(tid).saturating_sub(MAX_UNPROBED * runnable.interval);
                thread.probed_to = lagging.max(thread.probed_to + runnable.interval);
            });
        }

        // The holder of a lock is wanted for its blame, and must not count for more of its own time
        // than others do.
        if let Some(&tid) = candidates
            .iter()
            .find(|&&tid| holds_watched_lock(tid, roster))
        {
            self.ask(tid, 0, roster);
        }
    }

    fn ask(&mut self, tid: Tid, weight: Nanos, roster: &mut Roster) {
        if let Some(waiting) = self.waiting.get_mut(&tid) {
            waiting.weight += weight;
            return;
        }

        let Some(thread) = roster
            .threads
            .get_mut(&tid)
            .filter(|_| self.waiting.len() < MAX_WAITING)
        else {
            return;
        };
        let Some(member) = roster.members.get(&thread.pid) else {
            return;
        };
        let Ok(probe) = Probe::at_once(tid, self.access) else {
            return;
        };
        let armed_at = sys::clock::now();
        // One that has gone to sleep since the look would give the stack of that sleep.
        if is_asleep(&member.process, tid) {
            return;
        }

        let is_woken = matches!(thread.switches.activity(), Some((Activity::Asleep, _)));
        let purpose = if is_woken {
            Purpose::Woken
        } else {
            Purpose::Queued
        };
        let words = read_words(&member.process, &member.watched);
        let waiting = Waiting {
            probe,
            pid: thread.pid,
            purpose,
            weight,
            armed_at,
            words,
            read_at: sys::clock::now(),
        };
        thread.switches.await_cpu();
        self.waiting.insert(tid, waiting);
    }

    /// Samples the running threads of each process that has contended locks, together with the
    /// locks' owner words.
    pub fn probe_holders(
        &mut self,
        runnable: &Runnable,
        roster: &mut Roster,
        listener: &mut Listener,
    ) {
        let is_running =
            |thread: &Followed| runnable.waited(thread).is_none_or(|waited| waited == 0);
        let is_on_cpu = |tid| {
            let activity = roster
                .threads
                .get(&tid)
                .and_then(|thread| thread.switches.activity());
            matches!(activity, Some((Activity::OnCpu, _)))
        };

        let mut caught = Vec::new();
        let mut is_any_watched = false;
        for (&pid, member) in roster
            .members
            .iter()
            .filter(|(_, member)| !member.watched.is_empty())
        {
            let is_chosen = |tid: &Tid| {
                roster
                    .threads
                    .get(tid)
                    .is_some_and(|it| it.pid == pid && is_running(it))
            };
            let tids = fastrand::choose_multiple(
                runnable.tids.iter().copied().filter(is_chosen),
                MAX_HOLDERS,
            );
            if !tids.is_empty() {
                let found = self.holders.catch(
                    &member.process,
                    &tids,
                    &member.watched,
                    self.access,
                    is_on_cpu,
                );
                caught.extend(found.into_iter().map(|found| (pid, found)));
            }
            is_any_watched = true;
        }
        if !is_any_watched {
            self.holders.close();
        }

        for (pid, found) in caught {
            let (tid, purpose, watched) = (found.tid, Purpose::Blame, found.words);
            match found.sample {
                Some(raw) => listener.taken.push(Taken {
                    pid,
                    tid,
                    code_of: pid,
                    raw,
                    purpose,
                    weight: 1,
                    watched,
                }),
                None => {
                    let stack = Stack::missing(End::InKernel);
                    let sample = Sample {
                        at: sys::clock::now(),
                        stack,
                        purpose,
                        weight: 1,
                        stopped: Duration::ZERO,
                        watched,
                    };
                    roster.observe(pid, tid, Seen::Sample(sample));
                }
            }
        }
    }
}

fn is_asleep(process: &Process, tid: Tid) -> bool {
    let position = process
        .read_thread_file(tid, "syscall")
        .ok()
        .and_then(|text| Position::parse(&text));
    matches!(position, Some(Position::Blocked { .. }))
}

fn holds_watched_lock(tid: Tid, roster: &Roster) -> bool {
    let member = roster
        .threads
        .get(&tid)
        .and_then(|thread| roster.members.get(&thread.pid));
    member
        .filter(|member| !member.watched.is_empty())
        .is_some_and(|member| {
            let own_id = member.process.own_tid(tid);
            read_words(&member.process, &member.watched)
                .iter()
                .any(|&(_, word)| OwnerField::owner(word) == own_id)
        })
}
