//! The tracked blocks as a graph, whose edges are the pointers that a scan has found in them.

use super::pointers::{MAX_BEFORE_START, NOT_IN_MEMORY, Pointer};
use crate::heap::ledger::Block;
use crate::model::heap::Doubt;
use crate::target::ranges::Ranges;
use std::cmp::Reverse;

/// Strings and arrays often have a length or a count in front of what is pointed to, and pointers a
/// tag in their low bits.
const MAX_HEADER: u64 = 32;
/// The largest alignment that a program is expected to get by asking for more and rounding up.
const MAX_ALIGNMENT: u64 = 4096;
/// A Swiss table, such as Rust's `HashMap`, has a control byte for each bucket, and so many more.
const SWISS_GROUP: u64 = 16;
/// The heaps of glibc's other arenas are aligned to this, and have the arena's own data in their
/// first bytes.
const ARENA_ALIGNMENT: u64 = 64 << 20;
const ARENA_BYTES: u64 = 2304;
/// glibc's chunks are aligned to this. The first word of a chunk's header is also the last word of
/// the block before it.
const CHUNK_ALIGNMENT: u64 = 16;
const CHUNK_OVERLAP: u64 = 8;

/// A tracked block at its address.
#[derive(Clone, Copy)]
pub struct Node {
    pub start: u64,
    pub block: Block,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    Reachable,
    /// It is, or hangs from, the node with the index `head`. That is leaked unless there is a
    /// doubt.
    Lost {
        head: u32,
        doubt: Option<Doubt>,
    },
}

/// A way to a node, by its index. It is *sure* if it has no doubt.
#[derive(Clone, Copy)]
pub struct Edge {
    pub to: usize,
    pub doubt: Option<Doubt>,
}

pub struct Graph<'a> {
    /// Sorted by address.
    pub nodes: Vec<Node>,
    /// Sorted by where they are.
    pub pointers: &'a [Pointer],
    /// libc's own memory, which has the main arena.
    pub libc: Ranges,
}

impl Graph<'_> {
    /// The index of the first node that starts above an address.
    fn first_above(&self, address: u64) -> usize {
        self.nodes.partition_point(|node| node.start <= address)
    }

    /// The index of the node that holds an address.
    pub fn node_at(&self, address: u64) -> Option<usize> {
        let index = self.first_above(address).checked_sub(1)?;
        let Node { start, block } = self.nodes[index];
        (address - start < block.size.max(1)).then_some(index)
    }

    /// The blocks that a pointer may be meant for: the one that it is in or just past, and the one
    /// just after it.
    pub fn edges(&self, pointer: Pointer) -> impl Iterator<Item = Edge> {
        let next = self.first_above(pointer.value);
        let previous = next.checked_sub(1);
        let into_previous = previous.and_then(|index| self.edge_into(index, pointer));
        let is_sure = into_previous.is_some_and(|edge| edge.doubt.is_none());

        let is_near = |node: &Node| node.start - pointer.value <= MAX_BEFORE_START;
        let may_mean_next = !is_sure && self.nodes.get(next).is_some_and(is_near);
        let to_next = may_mean_next.then_some(Edge {
            to: next,
            doubt: Some(Doubt::Interior),
        });
        into_previous.into_iter().chain(to_next)
    }

    /// The edge to a node that starts at or below the pointer's value, if it reaches that far.
    fn edge_into(&self, to: usize, pointer: Pointer) -> Option<Edge> {
        let Node { start, block } = self.nodes[to];
        let offset = pointer.value - start;
        let rest = block.size.checked_sub(offset)?;

        // glibc points to a free chunk by its header, which starts in the block before.
        let may_be_chunk_header =
            offset > 0 && offset.is_multiple_of(CHUNK_ALIGNMENT) && rest <= CHUNK_OVERLAP;
        if may_be_chunk_header && self.is_in_arena(pointer.at) {
            return None;
        }

        let is_sure = is_usual(pointer.value, offset, rest);
        let doubt = if is_sure { None } else { Some(Doubt::Interior) };
        Some(Edge { to, doubt })
    }

    /// Whether an address may be in the data of one of glibc's arenas.
    fn is_in_arena(&self, at: u64) -> bool {
        self.libc.contains(at) || (at != NOT_IN_MEMORY && at % ARENA_ALIGNMENT < ARENA_BYTES)
    }

    fn edges_from(&self, index: usize) -> impl Iterator<Item = Edge> {
        let Node { start, block } = self.nodes[index];
        let first = self.pointers.partition_point(|pointer| pointer.at < start);
        self.pointers[first..]
            .iter()
            .take_while(move |pointer| pointer.at - start < block.size)
            .flat_map(|&pointer| self.edges(pointer))
    }

    /// Marks all that sure edges lead to from the roots. Returns the doubtful edges that were met
    /// on the way.
    pub fn mark_reachable(
        &self,
        roots: impl Iterator<Item = Edge>,
        marks: &mut [Option<Mark>],
    ) -> Vec<Edge> {
        let mut doubtful = Vec::new();
        let mut pending = Vec::new();

        for root in roots {
            pending.push(root);
            while let Some(edge) = pending.pop() {
                if marks[edge.to].is_some() {
                    continue;
                }
                if edge.doubt.is_some() {
                    doubtful.push(edge);
                    continue;
                }
                marks[edge.to] = Some(Mark::Reachable);
                let onward = self.edges_from(edge.to);
                pending.extend(onward.filter(|next| marks[next.to].is_none()));
            }
        }
        doubtful
    }

    /// Marks a node as lost, with all that it leads to, as far as they have no mark.
    pub fn mark_lost(&self, head: usize, doubt: Option<Doubt>, marks: &mut [Option<Mark>]) {
        let mark = Mark::Lost {
            head: head as u32,
            doubt,
        };

        let mut pending = vec![head];
        while let Some(index) = pending.pop() {
            if marks[index].is_none() {
                marks[index] = Some(mark);
                let onward = self.edges_from(index).map(|edge| edge.to);
                pending.extend(onward.filter(|&to| marks[to].is_none()));
            }
        }
    }

    /// The nodes without a mark. Those that no other leads to come first, and the rest hang from
    /// them or from cycles.
    pub fn unmarked(&self, marks: &[Option<Mark>]) -> Vec<usize> {
        let mut unmarked: Vec<usize> = (0..marks.len())
            .filter(|&index| marks[index].is_none())
            .collect();

        let mut is_held = vec![false; marks.len()];
        for &index in &unmarked {
            for edge in self.edges_from(index) {
                is_held[edge.to] |= edge.to != index;
            }
        }

        unmarked.sort_by_key(|&index| (is_held[index], Reverse(self.nodes[index].block.size)));
        unmarked
    }
}

/// Whether a pointer is where programs usually keep theirs. It is `offset` bytes into its block,
/// and `rest` before the end.
fn is_usual(value: u64, offset: u64, rest: u64) -> bool {
    let alignment = MAX_ALIGNMENT.min(1 << value.trailing_zeros().min(63));
    let is_swiss_control =
        offset.is_multiple_of(SWISS_GROUP) && rest.saturating_sub(SWISS_GROUP).is_power_of_two();
    offset == 0 || (rest > 0 && (offset <= MAX_HEADER || offset <= alignment || is_swiss_control))
}
