//! Following an expression from its variable to its value.

use super::data::{Place, Value};
use super::expression::{Expression, Path, Step};
use super::library::Contents;
use super::print::Limits;
use super::types::{Kind, Length, Member};
use super::{Missing, ValueReader};
use std::rc::Rc;

/// How many pointers and wrappers one step sees through.
const MAX_LAYERS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The expression does not fit the program.
    #[error("{0}")]
    Meaningless(String),
    /// It leads nowhere at this moment, as through a null pointer.
    #[error("{0}")]
    Unreadable(String),
}

impl From<Missing> for Failure {
    fn from(why: Missing) -> Failure {
        Failure::Unreadable(format!("a value on the way is {why}"))
    }
}

impl ValueReader<'_> {
    /// The value of an expression as it is now.
    pub fn evaluate(&mut self, expression: &Expression) -> Result<String, Failure> {
        self.memory.start_over(None);
        let (value, is_rust) = self.walk(&expression.path)?;
        if value.of.size != Some(0) {
            self.check_address(&value)?;
        }
        Ok(self.print(&value, is_rust, Limits::GLOBAL))
    }

    fn check_address(&mut self, value: &Value) -> Result<(), Failure> {
        match value.place {
            Place::Memory(address) if self.memory.read(address, 1).is_err() => Err(
                Failure::Unreadable(format!("the memory at {address:#x} cannot be read")),
            ),
            _ => Ok(()),
        }
    }

    /// The value, and whether it is Rust's.
    fn walk(&mut self, path: &Path) -> Result<(Value, bool), Failure> {
        let (mut value, is_rust) = self.global(&path.name)?;
        for step in &path.steps {
            value = match step {
                Step::Member(name) => self.member_named(value, name)?,
                Step::Index(index) => self.element(value, *index)?,
                Step::IndexBy(path) => {
                    let (index, _) = self.walk(path)?;
                    let index =
                        self.through(index, "the index is not an integer", |it, index| {
                            let is_integer = matches!(
                                index.of.kind,
                                Kind::Integer { .. }
                                    | Kind::Character { .. }
                                    | Kind::Enumeration { .. }
                            );
                            Ok(is_integer.then(|| it.number(index)).transpose()?)
                        })?;
                    self.element(value, index as i64)?
                }
                Step::Dereference => {
                    self.through(value, "`*` needs a pointer", |it, value| it.pointee(value))?
                }
            };
            if matches!(value.of.kind, Kind::Opaque) {
                return Err(Failure::Meaningless(
                    "it leads to `void` or to a function, which has no value".into(),
                ));
            }
        }
        Ok((value, is_rust))
    }

    fn pointee(&mut self, value: &Value) -> Result<Option<Value>, Failure> {
        match (self.contents(value).transpose()?, &value.of.kind) {
            (Some(Contents::Pointee(target)), _) => Ok(Some(target)),
            (
                _,
                Kind::Pointer {
                    is_reference: false,
                    ..
                },
            ) => self.check_address(value).map(|()| self.target(value)),
            (_, Kind::Array { element, .. }) => Ok(Some(Value {
                of: Rc::clone(element),
                place: value.place.clone(),
            })),
            _ => Ok(None),
        }
    }

    /// Tries `step` on a value, and then on what it wraps or points to.
    fn through<T>(
        &mut self,
        mut value: Value,
        otherwise: &str,
        step: impl Fn(&mut Self, &Value) -> Result<Option<T>, Failure>,
    ) -> Result<T, Failure> {
        let mut is_changeable = false;
        for _ in 0..MAX_LAYERS {
            if let Some(found) = step(self, &value)? {
                return Ok(found);
            }
            value = match (
                self.contents(&value).transpose()?,
                self.variant(&value).transpose()?,
            ) {
                (Some(Contents::Inner(inner) | Contents::Pointee(inner)), _) => inner,
                (_, Some(variant)) => {
                    is_changeable = true;
                    variant
                }
                _ if matches!(value.of.kind, Kind::Pointer { .. }) => {
                    self.check_address(&value)?;
                    self.target(&value).ok_or(Missing::Unavailable)?
                }
                _ => break,
            };
        }
        let why = match (&value.of.kind, value.of.name.as_str()) {
            (Kind::Incomplete, name) => {
                format!("the debug information does not define the type {name}")
            }
            (_, "") => otherwise.to_owned(),
            (_, name) => format!("{otherwise}: the type is {name}"),
        };
        // An enum may hold another variant next time.
        Err(if is_changeable {
            Failure::Unreadable(why)
        } else {
            Failure::Meaningless(why)
        })
    }

    fn member_named(&mut self, value: Value, name: &str) -> Result<Value, Failure> {
        let in_tuple = format!("__{name}");
        let stored = if name.starts_with(|c: char| c.is_ascii_digit()) {
            &in_tuple
        } else {
            name
        };
        self.through(
            value,
            &format!("there is no member `{name}`"),
            |it, value| {
                // What a smart pointer holds comes before its own workings.
                if matches!(
                    it.contents(value),
                    Some(Ok(Contents::Pointee(_) | Contents::Inner(_)))
                ) {
                    return Ok(None);
                }
                let is_entered = |member: &Member| member.is_base || member.name.is_none();
                Ok(it.search(value, is_entered, |member, _| {
                    member.name.as_deref() == Some(stored)
                }))
            },
        )
    }

    fn element(&mut self, value: Value, index: i64) -> Result<Value, Failure> {
        self.through(
            value,
            "`[]` needs an array, a vector or a pointer",
            |it, value| {
                let (first, count) = match (it.contents(value).transpose()?, &value.of.kind) {
                    (Some(Contents::Elements(first, count, _)), _) => (Some(first), Some(count)),
                    (Some(Contents::Pointee(first)), _)
                        if value.of.name.contains("[]") && !value.of.name.contains("Box<") =>
                    {
                        (Some(first), None)
                    }
                    (Some(_), _) => (None, None),
                    // A length of 0 or 1 at the end of a struct is an old way to write a flexible
                    // array.
                    (
                        _,
                        Kind::Array {
                            length: Length::Known(count @ 2..),
                            ..
                        },
                    ) => (it.pointee(value)?, Some(*count)),
                    _ => (it.pointee(value)?, None),
                };
                match count.filter(|&count| index < 0 || index as u64 >= count) {
                    Some(count) => Err(Failure::Unreadable(format!(
                        "index {index} is out of bounds: the length is {count}"
                    ))),
                    None => Ok(first.map(|first| first.nth(index as u64))),
                }
            },
        )
    }
}
