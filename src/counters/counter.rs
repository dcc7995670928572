//! The counters that every run keeps for each thread.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Counter {
    /// CPU time, in nanoseconds.
    TaskClock,
    ContextSwitches,
    CpuMigrations,
    PageFaults,
    Cycles,
    Instructions,
    CacheReferences,
    CacheMisses,
    Branches,
    BranchMisses,
}

impl Counter {
    pub const ALL: [Counter; 10] = [
        Counter::TaskClock,
        Counter::ContextSwitches,
        Counter::CpuMigrations,
        Counter::PageFaults,
        Counter::Cycles,
        Counter::Instructions,
        Counter::CacheReferences,
        Counter::CacheMisses,
        Counter::Branches,
        Counter::BranchMisses,
    ];

    /// The name of its event.
    pub const fn name(self) -> &'static str {
        match self {
            Counter::TaskClock => "task-clock",
            Counter::ContextSwitches => "context-switches",
            Counter::CpuMigrations => "cpu-migrations",
            Counter::PageFaults => "page-faults",
            Counter::Cycles => "cycles",
            Counter::Instructions => "instructions",
            Counter::CacheReferences => "cache-references",
            Counter::CacheMisses => "cache-misses",
            Counter::Branches => "branches",
            Counter::BranchMisses => "branch-misses",
        }
    }

    /// Whether it needs a counter of the CPU. The others are the kernel's, and are in `/proc` too.
    pub const fn is_hardware(self) -> bool {
        use Counter::{ContextSwitches, CpuMigrations, PageFaults, TaskClock};
        !matches!(
            self,
            TaskClock | ContextSwitches | CpuMigrations | PageFaults
        )
    }

    /// Its position in [`Counter::ALL`], which is its id in a recording.
    pub const fn index(self) -> usize {
        self as usize
    }
}

/// By how much a counter has grown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub counter: Counter,
    pub value: u64,
    /// It had a hardware counter for only part of the time, and is scaled up.
    pub is_scaled: bool,
}

impl Count {
    pub(super) fn exact(counter: Counter, value: u64) -> Count {
        Count {
            counter,
            value,
            is_scaled: false,
        }
    }
}

/// The value of a counter among some counts, which have at most one for each.
pub fn value_of(counter: Counter, counts: &[Count]) -> Option<u64> {
    let count = counts.iter().find(|count| count.counter == counter);
    count.map(|count| count.value)
}
