//! What the records of `--lock-check` hold. As in [`super::record`], every name on the wire is spelled
//! out.

use super::heap::ThreadStack;
use super::{Nanos, ObjectId};
use crate::sys::Tid;
use serde::{Deserialize, Serialize};

/// One step of a cycle: a thread has taken a lock while it held another. The lock that it has taken
/// is the one that the next step holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edge {
    #[serde(rename = "held")]
    pub held: ObjectId,
    #[serde(rename = "taken")]
    pub taken: ObjectId,
    /// A thread that was brief has no row of its own, so this is given apart. It is 0 if unknown.
    #[serde(rename = "tid")]
    pub tid: Tid,
    #[serde(rename = "place")]
    pub site: ThreadStack,
}

/// How often a lock was taken, and for how long it was held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    #[serde(rename = "taken")]
    pub acquisitions: u64,
    /// How many holds the next two are about.
    #[serde(rename = "timed")]
    pub timed: u64,
    #[serde(rename = "held_ns")]
    pub held: Nanos,
    #[serde(rename = "longest_ns")]
    pub longest: Nanos,
}

impl Counts {
    pub fn add(&mut self, more: &Counts) {
        self.acquisitions = self.acquisitions.saturating_add(more.acquisitions);
        self.timed = self.timed.saturating_add(more.timed);
        self.held = self.held.saturating_add(more.held);
        self.longest = self.longest.max(more.longest);
    }

    /// The sum of the holds and the longest, unless none was timed.
    pub fn hold_times(&self) -> Option<(Nanos, Nanos)> {
        (self.timed > 0).then_some((self.held, self.longest))
    }
}
