//! The code that the processes have mapped lately, by which a sample is checked that is unwound a
//! little after its time.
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
const MEMORY: Nanos = SECOND;
const MAX_KEPT: usize = 4096;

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
        while self.0.pop_front_if(|old| old.at + MEMORY < now).is_some() {}
    }

    /// Whether the space has other files under a stack's frames than were last mapped there before
    /// its sample.
    pub fn contradict(&self, stack: &Stack, sampled_at: Nanos, space: &AddressSpace) -> bool {
        let is_earlier = |it: &&Remapping| it.pid == space.process().pid() && it.at <= sampled_at;
        let earlier: Vec<&Remapping> = self.0.iter().rev().filter(is_earlier).collect();

        // The module was identified from memory, which can be newer than the list of mappings.
        let is_contradicted = |frame: &Frame| {
            let then = earlier
                .iter()
                .find(|it| it.addresses.contains(&frame.address))?
                .file
                .as_ref()?;
            let now = [
                &frame.placed.as_ref()?.module.path,
                &space.mapping(frame.address)?.path,
            ];
            Some(now.into_iter().any(|path| !is_same_file(then, path)))
        };
        !earlier.is_empty()
            && stack
                .frames
                .iter()
                .any(|frame| is_contradicted(frame) == Some(true))
    }

    /// Whether code has been mapped over a stack since its sample. `unread` are records that have
    /// not been added yet.
    pub fn overtake(
        &self,
        stack: &Stack,
        pid: Tid,
        sampled_at: Nanos,
        unread: &[Remapping],
    ) -> bool {
        let added = self.0.iter().rev().take_while(|it| it.at > sampled_at);
        added
            .chain(unread)
            .any(|it| it.pid == pid && it.at > sampled_at && it.covers(stack))
    }
}

/// One path may have more in front, since the process may have another root than ours. Either may
/// end in " (deleted)".
fn is_same_file(one: &Path, other: &Path) -> bool {
    let [one, other] = [one, other].map(|path| path.as_os_str().as_bytes());
    let [one, other] = [one, other].map(|path| path.strip_suffix(b" (deleted)").unwrap_or(path));
    one.ends_with(other) || other.ends_with(one)
}
