//! Recognising a stack that has been seen before, without unwinding it.
//!
//! The unwinder's course depends only on the words that it reads. So each course is kept in a trie
//! of those words, and a stack is recognised by reading the same places and finding the same
//! values.

use super::channel::HookCall;
use super::protocol;
use crate::unwind::Memory;
use rustc_hash::{FxHashMap, FxHashSet};

const MAX_NODES: usize = 4_000_000;
/// The value of a word that lies beyond the copy of the stack.
const MISSING: u64 = u64::MAX;

/// An index into [`StackTrie::nodes`].
type NodeId = u32;

#[derive(Clone, Copy)]
enum Node {
    /// Reads the word this far above the stack pointer, and goes on by its value.
    Read {
        offset: u32,
        is_return_address: bool,
        /// Most nodes only ever see one value, so the first needs no lookup in a map.
        first_value: u64,
        first_child: NodeId,
    },
    /// The number of the stack.
    Stack(u32),
}

#[derive(Default)]
pub struct StackTrie {
    nodes: Vec<Node>,
    /// By [`root_key`].
    roots: FxHashMap<(u64, u64), NodeId>,
    /// The children other than the first, by their parent and the value that it has read.
    branches: FxHashMap<(NodeId, u64), NodeId>,
}

impl StackTrie {
    pub fn clear(&mut self) {
        self.nodes.clear();
        self.roots.clear();
        self.branches.clear();
    }

    pub fn has_room_for(&self, reads: usize) -> bool {
        self.nodes.len() + reads <= MAX_NODES
    }

    /// The number of the call's stack, if that is known. `note` is told of each word that this depends
    /// on: its offset, whether it is a return address, and what matters of it.
    #[inline]
    pub fn find(&self, call: &HookCall, mut note: impl FnMut(u32, bool, u64)) -> Option<u32> {
        let mut node = *self.roots.get(&root_key(call))?;
        loop {
            match self.nodes[node as usize] {
                Node::Stack(id) => return Some(id),
                Node::Read {
                    offset,
                    is_return_address,
                    first_value,
                    first_child,
                } => {
                    let value = value_at(call, offset, is_return_address);
                    note(offset, is_return_address, value);
                    node = if value == first_value {
                        first_child
                    } else {
                        *self.branches.get(&(node, value))?
                    };
                }
            }
        }
    }

    /// Learns that the unwinder found the stack `id` by reading at the addresses `reads`, in that
    /// order. `returns` are the return addresses of that stack.
    pub fn insert(&mut self, call: &HookCall, reads: &[u64], returns: &FxHashSet<u64>, id: u32) {
        let offset_of = |address: &u64| u32::try_from(address.wrapping_sub(call.sp)).ok();
        let Some(offsets) = reads.iter().map(offset_of).collect::<Option<Vec<_>>>() else {
            return;
        };
        let Some(new_offsets) = self.branch_off(call, &offsets) else {
            return;
        };

        for &offset in new_offsets {
            let is_return_address = returns.contains(&value_at(call, offset, true));
            self.nodes.push(Node::Read {
                offset,
                is_return_address,
                first_value: value_at(call, offset, is_return_address),
                first_child: self.nodes.len() as NodeId + 1,
            });
        }
        self.nodes.push(Node::Stack(id));
    }

    /// Follows the known part of a course, and links its end to the next node that is pushed.
    /// Returns the offsets that are left.
    ///
    /// Returns `None` if the course does not fit the trie. A walk that had to start over reads more
    /// than one that did not, and is not worth keeping.
    fn branch_off<'a>(&mut self, call: &HookCall, mut offsets: &'a [u32]) -> Option<&'a [u32]> {
        let new = self.nodes.len() as NodeId;
        let mut node = *self.roots.entry(root_key(call)).or_insert(new);

        while node != new {
            let Node::Read {
                offset,
                is_return_address,
                first_value,
                first_child,
            } = self.nodes[node as usize]
            else {
                return None;
            };
            if offsets.split_off_first() != Some(&offset) {
                return None;
            }

            let value = value_at(call, offset, is_return_address);
            node = if value == first_value {
                first_child
            } else {
                *self.branches.entry((node, value)).or_insert(new)
            };
        }
        Some(offsets)
    }
}

/// What matters of the registers that the unwinder starts from.
#[inline]
fn root_key(call: &HookCall) -> (u64, u64) {
    (call.pc, relative_to_stack(call, call.fp))
}

/// What matters of the word this far above the stack pointer.
#[inline]
fn value_at(call: &HookCall, offset: u32, is_return_address: bool) -> u64 {
    match call.word(call.sp.wrapping_add(offset.into())) {
        None => MISSING,
        Some(word) if is_return_address => crate::arch::without_signature(word),
        Some(word) => relative_to_stack(call, word),
    }
}

#[inline]
fn relative_to_stack(call: &HookCall, word: u64) -> u64 {
    protocol::relative_to_stack(word, call.sp, call.stack_size())
}
