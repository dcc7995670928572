//! Copying a stack and unwinding the copy. It is the same for a sleeping thread and a stopped one.

use super::copy_plan::CopyPlan;
use super::{Snapshot, word_range};
use crate::arch::{Registers, WORD_SIZE};
use crate::module::AddressSpace;
use crate::runtime::Scripts;
use crate::sys::Tid;
use crate::unwind::{CopyAge, End, Options, Stack, StaleCheck, Unwinder};

/// How many buffers are kept for later copies.
const SPARE_SNAPSHOTS: usize = 4;

/// What captures need of one process.
pub struct TrackedProcess {
    pub space: AddressSpace,
    /// Addresses of 32-bit words that are copied along with each stack.
    pub watched: Vec<u64>,
    pub scripts: Scripts,
}

/// The stack that one copy has given.
pub enum Unwound {
    /// Another copy would do no better.
    Final(Stack),
    /// A new copy may improve on it. It is true as far as it goes.
    Partial(Stack),
}

impl Unwound {
    pub fn into_stack(self) -> Stack {
        match self {
            Unwound::Final(stack) | Unwound::Partial(stack) => stack,
        }
    }

    pub fn stack(&self) -> &Stack {
        match self {
            Unwound::Final(stack) | Unwound::Partial(stack) => stack,
        }
    }

    /// Whether nothing but another register can take the stack further.
    pub fn lacks_register(&self) -> bool {
        matches!(self, Unwound::Final(stack) if stack.end == End::NeedsRegister)
    }
}

#[derive(Default)]
pub struct Reader {
    unwinder: Unwinder,
    spare: Vec<Snapshot>,
}

impl Reader {
    /// Copies the stack that `registers` point to, with all that must date from the same instant.
    pub fn copy(
        &mut self,
        tid: Tid,
        registers: Registers,
        plan: &CopyPlan,
        tracked: &TrackedProcess,
    ) -> Snapshot {
        let mut snapshot = self.spare.pop().unwrap_or_default();
        snapshot.restart(registers);

        let watched = tracked.watched.iter().copied().map(word_range);
        let extras = tracked
            .space
            .volatile_fingerprints()
            .chain(watched)
            .collect();
        plan.copy(tracked.space.process(), tid, extras, &mut snapshot);
        snapshot
    }

    /// Keeps a snapshot's buffer for a later copy.
    pub fn recycle(&mut self, snapshot: Snapshot) {
        if self.spare.len() < SPARE_SNAPSHOTS {
            self.spare.push(snapshot);
        }
    }

    /// Unwinds a copy, and adapts the `plan` for the next one to what this one lacked or wasted.
    pub fn unwind(
        &mut self,
        snapshot: &Snapshot,
        options: Options,
        plan: &mut CopyPlan,
        space: &mut AddressSpace,
    ) -> Unwound {
        let mut stack = self
            .unwinder
            .unwind(snapshot.registers, snapshot, space, options);

        // Without permission, the modules cannot be confirmed and the walk ends for some other
        // reason, and neither says anything about the target.
        let is_refused = snapshot.is_refused();
        if is_stale(&stack, snapshot, space) {
            let why = if is_refused {
                End::NotPermitted
            } else {
                End::CodeChanged
            };
            return Unwound::Partial(Stack::missing(why));
        }
        if is_refused && stack.end != End::Root {
            stack.end = End::NotPermitted;
        }

        if let End::Unreadable(address) = stack.end {
            if plan.widen(address, snapshot) {
                stack.end = End::CopyLimit;
                return Unwound::Partial(stack);
            }
            stack.end = why_unreadable(address, space);
        }

        plan.narrow(&stack, snapshot);
        Unwound::Final(stack)
    }
}

fn is_stale(stack: &Stack, snapshot: &Snapshot, space: &mut AddressSpace) -> bool {
    let were_loaded = |space: &mut AddressSpace| {
        space.were_loaded(&stack.modules(), |range| snapshot.bytes_if_requested(range))
    };
    StaleCheck::of(stack, space).is_stale(CopyAge::Fresh, space, were_loaded)
}

/// How a stack ends that needs the word at `address`, which no copy will have. Only an address
/// where no stack can be is a sign of corruption.
fn why_unreadable(address: u64, space: &AddressSpace) -> End {
    if !space
        .mapping(address)
        .is_some_and(|mapping| mapping.writable)
    {
        return End::Unreadable(address);
    }

    let process = space.process();
    if !process.has_all_memory()
        && process
            .read_array::<{ WORD_SIZE as usize }>(address)
            .is_none()
    {
        End::NotInCore
    } else {
        End::CopyLimit
    }
}
