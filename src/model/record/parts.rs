//! The values that records hold.

use crate::model::script::Language;
use crate::model::state::State;
use crate::model::task::Runtime;
use crate::model::{Micros, ModuleIndex, StackId, ThreadId};
use crate::sys::Tid;
use serde::{Deserialize, Serialize};

/// What was profiled, when, and at which rate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    #[serde(rename = "pid")]
    pub pid: Tid,
    #[serde(rename = "command")]
    pub command: String,
    #[serde(rename = "command_line")]
    pub command_line: String,
    #[serde(rename = "rate_hz")]
    pub rate_hz: f64,
    #[serde(rename = "started_unix_ms")]
    pub started_unix_ms: u64,
    /// The run has only the CPU time of many processes. Its `pid` is 0, and its `command` says which
    /// processes those are.
    #[serde(rename = "many", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_of_many: bool,
}

/// What a process of a run of many is called, and where it runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Program {
    #[serde(rename = "name")]
    pub name: String,
    /// `None` if it could not be learnt.
    #[serde(rename = "cgroup")]
    pub cgroup: Option<String>,
}

/// An executable or a library, and the separate file that its debug information came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleRecord {
    #[serde(rename = "path")]
    pub path: String,
    #[serde(rename = "build_id")]
    pub build_id: Option<String>,
    #[serde(rename = "debug_file")]
    pub debug_file: Option<String>,
    #[serde(rename = "package", default, skip_serializing_if = "Option::is_none")]
    pub package: Option<Package>,
    #[serde(rename = "sections", default, skip_serializing_if = "Vec::is_empty")]
    pub sections: Vec<SectionRecord>,
}

/// The fields of a module's `.note.package`.
pub type Package = serde_json::Map<String, serde_json::Value>;

/// A section that the user has asked for. It has either `text` or `hex`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SectionRecord {
    #[serde(rename = "name")]
    pub name: String,
    #[serde(rename = "size")]
    pub size: u64,
    #[serde(rename = "truncated")]
    pub truncated: bool,
    #[serde(rename = "text")]
    pub text: Option<String>,
    #[serde(rename = "hex")]
    pub hex: Option<String>,
}

/// A function that is executing at a location: the line that it is at, and where it is declared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct CallRecord {
    #[serde(rename = "function")]
    pub function: Option<String>,
    #[serde(rename = "file")]
    pub file: Option<String>,
    #[serde(rename = "line")]
    pub line: Option<u32>,
    #[serde(rename = "declared_file")]
    pub declared_file: Option<String>,
    #[serde(rename = "declared_line")]
    pub declared_line: Option<u32>,
    /// The language of a call that a runtime has told of. It is `None` for machine code.
    #[serde(rename = "script", skip_serializing_if = "Option::is_none")]
    pub script: Option<Language>,
}

/// The instruction of a frame, with its names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct LocationRecord {
    #[serde(rename = "module")]
    pub module: Option<ModuleIndex>,
    /// An address inside the instruction, as the module's file counts addresses.
    #[serde(rename = "address")]
    pub address: u64,
    /// Where the function starts, if it has no name.
    #[serde(rename = "start")]
    pub start: Option<u64>,
    /// The inlined calls, innermost first, and then the function that holds them.
    #[serde(rename = "calls")]
    pub calls: Vec<CallRecord>,
    /// Whether the unwinder found the frame by guessing.
    #[serde(rename = "guessed")]
    pub guessed: bool,
    /// For the outermost location of a stack that does not reach its root, the reason's code.
    #[serde(rename = "cut")]
    pub cut: Option<String>,
}

impl LocationRecord {
    /// The remark at the root of a blamed stack whose thread the lock itself has not named.
    pub const LIKELY_HOLDER: &str = "[likely holder]";

    /// A frame that is not code, but a remark.
    pub fn remark(text: String) -> LocationRecord {
        let call = CallRecord {
            function: Some(text),
            ..CallRecord::default()
        };
        LocationRecord {
            calls: vec![call],
            ..LocationRecord::default()
        }
    }
}

/// How the stacks of running threads were read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Capture {
    #[serde(rename = "perf")]
    Perf,
    #[serde(rename = "ptrace")]
    Ptrace,
    #[serde(rename = "mixed")]
    Mixed,
}

impl Capture {
    /// The way of a run that has used both this one and `earlier`.
    pub fn with(self, earlier: Option<Capture>) -> Capture {
        match earlier {
            Some(earlier) if earlier != self => Capture::Mixed,
            _ => self,
        }
    }

    /// The words that follow "running threads were read".
    pub fn phrase(self) -> &'static str {
        match self {
            Capture::Perf => "from perf samples, without a stop",
            Capture::Ptrace => "by ptrace stops",
            Capture::Mixed => "from perf samples and by ptrace stops",
        }
    }
}

/// A thread that is part of a deadlock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stuck {
    #[serde(rename = "thread")]
    pub thread: ThreadId,
    #[serde(rename = "stack")]
    pub stack: StackId,
    /// Its wait in words.
    #[serde(rename = "description")]
    pub description: String,
}

/// A long time in which all the samples of a running thread fell within one call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stay {
    #[serde(rename = "thread")]
    pub thread: ThreadId,
    /// When it ended.
    #[serde(rename = "ago")]
    pub ago: Micros,
    #[serde(rename = "length")]
    pub length: Micros,
    #[serde(rename = "samples")]
    pub samples: u32,
    /// The outer frames that the samples have in common.
    #[serde(rename = "call")]
    pub call: StackId,
    /// Those frames, and the function that they call as one of the samples has it.
    #[serde(rename = "stack")]
    pub stack: StackId,
}

/// The descriptors that the followed processes have open.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Descriptors {
    #[serde(rename = "count")]
    pub count: u64,
    /// How many more the process that is nearest to its limit may open.
    #[serde(rename = "spare")]
    pub spare: Option<u64>,
    /// What most of those are that have been opened during the run, such as "TCP sockets".
    #[serde(rename = "kind")]
    pub kind: Option<String>,
    /// What one of that kind is open on.
    #[serde(rename = "example")]
    pub example: Option<String>,
}

/// The descendants of the process that are not followed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Children {
    #[serde(rename = "count")]
    pub count: u32,
    /// The CPU time that they have been seen to use, and in how long a time.
    #[serde(rename = "cpu")]
    pub cpu: Micros,
    #[serde(rename = "watched")]
    pub watched: Micros,
}

/// A thread has got a signal that ends its process with a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Crash {
    #[serde(rename = "thread")]
    pub thread: ThreadId,
    #[serde(rename = "signal")]
    pub signal: i32,
    #[serde(rename = "stack")]
    pub stack: StackId,
}

/// The tasks of one process at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tasks {
    #[serde(rename = "pid")]
    pub pid: Tid,
    /// How many there are, those of groups that are left out included.
    #[serde(rename = "count")]
    pub count: u64,
    /// The largest comes first.
    #[serde(rename = "groups")]
    pub groups: Vec<TaskGroup>,
    /// What could not be listed and why.
    #[serde(rename = "shortfalls")]
    pub shortfalls: Vec<String>,
}

/// The tasks that are in one place and one state. [`State::QUEUED`] stands for waiting for a thread.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskGroup {
    #[serde(rename = "runtime")]
    pub runtime: Runtime,
    #[serde(rename = "stack")]
    pub stack: StackId,
    #[serde(rename = "state")]
    pub state: State,
    #[serde(rename = "count")]
    pub count: u32,
    /// The runtime's own words for the wait.
    #[serde(rename = "reason")]
    pub reason: Option<String>,
    /// The statement that has started them.
    #[serde(rename = "creator")]
    pub creator: Option<StackId>,
    /// The runtime has started them for its own purposes.
    #[serde(rename = "system")]
    pub is_system: bool,
}

/// So many tasks are taken to have waited for a lock, each for the `length` that ends now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskWaits {
    #[serde(rename = "runtime")]
    pub runtime: Runtime,
    /// The row that has the waits of this runtime's tasks.
    #[serde(rename = "thread")]
    pub thread: ThreadId,
    #[serde(rename = "stack")]
    pub stack: StackId,
    #[serde(rename = "state")]
    pub state: State,
    #[serde(rename = "length")]
    pub length: Micros,
    #[serde(rename = "count")]
    pub count: u32,
}
