//! Copying a stack and unwinding the copy. It is the same for a sleeping thread and a stopped one.

use super::Snapshot;
use super::reach::Reach;
use crate::arch::Registers;
use crate::module::{AddressSpace, Site};
use crate::sys::Tid;
use crate::unwind::{End, Options, Stack, Unwinder};

/// How many buffers are kept for later copies.
const SPARE_SNAPSHOTS: usize = 4;

/// One process, as captures need it.
pub struct Subject {
    pub space: AddressSpace,
    /// Addresses of 32-bit words that are copied along with each stack.
    pub watched: Vec<u64>,
}

#[derive(Default)]
pub struct Reader {
    unwinder: Unwinder,
    spare: Vec<Snapshot>,
}

impl Reader {
    pub fn copy(
        &mut self,
        tid: Tid,
        registers: Registers,
        reach: &Reach,
        subject: &Subject,
    ) -> Snapshot {
        let mut snapshot = self.spare.pop().unwrap_or_default();
        snapshot.restart(registers);
        let words = subject
            .watched
            .iter()
            .map(|&address| address..address.saturating_add(4));
        reach.copy(
            subject.space.process(),
            tid,
            subject.space.volatile_witnesses().chain(words).collect(),
            &mut snapshot,
        );
        snapshot
    }

    pub fn recycle(&mut self, snapshot: Snapshot) {
        if self.spare.len() < SPARE_SNAPSHOTS {
            self.spare.push(snapshot);
        }
    }

    /// `Err` holds a stack that a new copy may improve on. It is true as far as it goes.
    pub fn unwind(
        &mut self,
        snapshot: &Snapshot,
        search: bool,
        reach: &mut Reach,
        space: &mut AddressSpace,
    ) -> Result<Stack, Stack> {
        let options = Options {
            search,
            ..Options::default()
        };
        let mut stack = self
            .unwinder
            .unwind(snapshot.registers, snapshot, space, options);
        let stray = match (stack.frames.first(), stack.end) {
            (Some(first), _) if space.site(first.address) == Site::NotCode => Some(first.address),
            (_, End::BadReturnAddress(address)) => Some(address),
            _ => None,
        };
        // The mappings that we know may be older than the stack. What is there now may also be
        // newer than it.
        let changed = stray.is_some_and(|address| space.has_changed_at(address));
        if changed || !space.confirm(&stack.modules(), |range| snapshot.outcome(range)) {
            return Err(Stack::missing(End::CodeChanged));
        }
        match stack.end {
            End::Unreadable(address) if reach.widen(address, snapshot) => {
                stack.end = End::CopyLimit;
                return Err(stack);
            }
            End::Unreadable(address)
                if space
                    .mapping(address)
                    .is_some_and(|mapping| mapping.writable) =>
            {
                let is_lost = !space.process().has_all_memory()
                    && space.process().read_array::<8>(address).is_none();
                stack.end = if is_lost {
                    End::NotInCore
                } else {
                    End::CopyLimit
                }
            }
            _ => {}
        }
        reach.narrow(&stack, snapshot);
        Ok(stack)
    }
}
