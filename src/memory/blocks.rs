//! The blocks that are in use, with what was seen in each, and finding one by an address in it.

use super::WORD;
use super::pointers::{self, Pointer};
use super::report::Amount;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A span keeps its first block for each stretch of so many bytes.
const CELL_SIZE: u64 = 512;
/// What a block costs us in all, with the search for its holder and without its pointers.
const COST_OF_BLOCK: u64 = 44;

/// A block's position in [`Blocks`].
pub type BlockId = u32;

/// What the first bytes of a block look like.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Look(pub u32);

impl Look {
    pub const PLAIN: Look = Look(0);
    pub const TEXT: Look = Look(1);
    /// It starts with a link of a free list, in the form that glibc has had since 2.32. The link is
    /// its first pointer.
    pub const LINKED: Look = Look(2);
    const FIRST_ADDRESS: u32 = 3;

    /// It starts with an address in a file, which may be that of a vtable. `index` numbers these.
    pub fn of_address(index: usize) -> Look {
        Look(Look::FIRST_ADDRESS + index as u32)
    }

    pub fn address_index(self) -> Option<usize> {
        Some(self.0.checked_sub(Look::FIRST_ADDRESS)? as usize)
    }
}

struct Block {
    /// The bytes that the program may use.
    range: Range<u64>,
    /// Where its pointers end in the list of all.
    pointers_end: u32,
    look: Look,
}

/// Blocks that follow each other in memory, and in [`Blocks`].
struct Span {
    range: Range<u64>,
    /// For each cell, the first block that ends after the cell's start. A span of one block has only
    /// one cell, however large it is.
    cells: Vec<BlockId>,
}

#[derive(Default)]
pub struct Blocks {
    all: Vec<Block>,
    /// The pointers of one block after another.
    pub pointer_list: Vec<u8>,
    spans: Vec<Span>,
    /// The first block that is in no span yet.
    unspanned: usize,
    /// How many bytes of a block are not resident, where that is not 0.
    absent: FxHashMap<BlockId, u64>,
    /// How many bytes of our own memory the blocks may take.
    budget: u64,
    /// The blocks for which there was no room, by their look and their usable size.
    pub overflow: FxHashMap<(Look, u64), Amount>,
}

/// A place in a block.
#[derive(Clone, Copy)]
pub struct Target {
    pub block: BlockId,
    pub offset: u64,
}

impl Blocks {
    pub fn within(budget: u64) -> Blocks {
        Blocks {
            budget,
            ..Blocks::default()
        }
    }

    /// Adds the block whose pointers are the latest in the list.
    pub fn push(&mut self, range: Range<u64>, look: Look, absent: u64) {
        let listed = self.pointer_list.len() as u64;
        let cost = listed + COST_OF_BLOCK * self.all.len() as u64;
        let has_room = cost < self.budget && self.all.len() < i32::MAX as usize;

        if has_room
            && self.overflow.is_empty()
            && let Ok(pointers_end) = u32::try_from(listed)
        {
            if absent > 0 {
                self.absent.insert(self.count(), absent);
            }
            self.all.push(Block {
                range,
                pointers_end,
                look,
            });
        } else {
            let size = range.end - range.start;
            *self.overflow.entry((look, size)).or_default() += amount_of(size, absent);
            self.pointer_list
                .truncate(self.pointers_start(self.count()));
        }
    }

    /// Makes the latest blocks known to [`Blocks::find`]. They must have come in the order of their
    /// addresses.
    pub fn end_span(&mut self) {
        let first = std::mem::replace(&mut self.unspanned, self.all.len());
        let blocks = &self.all[first..];
        let (Some(lowest), Some(highest)) = (blocks.first(), blocks.last()) else {
            return;
        };
        let range = lowest.range.start..highest.range.end;

        let mut cells = vec![first as BlockId];
        if blocks.len() > 1 {
            for (id, block) in (first as BlockId..).zip(blocks) {
                cells.resize(
                    (block.range.end - range.start).div_ceil(CELL_SIZE) as usize,
                    id,
                );
            }
        }
        self.spans.push(Span { range, cells });
    }

    /// Call it after the last span.
    pub fn finish(&mut self) {
        self.spans.sort_unstable_by_key(|span| span.range.start);
    }

    pub fn find(&self, address: u64) -> Option<Target> {
        let following = self.spans.partition_point(|it| it.range.start <= address);
        let span = self.spans[..following].last()?;
        if address >= span.range.end {
            return None;
        }

        let cell = ((address - span.range.start) / CELL_SIZE) as usize;
        let mut block = span.cells[cell.min(span.cells.len() - 1)];
        while self.all[block as usize].range.end <= address {
            block += 1;
        }
        let offset = address.checked_sub(self.start(block))?;
        Some(Target { block, offset })
    }

    pub fn count(&self) -> BlockId {
        self.all.len() as BlockId
    }

    pub fn start(&self, id: BlockId) -> u64 {
        self.all[id as usize].range.start
    }

    /// How many bytes the program may use.
    pub fn size(&self, id: BlockId) -> u64 {
        self.all[id as usize].range.end - self.start(id)
    }

    pub fn look(&self, id: BlockId) -> Look {
        self.all[id as usize].look
    }

    pub fn amount(&self, id: BlockId) -> Amount {
        amount_of(self.size(id), self.absent.get(&id).copied().unwrap_or(0))
    }

    fn pointers_start(&self, id: BlockId) -> usize {
        let before = id.checked_sub(1);
        before.map_or(0, |it| self.all[it as usize].pointers_end as usize)
    }

    pub fn pointers(&self, id: BlockId) -> impl Iterator<Item = Pointer> {
        let end = self.all[id as usize].pointers_end as usize;
        pointers::read(
            self.start(id),
            &self.pointer_list[self.pointers_start(id)..end],
        )
    }
}

/// A block takes a word more than the program may use, for its header.
fn amount_of(size: u64, absent: u64) -> Amount {
    Amount {
        blocks: 1,
        bytes: size + WORD,
        resident_bytes: size + WORD - absent,
    }
}
