//! What the records of the heap hold.

use super::Id;
use serde::{Deserialize, Serialize};

/// A thread and a stack.
pub type Place = (Id, Id);

/// A change at one site. The pairs are bytes and objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u64, u64, i64, i64, i64)", into = "(u64, u64, i64, i64, i64)")]
pub struct Amounts {
    pub allocated: [u64; 2],
    pub live: [i64; 2],
    pub mapped: i64,
}

impl From<(u64, u64, i64, i64, i64)> for Amounts {
    fn from(
        (bytes, objects, live_bytes, live_objects, mapped): (u64, u64, i64, i64, i64),
    ) -> Amounts {
        Amounts {
            allocated: [bytes, objects],
            live: [live_bytes, live_objects],
            mapped,
        }
    }
}

impl From<Amounts> for (u64, u64, i64, i64, i64) {
    fn from(
        Amounts {
            allocated,
            live,
            mapped,
        }: Amounts,
    ) -> Self {
        (allocated[0], allocated[1], live[0], live[1], mapped)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MisuseKind {
    DoubleFree,
    Mismatch {
        allocated_with: String,
        freed_with: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Misuse<P = Place> {
    pub kind: MisuseKind,
    pub address: u64,
    /// These two are unknown for a block from before the attach.
    pub size: Option<u64>,
    pub allocated: Option<P>,
    pub first_free: Option<P>,
    pub free: P,
}

impl<P: Copy> Misuse<P> {
    pub fn map<Q>(self, mut change: impl FnMut(P) -> Q) -> Misuse<Q> {
        let (allocated, first_free) = (
            self.allocated.map(&mut change),
            self.first_free.map(&mut change),
        );
        Misuse {
            kind: self.kind,
            address: self.address,
            size: self.size,
            allocated,
            first_free,
            free: change(self.free),
        }
    }

    /// "double free of 24 bytes at 0x55d0c2a04040". It is not yet safe to print.
    pub fn title(&self) -> String {
        let block = self
            .size
            .map_or("a block from before the attach".into(), |size| {
                crate::text::count(size as usize, "byte")
            });
        match &self.kind {
            MisuseKind::DoubleFree => format!("double free of {block} at {:#x}", self.address),
            MisuseKind::Mismatch {
                allocated_with,
                freed_with,
            } => {
                format!(
                    "mismatched {freed_with} of {block} from {allocated_with} at {:#x}",
                    self.address
                )
            }
        }
    }

    /// Each of its stacks, with what happened there.
    pub fn places(&self) -> impl Iterator<Item = (&'static str, P)> {
        let last = if self.kind == MisuseKind::DoubleFree {
            "freed again"
        } else {
            "freed"
        };
        [
            ("allocated", self.allocated),
            ("first freed", self.first_free),
            (last, Some(self.free)),
        ]
        .into_iter()
        .filter_map(|(what, place)| Some((what, place?)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leak {
    pub place: Place,
    /// Where the leaked block that alone leads to these was allocated. `None` for blocks that
    /// nothing points to.
    pub head: Option<Place>,
    pub bytes: u64,
    pub objects: u64,
    /// Why they may still be in use. `None` for blocks that are leaked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub doubt: Option<Doubt>,
}

/// Why a block to which no plain pointer leads may still be in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Doubt {
    Interior,
    Disguised,
    BelowStackPointer,
    Registers,
    Unread,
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
