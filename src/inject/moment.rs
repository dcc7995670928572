//! When a thread can be stopped, and its system call restarted, without its noticing.

use crate::arch::syscall::Syscall;
use crate::stop::calls::{self, Sleep};
use crate::stop::{Advice, Backoff, cuts};
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::{Position, Schedule};
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

/// A timeout that began at most this long ago may start over.
const FRESH: Duration = Duration::from_millis(3);

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    /// In a futex wait, which no signal is meant to end.
    Parked,
    /// In another call that loses nothing, or one that it has only just entered.
    Asleep,
    Running,
    /// In a call that loses nothing, but a stop has cut an earlier call of this thread. It is the
    /// last resort, because the hooks of a process with one thread could not be removed otherwise.
    AsleepAfterCut,
    /// In a call whose timeout would start over.
    Timed,
    /// Stopped by job control.
    Suspended,
    /// In a call that a stop would cut, likely to be in one, or in a sleep that nothing interrupts.
    Engaged,
    Gone,
}

/// Remembers enough of each thread to notice that it has just woken.
#[derive(Default)]
pub struct Watch {
    seen: FxHashMap<Tid, (Option<Schedule>, Instant)>,
    /// The last time at which each had not yet run anew.
    woke_after: FxHashMap<Tid, Instant>,
    backoffs: FxHashMap<Tid, Backoff>,
    /// Why a thread was taken to sleep with a timeout, although it may have none.
    pub unknown_timeout: Option<std::io::Error>,
}

pub fn schedule(process: &Process, tid: Tid) -> Option<Schedule> {
    Schedule::parse(&process.read_thread_file(tid, "schedstat").ok()?)
}

impl Watch {
    pub fn look(&mut self, process: &Process, tid: Tid) -> Moment {
        match self.look_at_present(process, tid) {
            moment @ (Moment::Gone | Moment::Suspended) => moment,
            moment if !cuts::has_suffered(tid) => moment,
            Moment::Parked | Moment::Asleep => Moment::AsleepAfterCut,
            _ => Moment::Engaged,
        }
    }

    /// Takes note of the call that a thread was leaving when it was stopped.
    pub fn saw_stop(&mut self, process: &Process, tid: Tid, returning: Option<(Syscall, i64)>) {
        self.backoff(tid)
            .saw_stop(process, returning, schedule(process, tid));
    }

    fn look_at_present(&mut self, process: &Process, tid: Tid) -> Moment {
        let Some(stat) = process
            .stat(tid)
            .filter(|stat| !stat.is_exiting() && !stat.is_kernel_worker())
        else {
            return Moment::Gone;
        };

        let now = Instant::now();
        let schedule = schedule(process, tid);
        let before = self.seen.insert(tid, (schedule, now));
        self.woke_after.extend(
            before
                .filter(|&(earlier, _)| earlier != schedule)
                .map(|(_, at)| (tid, at)),
        );
        let has_woken = self
            .woke_after
            .get(&tid)
            .is_some_and(|&at| now - at < FRESH);

        let position = process
            .read_thread_file(tid, "syscall")
            .ok()
            .and_then(|text| Position::parse(&text));
        match (stat.state, position) {
            ('T', _) => Moment::Suspended,
            (
                'S',
                Some(Position::Blocked {
                    call: Some(call), ..
                }),
            ) => {
                self.backoff(tid)
                    .saw_blocked(process, Some(&call), schedule);
                let moment = of_call(tid, &call, has_woken);
                if moment >= Moment::Timed && self.unknown_timeout.is_none() {
                    self.unknown_timeout = calls::why_timeout_is_unknown(tid, &call);
                }
                moment
            }
            // One look may catch a writer between two sleeps, so a thread is stopped only at the
            // second.
            ('R', _) if before.is_some() => match self.backoff(tid).advise(process, schedule) {
                Advice::Stop => Moment::Running,
                Advice::Wait | Advice::Refrain => Moment::Engaged,
            },
            ('S', None) => {
                let wchan = process.read_thread_file(tid, "wchan").unwrap_or_default();
                if calls::sleep_survives_stop(&String::from_utf8_lossy(&wchan)) {
                    Moment::Asleep
                } else {
                    Moment::Engaged
                }
            }
            _ => Moment::Engaged,
        }
    }

    fn backoff(&mut self, tid: Tid) -> &mut Backoff {
        self.backoffs
            .entry(tid)
            .or_insert_with(|| Backoff::new(tid, false))
    }
}

fn of_call(tid: Tid, call: &Syscall, has_just_woken: bool) -> Moment {
    match calls::sleep(tid, call) {
        Sleep::Survives if call.number == libc::SYS_futex => Moment::Parked,
        Sleep::Survives | Sleep::Repairable => Moment::Asleep,
        Sleep::TimeoutStartsOver if has_just_woken => Moment::Asleep,
        Sleep::TimeoutStartsOver => Moment::Timed,
        Sleep::Vulnerable | Sleep::Unknown => Moment::Engaged,
    }
}
