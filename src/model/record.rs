//! The steps by which a profile is built. A live run applies them as it goes, and a recording is a
//! list of them.
//!
//! Things are numbered from 0 in the order of the records that introduce them. Times are
//! microseconds.

pub use super::Id;

use super::heap::{Amounts, Leak, Misuse, Place};
use super::wait::Object;
use crate::sys::Tid;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub pid: Tid,
    pub command: String,
    pub command_line: String,
    pub rate_hz: f64,
    pub started_unix_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleReport {
    pub path: String,
    pub build_id: Option<String>,
    pub debug_file: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metric {
    pub name: String,
    /// As pprof spells it: "microseconds", "bytes" or "count".
    pub unit: String,
}

impl Metric {
    pub fn is_time(&self) -> bool {
        self.unit == "microseconds"
    }

    /// A value with its unit.
    pub fn amount(&self, value: f64) -> String {
        let sign = if value < 0.0 { "-" } else { "" };
        if self.is_time() {
            crate::text::time(value)
        } else if self.unit == "bytes" {
            crate::text::size(value)
        } else {
            format!(
                "{sign}{}",
                crate::text::thousands(value.abs().round() as u64)
            )
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallRecord {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub declared_file: Option<String>,
    pub declared_line: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LocationRecord {
    pub module: Option<Id>,
    /// Inside the instruction, as the module's file counts addresses.
    pub address: u64,
    /// Where the function starts, if it has no name.
    pub start: Option<u64>,
    /// Innermost first.
    pub calls: Vec<CallRecord>,
    pub guessed: bool,
    /// Set for the outermost location of a stack that does not reach its root: the reason's code.
    pub cut: Option<String>,
}

impl LocationRecord {
    /// A frame that is not code, but a remark.
    pub fn remark(text: String) -> LocationRecord {
        LocationRecord {
            calls: vec![CallRecord {
                function: Some(text),
                ..CallRecord::default()
            }],
            ..LocationRecord::default()
        }
    }
}

/// What a thread is doing: running, waiting for a CPU, or waiting for an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct State(u32);

impl State {
    pub const RUNNING: State = State(0);
    pub const QUEUED: State = State(1);

    pub fn waiting_for(object: Id) -> State {
        State(object + 2)
    }

    pub fn object(self) -> Option<Id> {
        self.0.checked_sub(2)
    }
}

/// How the stacks of running threads were read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Capture {
    Perf,
    Ptrace,
    Mixed,
}

impl Capture {
    /// The way of a run that has used this one and `earlier`.
    pub fn with(self, earlier: Option<Capture>) -> Capture {
        if earlier.is_none_or(|earlier| earlier == self) {
            self
        } else {
            Capture::Mixed
        }
    }

    pub fn phrase(self) -> &'static str {
        match self {
            Capture::Perf => "from perf samples, without a stop",
            Capture::Ptrace => "by ptrace stops",
            Capture::Mixed => "from perf samples and by ptrace stops",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stuck {
    pub thread: Id,
    pub stack: Id,
    pub description: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Run(Run),
    /// One beyond those that every profile has.
    Metric(Metric),
    Module(ModuleReport),
    Location(LocationRecord),
    /// A stack: the stack of its caller, and a location.
    #[serde(rename = "n")]
    Stack(Option<Id>, Id),
    Object(Object),
    Thread {
        pid: Tid,
        tid: Tid,
        name: String,
    },
    Rename(Id, String),
    Exit(Id),
    /// A thread, since how long ago, and the stack and state that it has been in. They hold until
    /// its next record.
    #[serde(rename = "e")]
    Enter(Id, u64, Id, State),
    /// A thread, and how long ago it left the stack and state of its last `Enter`.
    #[serde(rename = "l")]
    Leave(Id, u64),
    /// Measured time that is over: its thread, how long ago it ended, its length, and its stack and
    /// state.
    #[serde(rename = "d")]
    Spent(Id, u64, u64, Id, State),
    /// So many threads have been seen to wait for an object at once.
    #[serde(rename = "w")]
    Waiters(Id, u32),
    /// Stacks of running threads are read in this way, beside any that an earlier record names.
    Capture(Capture),
    /// Our stops have cut so many more system calls short.
    CutCalls(u64),
    /// From now on, nothing is known of a thread.
    #[serde(rename = "u")]
    Unknown(Id),
    /// Time passes: how much, how many threads were sampled, how many were to be, and how many
    /// samples were lost.
    #[serde(rename = "t")]
    Tick(u64, u32, u32, u64),
    /// A value at this moment: its metric, thread, stack, state and amount.
    #[serde(rename = "s")]
    Sample(Id, Id, Id, State, u64),
    /// Samples of a metric that the kernel had no room for.
    Lost(Id, u64),
    /// `universal`: every thread has it.
    Counter {
        name: String,
        universal: bool,
    },
    /// Why a counter could not be had.
    Missing(Id, String),
    /// A counter has grown: in which thread, if that is known, by how much, and whether that is
    /// scaled.
    #[serde(rename = "c")]
    Count(Id, Option<Id>, u64, bool),
    /// We have held a thread for this much longer.
    Stopped(Id, u64),
    Deadlock(Vec<Stuck>),
    /// The bytes that the process has in memory.
    #[serde(rename = "r")]
    Resident(u64),
    /// Tracking of the heap begins, or begins again. The first such record introduces the heap's
    /// metrics.
    Heap {
        interval: u64,
        from_start: bool,
        checked: bool,
    },
    /// What has been allocated and freed, up to this time of the run.
    #[serde(rename = "b")]
    Blocks(u64, Vec<(Place, Amounts)>),
    /// Allocations and frees that were not tracked.
    Dropped(u64, u64),
    /// The first such record introduces `leaked-space`.
    Leaks(Vec<Leak>),
    Misuse(Misuse),
    HeapEnd,
    Note(String),
    End,
}
