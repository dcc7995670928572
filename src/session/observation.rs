//! What the ticker and the other threads of a session tell the recorder. Moments are on the clock
//! of [`crate::sys::clock::now`].

use crate::arch::Registers;
use crate::capture::{Evidence, Snapshot, Words};
use crate::counters;
use crate::model::{MILLISECOND, Nanos, record};
use crate::perf::Context;
use crate::stop::cuts::Cut;
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::Schedule;
use crate::unwind::{Frame, Stack};
use std::sync::Arc;
use std::time::Duration;

/// Waits for a CPU that are shorter than this are measured and sampled apart from the others. A
/// thread's many brief waits and its few long ones are often in different code, and the samples of
/// one kind must not speak for the other.
pub const BRIEF_WAIT: Nanos = MILLISECOND;

/// A message to the recorder.
pub enum Event {
    /// The process is followed from now on.
    Process(Arc<Process>),
    ProcessGone(Tid),
    Tick(Tick),
    /// Nothing is known of any thread from the last tick until this time.
    Gap {
        until: Nanos,
    },
    /// As [`Tick::used`], once all the processes have exited.
    Used(Nanos),
    /// Running threads are read in this way from now on, some of them at least.
    Capture(record::Capture),
    /// One of our stops has cut a system call short.
    Cut(Cut),
    /// A thread has got a signal that ends its process with a core.
    Crash(Traced),
    /// A thread has opened a descriptor.
    Opened(Traced),
    /// A warning for the user.
    Note(String),
    Counted(counters::CounterReport),
    Heap(Tid, crate::heap::HeapReport),
    Tasks(super::task_groups::Listed),
    /// The last event, in a batch of its own. The recorder cannot wait for the channel to close
    /// instead, because a tracer that was given up never drops its end.
    End,
}

impl Event {
    /// How many frames the event adds to the backlog.
    pub fn frames(&self) -> usize {
        match self {
            Event::Tick(tick) => tick.observations.iter().map(Observation::frames).sum(),
            Event::Counted(counters::CounterReport::Sample { sample, .. }) => {
                sample.stack.frames.len() + 1
            }
            _ => 0,
        }
    }
}

/// A thread that has passed one of the kernel's tracepoints.
pub struct Traced {
    pub pid: Tid,
    pub tid: Tid,
    /// The signal, or the descriptor.
    pub number: i32,
    pub stack: Stack,
}

/// All that has been seen since the last tick.
pub struct Tick {
    pub at: Nanos,
    pub spacing: Spacing,
    pub observations: Vec<Observation>,
    /// The watched words of each process, as they were when the tick began.
    pub watched: Vec<(Tid, Words)>,
    /// The CPU time that the processes have used in the run by their own clocks, if every thread's
    /// is accounted for.
    pub used: Option<Nanos>,
    /// How many threads there are, and for how many of them a stack has yet to come.
    pub threads: u32,
    pub pending: u32,
    /// How many records the kernel has dropped from the rings of clock samples, plus one for each
    /// time that it throttled the samples.
    pub lost: u64,
    /// Wake-ups are recorded, if only in windows.
    pub has_wakings: bool,
}

/// How far apart samples are meant to be.
#[derive(Clone, Copy, Default)]
pub struct Spacing {
    /// From one look at a thread to the next.
    pub looks: Nanos,
    /// From one sample of a running thread to the next, in its CPU time.
    pub running: Nanos,
    /// Each thread has its own clock event, and gets no sample until it has run for `running`. So
    /// the samples of one short-lived thread cannot stand for the time of others.
    pub misses_brief_threads: bool,
}

impl Spacing {
    /// A sleep that lasts this long cannot fall between two looks.
    pub fn long_sleep(self) -> Nanos {
        self.looks * 3 / 2
    }
}

/// One thing that has been seen of one thread.
pub struct Observation {
    pub pid: Tid,
    pub tid: Tid,
    pub seen: Seen,
}

impl Observation {
    fn frames(&self) -> usize {
        let (stack, snapshot) = match &self.seen {
            Seen::Sample(sample) => (&sample.stack, &sample.snapshot),
            Seen::Look(_, Found::Blocked(blocked)) => (&blocked.stack, &blocked.snapshot),
            _ => return 1,
        };
        let bytes = snapshot.as_ref().map_or(0, |snapshot| snapshot.size());
        stack.frames.len() + 1 + bytes / size_of::<Frame>()
    }
}

pub enum Seen {
    /// The thread is followed from now on. This comes before all else that is seen of it.
    Began(Origin),
    Look(Reading, Found),
    Sample(Sample),
    Woken(Waking),
    Named(String),
    /// We have held the thread for this long.
    Stopped(Duration),
    /// The thread has exited. Without switches, `at` is an estimate.
    Ended {
        at: Nanos,
        switched: Option<Switched>,
    },
}

/// The end of a thread's sleep, and the thread that ran at that moment.
#[derive(Clone, Copy)]
pub struct Waking {
    pub at: Nanos,
    pub pid: Tid,
    pub tid: Tid,
    pub context: Context,
    /// When the sleep began, if switches are recorded.
    pub asleep_since: Option<Nanos>,
    /// No waking since this time has gone unrecorded.
    pub known_since: Nanos,
}

/// When a thread was born.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It was there before we were.
    Old,
    Born(Nanos),
    /// It was born at some time after this one.
    After(Nanos),
}

/// The kernel's accounts of a thread at one look.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub at: Nanos,
    /// `None` where the kernel keeps no such account.
    pub schedule: Option<Schedule>,
    /// Its CPU time in the kernel so far. It is read only where samples leave the kernel out, and
    /// not at every look.
    pub in_kernel: Option<Nanos>,
    /// `None` unless all its switches since the last look are known.
    pub switched: Option<Switched>,
}

/// What the records of a thread's switches tell of the time since the last look.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Switched {
    pub running: Nanos,
    pub preempted: Nanos,
    /// The whole length of those preemptions that have ended within [`BRIEF_WAIT`].
    pub briefly_preempted: Nanos,
    /// The part of `preempted` in which a new thread waited for its first CPU.
    pub unstarted: Nanos,
    /// From giving up a CPU until getting one again, so with the wait for it after the wake-up.
    pub asleep: Nanos,
    /// How often it got a CPU after a sleep, and when it first did.
    pub wakes: u64,
    pub woke: Option<Nanos>,
    /// What it is doing at the end, and since when.
    pub activity: Activity,
    pub since: Nanos,
}

/// What a thread is doing, by its last switch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activity {
    #[default]
    OnCpu,
    Preempted,
    Asleep,
}

/// The state in which a look has found a thread.
pub enum Found {
    /// It has not run since it was last found blocked, or was last stopped.
    Unchanged,
    Runnable,
    Blocked(Box<Blocked>),
}

/// The stack of a blocked thread, and what tells of its wait.
pub struct Blocked {
    pub stack: Stack,
    pub evidence: Evidence,
    /// For how long we kept the thread stopped, to learn a register that `/proc` does not show.
    /// After such a stop, the thread runs for a moment to restart its system call.
    pub stopped: Duration,
    /// The watched words, as they were when the stack was copied, and with them that copy.
    pub watched: Words,
    pub snapshot: Option<Box<Snapshot>>,
    /// The thread was not looked at before this time.
    pub found_after: Nanos,
}

impl Blocked {
    pub fn registers(&self) -> Registers {
        let Evidence { sp, call, .. } = self.evidence;
        let pc = self.stack.native().first().map_or(0, |frame| frame.address);
        let from_proc = || Registers::of_blocked(pc, sp, call.as_ref());
        self.snapshot
            .as_ref()
            .map_or_else(from_proc, |snapshot| snapshot.registers)
    }
}

/// The stack of a thread that could run.
pub struct Sample {
    pub at: Nanos,
    pub stack: Stack,
    pub purpose: Purpose,
    /// The sample's share of its pool's time, relative to the other samples there. The weight of a
    /// clock sample or a stop is a count, which is 1 unless it makes up for missed samples. The
    /// weight of a sampled preemption or a queue probe is nanoseconds of waiting. A sample of
    /// weight 0 gets no time.
    pub weight: u64,
    /// For how long we kept the thread stopped for this sample. If we did stop it, the thread
    /// counts as being in this stack until a look finds that it has run.
    pub stopped: Duration,
    /// For how long it waited for a CPU before that stop, if it lost its CPU during this tick.
    pub displaced: Nanos,
    /// For how long it waited for one after the stop, if that is known already.
    pub wait_after_stop: Option<Nanos>,
    /// The watched words that are known for its instant.
    pub watched: Words,
    /// It is there with watched words, and while the recorder asks for it.
    pub snapshot: Option<Box<Snapshot>>,
}

/// The time that a sample speaks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Running,
    Queued,
    /// Preempted for less than [`BRIEF_WAIT`].
    BrieflyQueued,
    /// Waiting for a CPU at the end of a sleep that no look has found.
    Woken,
    /// Running and queued alike.
    Runnable,
    /// No time of its own thread. The sample can only show that the thread holds a lock.
    Blame,
}
