//! What was found out about a process's memory. It is serialised as it stands, so fields are only ever
//! added. None of its text is safe to print yet.

use crate::analysis::findings::FindingKind;
use crate::sys::Tid;
use crate::target::smaps::Usage;
use serde::{Serialize, Serializer};
use std::ops::AddAssign;

/// How many rows of a list are written.
const MAX_ROWS: usize = 100;

#[derive(Clone, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub total: Footprint,
    pub mappings: Vec<Area>,
    /// `None` if the process has no allocator that we know, or its memory cannot be read.
    pub heap: Option<Heap>,
    /// What has changed since the first report of a series.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub growth: Option<Growth>,
    /// Whether no thread has run while the memory was read.
    pub consistent: bool,
    /// For how long the process was paused.
    pub paused_us: u64,
    /// A dump has these among its own.
    #[serde(skip)]
    pub findings: Vec<(FindingKind, String)>,
}

impl Report {
    /// The bytes of the area that has this name.
    pub(super) fn area(&self, name: &str) -> u64 {
        let areas = self.mappings.iter().filter(|it| it.name == name);
        areas.map(|it| it.footprint.bytes()).sum()
    }
}

/// A live process has the first three, and a core the last.
#[derive(Clone, Copy, Serialize)]
pub struct Footprint {
    pub rss_bytes: Option<u64>,
    pub swap_bytes: Option<u64>,
    pub huge_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub core_bytes: Option<u64>,
}

impl Footprint {
    pub(super) fn new(usage: Usage, is_live: bool) -> Footprint {
        Footprint {
            rss_bytes: is_live.then_some(usage.resident),
            swap_bytes: is_live.then_some(usage.swap),
            huge_bytes: is_live.then_some(usage.huge),
            core_bytes: (!is_live).then_some(usage.resident),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.rss_bytes.or(self.core_bytes).unwrap_or(0)
    }
}

#[derive(Clone, Serialize)]
pub struct Area {
    pub name: &'static str,
    #[serde(flatten)]
    pub footprint: Footprint,
}

impl Area {
    pub(super) fn new(name: &'static str, usage: Usage, is_live: bool) -> Area {
        let footprint = Footprint::new(usage, is_live);
        Area { name, footprint }
    }
}

/// A figure is `None` where it could not be told. The sums are of glibc's blocks.
#[derive(Clone, Default, Serialize)]
pub struct Heap {
    /// The allocator that has most of the memory.
    pub allocator: &'static str,
    pub arenas: Option<usize>,
    pub used_bytes: Option<u64>,
    pub used_blocks: Option<u64>,
    /// The sum of the next three.
    pub free_bytes: Option<u64>,
    pub stranded: Option<Amount>,
    pub cached: Option<Amount>,
    pub top: Option<Amount>,
    pub unreachable_bytes: Option<u64>,
    /// What was skipped, or has no holder, because it changed under us or is corrupt.
    pub inconsistent_bytes: Option<u64>,
    #[serde(serialize_with = "first_rows")]
    pub types: Vec<TypeRow>,
    #[serde(serialize_with = "first_rows")]
    pub sizes: Vec<SizeRow>,
    #[serde(serialize_with = "first_rows")]
    pub holders: Vec<Holder>,
    #[serde(serialize_with = "first_rows")]
    pub unreachable: Vec<Lost>,
    /// The figures of another allocator, as it keeps them itself.
    pub statistics: Vec<Statistic>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Amount {
    pub blocks: u64,
    pub bytes: u64,
    pub resident_bytes: u64,
}

impl Amount {
    /// What lists are sorted by. Memory that was never touched explains no RSS.
    pub fn weight(self) -> (u64, u64) {
        (self.resident_bytes, self.bytes)
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Amount) {
        self.blocks += other.blocks;
        self.bytes += other.bytes;
        self.resident_bytes += other.resident_bytes;
    }
}

#[derive(Clone, Serialize)]
pub struct TypeRow {
    #[serde(rename = "type")]
    pub name: String,
    pub guessed: bool,
    pub blocks: u64,
    /// `None` for objects that were counted by their vtable, if nothing tells their size.
    pub bytes: Option<u64>,
    pub resident_bytes: Option<u64>,
}

#[derive(Clone, Serialize)]
pub struct SizeRow {
    /// How many bytes of each block the program may use.
    pub size: u64,
    #[serde(flatten)]
    pub amount: Amount,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RootKind {
    Global,
    Thread,
    Other,
}

#[derive(Clone, Serialize)]
pub struct Holder {
    pub root: String,
    pub kind: RootKind,
    pub tid: Option<Tid>,
    #[serde(flatten)]
    pub amount: Amount,
    /// The way to most of its bytes, as one text and step by step.
    pub path: String,
    pub steps: Vec<Step>,
    /// Other roots that point to blocks on that way.
    pub also_reached_from: Vec<String>,
}

/// Blocks of one type that nothing points to, with all that they hold.
#[derive(Clone, Serialize)]
pub struct Lost {
    #[serde(flatten)]
    pub amount: Amount,
    pub path: String,
    pub steps: Vec<Step>,
    /// Why something may point to them after all.
    pub doubt: Option<&'static str>,
}

#[derive(Clone, Serialize)]
pub struct Step {
    #[serde(rename = "type")]
    pub name: String,
    pub guessed: bool,
    #[serde(flatten)]
    pub amount: Amount,
}

#[derive(Clone, Serialize)]
pub struct Statistic {
    pub name: &'static str,
    pub bytes: u64,
}

/// Each list has the largest rise first.
#[derive(Clone, Serialize)]
pub struct Growth {
    pub seconds: f64,
    pub rss_bytes: i64,
    pub mappings: Vec<Change>,
    #[serde(serialize_with = "first_rows")]
    pub types: Vec<Change>,
    #[serde(serialize_with = "first_rows")]
    pub holders: Vec<Change>,
}

#[derive(Clone, Serialize)]
pub struct Change {
    pub name: String,
    pub bytes: i64,
    /// Areas have no blocks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<i64>,
}

fn first_rows<T: Serialize, S: Serializer>(rows: &[T], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(rows.iter().take(MAX_ROWS))
}

/// The name of a type, with a question mark if it is a guess.
pub fn marked(name: &str, guessed: bool) -> String {
    format!("{name}{}", if guessed { "?" } else { "" })
}
