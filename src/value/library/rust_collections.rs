//! The collections of Rust's standard library, and those of the crate hashbrown.

use super::collection::{Collection, Compare, Entry, Payload, Sort, Walk};
use super::walks::{Chain, MAX_HEIGHT, Places, Positions, check};
use super::{Contents, DecodeError, Decoded, Namespace, require, rust, size_of_type};
use crate::arch::WORD_SIZE as WORD;
use crate::symbol::types::Type;
use crate::symbol::types::containers::Container;
use crate::value::data::Value;
use crate::value::error::Missing;
use crate::value::{ValueReader, little_endian};
use std::cmp::Ordering;
use std::ops::Range;
use std::rc::Rc;

pub const NAMESPACES: &[Namespace] = &[
    Namespace {
        prefix: "std::collections::hash::map::",
        types: &[("HashMap<*", hash_table)],
    },
    Namespace {
        prefix: "std::collections::hash::set::",
        types: &[("HashSet<*", hash_table)],
    },
    Namespace {
        prefix: "hashbrown::map::",
        types: &[("HashMap<*", hash_table)],
    },
    Namespace {
        prefix: "hashbrown::set::",
        types: &[("HashSet<*", hash_table)],
    },
    Namespace {
        prefix: "alloc::collections::btree::map::",
        types: &[("BTreeMap<*", b_tree_map)],
    },
    Namespace {
        prefix: "alloc::collections::btree::set::",
        types: &[("BTreeSet<*", b_tree_set)],
    },
    Namespace {
        prefix: "alloc::collections::vec_deque::",
        types: &[("VecDeque<*", deque)],
    },
    Namespace {
        prefix: "alloc::collections::linked_list::",
        types: &[("LinkedList<*", list)],
    },
];

/// The type and the offset of one of a struct's own members.
fn place_of(reader: &mut ValueReader, ty: &Rc<Type>, name: &str) -> Decoded<(Rc<Type>, u64)> {
    let member = reader.find_member(&Value::at(ty, 0), |_| false, |it, _| it.is_named(name));
    let member = member.ok_or(DecodeError::UnknownLayout)?;
    Ok((member.ty, member.storage.address()?))
}

/// What the first pointer in the live variant of an `Option` leads to, with that variant.
fn some_target(reader: &mut ValueReader, option: &Value) -> Decoded<Option<(Value, Value)>> {
    let variant = reader.variant(option)?.ok_or(DecodeError::UnknownLayout)?;
    if variant.ty.bare_name() == "None" {
        return Ok(None);
    }
    Ok(Some((reader.field_target(&variant, "pointer")?, variant)))
}

struct Nothing;

impl Walk for Nothing {
    fn next(&mut self, _: &mut ValueReader) -> Result<Option<Entry>, Missing> {
        Ok(None)
    }
}

fn deque(reader: &mut ValueReader, deque: &Value) -> Decoded<Contents> {
    let element = reader.argument(deque, 0)?;
    let (buffer, count) = rust::buffer(reader, deque)?;
    let (head, capacity) = (
        reader.field_number(deque, "head")?,
        reader.field_number(deque, "cap")?,
    );
    require(element.is_zero_sized() || (count <= capacity && head <= capacity))?;

    let walk = Positions {
        places: Places::Ring {
            buffer: buffer.address()?,
            capacity,
        },
        element,
        left: head..head.saturating_add(count),
    };
    Ok(Contents::Collection(Collection::new(
        Sort::Sequence,
        Some(count),
        walk,
    )))
}

fn list(reader: &mut ValueReader, list: &Value) -> Decoded<Contents> {
    let (head, count) = (
        reader.field(list, "head")?,
        Some(reader.field_number(list, "len")?),
    );
    let Some((first, _)) = some_target(reader, &head)? else {
        return Ok(Contents::Collection(Collection::new(
            Sort::Sequence,
            count,
            Nothing,
        )));
    };

    let (element, offset) = place_of(reader, &first.ty, "element")?;
    let links = (
        place_of(reader, &first.ty, "next")?.1,
        place_of(reader, &first.ty, "prev")?.1,
    );
    let walk = Chain::double(
        first.storage.address()?,
        0,
        links,
        Payload::of_element(element, offset),
    );
    Ok(Contents::Collection(Collection::new(
        Sort::Sequence,
        count,
        walk,
    )))
}

/// A Swiss table has a control byte for each slot, and the slots in reverse order below those.
struct Swiss {
    controls: u64,
    slots: Range<u64>,
    slot_size: u64,
    payload: Payload,
}

impl Walk for Swiss {
    fn next(&mut self, reader: &mut ValueReader) -> Result<Option<Entry>, Missing> {
        const BYTES_AT_ONCE: u64 = 64;

        while !self.slots.is_empty() {
            let length = (self.slots.end - self.slots.start).min(BYTES_AT_ONCE);
            let controls = reader.memory.read(
                self.controls.wrapping_add(self.slots.start),
                length as usize,
            )?;

            // The byte of a slot that is in use has its top bit clear.
            let used = controls.iter().position(|byte| byte & 0x80 == 0);
            self.slots.start += used.map_or(length, |index| index as u64 + 1);
            if used.is_some() {
                let slot = self
                    .controls
                    .wrapping_sub(self.slots.start.wrapping_mul(self.slot_size));
                return Ok(Some(self.payload.at(slot)));
            }
        }
        Ok(None)
    }
}

fn hash_table(reader: &mut ValueReader, container: &Value) -> Decoded<Contents> {
    const MAX_SLOTS: u64 = 1 << 32;

    let is_table = |ty: &Type| matches!(Container::of(ty), Some(Container::Swiss));
    let table = reader.field_where(container, |_, ty| is_table(ty))?;
    let slots = reader.field_number(&table, "bucket_mask")?.wrapping_add(1);
    let count = reader.field_number(&table, "items")?;
    require(slots.is_power_of_two() && slots <= MAX_SLOTS && count < slots)?;

    let pair = reader.argument(&table, 0)?;
    let (key, value) = (
        place_of(reader, &pair, "__0")?,
        place_of(reader, &pair, "__1")?,
    );
    let (sort, payload) = match container.ty.bare_name() {
        "HashSet" => (Sort::Set, Payload::of_element(key.0, key.1)),
        _ => (
            Sort::Map,
            Payload {
                key: Some(key),
                value,
            },
        ),
    };
    let walk = Swiss {
        controls: reader.word_of(&table, &["ctrl"])?,
        slots: 0..slots,
        slot_size: size_of_type(&pair)?,
        payload,
    };
    Ok(Contents::Collection(Collection::new(
        sort,
        Some(count),
        walk,
    )))
}

/// A node of a B-tree, and the next of its entries.
#[derive(Clone, Copy)]
struct Node {
    address: u64,
    height: u64,
    length: u64,
    index: u64,
}

struct BTree {
    /// The first key of a node, and its first value unless it is a set's.
    payload: Payload,
    /// The offsets of a node's count, of its link up, and of an inner node's links down.
    length: u64,
    parent: u64,
    edges: u64,
    /// The root and its height, until the walk has begun.
    root: Option<(u64, u64)>,
    path: Vec<Node>,
}

impl BTree {
    fn node(
        &self,
        reader: &mut ValueReader,
        (address, height): (u64, u64),
        parent: u64,
    ) -> Result<Node, Missing> {
        const CAPACITY: u64 = 11;

        let length =
            little_endian(&reader.memory.read(address.wrapping_add(self.length), 2)?) as u64;
        check(length <= CAPACITY && height < MAX_HEIGHT as u64 && (length > 0 || parent == 0))?;
        check(reader.memory.word(address.wrapping_add(self.parent))? == parent)?;
        Ok(Node {
            address,
            height,
            length,
            index: 0,
        })
    }

    /// The child that comes before a node's next entry.
    fn child(&self, reader: &mut ValueReader, node: Node) -> Result<Option<Node>, Missing> {
        let Some(height) = node.height.checked_sub(1) else {
            return Ok(None);
        };
        let address = reader
            .memory
            .word(node.address.wrapping_add(self.edges + WORD * node.index))?;
        self.node(reader, (address, height), node.address).map(Some)
    }

    fn entry(&self, node: Node) -> Entry {
        let Entry { key, value } = self.payload.at(node.address);
        Entry {
            key: key.map(|first| first.nth(node.index)),
            value: value.nth(node.index),
        }
    }

    fn go_down(&mut self, reader: &mut ValueReader) -> Result<(), Missing> {
        while let Some(&node) = self.path.last()
            && let Some(child) = self.child(reader, node)?
        {
            self.path.push(child);
        }
        Ok(())
    }
}

impl Walk for BTree {
    fn next(&mut self, reader: &mut ValueReader) -> Result<Option<Entry>, Missing> {
        if let Some(root) = self.root.take() {
            self.path.push(self.node(reader, root, 0)?);
        }

        self.go_down(reader)?;
        while let Some(node) = self.path.pop() {
            if node.index < node.length {
                self.path.push(Node {
                    index: node.index + 1,
                    ..node
                });
                return Ok(Some(self.entry(node)));
            }
        }
        Ok(None)
    }

    fn descend(
        &self,
        reader: &mut ValueReader,
        compare: Compare,
    ) -> Result<Option<Entry>, Missing> {
        let mut next = self
            .root
            .map(|root| self.node(reader, root, 0))
            .transpose()?;
        while let Some(mut node) = next {
            while node.index < node.length {
                match compare(reader, self.entry(node).searched())? {
                    Ordering::Equal => return Ok(Some(self.entry(node))),
                    Ordering::Less => break,
                    Ordering::Greater => node.index += 1,
                }
            }
            next = self.child(reader, node)?;
        }
        Ok(None)
    }
}

fn b_tree_map(reader: &mut ValueReader, map: &Value) -> Decoded<Contents> {
    b_tree(reader, map, Sort::Map)
}

fn b_tree_set(reader: &mut ValueReader, set: &Value) -> Decoded<Contents> {
    let map = reader.field(set, "map")?;
    b_tree(reader, &map, Sort::Set)
}

fn b_tree(reader: &mut ValueReader, map: &Value, sort: Sort) -> Decoded<Contents> {
    let (root, count) = (
        reader.field(map, "root")?,
        Some(reader.field_number(map, "length")?),
    );
    let Some((leaf, root)) = some_target(reader, &root)? else {
        return Ok(Contents::Collection(Collection::new(sort, count, Nothing)));
    };

    let key = (
        reader.argument(map, 0)?,
        place_of(reader, &leaf.ty, "keys")?.1,
    );
    let value = (
        reader.argument(map, 1)?,
        place_of(reader, &leaf.ty, "vals")?.1,
    );
    let walk = BTree {
        payload: match sort {
            Sort::Map => Payload {
                key: Some(key),
                value,
            },
            _ => Payload::of_element(key.0, key.1),
        },
        length: place_of(reader, &leaf.ty, "len")?.1,
        parent: place_of(reader, &leaf.ty, "parent")?.1,
        edges: size_of_type(&leaf.ty)?.min(u32::MAX.into()),
        root: Some((
            leaf.storage.address()?,
            reader.field_number(&root, "height")?,
        )),
        path: Vec::new(),
    };
    Ok(Contents::Collection(Collection {
        is_ascending: true,
        ..Collection::new(sort, count, walk)
    }))
}
