//! The steps of an expression: members, elements, ranges, lengths and pointers.

use super::ValueReader;
use super::data::{Storage, Value};
use super::error::{Failure, Missing};
use super::key::Key;
use super::library::{Contents, Sort};
use super::print::Shown;
use crate::symbol::types::{Kind, Length, Member, Type};
use std::rc::Rc;

/// How many pointers and wrappers one step sees through.
const MAX_LAYERS: usize = 16;

/// The outcome of a step on one value. `None` means that the step does not apply to its type.
type Attempt<T> = Result<Option<T>, Failure>;

impl ValueReader<'_> {
    pub(super) fn check_address(&mut self, value: &Value) -> Result<(), Failure> {
        if let Storage::Memory(address) = value.storage
            && self.memory.read(address, 1).is_err()
        {
            let why = format!("the memory at {address:#x} cannot be read");
            return Err(Failure::Unreadable(why));
        }
        Ok(())
    }

    /// Tries a step on a value, and then on what that wraps or points to. `complaint` says what is
    /// wrong if the step applies to none of them.
    fn through_layers<T>(
        &mut self,
        mut value: Value,
        complaint: &str,
        attempt: impl Fn(&mut Self, &Value) -> Attempt<T>,
    ) -> Result<T, Failure> {
        let mut may_change = false;

        for _ in 0..MAX_LAYERS {
            if let Some(found) = attempt(self, &value)? {
                return Ok(found);
            }

            let contents = self.contents(&value)?;
            may_change |= matches!(contents, Some(Contents::Literal(_)));
            if let Some(
                Contents::Inner(inner) | Contents::Pointee(inner) | Contents::Noted(inner, _),
            ) = contents
            {
                value = inner;
            } else if let Some(variant) = self.variant(&value)? {
                may_change = true;
                value = variant;
            } else if value.ty.is_pointer() {
                self.check_address(&value)?;
                value = self.target(&value).ok_or(Missing::Unavailable)?;
            } else if let Some(inner) = self.newtype_of(&value)? {
                value = inner;
            } else if let Some(whole) = self.derived(&value).and_then(|it| it.whole) {
                may_change = true;
                value = whole;
            } else {
                break;
            }
        }

        let why = explain(complaint, &value.ty);
        // An enum may hold another variant next time, so the expression itself may be right.
        if may_change {
            Err(Failure::Unreadable(why))
        } else {
            Err(Failure::Meaningless(why))
        }
    }

    /// A value as an index or a key.
    pub(super) fn key(&mut self, value: Value) -> Result<Key, Failure> {
        self.through_layers(
            value,
            "the index is not an integer or a string",
            |reader, value| Ok(reader.key_of(value)?.map(|(key, _)| key)),
        )
    }

    /// The address that a cast makes of a pointer, a smart pointer or a number.
    pub(super) fn address_in(&mut self, value: Value) -> Result<u64, Failure> {
        self.through_layers(
            value,
            "a cast needs a pointer or a number",
            |reader, value| {
                Ok(match (reader.contents(value)?, &value.ty.kind) {
                    (Some(Contents::Pointee(target)), _) => Some(target.storage.address()?),
                    (_, Kind::Array { .. }) => Some(value.storage.address()?),
                    (_, Kind::Pointer { .. } | Kind::Integer { .. }) => {
                        Some(reader.number(value)? as u64)
                    }
                    _ => None,
                })
            },
        )
    }

    pub(super) fn dereference(&mut self, value: Value) -> Result<Value, Failure> {
        self.through_layers(value, "`*` needs a pointer", Self::try_dereference)
    }

    fn try_dereference(&mut self, value: &Value) -> Attempt<Value> {
        if let Some(Contents::Pointee(target)) = self.contents(value)? {
            return Ok(Some(target));
        }

        match &value.ty.kind {
            Kind::Pointer { is_reference, .. } if !is_reference => {
                self.check_address(value)?;
                Ok(self.target(value))
            }
            Kind::Array { element, .. } => Ok(Some(value.with_type(element))),
            _ => Ok(None),
        }
    }

    pub(super) fn member_named(&mut self, value: Value, name: &str) -> Result<Value, Failure> {
        // rustc calls the members of a tuple `__0`, `__1` and so on.
        let position: Option<usize> = name.parse().ok();
        let stored_name = position.map_or(name.to_owned(), |_| format!("__{name}"));
        let own_member = |reader: &mut Self, value: &Value| {
            let is_transparent = |member: &Member| member.is_base || member.name.is_none();
            reader.find_member(value, is_transparent, |member, _| {
                member.is_named(&stored_name)
            })
        };

        // What a smart pointer holds comes before its own workings.
        let complaint = format!("there is no member `{name}`");
        let held = self.through_layers(value.clone(), &complaint, |reader, value| {
            Ok(match (reader.contents(value), position) {
                (Ok(Some(Contents::Pointee(_) | Contents::Inner(_))), _) => None,
                (Ok(Some(Contents::Members(all))), Some(index)) => {
                    all.into_iter().nth(index).map(|it| it.1)
                }
                _ => own_member(reader, value),
            })
        });
        held.or_else(|failure| {
            let own = self.through_layers(value, "", |reader, value| Ok(own_member(reader, value)));
            own.or(Err(failure))
        })
    }

    pub(super) fn element(&mut self, value: Value, key: &Key) -> Result<Value, Failure> {
        let complaint = "`[]` needs an array, a container or a pointer";
        self.through_layers(value, complaint, |reader, value| {
            reader.try_element(value, key)
        })
    }

    /// Where the length is known, a position is checked against it.
    fn try_element(&mut self, value: &Value, key: &Key) -> Attempt<Value> {
        let contents = match self.contents(value)? {
            Some(Contents::Collection(all)) if all.sort != Sort::Sequence => {
                return self.look_up(all, key).map(Some);
            }
            contents => contents,
        };
        let &Key::Number(index) = key else {
            return Ok(None);
        };

        match contents {
            Some(Contents::Collection(mut all)) => {
                check_index(index, all.count.unwrap_or(u64::MAX))?;
                let passed = self.skip(&mut all, index as u64)?;
                let entry = self
                    .next_entry(&mut all)?
                    .ok_or_else(|| out_of_bounds(index, passed))?;
                Ok(Some(entry.value))
            }
            Some(Contents::Members(mut all)) => {
                check_index(index, all.len() as u64)?;
                Ok(Some(all.swap_remove(index as usize).1))
            }
            contents => {
                let Some((first, count)) = self.side_by_side(value, contents)? else {
                    return Ok(None);
                };
                count.map_or(Ok(()), |count| check_index(index, count))?;
                Ok(Some(first.nth(index as u64)))
            }
        }
    }

    /// The first of the elements that an array, a vector or a pointer stands for, and their number.
    fn side_by_side(
        &mut self,
        value: &Value,
        contents: Option<Contents>,
    ) -> Attempt<(Value, Option<u64>)> {
        Ok(match contents {
            Some(Contents::Elements(elements)) => Some((elements.first, Some(elements.count))),
            Some(Contents::Pointee(first)) if is_cpp_pointer_to_array(&value.ty) => {
                Some((first, None))
            }
            Some(_) => None,
            None => {
                // A length of 0 or 1 at the end of a struct is an old way to write a flexible array.
                let count = match value.ty.kind {
                    Kind::Array {
                        length: Length::Known(count @ 2..),
                        ..
                    } => Some(count),
                    _ => None,
                };
                self.try_dereference(value)?.map(|first| (first, count))
            }
        })
    }

    /// A range that goes beyond the length ends there.
    pub(super) fn range(
        &mut self,
        value: Value,
        start: u64,
        end: Option<u64>,
    ) -> Result<Shown, Failure> {
        let length_within = |count: Option<u64>| {
            let end = end.into_iter().chain(count).min();
            let end = end.ok_or(Failure::Meaningless("the range needs an end".into()))?;
            let why = || format!("the range starts at {start}, after its end at {end}");
            end.checked_sub(start)
                .ok_or_else(|| Failure::Unreadable(why()))
        };

        let complaint = "a range needs an array, a container, a string or a pointer";
        self.through_layers(value, complaint, |reader, value| {
            Ok(Some(match reader.contents(value)? {
                Some(Contents::Text {
                    start: text,
                    length,
                    width,
                }) => Shown::Contents(Contents::Text {
                    length: length_within(Some(length))?,
                    start: text.plus(start.wrapping_mul(width)),
                    width,
                }),
                Some(Contents::Collection(mut all)) => {
                    // A list that keeps no count is walked once more for it.
                    let count = match (all.count, end) {
                        (None, None) => Some(reader.length(value.clone())?),
                        (count, _) => count,
                    };
                    let length = length_within(count)?;
                    reader.skip(&mut all, start)?;
                    Shown::Some(all, length)
                }
                contents => {
                    let Some((first, count)) = reader.side_by_side(value, contents)? else {
                        return Ok(None);
                    };
                    let ty =
                        Type::array(Rc::clone(&first.ty), Length::Known(length_within(count)?));
                    Shown::Value(first.nth(start).with_type(&ty))
                }
            }))
        })
    }

    pub(super) fn length(&mut self, value: Value) -> Result<u64, Failure> {
        let complaint = "a length needs an array, a container or a string";
        self.through_layers(value, complaint, |reader, value| {
            Ok(match (reader.contents(value)?, &value.ty.kind) {
                (Some(Contents::Text { length, .. }), _) => Some(length),
                (Some(Contents::Elements(elements)), _) => Some(elements.count),
                (Some(Contents::Collection(mut all)), _) => match all.count {
                    Some(count) => Some(count),
                    None => Some(reader.skip(&mut all, u64::MAX)?),
                },
                (
                    None,
                    Kind::Array {
                        length: Length::Known(count),
                        ..
                    },
                ) => Some(*count),
                _ => None,
            })
        })
    }
}

/// Whether a smart pointer is one such as `unique_ptr<int[]>`.
fn is_cpp_pointer_to_array(pointer: &Type) -> bool {
    pointer.name.contains("[]") && !pointer.name.contains("Box<")
}

fn check_index(index: i128, count: u64) -> Result<(), Failure> {
    let is_within = (0..count.into()).contains(&index);
    is_within
        .then_some(())
        .ok_or_else(|| out_of_bounds(index, count))
}

fn out_of_bounds(index: i128, count: u64) -> Failure {
    Failure::Unreadable(format!(
        "index {index} is out of bounds: the length is {count}"
    ))
}

/// Why a step does not apply to a value of this type.
fn explain(complaint: &str, ty: &Type) -> String {
    let name = &ty.name;
    if matches!(ty.kind, Kind::Incomplete) {
        format!("the debug information does not define the type {name}")
    } else if name.is_empty() {
        complaint.to_owned()
    } else {
        format!("{complaint}: the type is {name}")
    }
}
