//! The ways through trees, lists, deques and bits. Each checks what the links allow it to, so that a
//! container which is corrupt or changing ends in an error and not in a loop.

use super::collection::{Compare, Entry, Payload, Walk};
use crate::arch::WORD_SIZE as WORD;
use crate::symbol::types::Type;
use crate::value::ValueReader;
use crate::value::data::Value;
use crate::value::error::Missing;
use std::cmp::Ordering;
use std::rc::Rc;

/// No balanced tree that fits in memory is deeper.
pub const MAX_HEIGHT: usize = 128;

pub fn check(is_consistent: bool) -> Result<(), Missing> {
    is_consistent.then_some(()).ok_or(Missing::Unavailable)
}

/// The offsets of the links in a node of a binary tree.
#[derive(Clone, Copy)]
pub struct TreeLinks {
    pub left: u64,
    pub right: u64,
    pub parent: u64,
}

pub struct Tree {
    links: TreeLinks,
    payload: Payload,
    /// The nodes whose left subtrees are being gone through.
    above: Vec<u64>,
    /// The subtree that comes next, or 0, and the node that it hangs from.
    next: (u64, u64),
}

impl Tree {
    /// The root hangs from `header`, which is part of the container.
    pub fn new(root: u64, header: u64, links: TreeLinks, payload: Payload) -> Tree {
        Tree {
            links,
            payload,
            above: Vec::new(),
            next: (root, header),
        }
    }

    fn child(
        &self,
        reader: &mut ValueReader,
        (node, parent): (u64, u64),
        link: u64,
    ) -> Result<(u64, u64), Missing> {
        check(reader.memory.word(node.wrapping_add(self.links.parent))? == parent)?;
        Ok((reader.memory.word(node.wrapping_add(link))?, node))
    }
}

impl Walk for Tree {
    fn next(&mut self, reader: &mut ValueReader) -> Result<Option<Entry>, Missing> {
        while self.next.0 != 0 {
            check(self.above.len() < MAX_HEIGHT)?;
            self.above.push(self.next.0);
            self.next = self.child(reader, self.next, self.links.left)?;
        }

        let Some(node) = self.above.pop() else {
            return Ok(None);
        };
        self.next = (
            reader.memory.word(node.wrapping_add(self.links.right))?,
            node,
        );
        Ok(Some(self.payload.at(node)))
    }

    /// Of several entries with the key, it finds the first.
    fn descend(
        &self,
        reader: &mut ValueReader,
        compare: Compare,
    ) -> Result<Option<Entry>, Missing> {
        let (mut place, mut found) = (self.next, None);
        for _ in 0..MAX_HEIGHT {
            if place.0 == 0 {
                return Ok(found);
            }

            let entry = self.payload.at(place.0);
            let order = compare(reader, entry.searched())?;
            let link = if order == Ordering::Greater {
                self.links.right
            } else {
                self.links.left
            };
            found = order.is_eq().then_some(entry).or(found);
            place = self.child(reader, place, link)?;
        }
        Err(Missing::Unavailable)
    }
}

/// A linked list, or the nodes of a hash table.
pub struct Chain {
    payload: Payload,
    next: u64,
    /// The link of the last node: 0, or the list's own address.
    end: u64,
    /// The offset of a node's link, and of the link back if there is one.
    link: u64,
    back_link: Option<u64>,
    previous: u64,
    /// To meet this node again is a loop. It moves up whenever the steps have doubled.
    marker: u64,
    steps: u64,
}

impl Chain {
    /// Each node starts with its link.
    pub fn single(first: u64, payload: Payload) -> Chain {
        Chain {
            back_link: None,
            ..Chain::double(first, 0, (0, 0), payload)
        }
    }

    pub fn double(first: u64, end: u64, (link, back_link): (u64, u64), payload: Payload) -> Chain {
        Chain {
            payload,
            next: first,
            end,
            link,
            back_link: Some(back_link),
            previous: end,
            marker: 0,
            steps: 0,
        }
    }
}

impl Walk for Chain {
    fn next(&mut self, reader: &mut ValueReader) -> Result<Option<Entry>, Missing> {
        let node = self.next;
        if node == self.end {
            return Ok(None);
        }
        check(node != self.marker)?;
        if let Some(back_link) = self.back_link {
            check(reader.memory.word(node.wrapping_add(back_link))? == self.previous)?;
        }

        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.marker = node;
        }
        self.next = reader.memory.word(node.wrapping_add(self.link))?;
        self.previous = node;
        Ok(Some(self.payload.at(node)))
    }
}

/// How the address of an element follows from its position.
pub enum Places {
    /// C++'s deque has an array of pointers to blocks of so many elements.
    Blocks { pointers: u64, per_block: u64 },
    /// Rust's wraps around in one buffer.
    Ring { buffer: u64, capacity: u64 },
    /// `vector<bool>` has a bit for each.
    Bits { words: u64 },
}

pub struct Positions {
    pub places: Places,
    pub element: Rc<Type>,
    pub left: std::ops::Range<u64>,
}

impl Walk for Positions {
    fn next(&mut self, reader: &mut ValueReader) -> Result<Option<Entry>, Missing> {
        let Some(position) = self.left.next() else {
            return Ok(None);
        };

        let value = match self.places {
            Places::Blocks {
                pointers,
                per_block,
            } => {
                let pointer = pointers.wrapping_add((position / per_block).wrapping_mul(WORD));
                Value::at(&self.element, reader.memory.word(pointer)?).nth(position % per_block)
            }
            Places::Ring { buffer, capacity } => {
                Value::at(&self.element, buffer).nth(position.checked_rem(capacity).unwrap_or(0))
            }
            Places::Bits { words } => {
                let byte = reader.memory.read(words.wrapping_add(position / 8), 1)?[0];
                Value::of_number(
                    Rc::clone(&self.element),
                    u64::from(byte >> (position % 8) & 1),
                )
            }
        };
        Ok(Some(Entry { key: None, value }))
    }

    fn jump(&mut self, count: u64) -> bool {
        self.left.start = self.left.start.saturating_add(count);
        true
    }
}
