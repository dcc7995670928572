//! A value: a type, and where its bits are. Taking one apart reads only the parts that are asked
//! for.

use super::types::{Kind, Member, Type};
use super::{ValueReader, little_endian};
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;

/// How many members a search for one by name looks at.
const MAX_SEARCHED: usize = 4096;

/// Why there is no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// The compiler kept it nowhere.
    OptimizedOut,
    /// It is somewhere that we cannot read, or has not been stored yet.
    Unavailable,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Missing::OptimizedOut => "<optimized out>",
            Missing::Unavailable => "<unavailable>",
        })
    }
}

pub type Bit = Result<bool, Missing>;

#[derive(Clone)]
pub enum Place {
    Memory(u64),
    /// Put together from registers and constants, lowest bit first. The value starts at the index.
    Bits(Rc<[Bit]>, usize),
    Nowhere(Missing),
}

pub fn bits_of(bytes: &[u8]) -> impl Iterator<Item = Bit> {
    bytes
        .iter()
        .flat_map(|&byte| (0..8).map(move |bit| Ok(byte >> bit & 1 == 1)))
}

/// The lowest `bits` of a number, as a signed one if `is_signed`.
pub fn extend(number: u128, bits: u64, is_signed: bool) -> u128 {
    match 128_u64.saturating_sub(bits) {
        128 => 0,
        unused if is_signed => ((number << unused) as i128 >> unused) as u128,
        unused => number << unused >> unused,
    }
}

impl Place {
    pub fn of_bytes(bytes: &[u8]) -> Place {
        Place::Bits(bits_of(bytes).collect(), 0)
    }

    pub fn plus(&self, bytes: u64) -> Place {
        match self {
            Place::Memory(address) => Place::Memory(address.wrapping_add(bytes)),
            Place::Bits(bits, start) => Place::Bits(
                Rc::clone(bits),
                start.saturating_add(bytes.saturating_mul(8) as usize),
            ),
            nowhere => nowhere.clone(),
        }
    }
}

impl From<Result<Place, Missing>> for Place {
    fn from(found: Result<Place, Missing>) -> Place {
        found.unwrap_or_else(Place::Nowhere)
    }
}

#[derive(Clone)]
pub struct Value {
    pub of: Rc<Type>,
    pub place: Place,
}

impl Value {
    /// The value so many of its own size further on.
    pub fn nth(&self, index: u64) -> Value {
        let place = self
            .of
            .size
            .map(|size| self.place.plus(size.wrapping_mul(index)))
            .ok_or(Missing::Unavailable);
        Value {
            of: Rc::clone(&self.of),
            place: place.into(),
        }
    }
}

impl ValueReader<'_> {
    /// `count` bits, at most 128, that start `skip` bits into a place.
    pub(super) fn bits(&mut self, place: &Place, skip: u64, count: u64) -> Result<u128, Missing> {
        match place {
            _ if count > 128 || (skip > 0 && skip + count > 128) => Err(Missing::Unavailable),
            Place::Memory(address) => {
                let bytes = self
                    .memory
                    .read(*address, (skip + count).div_ceil(8) as usize)?;
                Ok(extend(little_endian(&bytes) >> skip, count, false))
            }
            Place::Bits(bits, start) => {
                let wanted = bits
                    .get(start.saturating_add(skip as usize)..)
                    .and_then(|rest| rest.get(..count as usize));
                wanted
                    .ok_or(Missing::OptimizedOut)?
                    .iter()
                    .try_rfold(0, |number, &bit| Ok(number << 1 | u128::from(bit?)))
            }
            Place::Nowhere(why) => Err(*why),
        }
    }

    pub(super) fn bytes(&mut self, place: &Place, length: usize) -> Result<Vec<u8>, Missing> {
        match place {
            Place::Memory(address) => self.memory.read(*address, length),
            _ => (0..length as u64)
                .map(|index| Ok(self.bits(&place.plus(index), 0, 8)? as u8))
                .collect(),
        }
    }

    /// A scalar's bits, extended by its sign if it has one.
    pub(super) fn number(&mut self, value: &Value) -> Result<u128, Missing> {
        let count = value.of.size.ok_or(Missing::Unavailable)?.saturating_mul(8);
        Ok(extend(
            self.bits(&value.place, 0, count)?,
            count,
            value.of.is_signed(),
        ))
    }

    pub(super) fn member(&mut self, parent: &Value, member: &Member) -> Value {
        let of = self.known.types.get(member.of.as_ref());
        let place = member
            .bit_offset
            .ok_or(Missing::Unavailable)
            .and_then(|offset| {
                let start = parent.place.plus(offset / 8);
                let Some(size) = member
                    .bit_size
                    .filter(|&size| size < 128 && of.record().is_none())
                else {
                    return Ok(start);
                };
                Ok(Place::of_bytes(
                    &extend(self.bits(&start, offset % 8, size)?, size, of.is_signed())
                        .to_le_bytes(),
                ))
            });
        Value {
            of,
            place: place.into(),
        }
    }

    /// The nearest member, at any depth, that passes `is_wanted`. Only members that pass
    /// `is_entered` are looked into.
    pub(super) fn search(
        &mut self,
        root: &Value,
        is_entered: impl Fn(&Member) -> bool,
        is_wanted: impl Fn(&Member, &Type) -> bool,
    ) -> Option<Value> {
        let (mut queue, mut room) = (VecDeque::from([root.clone()]), MAX_SEARCHED);
        while let Some(parent) = queue.pop_front() {
            for member in parent.of.record().iter().flat_map(|record| &record.members) {
                room = room.checked_sub(1)?;
                if is_wanted(member, &self.known.types.get(member.of.as_ref())) {
                    return Some(self.member(&parent, member));
                } else if is_entered(member) {
                    queue.push_back(self.member(&parent, member));
                }
            }
        }
        None
    }

    /// The variant that a Rust enum holds. `None` for any other value.
    pub(super) fn variant(&mut self, value: &Value) -> Option<Result<Value, Missing>> {
        let variants = value.of.record()?.variants.as_ref()?;
        let mut choose = || {
            let tag = variants.tag.as_ref().map(|tag| self.member(value, tag));
            let width = tag
                .as_ref()
                .and_then(|tag| tag.of.size)
                .unwrap_or(0)
                .saturating_mul(8);
            let number = tag.map(|tag| self.bits(&tag.place, 0, width)).transpose()?;
            let with = |wanted| {
                variants
                    .cases
                    .iter()
                    .find(|(case, _)| case.map(|case| extend(case, width, false)) == wanted)
            };
            let (_, member) = with(number)
                .or_else(|| with(None))
                .ok_or(Missing::Unavailable)?;
            Ok(self.member(value, member))
        };
        Some(choose())
    }

    /// What a pointer or a reference leads to. `None` for any other value.
    pub(super) fn target(&mut self, pointer: &Value) -> Option<Value> {
        let Kind::Pointer { target, .. } = &pointer.of.kind else {
            return None;
        };
        let place = self
            .number(pointer)
            .map(|address| Place::Memory(address as u64));
        Some(Value {
            of: self.known.types.get(target.as_ref()),
            place: place.into(),
        })
    }
}
