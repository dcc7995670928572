//! What instructions do to the flow of control, in terms that fit every processor.

/// Where a call or a jump goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Callee {
    Direct(u64),
    /// Through the pointer at this address, as with a GOT entry.
    Slot(u64),
    /// The target is in a register, or in memory that a register points to.
    Computed,
}

/// What an instruction has done that its follower must know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Plain,
    /// A conditional jump. The machine is at the next instruction, whatever the condition is.
    Branch {
        target: u64,
        is_taken: Option<bool>,
    },
    Jump(Target),
    /// The machine is at the instruction that the call returns to.
    Call(Target),
    Return,
    /// The thread would not get past it.
    Trap,
    Atomic {
        address: Option<u64>,
        update: Update,
    },
    /// The processor is told that this is a loop that waits.
    Pause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Address(u64),
    /// The pointer at this fixed address says where, as one of the GOT does.
    Slot(u64),
    Unknown,
}

/// An atomic change of memory. `None` is an operand that is not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    Swap(Option<u64>),
    /// The new value, which is stored only if the old one is as expected.
    CompareAndSwap(Option<u64>),
    Add(Option<i64>),
    Other,
}

/// Whether a function can be left by a jump, and so without passing any of its own returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TailCalls {
    None,
    /// It jumps to an address that it works out, as a `switch` does too.
    Possible,
    Certain,
}

pub struct CallSite {
    pub address: u64,
    /// It may call another function each time.
    pub is_computed: bool,
}

/// What a hook has to be given.
#[derive(Clone, Copy)]
pub struct Needs {
    /// How many of the first arguments it reads.
    pub arguments: usize,
    /// It may miss the calls whose first argument is null.
    pub ignores_null: bool,
}
