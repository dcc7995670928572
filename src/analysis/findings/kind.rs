//! The kinds of findings, which both programs share.

/// The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FindingKind {
    Crash,
    Deadlock,
    Misuse,
    /// Locks are taken in an order that can deadlock.
    LockOrder,
    Stuck,
    /// A few calls of a traced function are far slower than the rest.
    Tail,
    /// Several threads write a watched variable.
    Writers,
    Stall,
    Lock,
    Growing,
    /// What a large part of the memory is, and who holds it.
    Memory,
    Descriptors,
    Starved,
    Hot,
    /// What could not be told, why, and what to try next.
    Unknown,
}

impl FindingKind {
    /// The name in JSON.
    pub fn code(self) -> &'static str {
        match self {
            FindingKind::Crash => "crash",
            FindingKind::Deadlock => "deadlock",
            FindingKind::Misuse => "misuse",
            FindingKind::LockOrder => "lock-order",
            FindingKind::Stuck => "stuck",
            FindingKind::Tail => "tail",
            FindingKind::Writers => "writers",
            FindingKind::Stall => "stall",
            FindingKind::Lock => "lock",
            FindingKind::Growing => "growing",
            FindingKind::Memory => "memory",
            FindingKind::Descriptors => "descriptors",
            FindingKind::Starved => "starved",
            FindingKind::Hot => "hot",
            FindingKind::Unknown => "unknown",
        }
    }

    pub fn label(self) -> String {
        self.code().to_uppercase()
    }

    /// Whether something is broken, and not merely slow.
    pub fn is_grave(self) -> bool {
        self <= FindingKind::LockOrder
    }
}
