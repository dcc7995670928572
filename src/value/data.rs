//! A value: a type, and where its bits are. Taking one apart reads only the parts that are asked
//! for.

use super::error::Missing;
use super::{ValueReader, WORD_SIZE, little_endian};
use crate::symbol::types::{Kind, Member, Type, Variants};
use std::collections::VecDeque;
use std::rc::Rc;

/// How many members a search for one by name looks at.
const MAX_SEARCHED: usize = 4096;
/// The widest number that can be read.
const MAX_NUMBER_BITS: u64 = u128::BITS as u64;

/// A value that is put together from pieces may have lost any of its bits.
pub type Bit = Result<bool, Missing>;

/// Where the bits of a value are.
#[derive(Clone)]
pub enum Storage {
    Memory(u64),
    /// The value was put together from registers and constants, lowest bit first.
    Bits {
        bits: Rc<[Bit]>,
        /// The index at which this value starts, if it is part of a larger one.
        start: usize,
    },
    Nowhere(Missing),
}

pub fn bits_of(bytes: &[u8]) -> impl Iterator<Item = Bit> {
    bytes
        .iter()
        .flat_map(|&byte| (0..8).map(move |bit| Ok(byte >> bit & 1 == 1)))
}

/// The lowest `count` bits of a number.
pub fn low_bits(number: u128, count: u64) -> u128 {
    if count == 0 {
        return 0;
    }
    let unused = MAX_NUMBER_BITS.saturating_sub(count);
    number << unused >> unused
}

/// Widens a number of `count` bits, by its sign if its type has one.
fn widen(number: u128, count: u64, ty: &Type) -> u128 {
    if count == 0 || !ty.is_signed() {
        return low_bits(number, count);
    }
    let unused = MAX_NUMBER_BITS.saturating_sub(count);
    ((number << unused) as i128 >> unused) as u128
}

impl Storage {
    pub fn of_bits(bits: Rc<[Bit]>) -> Storage {
        Storage::Bits { bits, start: 0 }
    }

    pub fn of_bytes(bytes: &[u8]) -> Storage {
        Storage::of_bits(bits_of(bytes).collect())
    }

    /// The storage so many bytes further on.
    pub fn plus(&self, bytes: u64) -> Storage {
        match self {
            Storage::Memory(address) => Storage::Memory(address.wrapping_add(bytes)),
            Storage::Bits { bits, start } => Storage::Bits {
                bits: Rc::clone(bits),
                start: start.saturating_add(bytes.saturating_mul(8) as usize),
            },
            Storage::Nowhere(why) => Storage::Nowhere(*why),
        }
    }

    pub fn address(&self) -> Result<u64, Missing> {
        match *self {
            Storage::Memory(address) => Ok(address),
            Storage::Bits { .. } => Err(Missing::Unavailable),
            Storage::Nowhere(why) => Err(why),
        }
    }
}

#[derive(Clone)]
pub struct Value {
    pub ty: Rc<Type>,
    pub storage: Storage,
}

impl Value {
    pub fn at(ty: &Rc<Type>, address: u64) -> Value {
        Value {
            ty: Rc::clone(ty),
            storage: Storage::Memory(address),
        }
    }

    /// A number that is in no variable.
    pub fn of_number(ty: Rc<Type>, number: u64) -> Value {
        let storage = Storage::of_bytes(&number.to_le_bytes());
        Value { ty, storage }
    }

    /// The value of another type that starts where this one does, such as an array's first element.
    pub fn with_type(&self, ty: &Rc<Type>) -> Value {
        Value {
            ty: Rc::clone(ty),
            storage: self.storage.clone(),
        }
    }

    /// The element at `index` of an array that starts with this value.
    pub fn nth(&self, index: u64) -> Value {
        let storage = match self.ty.size {
            Some(size) => self.storage.plus(size.wrapping_mul(index)),
            None => Storage::Nowhere(Missing::Unavailable),
        };
        Value {
            ty: Rc::clone(&self.ty),
            storage,
        }
    }
}

impl ValueReader<'_> {
    /// `count` bits that start `skip` bits into a storage. Together they may be at most 128.
    pub(super) fn bits(
        &mut self,
        storage: &Storage,
        skip: u64,
        count: u64,
    ) -> Result<u128, Missing> {
        if skip.saturating_add(count) > MAX_NUMBER_BITS {
            return Err(Missing::Unavailable);
        }

        match storage {
            Storage::Memory(address) => {
                let length = (skip + count).div_ceil(8) as usize;
                let bytes = self.memory.read(*address, length)?;
                Ok(low_bits(little_endian(&bytes) >> skip, count))
            }
            Storage::Bits { bits, start } => {
                let wanted = bits
                    .get(start.saturating_add(skip as usize)..)
                    .and_then(|rest| rest.get(..count as usize))
                    .ok_or(Missing::OptimizedOut)?;

                let mut number = 0;
                for &bit in wanted.iter().rev() {
                    number = number << 1 | u128::from(bit?);
                }
                Ok(number)
            }
            Storage::Nowhere(why) => Err(*why),
        }
    }

    /// The first byte of a storage.
    pub(super) fn byte(&mut self, storage: &Storage) -> Result<u8, Missing> {
        Ok(self.bits(storage, 0, 8)? as u8)
    }

    pub(super) fn bytes(&mut self, storage: &Storage, length: usize) -> Result<Vec<u8>, Missing> {
        match storage {
            Storage::Memory(address) => self.memory.read(*address, length),
            _ => (0..length as u64)
                .map(|index| self.byte(&storage.plus(index)))
                .collect(),
        }
    }

    /// A scalar's bits, extended by its sign if it has one.
    pub(super) fn number(&mut self, value: &Value) -> Result<u128, Missing> {
        let count = value.ty.size.ok_or(Missing::Unavailable)?.saturating_mul(8);
        let bits = self.bits(&value.storage, 0, count)?;
        Ok(widen(bits, count, &value.ty))
    }

    pub(super) fn member(&mut self, parent: &Value, member: &Member) -> Value {
        let ty = self.cache.types.get(member.type_die.as_ref());
        let storage = self
            .member_storage(parent, member, &ty)
            .unwrap_or_else(Storage::Nowhere);
        Value { ty, storage }
    }

    fn member_storage(
        &mut self,
        parent: &Value,
        member: &Member,
        ty: &Type,
    ) -> Result<Storage, Missing> {
        if let Some(slot) = member.virtual_slot {
            let vtable = self.bits(&parent.storage, 0, 8 * WORD_SIZE as u64)? as u64;
            return Ok(parent
                .storage
                .plus(self.memory.word(vtable.wrapping_sub(slot))?));
        }

        let offset = member.bit_offset.ok_or(Missing::Unavailable)?;
        let start = parent.storage.plus(offset / 8);

        match member.bit_size {
            // A bit field is read at once, and widened, so that it can be used as any other number.
            Some(size) if size < MAX_NUMBER_BITS && ty.record().is_none() => {
                let bits = self.bits(&start, offset % 8, size)?;
                Ok(Storage::of_bytes(&widen(bits, size, ty).to_le_bytes()))
            }
            _ => Ok(start),
        }
    }

    /// The nearest member, at any depth, that passes `is_wanted`. Only members that pass
    /// `is_entered` are looked into.
    pub(super) fn find_member(
        &mut self,
        root: &Value,
        is_entered: impl Fn(&Member) -> bool,
        is_wanted: impl Fn(&Member, &Type) -> bool,
    ) -> Option<Value> {
        let mut queue = VecDeque::from([root.clone()]);
        let mut budget = MAX_SEARCHED;

        while let Some(parent) = queue.pop_front() {
            let Some(record) = parent.ty.record() else {
                continue;
            };
            for member in &record.members {
                budget = budget.checked_sub(1)?;
                if is_wanted(member, &self.cache.types.get(member.type_die.as_ref())) {
                    return Some(self.member(&parent, member));
                }
                if is_entered(member) {
                    queue.push_back(self.member(&parent, member));
                }
            }
        }
        None
    }

    /// The variant that a Rust enum holds. `None` for any other value.
    pub(super) fn variant(&mut self, value: &Value) -> Result<Option<Value>, Missing> {
        let record = value.ty.record();
        let Some(variants) = record.and_then(|record| record.variants.as_ref()) else {
            return Ok(None);
        };

        let member = self
            .tagged_variant(value, variants)?
            .or_else(|| Some(&variants.untagged()?.member))
            .ok_or(Missing::Unavailable)?;
        Ok(Some(self.member(value, member)))
    }

    /// The variant that is listed for the enum's present tag, if it has a tag and one is listed.
    fn tagged_variant<'v>(
        &mut self,
        value: &Value,
        variants: &'v Variants,
    ) -> Result<Option<&'v Member>, Missing> {
        let Some(tag) = &variants.tag else {
            return Ok(None);
        };
        let tag = self.member(value, tag);
        let width = tag.ty.size.unwrap_or(0).saturating_mul(8);
        let number = self.bits(&tag.storage, 0, width)?;

        Ok(variants.tagged(number, width).map(|case| &case.member))
    }

    /// What a pointer or a reference leads to. `None` for any other value.
    pub(super) fn target(&mut self, pointer: &Value) -> Option<Value> {
        let Kind::Pointer { target, .. } = &pointer.ty.kind else {
            return None;
        };

        let storage = match self.number(pointer) {
            Ok(address) => Storage::Memory(address as u64),
            Err(why) => Storage::Nowhere(why),
        };
        Some(Value {
            ty: self.cache.types.get(target.as_ref()),
            storage,
        })
    }
}
