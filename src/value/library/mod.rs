//! What the types of the standard libraries hold: libstdc++'s, libc++'s and Rust's.
//!
//! Members are found by name, so a layout that we do not know is shown as the struct that it is.

mod collection;
mod cpp;
mod gnu;
mod llvm;
mod rust;
mod rust_collections;
mod rust_sync;
mod walks;

pub use collection::{Collection, Compare, Entry, Sort};

use super::data::{Storage, Value};
use super::error::Missing;
use super::{ValueReader, WORD_SIZE};
use crate::symbol::types::{Kind, Member, Type};
use std::rc::Rc;

/// What a value of a library's type stands for.
pub enum Contents {
    Text {
        start: Storage,
        /// In characters, each of which has `width` bytes.
        length: u64,
        width: u64,
    },
    Elements(Elements),
    Collection(Collection),
    /// The value is a tuple or a pair of these.
    Members(Vec<(Option<&'static str>, Value)>),
    /// The value is a pointer that owns or borrows this one.
    Pointee(Value),
    /// The value is a wrapper that adds nothing to this one.
    Inner(Value),
    /// The same, but an expression can still name the wrapper's own members. The note is empty, or says
    /// something of the wrapper's state.
    Noted(Value, String),
    /// The value is best shown as this word.
    Literal(&'static str),
}

impl Contents {
    fn bytes(start: Storage, length: u64) -> Contents {
        let width = 1;
        Contents::Text {
            start,
            length,
            width,
        }
    }

    fn wrapping(inner: Value) -> Contents {
        Contents::Noted(inner, String::new())
    }
}

/// Values that follow each other in memory.
pub struct Elements {
    pub first: Value,
    pub count: u64,
    /// What is printed before the bracket, such as `vec!`.
    pub prefix: &'static str,
}

impl Elements {
    pub fn new(first: Value, count: u64) -> Elements {
        let prefix = "";
        Elements {
            first,
            count,
            prefix,
        }
    }
}

enum DecodeError {
    /// The type's members are not those that we know.
    UnknownLayout,
    Missing(Missing),
}

impl From<Missing> for DecodeError {
    fn from(why: Missing) -> DecodeError {
        DecodeError::Missing(why)
    }
}

type Decoded<T> = Result<T, DecodeError>;
type Decoder = fn(&mut ValueReader, &Value) -> Decoded<Contents>;

/// The types of one namespace that we can decode.
struct Namespace {
    /// This ends with `::`, unless it is empty.
    prefix: &'static str,
    /// Each name with its decoder. A final `*` in a name stands for any rest.
    types: &'static [(&'static str, Decoder)],
}

impl Namespace {
    fn decoder_for(&self, ty: &Type) -> Option<Decoder> {
        let (_, decoder) = self
            .types
            .iter()
            .find(|(pattern, _)| has_name(ty, pattern))?;
        // The qualified name takes a pass over the type's unit, so it is asked for last.
        let is_ours = ty.qualified_name().strip_suffix(&ty.name) == Some(self.prefix);
        is_ours.then_some(*decoder)
    }
}

fn has_name(ty: &Type, pattern: &str) -> bool {
    match pattern.strip_suffix('*') {
        Some(start) => ty.name.starts_with(start),
        None => ty.name == pattern,
    }
}

impl ValueReader<'_> {
    /// `None` for a value whose type is not one that we know.
    pub(super) fn contents(&mut self, value: &Value) -> Result<Option<Contents>, Missing> {
        let ty = &value.ty;
        if rust::is_reference_or_box(ty) {
            return Ok(self.target(value).map(Contents::Pointee));
        }
        if !matches!(ty.kind, Kind::Record(_) | Kind::Incomplete) {
            return Ok(None);
        }

        let libraries = [
            gnu::NAMESPACES,
            llvm::NAMESPACES,
            rust::NAMESPACES,
            rust_collections::NAMESPACES,
            rust_sync::NAMESPACES,
        ];
        let mut namespaces = libraries.into_iter().flatten();
        let Some(decode) = namespaces.find_map(|namespace| namespace.decoder_for(ty)) else {
            return Ok(None);
        };

        match decode(self, value) {
            Ok(contents) => Ok(Some(contents)),
            Err(DecodeError::Missing(why)) => Err(why),
            Err(DecodeError::UnknownLayout) => {
                log::trace!(
                    "the layout of {} is unknown, so it is shown as a struct",
                    ty.name
                );
                Ok(None)
            }
        }
    }

    /// The nearest member, at any depth, that passes `is_wanted`.
    fn field_where(
        &mut self,
        value: &Value,
        is_wanted: impl Fn(&Member, &Type) -> bool,
    ) -> Decoded<Value> {
        self.find_member(value, |_| true, is_wanted)
            .ok_or(DecodeError::UnknownLayout)
    }

    fn field(&mut self, value: &Value, name: &str) -> Decoded<Value> {
        self.field_where(value, |member, _| member.is_named(name))
    }

    fn field_number(&mut self, value: &Value, name: &str) -> Decoded<u64> {
        let field = self.field(value, name)?;
        Ok(self.number(&field)? as u64)
    }

    /// What the pointer in a field leads to.
    fn field_target(&mut self, value: &Value, name: &str) -> Decoded<Value> {
        let field = self.field(value, name)?;
        self.target(&field).ok_or(DecodeError::UnknownLayout)
    }

    /// The text that the fields with these names point to and give the length of.
    fn text_fields(&mut self, value: &Value, pointer: &str, length: &str) -> Decoded<Contents> {
        let first = self.field_target(value, pointer)?;
        Ok(Contents::Text {
            width: first.ty.size.filter(|it| matches!(it, 2 | 4)).unwrap_or(1),
            start: first.storage,
            length: self.field_number(value, length)?,
        })
    }

    /// The first word of the member that has one of these names, which differ between releases.
    fn word_of(&mut self, value: &Value, names: &[&str]) -> Decoded<u64> {
        let field = self.field_among(value, names)?;
        self.word(&field, 0)
    }

    fn field_among(&mut self, value: &Value, names: &[&str]) -> Decoded<Value> {
        self.field_where(value, |member, _| {
            names.iter().any(|name| member.is_named(name))
        })
    }

    /// A type argument of the value's type.
    fn argument(&mut self, value: &Value, index: usize) -> Decoded<Rc<Type>> {
        let die = value
            .ty
            .type_argument(index)
            .ok_or(DecodeError::UnknownLayout)?;
        Ok(self.cache.types.get(Some(&die)))
    }

    /// The value's own members, or its bases.
    fn parts(&mut self, value: &Value, are_bases: bool) -> Vec<Value> {
        let members = value.ty.record().into_iter().flat_map(|it| &it.members);
        let members = members.filter(|member| member.is_base == are_bases);
        members.map(|member| self.member(value, member)).collect()
    }

    /// One of the words that a value consists of, whatever its members are.
    fn word(&mut self, value: &Value, index: u64) -> Decoded<u64> {
        const SIZE: u64 = WORD_SIZE as u64;
        Ok(self.bits(&value.storage.plus(SIZE * index), 0, 8 * SIZE)? as u64)
    }
}

fn size_of_type(ty: &Type) -> Decoded<u64> {
    ty.size.ok_or(DecodeError::UnknownLayout)
}

/// A container that contradicts itself has not been constructed yet, or is being changed.
fn require(is_consistent: bool) -> Decoded<()> {
    if is_consistent {
        Ok(())
    } else {
        Err(Missing::Unavailable.into())
    }
}
