//! Stacks that only the kernel's tracepoints can give without a stop: that of a thread which gets a
//! fatal signal, and those that open descriptors. The tracepoint of wake-ups is opened here too.
//! All take root.

use super::Ticker;
use crate::arch::syscall::OPENING_CALLS;
use crate::model::{Nanos, SECOND};
use crate::perf::{Tracepoint, Wakings};
use crate::session::observation::{Event, Seen, Traced};
use crate::sys::Tid;
use crate::target::FatalSignal;
use log::debug;
use std::sync::atomic::Ordering;

/// How much of a stack is copied, and for how many hits each CPU has room.
const CRASH_STACK_BYTES: u32 = 60 << 10;
const CRASH_ROOM: usize = 2;
const OPENING_STACK_BYTES: u32 = 16 << 10;
const OPENING_ROOM: usize = 16;
/// While openings are traced, every system call of the machine takes a little longer. So it ends
/// after this time, or after so many openings.
const OPENINGS_TRACED_FOR: Nanos = 3 * SECOND;
const MAX_OPENINGS: usize = 64;

#[derive(Default)]
pub struct Tracepoints {
    crashes: Option<Tracepoint>,
    openings: Option<Openings>,
}

struct Openings {
    tracepoint: Tracepoint,
    until: Nanos,
    seen: usize,
}

impl Ticker {
    /// Opens the tracepoints that are due, and reads that of openings. The first tick's looks come
    /// before it, since opening one takes milliseconds.
    pub(super) fn read_tracepoints(&mut self, now: Nanos) {
        if !self.setup.options.may_use_tracepoints {
            return;
        }
        if self.last_tick.is_none() {
            self.tracepoints.crashes = trace_crashes();
            self.trace_wakings(Some(self.roster.threads.keys().copied().collect()));
        } else if self.has_thread_without_wakings() {
            self.trace_wakings(None);
        }

        let request = &self.setup.shared.wants_openings;
        if request.swap(false, Ordering::Relaxed) {
            self.tracepoints.openings = trace_openings().map(|tracepoint| Openings {
                tracepoint,
                until: now + OPENINGS_TRACED_FOR,
                seen: 0,
            });
        }
        self.read_openings(now);
    }

    /// Whether a thread that is new in this tick has an id that the filter does not expect.
    fn has_thread_without_wakings(&self) -> bool {
        let wakings = self.feed().and_then(|feed| feed.wakings.as_ref());
        let mut new = self
            .roster
            .observations
            .iter()
            .filter(|it| matches!(it.seen, Seen::Began(_)));
        wakings.is_some_and(|wakings| new.any(|it| !wakings.admits(it.tid)))
    }

    fn trace_wakings(&mut self, tids: Option<Vec<Tid>>) {
        let Some(perf) = self
            .perf
            .as_mut()
            .filter(|_| self.setup.options.learns_wakers())
        else {
            return;
        };
        match Wakings::open(tids) {
            Ok(wakings) => {
                perf.reader.feed.wakings = Some(wakings);
                perf.reader.pace_wakings();
            }
            Err(error) => {
                let why = crate::sys::reason(&error);
                self.events
                    .push(Event::Note(format!("could not tell who ends waits: {why}")));
            }
        }
    }

    /// It must come before a process that has exited is dropped, since its code is needed.
    pub(super) fn read_crashes(&mut self) {
        let Some(tracepoint) = &mut self.tracepoints.crashes else {
            return;
        };

        for hit in tracepoint.take_hits(|pid| self.roster.follows(pid)) {
            let [signal_and_errno, _] = hit.sample.traced;
            self.events.push(Event::Crash(Traced {
                pid: hit.pid,
                tid: hit.tid,
                number: signal_and_errno as i32,
                stack: self.capturer.unwind_sample(hit.pid, hit.tid, &hit.sample),
            }));
        }
    }

    fn read_openings(&mut self, now: Nanos) {
        let Some(openings) = &mut self.tracepoints.openings else {
            return;
        };

        for hit in openings
            .tracepoint
            .take_hits(|pid| self.roster.follows(pid))
        {
            let [_call, descriptor] = hit.sample.traced;
            openings.seen += 1;
            self.events.push(Event::Opened(Traced {
                pid: hit.pid,
                tid: hit.tid,
                number: descriptor as i32,
                stack: self.capturer.unwind_sample(hit.pid, hit.tid, &hit.sample),
            }));
        }

        if now >= openings.until || openings.seen >= MAX_OPENINGS {
            close_in_background(self.tracepoints.openings.take());
        }
    }
}

/// A signal that the program handles is no crash, and is left out.
fn trace_crashes() -> Option<Tracepoint> {
    let is_fatal = any_of("sig", FatalSignal::numbers().map(i64::from));
    let filter = format!("sa_handler == 0 && ({is_fatal})");
    Tracepoint::open(
        "signal/signal_deliver",
        &filter,
        CRASH_STACK_BYTES,
        CRASH_ROOM,
    )
    .inspect_err(|error| debug!("a crash will have no stack: {error}"))
    .ok()
}

fn trace_openings() -> Option<Tracepoint> {
    let filter = format!("ret >= 0 && ({})", any_of("id", OPENING_CALLS));
    Tracepoint::open(
        "raw_syscalls/sys_exit",
        &filter,
        OPENING_STACK_BYTES,
        OPENING_ROOM,
    )
    .inspect_err(|error| debug!("cannot learn who opens descriptors: {error}"))
    .ok()
}

/// "field == 1 || field == 2".
fn any_of(field: &str, values: impl IntoIterator<Item = i64>) -> String {
    let tests = values
        .into_iter()
        .map(|value| format!("{field} == {value}"));
    tests.collect::<Vec<_>>().join(" || ")
}

/// Closing a tracepoint would keep us from several ticks.
fn close_in_background(openings: Option<Openings>) {
    if let Err(error) = crate::spawn("closer", move || drop(openings)) {
        debug!("a tracepoint was closed between two ticks: {error}");
    }
}
