//! The steps by which a profile is built. A live run applies them as it goes, and a recording is a
//! list of them, as JSON. docs/formats.md describes that format.
//!
//! Every name on the wire is spelled out, so renaming a Rust item cannot change the format. The
//! order of fields can: it is the order on the wire, and frequent records are bare arrays. The test
//! beside this file pins one record of each kind.

mod arrays;
mod parts;
#[cfg(test)]
mod tests;

pub use super::state::State;
pub use parts::{
    CallRecord, Capture, Children, Crash, Descriptors, LocationRecord, ModuleRecord, Package,
    Program, Run, SectionRecord, Stay, Stuck, TaskGroup, TaskWaits, Tasks,
};

use super::ending::Ending;
use super::heap::{Amounts, Leak, ThreadStack};
use super::lock::{Counts, Edge};
use super::metric::Unit;
use super::misuse::{Misuse, StrayChecks};
use super::probe::{About, Coverage, Hits, SlowCall, Unclosed};
use super::wait::Object;
use super::{CounterId, LocationId, MetricId, Micros, ObjectId, ProbeId, StackId, ThreadId};
use crate::sys::Tid;
use serde::{Deserialize, Serialize};

/// One step of a profile. A field named `ago` counts back from the run's clock, which only
/// [`Record::Tick`] advances.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// The first record.
    #[serde(rename = "run")]
    Run(Run),
    /// Introduces a metric that is sampled on an event. It may come at any time.
    #[serde(rename = "metric")]
    Metric {
        #[serde(rename = "name")]
        name: String,
        #[serde(rename = "unit")]
        unit: Unit,
    },
    #[serde(rename = "module")]
    Module(ModuleRecord),
    #[serde(rename = "location")]
    Location(LocationRecord),
    /// Introduces a stack, by adding an innermost location to the stack of its caller.
    #[serde(rename = "n", with = "arrays::of_two")]
    Stack {
        caller: Option<StackId>,
        location: LocationId,
    },
    #[serde(rename = "object")]
    Object(Object),
    /// An object that had only an address has got a name.
    #[serde(rename = "named", with = "arrays::of_two")]
    Named { object: ObjectId, name: String },
    #[serde(rename = "thread")]
    Thread {
        #[serde(rename = "pid")]
        pid: Tid,
        #[serde(rename = "tid")]
        tid: Tid,
        #[serde(rename = "name")]
        name: String,
    },
    #[serde(rename = "rename", with = "arrays::of_two")]
    Rename { thread: ThreadId, name: String },
    /// In a run of many processes, this follows each `Thread`. An `Exit` then tells that the thread's
    /// process has ended, or has become another program.
    #[serde(rename = "member", with = "arrays::of_two")]
    Member { thread: ThreadId, program: Program },
    #[serde(rename = "exit")]
    Exit(ThreadId),
    /// A thread has begun an episode: it stays in this stack and state until its next record.
    #[serde(rename = "e", with = "arrays::of_four")]
    Enter {
        thread: ThreadId,
        ago: Micros,
        stack: StackId,
        state: State,
    },
    /// A thread has left the stack and state of its last `Enter`.
    #[serde(rename = "l", with = "arrays::of_two")]
    Leave { thread: ThreadId, ago: Micros },
    /// Measured time that is over. It ended `ago`.
    #[serde(rename = "d", with = "arrays::of_five")]
    Spent {
        thread: ThreadId,
        ago: Micros,
        length: Micros,
        stack: StackId,
        state: State,
    },
    /// So many threads have been seen to wait for an object at once.
    #[serde(rename = "w", with = "arrays::of_two")]
    Waiters { object: ObjectId, count: u32 },
    /// Stacks of running threads are read in this way, beside any that an earlier record names.
    #[serde(rename = "capture")]
    Capture(Capture),
    /// Our stops have cut so many more system calls short.
    #[serde(rename = "cut_calls")]
    CutCalls(u64),
    /// From now on, nothing is known of a thread.
    #[serde(rename = "u")]
    Unknown(ThreadId),
    /// The clock advances. Of the threads that were `due` a sample, `taken` got one, and the kernel
    /// has dropped `lost` samples.
    #[serde(rename = "t", with = "arrays::of_four")]
    Tick {
        elapsed: Micros,
        taken: u32,
        due: u32,
        lost: u64,
    },
    /// A value at this moment.
    #[serde(rename = "s", with = "arrays::of_five")]
    Sample {
        metric: MetricId,
        thread: ThreadId,
        stack: StackId,
        state: State,
        value: u64,
    },
    /// The kernel had no room for some samples of a metric.
    #[serde(rename = "lost", with = "arrays::of_two")]
    Lost { metric: MetricId, samples: u64 },
    /// Introduces a counter. It is `universal` if every thread has it.
    #[serde(rename = "counter")]
    Counter {
        #[serde(rename = "name")]
        name: String,
        #[serde(rename = "universal")]
        universal: bool,
    },
    /// A counter could not be opened.
    #[serde(rename = "missing", with = "arrays::of_two")]
    Missing { counter: CounterId, why: String },
    /// A counter has grown, in a thread that may be unknown. A scaled amount is an estimate for a
    /// counter that had to share the hardware.
    #[serde(rename = "c", with = "arrays::of_four")]
    Count {
        counter: CounterId,
        thread: Option<ThreadId>,
        amount: u64,
        is_scaled: bool,
    },
    /// We have kept a thread stopped for this much longer.
    #[serde(rename = "stopped", with = "arrays::of_two")]
    Stopped { thread: ThreadId, length: Micros },
    /// A cycle of threads, each of which waits for the next.
    #[serde(rename = "deadlock")]
    Deadlock(Vec<Stuck>),
    /// Such a cycle, in which some holder is known only by its guard.
    #[serde(rename = "likely_deadlock")]
    LikelyDeadlock(Vec<Stuck>),
    /// Introduces the metric `wake-blame`.
    #[serde(rename = "wakers")]
    Wakers,
    #[serde(rename = "stay")]
    Stay(Stay),
    /// The bytes that the followed processes have in memory.
    #[serde(rename = "r")]
    Resident(u64),
    #[serde(rename = "descriptors")]
    Descriptors(Descriptors),
    /// This stack opens descriptors that stay open.
    #[serde(rename = "opener")]
    Opener(StackId),
    #[serde(rename = "children")]
    Children(Children),
    /// A process has replaced its command line with a title.
    #[serde(rename = "title", with = "arrays::of_two")]
    Title { pid: Tid, title: String },
    #[serde(rename = "tasks")]
    Tasks(Tasks),
    #[serde(rename = "task_waits")]
    TaskWaits(TaskWaits),
    #[serde(rename = "crash")]
    Crash(Crash),
    /// The process of the run has ended.
    #[serde(rename = "ended")]
    Ended(Ending),
    /// Tracking of the heap begins, or begins again. The first such record introduces the heap's
    /// metrics.
    #[serde(rename = "heap")]
    Heap {
        #[serde(rename = "interval")]
        interval: u64,
        #[serde(rename = "from_start")]
        from_start: bool,
        #[serde(rename = "checked")]
        checked: bool,
        #[serde(
            rename = "strays",
            default,
            skip_serializing_if = "StrayChecks::is_none"
        )]
        strays: StrayChecks,
    },
    /// What has been allocated and freed, up to the time `at` of the run.
    #[serde(rename = "b", with = "arrays::of_two")]
    Blocks {
        at: Micros,
        changes: Vec<(ThreadStack, Amounts)>,
    },
    /// Some calls of the allocator were not tracked.
    #[serde(rename = "dropped", with = "arrays::of_two")]
    Dropped { allocations: u64, frees: u64 },
    /// What a scan for leaks has found. The first such record introduces `leaked-space`.
    #[serde(rename = "leaks")]
    Leaks(Vec<Leak>),
    /// One with a writer takes the place of an earlier one of the same fault that has none.
    #[serde(rename = "misuse")]
    Misuse(Misuse),
    #[serde(rename = "heap_end")]
    HeapEnd,
    /// The check of locks begins.
    #[serde(rename = "lock_check")]
    LockCheck,
    /// That check has missed something, for this reason.
    #[serde(rename = "lock_gap")]
    LockGap(String),
    /// Locks that are taken in an order that can deadlock.
    #[serde(rename = "lock_order")]
    LockOrder(Vec<Edge>),
    /// What has happened to some locks since the last such record of each.
    #[serde(rename = "lock_counts")]
    LockCounts(Vec<(ObjectId, Counts)>),
    /// Introduces a probe. The first of each kind introduces that kind's metrics.
    #[serde(rename = "probe")]
    Probe(About),
    #[serde(rename = "hits")]
    Hits(Hits),
    #[serde(rename = "slow_call")]
    SlowCall(SlowCall),
    /// What a probe has covered since its last such record.
    #[serde(rename = "covered", with = "arrays::of_two")]
    Covered { probe: ProbeId, coverage: Coverage },
    /// What the user should know of a probe's figures.
    #[serde(rename = "remark", with = "arrays::of_two")]
    Remark { probe: ProbeId, text: String },
    /// The descriptors that were seen to be opened and are open now.
    #[serde(rename = "unclosed")]
    Unclosed(Vec<Unclosed>),
    #[serde(rename = "probe_end")]
    ProbeEnd(ProbeId),

    /// A warning for the user.
    #[serde(rename = "note")]
    Note(String),
    /// The last record. A recording without it was cut short.
    #[serde(rename = "end")]
    End,
}
