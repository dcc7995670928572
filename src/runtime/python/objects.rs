//! Python's objects in the target: types, strings, numbers, tuples, sets, dicts and attributes.

use super::layout::Layout;
use crate::runtime::memory::{Blocks, WORD, field};
use crate::text;

const MAX_TYPE_NAME: u64 = 128;
/// A name or a path has at most so many characters.
const MAX_NAME: u64 = 4096;
/// Of a larger dict or set, only so many slots are read.
const MAX_SLOTS: u64 = 1 << 22;

/// Bits of a type's flags.
const HAS_INLINE_VALUES: u64 = 1 << 2;
const HAS_MANAGED_DICT: u64 = 1 << 4;
const IS_INT: u64 = 1 << 24;
const IS_STRING: u64 = 1 << 28;
const IS_DICT: u64 = 1 << 29;

/// An integer is kept in digits of so many bits. We read those that have up to `MAX_DIGITS`.
const DIGIT_BITS: u64 = 30;
const MAX_DIGITS: u64 = 4;

pub struct Objects<'a> {
    pub memory: Blocks<'a>,
    pub layout: &'a Layout,
}

/// A key of a dict and its value.
#[derive(Clone, Copy)]
pub struct Item {
    pub key: u64,
    pub value: u64,
}

/// The keys of a dict, and its values if they are kept apart from those.
#[derive(Clone, Copy)]
struct Table {
    keys: u64,
    values: Option<u64>,
}

impl Objects<'_> {
    pub fn type_of(&self, object: u64) -> Option<u64> {
        self.memory.pointer(object, self.layout.object_type)
    }

    /// `_thread.lock`, `int` or `Account`.
    pub fn type_name(&self, object: u64) -> Option<String> {
        let class = self.type_of(object)?;
        let name = self.memory.pointer(class, self.layout.type_name)?;
        Some(text::from_bytes(
            &self.memory.c_string(name, MAX_TYPE_NAME)?,
        ))
    }

    pub fn is_a(&self, object: u64, type_name: &str) -> bool {
        self.type_name(object).is_some_and(|name| name == type_name)
    }

    /// Whether the object's type has `tp_iternext`, which is as far from `tp_name` in every version.
    pub fn is_iterator(&self, object: u64) -> bool {
        const WORDS_AFTER_NAME: u64 = 25;

        let next = |class| {
            self.memory
                .item(class, self.layout.type_name, WORDS_AFTER_NAME)
        };
        self.type_of(object)
            .and_then(next)
            .is_some_and(|it| it != 0)
    }

    fn has_type_flag(&self, object: u64, flag: u64) -> bool {
        let flags = self
            .type_of(object)
            .and_then(|class| self.memory.u64(class, self.layout.type_flags));
        flags.is_some_and(|flags| flags & flag != 0)
    }

    /// The size of an object, without what varies.
    pub fn size_of(&self, object: u64) -> Option<u64> {
        self.memory
            .u64(self.type_of(object)?, self.layout.type_size)
    }

    /// A word of an object after its header. The first is the length of any that has one.
    pub fn body(&self, object: u64, index: u64) -> Option<u64> {
        self.memory.item(object, self.layout.object_header, index)
    }

    /// A name or a path. `None` for any other object than a string, and for one that is too long.
    pub fn string(&self, object: u64) -> Option<String> {
        let is_short = self.body(object, 0)? <= MAX_NAME;
        self.start_of_string(object, MAX_NAME).filter(|_| is_short)
    }

    /// The first characters of a string.
    pub fn start_of_string(&self, object: u64, most: u64) -> Option<String> {
        let (memory, layout) = (&self.memory, self.layout);
        if !self.has_type_flag(object, IS_STRING) {
            return None;
        }

        // Three bits have the width of a character. Then come "compact" and "ASCII".
        let state = memory.u32(object, layout.string_state)? >> layout.string_kind_bit;
        let width = Some(u64::from(state & 7)).filter(|width| matches!(width, 1 | 2 | 4))?;
        let data = match state >> 3 & 3 {
            0b11 => field(object, layout.string_ascii)?,
            0b01 => field(object, layout.string_wide)?,
            _ => memory.pointer(object, layout.string_wide)?,
        };

        let bytes = memory.bytes(data, 0, self.body(object, 0)?.min(most) * width)?;
        let character = |unit: &[u8]| {
            let code = unit
                .iter()
                .rfold(0, |code, &byte| code << 8 | u32::from(byte));
            char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(bytes.chunks(width as usize).map(character).collect())
    }

    /// The first bytes of a `bytes`.
    pub fn bytes(&self, object: u64, most: u64) -> Option<Vec<u8>> {
        let length = self.body(object, 0)?.min(most);
        self.memory.bytes(object, self.layout.bytes_data, length)
    }

    /// `None` for any other object than an integer, and for one that is too large.
    pub fn integer(&self, object: u64) -> Option<i128> {
        if !self.has_type_flag(object, IS_INT) {
            return None;
        }

        let size = self.body(object, 0)?;
        let (digits, is_negative) = if self.layout.minor >= 12 {
            (size >> 3, size & 3 == 2)
        } else {
            ((size as i64).unsigned_abs(), (size as i64) < 0)
        };
        if digits > MAX_DIGITS {
            return None;
        }

        let mut magnitude = 0;
        for index in 0..digits {
            let offset = self.layout.object_header + WORD + 4 * index;
            magnitude |= i128::from(self.memory.u32(object, offset)?) << (DIGIT_BITS * index);
        }
        Some(if is_negative { -magnitude } else { magnitude })
    }

    /// The first elements of a tuple.
    pub fn tuple(&self, object: u64, most: u64) -> Option<Vec<u64>> {
        let indices = 0..self.body(object, 0)?.min(most);
        let item = |index| self.memory.item(object, self.layout.tuple_items, index);
        indices.map(item).collect()
    }

    /// The members of a set. Among them may be the dummy that marks the place of a former one.
    pub fn set(&self, object: u64) -> Option<impl Iterator<Item = u64>> {
        let memory = &self.memory;
        let table = memory.pointer(object, self.layout.set_table)?;
        let last = memory.u64(object, self.layout.set_mask)?.min(MAX_SLOTS);

        let keys = (0..=last).map_while(move |index| memory.item(table, 0, 2 * index));
        Some(keys.filter(|&key| key != 0))
    }

    /// The items of a dict. There are none for any other object.
    pub fn dict(&self, object: u64) -> impl Iterator<Item = Item> {
        self.items(self.table_of_dict(object))
    }

    /// The attributes that an object has of its own.
    pub fn attributes(&self, object: u64) -> impl Iterator<Item = Item> {
        self.items(self.table_of_attributes(object))
    }

    pub fn attribute(&self, object: u64, name: &str) -> Option<u64> {
        self.value_named(self.attributes(object), name)
    }

    pub fn value_named(&self, mut items: impl Iterator<Item = Item>, name: &str) -> Option<u64> {
        let is_name = |key| {
            self.body(key, 0) == Some(name.len() as u64)
                && self.string(key).is_some_and(|key| key == name)
        };
        Some(items.find(|item| is_name(item.key))?.value)
    }

    fn table_of_dict(&self, object: u64) -> Option<Table> {
        let (memory, layout) = (&self.memory, self.layout);
        let keys = memory.pointer(object, layout.dict_keys)?;
        let values = memory.pointer(object, layout.dict_values);
        self.has_type_flag(object, IS_DICT)
            .then_some(Table { keys, values })
    }

    /// From 3.11 on, an object has no dict until one is asked for. Its class has the keys meanwhile.
    fn table_of_attributes(&self, object: u64) -> Option<Table> {
        let (memory, layout) = (&self.memory, self.layout);
        let class = self.type_of(object)?;
        if layout.minor < 11 || !self.has_type_flag(object, HAS_MANAGED_DICT) {
            let offset = memory.pointer(class, layout.type_dict_offset)?;
            return self.table_of_dict(memory.pointer(object, offset)?);
        }

        let slot = object.checked_sub(layout.dict_before_object)?;
        let values = match (layout.minor, memory.u64(slot, 0)?) {
            (11, 0) => memory.pointer(slot.checked_sub(WORD)?, 0)?,
            (12, tagged) if tagged & 1 != 0 => tagged.checked_add(1)?,
            (13.., 0) if self.has_type_flag(object, HAS_INLINE_VALUES) => {
                field(object, self.size_of(object)?)?
            }
            (_, dict) => return self.table_of_dict(dict),
        };
        Some(Table {
            keys: memory.pointer(class, layout.type_shared_keys)?,
            values: Some(values),
        })
    }

    fn items(&self, table: Option<Table>) -> impl Iterator<Item = Item> {
        let found = table.and_then(|table| Some((table, self.entries_of(table.keys)?)));
        found.into_iter().flat_map(move |(table, entries)| {
            let item = move |index| {
                let entry = entries.first_key + index * entries.stride;
                let value = match table.values {
                    Some(values) => self.memory.item(values, self.layout.values_items, index),
                    None => self.memory.u64(entry, WORD),
                };
                let key = self.memory.u64(entry, 0)?;
                Some(Item { key, value: value? })
            };
            let slots = (0..entries.count).map_while(item);
            slots.filter(|item| item.key != 0 && item.value != 0)
        })
    }

    /// The entries follow a hash table of their indices. An entry has a hash before its key, unless
    /// all the keys are strings.
    fn entries_of(&self, keys: u64) -> Option<Entries> {
        let (memory, layout) = (&self.memory, self.layout);
        let (index_bytes, has_hashes) = if layout.minor >= 11 {
            let bytes = 1_u64.checked_shl(memory.u8(keys, layout.keys_size)?.into())?;
            (bytes, memory.u8(keys, layout.keys_kind)? == 0)
        } else {
            let size = memory.u64(keys, layout.keys_size)?;
            let width = match size {
                0..=0xff => 1,
                0x100..=0xffff => 2,
                _ => 4,
            };
            (size.checked_mul(width)?, true)
        };

        let hash = if has_hashes { WORD } else { 0 };
        Some(Entries {
            first_key: field(field(keys, layout.keys_indices + hash)?, index_bytes)?,
            stride: 2 * WORD + hash,
            count: memory.u64(keys, layout.keys_count)?.min(MAX_SLOTS),
        })
    }

    /// The value of a variable. One that an inner function shares is in a cell, which may be empty.
    pub fn outside_cell(&self, object: u64) -> Option<u64> {
        match self.is_a(object, "cell") {
            true => self.body(object, 0).filter(|&it| it != 0),
            false => Some(object),
        }
    }

    /// A module that an interpreter has imported.
    pub fn module(&self, interpreter: u64, name: &str) -> Option<u64> {
        let modules = self.layout.interpreter_modules;
        self.value_named(self.dict(self.memory.pointer(interpreter, modules)?), name)
    }

    /// The object that a slot of a frame refers to. From 3.14 on, the lowest bits of a slot are tags,
    /// and with both set it holds a number of the interpreter's own.
    pub fn referent(&self, slot: u64) -> Option<u64> {
        const TAGS: u64 = 3;
        Some(slot & !TAGS).filter(|&object| object != 0 && slot & TAGS != TAGS)
    }
}

#[derive(Clone, Copy)]
struct Entries {
    first_key: u64,
    stride: u64,
    count: u64,
}
