//! The blocks that are free, though their headers say that they are in use: those in a fast bin, and
//! those in a thread's cache.

use super::{HEADER, MIN_CHUNK, reveal_link};
use crate::memory::WORD;
use crate::memory::blocks::{BlockId, Blocks, Look};
use crate::memory::pointers::Pointer;

/// The usable size of `tcache_perthread_struct`, and the offset of its lists: from 2.26, from 2.30
/// and from 2.42 on.
const CACHE_LAYOUTS: [(u64, u64); 3] = [(584, 64), (648, 128), (760, 152)];
/// The lists after these are for larger blocks, of several sizes each.
const EXACT_LISTS: u64 = 64;
/// The usable size of the largest block that a fast bin takes by default.
const MAX_FAST: u64 = 120;
/// How many links of a list are followed to learn their form.
const MAX_TRIED: usize = 256;

/// The first block of a free list, and how far before a block its links lead.
type List = (BlockId, u64);

pub struct Cached {
    is_cached: Vec<bool>,
    /// Whether the links are in the form that [`reveal_link`] undoes.
    are_links_hidden: bool,
}

impl Cached {
    /// `outside` has every pointer that is not in a block, so those that threads have to their caches
    /// too.
    pub fn find(
        blocks: &Blocks,
        fast_chunks: &[u64],
        outside: impl Iterator<Item = u64>,
    ) -> Cached {
        let mut lists = Vec::new();
        let mut add = |start, link_offset| {
            lists.extend(block_at(blocks, start).map(|first| (first, link_offset)));
        };
        for chunk in fast_chunks {
            add(chunk.wrapping_add(HEADER), HEADER);
        }
        let candidates = outside.filter_map(|address| block_at(blocks, address));
        for cache in candidates.filter(|&block| is_cache(blocks, block)) {
            blocks.pointers(cache).for_each(|head| add(head.value, 0));
        }

        // A hidden link can look like a plain one, but not that which ends a list.
        let has_hidden_link = |&list: &List| {
            let mut members = members(blocks, list, true).take(MAX_TRIED);
            members.any(|block| blocks.look(block) == Look::LINKED)
        };
        let are_links_hidden = lists.iter().any(has_hidden_link);

        let mut is_cached = vec![false; blocks.count() as usize];
        for list in lists {
            for block in members(blocks, list, are_links_hidden) {
                if std::mem::replace(&mut is_cached[block as usize], true) {
                    break;
                }
            }
        }
        Cached {
            is_cached,
            are_links_hidden,
        }
    }

    pub fn contains(&self, block: BlockId) -> bool {
        self.is_cached[block as usize]
    }

    /// Whether a block looks like one of a fast bin. A list that changes while it is read breaks off,
    /// and this tells the rest of it.
    pub fn may_contain(&self, blocks: &Blocks, block: BlockId) -> bool {
        self.are_links_hidden
            && blocks.look(block) == Look::LINKED
            && blocks.size(block) <= MAX_FAST
    }
}

/// The blocks of a free list. A corrupt one may have no end.
fn members(
    blocks: &Blocks,
    (first, link_offset): List,
    are_links_hidden: bool,
) -> impl Iterator<Item = BlockId> {
    std::iter::successors(Some(first), move |&block| {
        let mut link = blocks
            .pointers(block)
            .next()
            .filter(|it| it.offset == 0)?
            .value;
        if are_links_hidden && blocks.look(block) != Look::LINKED {
            link = reveal_link(link, blocks.start(block))?;
        }
        block_at(blocks, link.wrapping_add(link_offset))
            .filter(|&next| blocks.size(next) == blocks.size(first))
    })
}

fn block_at(blocks: &Blocks, start: u64) -> Option<BlockId> {
    let target = blocks.find(start)?;
    (target.offset == 0).then_some(target.block)
}

/// A cache has pointers in its lists alone, and each list starts with a block of that list's size.
fn is_cache(blocks: &Blocks, block: BlockId) -> bool {
    let size = blocks.size(block);
    let Some((_, lists)) = CACHE_LAYOUTS.into_iter().find(|it| it.0 == size) else {
        return false;
    };

    let is_right = |head: Pointer| {
        let list = head.offset.checked_sub(lists)? / WORD;
        let size = blocks.size(block_at(blocks, head.value)?);
        Some(list >= EXACT_LISTS || size + WORD == MIN_CHUNK + list * HEADER)
    };
    // A block may have changed since it was read, and the counts can look like a pointer.
    let verdicts = blocks.pointers(block).filter_map(is_right);
    let balance: i32 = verdicts.map(|it| if it { 1 } else { -4 }).sum();
    balance > 0
}
