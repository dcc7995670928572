//! Reading a thread that can run: choosing a source, and taking a perf sample.

use super::tracked::{Found, PendingSample, Tracked};
use super::{Attempt, Capturer, MAX_COPIES};
use crate::capture::{Capture, Outcome, Snapshot, Source, Verdict, Words, read_words};
use crate::model::{MILLISECOND, Nanos};
use crate::perf::{Access, Probe, Probed};
use crate::runtime::Moment;
use crate::sys::{self, Tid};
use crate::target::thread::Schedule;
use crate::unwind::{End, Stack};

/// Each probe takes a descriptor and locked memory. Further threads wait their turn.
const MAX_PROBES: usize = 32;
/// So many more are kept open for threads that run scripts, whose next sample then comes sooner.
const MAX_SPARE_PROBES: usize = 8;
/// A thread that has used this much CPU time without a sample does not leave the kernel.
const KERNEL_PATIENCE: Nanos = 100 * MILLISECOND;

impl Capturer {
    pub(super) fn read_running(
        &mut self,
        thread: &mut Tracked,
        sources: &[Source],
    ) -> Option<Outcome> {
        thread.look.was_runnable = true;
        if self.stops.is_asked(thread.tid) {
            thread.await_stop(Found::Runnable);
            return Some(Outcome::Pending);
        }

        let mut why_not = End::NoStop;
        for source in sources {
            let attempt = match *source {
                Source::Caller => Ok(Some(Outcome::Runnable)),
                _ if thread.is_kernel_worker() => Err(End::KernelWorker),
                Source::Probe(access) => self.probe(thread, access),
                Source::Stop => self.stop_running(thread),
            };
            match attempt {
                Ok(outcome) => return outcome,
                Err(end) => why_not = end,
            }

            // A thread that stays in the kernel is just the one whose call a stop would cut.
            if why_not == End::InKernel {
                break;
            }
        }

        Some(Outcome::Captured(Box::new(Capture {
            schedule: thread.look.schedule,
            ..Capture::new(thread.tid, Stack::missing(why_not))
        })))
    }

    /// Asks for a sample, or goes on waiting for the one that was asked for.
    fn probe(&mut self, thread: &mut Tracked, access: Access) -> Attempt {
        let schedule = thread.look.schedule;
        if let Some(pending) = &thread.probe {
            if let (Some(now), Some(then)) = (schedule, pending.schedule)
                && now.running_ns.saturating_sub(then.running_ns) > KERNEL_PATIENCE
            {
                return Err(End::InKernel);
            }
            return Ok(Some(Outcome::Pending));
        }
        if self.open_probes >= MAX_PROBES {
            return Ok(Some(Outcome::Pending));
        }

        // These come first. Were they read after the opening, which is slow, the start of each run
        // of a script would go unseen.
        let watched = self.watched_words(thread);
        let script = self.read_script(thread, Moment::Running);
        let probe = match self.take_spare_probe(thread.tid) {
            Some(mut spare) => spare.arm().map(|()| spare),
            None => Probe::at_once(thread.tid, access),
        };
        let armed = probe.map(|probe| PendingSample {
            probe,
            schedule,
            script,
            watched,
        });
        match armed {
            Ok(pending) => {
                thread.probe = Some(pending);
                self.open_probes += 1;
                Ok(None)
            }
            Err(error) if sys::is_gone(&error) => Ok(Some(Outcome::Gone)),
            Err(error) => {
                log::trace!("cannot open a probe on thread {}: {error}", thread.tid);
                // The probes of other threads will give back the memory or descriptor that it
                // lacks.
                if self.open_probes > 0 {
                    Ok(Some(Outcome::Pending))
                } else {
                    Err(End::NoStop)
                }
            }
        }
    }

    fn watched_words(&self, thread: &Tracked) -> Words {
        let process = self.processes.get(&thread.process.pid());
        let watched = process.filter(|process| !process.watched.is_empty());
        watched.map_or(Words::new(), |it| read_words(&thread.process, &it.watched))
    }

    pub(super) fn take_spare_probe(&mut self, tid: Tid) -> Option<Probe> {
        let index = self.spare_probes.iter().position(|spare| spare.0 == tid)?;
        Some(self.spare_probes.remove(index).1)
    }

    fn keep_spare_probe(&mut self, tid: Tid, probe: Probe) {
        if self.spare_probes.len() == MAX_SPARE_PROBES {
            self.spare_probes.remove(0);
        }
        self.spare_probes.push((tid, probe));
    }

    pub(super) fn drop_probe(&mut self, thread: &mut Tracked) -> Option<PendingSample> {
        let pending = thread.probe.take()?;
        self.open_probes -= 1;
        Some(pending)
    }

    pub(super) fn read_probed(&mut self, thread: &mut Tracked, probed: Probed) -> Option<Outcome> {
        let pending = self.drop_probe(thread)?;
        let Probed {
            sample,
            switched_in,
        } = probed;

        let space = &mut self.processes.get_mut(&thread.process.pid())?.space;
        self.late.begin();
        let mut stack = thread
            .joins
            .unwind(&sample, thread.tid, &mut self.late, space);
        let mut may_improve = thread.joins.is_doubtful()
            || stack.end == End::CodeChanged
            || self.shows_new_interpreter(thread, &stack);

        let at = sample.at;
        let snapshot = Snapshot::of_sample(sample);
        if let Some(script) = pending.script {
            self.keep_spare_probe(thread.tid, pending.probe);
            let empty = Snapshot::default();
            let copy = snapshot.as_ref().unwrap_or(&empty);
            let fits = self.weave_with_sample(thread, script, &mut stack, copy);
            // A profile that tried again would favour the calls that last.
            may_improve |= !fits && !self.settings.keep_brief_sleeps;
        }

        thread.progress.copies += 1;
        if may_improve && thread.progress.copies < MAX_COPIES {
            return None;
        }

        let keeps_snapshot = self.settings.keep_snapshots || !pending.watched.is_empty();
        Some(Outcome::Captured(Box::new(Capture {
            at,
            verdict: verdict(switched_in, pending.schedule, thread),
            schedule: thread.look.schedule,
            is_sampled: true,
            watched: pending.watched,
            snapshot: snapshot.filter(|_| keeps_snapshot),
            ..Capture::new(thread.tid, stack)
        })))
    }
}

/// What a thread was doing when it was asked for a sample, at which time it had this schedule.
fn verdict(switched_in: Option<Nanos>, asked: Option<Schedule>, thread: &mut Tracked) -> Verdict {
    let Some(switched_in) = switched_in else {
        return Verdict::Running;
    };
    let Some((asked, now)) = asked.zip(thread.read_schedule()) else {
        return Verdict::Runnable;
    };

    let queued_for = now.queued_ns.saturating_sub(asked.queued_ns);
    Verdict::Queued {
        since: switched_in.saturating_sub(queued_for),
    }
}
