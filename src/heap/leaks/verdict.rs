//! Judging each tracked block by the pointers of a scan.
//!
//! A block is reachable if sure pointers lead to it from a root, possibly leaked if the only ways
//! to it are in doubt, and otherwise leaked.

use super::graph::{Edge, Graph, Mark, Node};
use super::pause::Scan;
use super::pointers::{Granules, Pointer};
use crate::arch::CALLEE_SAVED;
use crate::heap::Site;
use crate::heap::ledger::{Ledger, SiteId};
use crate::model::heap::Doubt;
use crate::module::{AddressSpace, Placed};
use crate::target::ranges::Ranges;
use crate::unwind::Unwinder;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A freed block of this size may have had a mapping of its own, whose place is then anyone's.
const MAX_TRUSTED_FREE: u64 = 128 << 10;
/// So many values could be a pointer in disguise that only those to the first bytes of a block are
/// taken for one.
const DISGUISED_REACH: u64 = 8;

/// Blocks of one site that were not found reachable.
pub struct LostBlocks {
    pub site: Site,
    /// The site of the block that alone leads to them, if there is one.
    pub head: Option<Site>,
    /// Why they may still be in use.
    pub doubt: Option<Doubt>,
    pub bytes: u64,
    pub objects: u64,
}

/// Finds the blocks of the ledger that are leaked, or possibly leaked. `freed` is memory that is
/// known to be free.
pub fn find(
    scan: &Scan,
    ledger: &Ledger,
    granules: &Granules,
    freed: impl Iterator<Item = Range<u64>>,
    space: &mut AddressSpace,
    libc: &Placed,
) -> Vec<LostBlocks> {
    let graph = Graph {
        nodes: covered_blocks(ledger, granules),
        pointers: &scan.pointers.plain,
        libc: memory_of(libc),
    };
    let stale = StaleMemory::new(scan, ledger, freed, space, libc);

    let mut marks = vec![None; graph.nodes.len()];
    mark_from_roots(&graph, &stale, &mut marks);
    mark_disguised(&graph, scan, &mut marks);
    mark_the_rest(&graph, scan, &mut marks);
    sum_up(&graph, &marks, ledger)
}

/// The blocks that can be judged, by address. Pointers to a block that came after the granules were
/// chosen may not have been collected.
fn covered_blocks(ledger: &Ledger, granules: &Granules) -> Vec<Node> {
    let mut nodes = Vec::new();
    for (start, &block) in ledger.blocks.iter() {
        if granules.contains(start) && granules.contains(start.saturating_add(block.size)) {
            nodes.push(Node { start, block });
        }
    }
    nodes.sort_unstable_by_key(|node| node.start);
    nodes
}

fn memory_of(placed: &Placed) -> Ranges {
    let segments = placed.module.elf.segments.iter();
    Ranges::new(segments.filter(|segment| segment.is_load()).map(|segment| {
        let start = placed.bias.wrapping_add(segment.address);
        start..placed.bias.wrapping_add(segment.addresses().end)
    }))
}

/// The memory in which a pointer is, or may be, only a leftover.
struct StaleMemory<'a> {
    freed: Ranges,
    /// A freed block's place may have become a stack or a mapping since. This and the ledger know.
    foreign: Ranges,
    ledger: &'a Ledger,
    /// What lies below the stack pointers: where no call is suspended, and where one may be.
    dead_stacks: Ranges,
    doubtful_stacks: Ranges,
}

impl<'a> StaleMemory<'a> {
    fn new(
        scan: &Scan,
        ledger: &'a Ledger,
        freed: impl Iterator<Item = Range<u64>>,
        space: &mut AddressSpace,
        libc: &Placed,
    ) -> StaleMemory<'a> {
        let mut unwinder = Unwinder::default();
        let (dead, doubtful): (Vec<_>, Vec<_>) = scan
            .stacks
            .iter()
            .partition(|stack| stack.is_dead_below(&mut unwinder, space, libc));

        // A block that is in `realloc` counts as freed, but its contents still matter.
        let is_resizing = |start: u64| ledger.resizing.values().any(|old| old.address == start);
        let is_trusted = |range: &Range<u64>| {
            range.end - range.start < MAX_TRUSTED_FREE && !is_resizing(range.start)
        };

        StaleMemory {
            freed: Ranges::new(freed.filter(is_trusted)),
            foreign: Ranges::new(scan.foreign.iter().cloned()),
            ledger,
            dead_stacks: Ranges::new(dead.iter().map(|stack| stack.below())),
            doubtful_stacks: Ranges::new(doubtful.iter().map(|stack| stack.below())),
        }
    }

    /// Whether a pointer at this address counts for nothing.
    fn is_dead(&self, at: u64) -> bool {
        self.dead_stacks.contains(at)
            || (self.freed.contains(at) && !self.foreign.contains(at) && !self.ledger.is_mapped(at))
    }

    fn doubt_at(&self, at: u64) -> Option<Doubt> {
        let is_doubtful = self.doubtful_stacks.contains(at);
        is_doubtful.then_some(Doubt::BelowStackPointer)
    }
}

/// Marks what the pointers outside the tracked blocks lead to.
fn mark_from_roots(graph: &Graph, stale: &StaleMemory, marks: &mut [Option<Mark>]) {
    let is_root =
        |pointer: &&Pointer| graph.node_at(pointer.at).is_none() && !stale.is_dead(pointer.at);
    let roots = graph.pointers.iter().filter(is_root).flat_map(|&pointer| {
        let doubt = stale.doubt_at(pointer.at);
        graph.edges(pointer).map(move |edge| Edge {
            to: edge.to,
            doubt: doubt.or(edge.doubt),
        })
    });

    let doubtful = graph.mark_reachable(roots, marks);
    for edge in doubtful {
        graph.mark_lost(edge.to, edge.doubt, marks);
    }
}

fn mark_disguised(graph: &Graph, scan: &Scan, marks: &mut [Option<Mark>]) {
    for &value in &scan.pointers.disguised {
        if let Some(index) = graph.node_at(value)
            && value - graph.nodes[index].start < DISGUISED_REACH
        {
            graph.mark_lost(index, Some(Doubt::Disguised), marks);
        }
    }
}

/// Marks the blocks to which no way is known. They are leaked unless the scan has missed something.
fn mark_the_rest(graph: &Graph, scan: &Scan, marks: &mut [Option<Mark>]) {
    // Each register that we could not read may hold one block, of any site.
    let unknown_registers = scan.sleepers * CALLEE_SAVED.len();
    let mut heads_by_site: FxHashMap<SiteId, usize> = FxHashMap::default();

    for head in graph.unmarked(marks) {
        if marks[head].is_some() {
            continue;
        }
        let site = graph.nodes[head].block.site;
        let count = heads_by_site.entry(site).or_default();
        *count += 1;

        let register_doubt = (*count <= unknown_registers).then_some(Doubt::Registers);
        graph.mark_lost(head, scan.doubt.or(register_doubt), marks);
    }
}

fn sum_up(graph: &Graph, marks: &[Option<Mark>], ledger: &Ledger) -> Vec<LostBlocks> {
    let site_of = |index: usize| ledger.site(graph.nodes[index].block.site);
    let mut sums: FxHashMap<_, LostBlocks> = FxHashMap::default();

    for (index, (mark, node)) in marks.iter().zip(&graph.nodes).enumerate() {
        let Some(Mark::Lost { head, doubt }) = *mark else {
            continue;
        };
        let site = site_of(index);
        let head = (head as usize != index).then(|| site_of(head as usize));

        let sum = sums.entry((site, head, doubt)).or_insert(LostBlocks {
            site,
            head,
            doubt,
            bytes: 0,
            objects: 0,
        });
        sum.bytes = sum.bytes.saturating_add(ledger.bytes(&node.block));
        sum.objects += u64::from(node.block.objects);
    }
    sums.into_values().collect()
}
