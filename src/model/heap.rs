//! What the records of the heap hold. As in [`super::record`], every name on the wire is spelled
//! out.

use super::{StackId, ThreadId};
use serde::{Deserialize, Serialize};

/// Where a block was allocated or freed. On the wire it is `[thread, stack]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(ThreadId, StackId)", into = "(ThreadId, StackId)")]
pub struct ThreadStack {
    pub thread: ThreadId,
    pub stack: StackId,
}

impl From<(ThreadId, StackId)> for ThreadStack {
    fn from((thread, stack): (ThreadId, StackId)) -> ThreadStack {
        ThreadStack { thread, stack }
    }
}

impl From<ThreadStack> for (ThreadId, StackId) {
    fn from(site: ThreadStack) -> (ThreadId, StackId) {
        (site.thread, site.stack)
    }
}

/// A change at one allocation site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "WireAmounts", into = "WireAmounts")]
pub struct Amounts {
    /// The bytes and the objects that were allocated.
    pub allocated: [u64; 2],
    /// By how much the live bytes and the live objects have grown.
    pub live: [i64; 2],
    /// By how many bytes the anonymous mappings have grown.
    pub mapped: i64,
}

/// The numbers of [`Amounts`] in one flat array.
type WireAmounts = (u64, u64, i64, i64, i64);

impl From<WireAmounts> for Amounts {
    fn from((bytes, objects, live_bytes, live_objects, mapped): WireAmounts) -> Amounts {
        Amounts {
            allocated: [bytes, objects],
            live: [live_bytes, live_objects],
            mapped,
        }
    }
}

impl From<Amounts> for WireAmounts {
    fn from(amounts: Amounts) -> WireAmounts {
        let [bytes, objects] = amounts.allocated;
        let [live_bytes, live_objects] = amounts.live;
        (bytes, objects, live_bytes, live_objects, amounts.mapped)
    }
}

/// Unreachable blocks that were allocated at one site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leak {
    #[serde(rename = "place")]
    pub site: ThreadStack,
    /// Where the leaked block that alone leads to these was allocated. `None` for blocks that
    /// nothing points to.
    #[serde(rename = "head")]
    pub head: Option<ThreadStack>,
    #[serde(rename = "bytes")]
    pub bytes: u64,
    #[serde(rename = "objects")]
    pub objects: u64,
    /// Why they may still be in use. `None` for blocks that are leaked.
    #[serde(rename = "doubt", default, skip_serializing_if = "Option::is_none")]
    pub doubt: Option<Doubt>,
}

impl Leak {
    /// Its own site, and that of its head if it has one.
    pub fn sites(&self) -> impl Iterator<Item = ThreadStack> {
        std::iter::once(self.site).chain(self.head)
    }
}

/// Why a block to which no plain pointer leads may still be in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Doubt {
    #[serde(rename = "interior")]
    Interior,
    #[serde(rename = "disguised")]
    Disguised,
    #[serde(rename = "below-stack-pointer")]
    BelowStackPointer,
    #[serde(rename = "registers")]
    Registers,
    #[serde(rename = "unread")]
    Unread,
    #[serde(rename = "io-uring")]
    IoUring,
}

impl Doubt {
    pub fn explanation(self) -> &'static str {
        match self {
            Doubt::Interior => "a pointer leads into the middle or to the edge",
            Doubt::Disguised => "a value may be a tagged, inverted or unaligned pointer",
            Doubt::BelowStackPointer => {
                "a pointer lies below a stack pointer, where a call may be suspended"
            }
            Doubt::Registers => "a thread slept on, and its registers are unknown",
            Doubt::Unread => "some memory could not be read",
            Doubt::IoUring => "io_uring may keep a pointer for a request",
        }
    }
}
