//! The code that the processes have mapped lately. A sample is unwound a little after its time, and
//! is checked against this.
//!
//! Libraries can take turns at one address, and `exec` replaces them all. The names of a stack come
//! from what is there when it is unwound, so they are right only if that was there at the sample
//! too.

use crate::model::{Nanos, SECOND};
use crate::module::AddressSpace;
use crate::perf::{Change, Record};
use crate::sys::Tid;
use crate::unwind::{Frame, Stack};
use std::collections::VecDeque;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A mapping is remembered for this long, and so many are at most.
const KEPT_FOR: Nanos = SECOND;
const MAX_KEPT: usize = 4096;

/// A change of the code at some addresses of a process.
pub struct Remapping {
    pub pid: Tid,
    at: Nanos,
    addresses: Range<u64>,
    /// `None` for an `exec`.
    file: Option<PathBuf>,
}

impl Remapping {
    /// A JIT compiler changes the protection of its code all the time, which is recorded like a new
    /// mapping. That replaces no library, so mappings without a file are left out.
    pub fn of(record: &Record) -> Option<Remapping> {
        let (addresses, file) = match &record.change {
            Change::Mapped(addresses, Some(file)) => (addresses.clone(), Some(file.clone())),
            Change::Executed => (0..u64::MAX, None),
            _ => return None,
        };
        Some(Remapping {
            pid: record.pid,
            at: record.at,
            addresses,
            file,
        })
    }

    fn covers(&self, stack: &Stack) -> bool {
        stack
            .frames
            .iter()
            .any(|frame| self.addresses.contains(&frame.address))
    }
}

/// The oldest comes first.
#[derive(Default)]
pub struct Remappings(VecDeque<Remapping>);

impl Remappings {
    pub fn add(&mut self, remapping: Remapping) {
        if self.0.len() == MAX_KEPT {
            self.0.pop_front();
        }
        self.0.push_back(remapping);
    }

    pub fn forget_old(&mut self, now: Nanos) {
        while self.0.pop_front_if(|old| old.at + KEPT_FOR < now).is_some() {}
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Whether the space has other files under a stack's frames than were last mapped there before
    /// its sample.
    pub fn contradict(&self, stack: &Stack, sampled_at: Nanos, space: &AddressSpace) -> bool {
        let pid = space.process().pid();
        let is_earlier = |one: &&Remapping| one.pid == pid && one.at <= sampled_at;
        let earlier: Vec<&Remapping> = self.0.iter().rev().filter(is_earlier).collect();

        let is_contradicted = |frame| is_in_other_file(frame, &earlier, space) == Some(true);
        !earlier.is_empty() && stack.frames.iter().any(is_contradicted)
    }

    /// Whether code has been mapped over a stack since its sample. `unread` are records that have
    /// not been added yet.
    pub fn have_replaced(
        &self,
        stack: &Stack,
        pid: Tid,
        sampled_at: Nanos,
        unread: &[Remapping],
    ) -> bool {
        let is_later = |one: &&Remapping| one.at > sampled_at;
        let added = self.0.iter().rev().take_while(is_later);
        let mut later = added.chain(unread.iter().filter(is_later));
        later.any(|one| one.pid == pid && one.covers(stack))
    }
}

/// Whether we have placed a frame in another file than was last mapped at its address. `None` if
/// either is unknown. The `remappings` are newest first.
fn is_in_other_file(
    frame: &Frame,
    remappings: &[&Remapping],
    space: &AddressSpace,
) -> Option<bool> {
    let last = remappings
        .iter()
        .find(|one| one.addresses.contains(&frame.address))?;
    let mapped = last.file.as_ref()?;

    // The module was identified from memory, which can be newer than the list of mappings, so both
    // have to agree.
    let of_module = &frame.placed.as_ref()?.module.path;
    let mapping = space.mapping(frame.address)?;
    // A program may have moved a module's code into a memfd.
    let is_of_module = is_same_file(mapped, of_module) || mapping.is_shared_memory();
    Some(!is_of_module || !is_same_file(mapped, &mapping.path))
}

/// One path may have more in front, since the process may have another root than ours. Either may
/// end in " (deleted)".
fn is_same_file(one: &Path, other: &Path) -> bool {
    let one = without_deleted_mark(one);
    let other = without_deleted_mark(other);
    one.ends_with(other) || other.ends_with(one)
}

fn without_deleted_mark(path: &Path) -> &[u8] {
    let bytes = path.as_os_str().as_bytes();
    bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)
}
