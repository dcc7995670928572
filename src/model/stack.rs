//! A stack as a node in the tree of all stacks.

use super::{LocationId, StackId};

/// A caller's id is lower than its callee's. A run can have millions of stacks, so each is kept in 8 bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StackNode {
    caller: StackId,
    /// That of its innermost frame.
    pub location: LocationId,
}

impl StackNode {
    const NO_CALLER: StackId = StackId(u32::MAX);

    pub fn new(caller: Option<StackId>, location: LocationId) -> StackNode {
        StackNode {
            caller: caller.unwrap_or(Self::NO_CALLER),
            location,
        }
    }

    /// The stack without its innermost frame.
    #[inline]
    pub fn caller(self) -> Option<StackId> {
        (self.caller != Self::NO_CALLER).then_some(self.caller)
    }
}
