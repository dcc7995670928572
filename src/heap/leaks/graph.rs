//! Following the pointers of a scan from block to block.
//!
//! A block is reachable if sure pointers lead to it from a root, possibly leaked if the only ways
//! to it are in doubt, and otherwise leaked.

use super::pause::Scan;
use super::pointers::{Granules, MAX_BEFORE_START, Pointer};
use crate::arch::CALLEE_SAVED;
use crate::heap::Site;
use crate::heap::ledger::{Block, Ledger};
use crate::model::heap::Doubt;
use crate::module::{AddressSpace, Placed};
use crate::unwind::Unwinder;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::ops::Range;

/// A larger block may have had a mapping of its own, whose place is then anyone's.
const MAX_TRUSTED_FREE: u64 = 128 << 10;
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

/// Blocks of one site that were not found reachable.
pub struct Found {
    pub site: Site,
    /// The site of the block that alone leads to them, if there is one.
    pub head: Option<Site>,
    pub doubt: Option<Doubt>,
    pub bytes: u64,
    pub objects: u64,
}

/// Sorted ranges that do not overlap.
struct Ranges(Vec<Range<u64>>);

impl Ranges {
    fn new(ranges: impl Iterator<Item = Range<u64>>) -> Ranges {
        let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start <= kept.end;
            kept.end = if overlaps {
                kept.end.max(next.end)
            } else {
                kept.end
            };
            overlaps
        });
        Ranges(ranges)
    }

    fn has(&self, address: u64) -> bool {
        self.0
            .get(self.0.partition_point(|range| range.end <= address))
            .is_some_and(|range| range.start <= address)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mark {
    Reachable,
    /// It is, or hangs from, the block with the index `head`. That is leaked unless there is a
    /// doubt.
    Lost {
        head: u32,
        doubt: Option<Doubt>,
    },
}

/// A way to a block, by its index.
#[derive(Clone, Copy)]
struct Edge {
    to: usize,
    doubt: Option<Doubt>,
}

struct Graph<'a> {
    /// By address.
    blocks: Vec<(u64, Block)>,
    pointers: &'a [Pointer],
    of_libc: Ranges,
}

impl Graph<'_> {
    fn holder(&self, address: u64) -> Option<usize> {
        let index = self
            .blocks
            .partition_point(|&(start, _)| start <= address)
            .checked_sub(1)?;
        (address - self.blocks[index].0 < self.blocks[index].1.size.max(1)).then_some(index)
    }

    /// The blocks that a pointer may be meant for: the one that it is in or just past, and the one
    /// just after it.
    fn edges(&self, Pointer { at, value }: Pointer) -> impl Iterator<Item = Edge> {
        let after = self.blocks.partition_point(|&(start, _)| start <= value);

        let within = after.checked_sub(1).and_then(|to| {
            let (start, Block { size, .. }) = self.blocks[to];
            let offset = value - start;
            let rest = size.checked_sub(offset)?;

            // glibc points to a free chunk by its header, which shares its first word with the
            // block before.
            let is_arena = self.of_libc.has(at) || (at != 0 && at % ARENA_ALIGNMENT < ARENA_BYTES);
            let is_chunk_header = is_arena && offset > 0 && offset.is_multiple_of(16) && rest <= 8;
            (!is_chunk_header).then(|| Edge {
                to,
                doubt: (!is_usual(value, offset, rest)).then_some(Doubt::Interior),
            })
        });

        let is_just_before = self
            .blocks
            .get(after)
            .is_some_and(|&(start, _)| start - value <= MAX_BEFORE_START);
        let is_sure = within.is_some_and(|edge| edge.doubt.is_none());
        within
            .into_iter()
            .chain((is_just_before && !is_sure).then_some(Edge {
                to: after,
                doubt: Some(Doubt::Interior),
            }))
    }

    fn edges_from(&self, index: usize) -> impl Iterator<Item = Edge> {
        let (start, block) = self.blocks[index];
        let own = &self.pointers[self.pointers.partition_point(|pointer| pointer.at < start)..];
        own.iter()
            .take_while(move |pointer| pointer.at - start < block.size)
            .flat_map(|&pointer| self.edges(pointer))
    }

    /// Marks all that sure edges lead to from the roots. Returns the doubtful edges that were met
    /// on the way.
    fn mark_reachable(
        &self,
        roots: impl Iterator<Item = Edge>,
        marks: &mut [Option<Mark>],
    ) -> Vec<Edge> {
        let mut doubtful = Vec::new();
        let mut open = Vec::new();
        for root in roots {
            open.push(root);
            while let Some(edge) = open.pop() {
                match marks[edge.to] {
                    Some(_) => {}
                    None if edge.doubt.is_some() => doubtful.push(edge),
                    None => {
                        marks[edge.to] = Some(Mark::Reachable);
                        open.extend(
                            self.edges_from(edge.to)
                                .filter(|next| marks[next.to].is_none()),
                        );
                    }
                }
            }
        }
        doubtful
    }

    /// Marks a block as lost, with all that it leads to, as far as they have no mark.
    fn mark_lost(&self, head: usize, doubt: Option<Doubt>, marks: &mut [Option<Mark>]) {
        let mut open = vec![head];
        while let Some(index) = open.pop() {
            if marks[index].is_none() {
                marks[index] = Some(Mark::Lost {
                    head: head as u32,
                    doubt,
                });
                open.extend(
                    self.edges_from(index)
                        .map(|edge| edge.to)
                        .filter(|&to| marks[to].is_none()),
                );
            }
        }
    }

    /// The blocks without a mark. Those that no other leads to come first, and the rest hang from
    /// them or from cycles.
    fn unmarked(&self, marks: &[Option<Mark>]) -> Vec<usize> {
        let mut unmarked: Vec<usize> = (0..marks.len())
            .filter(|&index| marks[index].is_none())
            .collect();
        let mut is_held = vec![false; marks.len()];
        for &index in &unmarked {
            self.edges_from(index)
                .for_each(|edge| is_held[edge.to] |= edge.to != index);
        }

        unmarked.sort_by_key(|&index| (is_held[index], Reverse(self.blocks[index].1.size)));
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

/// The memory in which a pointer counts for nothing, and that in which it may.
struct Stale<'a> {
    freed: Ranges,
    foreign: Ranges,
    ledger: &'a Ledger,
    dead_stacks: Ranges,
    doubtful_stacks: Ranges,
}

impl Stale<'_> {
    fn is_dead(&self, at: u64) -> bool {
        self.dead_stacks.has(at)
            || (self.freed.has(at) && !self.foreign.has(at) && !self.ledger.is_mapped(at))
    }
}

/// `freed` is memory that is known to be free.
pub fn find(
    scan: &Scan,
    ledger: &Ledger,
    granules: &Granules,
    freed: impl Iterator<Item = Range<u64>>,
    space: &mut AddressSpace,
    libc: &Placed,
) -> Vec<Found> {
    // Pointers to a block that came after the granules were chosen have not been collected.
    let is_covered = |&(start, block): &(u64, &Block)| {
        granules.has(start) && granules.has(start.saturating_add(block.size))
    };
    let mut blocks: Vec<(u64, Block)> = ledger
        .blocks
        .iter()
        .filter(is_covered)
        .map(|(at, &block)| (at, block))
        .collect();
    blocks.sort_unstable_by_key(|&(start, _)| start);

    let loads = libc
        .module
        .elf
        .segments
        .iter()
        .filter(|segment| segment.is_load());
    let of_libc = loads
        .map(|it| libc.bias.wrapping_add(it.address)..libc.bias.wrapping_add(it.addresses().end));
    let graph = Graph {
        blocks,
        pointers: &scan.pointers.plain,
        of_libc: Ranges::new(of_libc),
    };

    let mut unwinder = Unwinder::default();
    let (dead, doubtful): (Vec<_>, Vec<_>) = scan
        .stacks
        .iter()
        .partition(|it| it.is_dead_below(&mut unwinder, space, libc));
    let is_resizing = |range: &Range<u64>| {
        ledger
            .resizing
            .values()
            .any(|&(address, _)| address == range.start)
    };
    let stale = Stale {
        freed: Ranges::new(
            freed.filter(|range| range.end - range.start < MAX_TRUSTED_FREE && !is_resizing(range)),
        ),
        foreign: Ranges::new(scan.foreign.iter().cloned()),
        ledger,
        dead_stacks: Ranges::new(dead.iter().map(|stack| stack.below())),
        doubtful_stacks: Ranges::new(doubtful.iter().map(|stack| stack.below())),
    };

    sum_up(&graph, &mark(&graph, scan, &stale), ledger)
}

fn mark(graph: &Graph, scan: &Scan, stale: &Stale) -> Vec<Option<Mark>> {
    let mut marks = vec![None; graph.blocks.len()];

    let is_root =
        |pointer: &&Pointer| graph.holder(pointer.at).is_none() && !stale.is_dead(pointer.at);
    let roots = graph.pointers.iter().filter(is_root).flat_map(|&pointer| {
        let doubt = stale
            .doubtful_stacks
            .has(pointer.at)
            .then_some(Doubt::BelowStackPointer);
        graph.edges(pointer).map(move |edge| Edge {
            doubt: doubt.or(edge.doubt),
            ..edge
        })
    });
    for edge in graph.mark_reachable(roots, &mut marks) {
        graph.mark_lost(edge.to, edge.doubt, &mut marks);
    }

    // So many values could be a pointer in disguise that only those to the start of a block are
    // taken for one.
    for &value in &scan.pointers.disguised {
        if let Some(index) = graph
            .holder(value)
            .filter(|&index| value - graph.blocks[index].0 < 8)
        {
            graph.mark_lost(index, Some(Doubt::Disguised), &mut marks);
        }
    }

    // Each register that we could not read may hold one block, of any site.
    let unknown_registers = scan.undisturbed * CALLEE_SAVED.len();
    let mut heads_by_site: FxHashMap<u32, usize> = FxHashMap::default();
    for head in graph.unmarked(&marks) {
        if marks[head].is_none() {
            let count = heads_by_site.entry(graph.blocks[head].1.site).or_default();
            *count += 1;
            let doubt = scan
                .doubt
                .or((*count <= unknown_registers).then_some(Doubt::Registers));
            graph.mark_lost(head, doubt, &mut marks);
        }
    }
    marks
}

fn sum_up(graph: &Graph, marks: &[Option<Mark>], ledger: &Ledger) -> Vec<Found> {
    let site_of = |index: usize| ledger.sites[graph.blocks[index].1.site as usize];
    let mut sums: FxHashMap<_, Found> = FxHashMap::default();

    for (index, (mark, (_, block))) in marks.iter().zip(&graph.blocks).enumerate() {
        let Some(Mark::Lost { head, doubt }) = *mark else {
            continue;
        };
        let site = site_of(index);
        let head = (head as usize != index).then(|| site_of(head as usize));

        let sum = sums.entry((site, head, doubt)).or_insert(Found {
            site,
            head,
            doubt,
            bytes: 0,
            objects: 0,
        });
        sum.bytes = sum.bytes.saturating_add(ledger.bytes(block));
        sum.objects += u64::from(block.objects);
    }
    sums.into_values().collect()
}
