//! What the records of `--heap-check` hold. As in [`super::record`], every name on the wire is spelled
//! out.

use super::heap::ThreadStack;
use crate::text;
use serde::{Deserialize, Serialize};

/// Which kinds of stray writes are looked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StrayChecks {
    #[serde(rename = "after_free")]
    pub after_free: bool,
    #[serde(rename = "overflow")]
    pub overflow: bool,
}

impl StrayChecks {
    pub fn is_none(&self) -> bool {
        *self == StrayChecks::default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MisuseKind {
    #[serde(rename = "double-free")]
    DoubleFree,
    /// A block was freed by a function that does not go with the one that allocated it.
    #[serde(rename = "mismatch")]
    Mismatch {
        #[serde(rename = "allocated_with")]
        allocated_with: String,
        #[serde(rename = "freed_with")]
        freed_with: String,
    },
    #[serde(rename = "write-after-free")]
    WriteAfterFree(Change),
    #[serde(rename = "overflow")]
    Overflow(Change),
}

/// The first bytes that a stray write has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// From the start of the block.
    #[serde(rename = "offset")]
    pub offset: u64,
    #[serde(rename = "bytes")]
    pub bytes: Vec<u8>,
}

impl Change {
    /// The most bytes that a change has.
    pub const MAX_BYTES: usize = 8;
}

impl MisuseKind {
    /// The name in JSON.
    pub fn code(&self) -> &'static str {
        match self {
            MisuseKind::DoubleFree => "double-free",
            MisuseKind::Mismatch { .. } => "mismatch",
            MisuseKind::WriteAfterFree(_) => "write-after-free",
            MisuseKind::Overflow(_) => "overflow",
        }
    }

    pub fn change(&self) -> Option<&Change> {
        match self {
            MisuseKind::WriteAfterFree(change) | MisuseKind::Overflow(change) => Some(change),
            _ => None,
        }
    }
}

/// A wrong call of `free` or the like, or a stray write. `Site` is how the thread and stack of a call
/// are given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound(deserialize = "Site: Deserialize<'de>"))]
pub struct Misuse<Site = ThreadStack> {
    #[serde(rename = "kind")]
    pub kind: MisuseKind,
    #[serde(rename = "address")]
    pub address: u64,
    /// The size and the allocation are unknown for a block from before the attach.
    #[serde(rename = "size")]
    pub size: Option<u64>,
    #[serde(rename = "allocated")]
    pub allocated: Option<Site>,
    #[serde(rename = "first_free")]
    pub first_free: Option<Site>,
    /// A block can be found to have overflowed while it is in use.
    #[serde(rename = "free")]
    pub free: Option<Site>,
    /// The stray write itself, if a watchpoint has caught it.
    #[serde(rename = "writer", default, skip_serializing_if = "Option::is_none")]
    pub writer: Option<Site>,
}

impl<Site: Copy> Misuse<Site> {
    /// Converts each of the sites.
    pub fn map<Other>(self, mut convert: impl FnMut(Site) -> Other) -> Misuse<Other> {
        Misuse {
            kind: self.kind,
            address: self.address,
            size: self.size,
            allocated: self.allocated.map(&mut convert),
            first_free: self.first_free.map(&mut convert),
            free: self.free.map(&mut convert),
            writer: self.writer.map(&mut convert),
        }
    }

    /// "double free of 24 bytes at 0x55d0c2a04040". It is not yet safe to print.
    pub fn title(&self) -> String {
        let address = self.address;
        let block = match self.size {
            Some(size) => text::count(size as usize, "byte"),
            None => "a block from before the attach".into(),
        };
        let stray = |what: &str, change: &Change| {
            let bytes = Vec::from_iter(change.bytes.chunks(1).map(text::hex)).join(" ");
            let offset = change.offset;
            format!("{what} of {block} at {address:#x}: offset {offset} became {bytes}")
        };

        match &self.kind {
            MisuseKind::DoubleFree => format!("double free of {block} at {address:#x}"),
            MisuseKind::Mismatch {
                allocated_with,
                freed_with,
            } => {
                format!("mismatched {freed_with} of {block} from {allocated_with} at {address:#x}")
            }
            MisuseKind::WriteAfterFree(change) => stray("write after free", change),
            MisuseKind::Overflow(change) => stray("overflow", change),
        }
    }

    /// What is known to have happened to the block, in words and in order, each with its site.
    pub fn steps(&self) -> impl Iterator<Item = (&'static str, Site)> {
        let (freed, written) = (("freed", self.free), ("written", self.writer));
        let later = match self.kind {
            MisuseKind::DoubleFree => {
                [("first freed", self.first_free), ("freed again", self.free)]
            }
            MisuseKind::Overflow(_) => [written, freed],
            _ => [freed, written],
        };
        let steps = [("allocated", self.allocated)].into_iter().chain(later);
        steps.filter_map(|(what, site)| Some((what, site?)))
    }

    /// The code to look at first, after the words that lead to it.
    pub fn culprit(&self) -> Option<(&'static str, Site)> {
        match (&self.kind, self.writer) {
            (_, Some(writer)) => Some(("written in", writer)),
            (MisuseKind::Overflow(_), _) => Some(("allocated in", self.allocated?)),
            (MisuseKind::WriteAfterFree(_), _) => Some(("freed in", self.free?)),
            _ => Some(("in", self.free?)),
        }
    }

    /// Stray writes are one fault if they agree in this. `stack` gives the stack of a site.
    pub fn fault<Stack>(&self, stack: impl Fn(Site) -> Stack) -> Fault<Stack> {
        let is_overflow = matches!(self.kind, MisuseKind::Overflow(_));
        Fault {
            kind: self.kind.code(),
            allocated: self.allocated.map(&stack),
            free: self.free.filter(|_| !is_overflow).map(&stack),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fault<Stack> {
    kind: &'static str,
    pub allocated: Option<Stack>,
    /// `None` for an overflow.
    pub free: Option<Stack>,
}
