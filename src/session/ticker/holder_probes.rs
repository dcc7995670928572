//! Catching the holders of contended locks while they run.
//!
//! A sample from the feed does not include the locks' owner words, and by the time we read the
//! sample another thread may hold the lock. So a few running threads are sampled on demand,
//! together with those words.

use super::feed_reader::FeedReader;
use super::roster::Roster;
use super::samples::PendingSample;
use crate::capture::{HolderProbes, Words};
use crate::model::Nanos;
use crate::session::observation::{Activity, Purpose, Sample, Seen};
use crate::sys::{self, Tid};
use crate::unwind::{End, Stack};
use std::time::Duration;

/// How many threads of a process are sampled in a tick for the locks that they may hold.
const MAX_PROBED: usize = 4;

/// Samples some of the `runnable` threads of each process that has contended locks. `woke` is when
/// the tick began.
pub fn probe(
    probes: &mut HolderProbes,
    runnable: &[Tid],
    woke: Nanos,
    roster: &mut Roster,
    reader: &mut FeedReader,
) {
    if roster.processes.values().all(|one| one.watched.is_empty()) {
        probes.close();
        return;
    }

    let access = reader.feed.access();
    let mut all_caught = Vec::new();
    for (&pid, followed) in &roster.processes {
        if followed.watched.is_empty() {
            continue;
        }
        let tids = choose_running(pid, runnable, woke, roster);
        if tids.is_empty() {
            continue;
        }

        let is_on_cpu = |tid| is_on_cpu(tid, roster);
        let caught = probes.catch(
            &followed.process,
            &tids,
            &followed.watched,
            access,
            is_on_cpu,
        );
        all_caught.extend(caught.into_iter().map(|caught| (pid, caught)));
    }

    for (pid, caught) in all_caught {
        let tid = caught.tid;
        match caught.sample {
            Some(raw) => reader.samples.push(PendingSample {
                pid,
                tid,
                code_of: pid,
                raw,
                purpose: Purpose::Blame,
                weight: 1,
                watched: caught.words,
            }),
            None => roster.observe(pid, tid, Seen::Sample(sample_in_kernel(caught.words))),
        }
    }
}

/// Chooses at random among those threads of a process that are not known to wait for a CPU.
fn choose_running(pid: Tid, runnable: &[Tid], woke: Nanos, roster: &Roster) -> Vec<Tid> {
    let may_be_running = |tid: &Tid| {
        roster.threads.get(tid).is_some_and(|thread| {
            thread.pid == pid
                && thread
                    .switches
                    .queued_for(woke)
                    .is_none_or(|time| time == 0)
        })
    };
    fastrand::choose_multiple(runnable.iter().copied().filter(may_be_running), MAX_PROBED)
}

fn is_on_cpu(tid: Tid, roster: &Roster) -> bool {
    let thread = roster.threads.get(&tid);
    thread.is_some_and(|thread| thread.switches.is(Activity::OnCpu))
}

/// Stands for a thread that was in the kernel, where we may take no sample.
fn sample_in_kernel(watched: Words) -> Sample {
    Sample {
        at: sys::clock::now(),
        stack: Stack::missing(End::InKernel),
        purpose: Purpose::Blame,
        weight: 1,
        stopped: Duration::ZERO,
        displaced: 0,
        wait_after_stop: None,
        watched,
        snapshot: None,
    }
}
