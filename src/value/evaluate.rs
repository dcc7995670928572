//! Following an expression of `--print` from its variable to its value.

use super::ValueReader;
use super::data::{Storage, Value};
use super::error::{Failure, Missing};
use super::expression::{Expression, Path, Step};
use super::library::Contents;
use super::print::{Limits, Syntax};
use crate::symbol::types::{Kind, Length, Member, Type};

/// How many pointers and wrappers one step sees through.
const MAX_LAYERS: usize = 16;

/// The outcome of a step on one value. `None` means that the step does not apply to its type.
type Attempt<T> = Result<Option<T>, Failure>;

impl ValueReader<'_> {
    /// The value of an expression as it is now.
    pub fn evaluate(&mut self, expression: &Expression) -> Result<String, Failure> {
        self.memory.start_over(None);

        let (value, syntax) = self.walk(&expression.path)?;
        if !value.ty.is_zero_sized() {
            self.check_address(&value)?;
        }
        Ok(self.print(&value, syntax, Limits::GLOBAL))
    }

    /// Where the value of an expression is now, and how many bytes it has.
    pub fn address_and_size(&mut self, expression: &Expression) -> Result<(u64, u64), Failure> {
        self.memory.start_over(None);
        let (value, _) = self.walk(&expression.path)?;
        self.check_address(&value)?;
        let why =
            "it has no bytes of its own in memory: it is a bit field, a constant or optimized out";
        let place = value.storage.address().ok().zip(value.ty.size);
        place.ok_or_else(|| Failure::Meaningless(why.into()))
    }

    fn check_address(&mut self, value: &Value) -> Result<(), Failure> {
        if let Storage::Memory(address) = value.storage
            && self.memory.read(address, 1).is_err()
        {
            let why = format!("the memory at {address:#x} cannot be read");
            return Err(Failure::Unreadable(why));
        }
        Ok(())
    }

    /// The value at the end of a path, and the syntax of the variable at its start.
    fn walk(&mut self, path: &Path) -> Result<(Value, Syntax), Failure> {
        let (mut value, syntax) = self.global(&path.name)?;

        for step in &path.steps {
            value = self.take_step(value, step)?;
            if matches!(value.ty.kind, Kind::Opaque) {
                let why = "it leads to `void` or to a function, which has no value";
                return Err(Failure::Meaningless(why.into()));
            }
        }
        Ok((value, syntax))
    }

    fn take_step(&mut self, value: Value, step: &Step) -> Result<Value, Failure> {
        match step {
            Step::Member(name) => self.member_named(value, name),
            Step::Index(index) => self.element(value, *index),
            Step::IndexBy(path) => {
                let (index, _) = self.walk(path)?;
                let complaint = "the index is not an integer";
                let index = self.through_layers(index, complaint, Self::try_integer)?;
                self.element(value, index as i64)
            }
            Step::Dereference => {
                self.through_layers(value, "`*` needs a pointer", Self::try_dereference)
            }
        }
    }

    /// Tries a step on a value, and then on what that wraps or points to. `complaint` says what is
    /// wrong if the step applies to none of them.
    fn through_layers<T>(
        &mut self,
        mut value: Value,
        complaint: &str,
        attempt: impl Fn(&mut Self, &Value) -> Attempt<T>,
    ) -> Result<T, Failure> {
        let mut passed_enum = false;

        for _ in 0..MAX_LAYERS {
            if let Some(found) = attempt(self, &value)? {
                return Ok(found);
            }

            let contents = self.contents(&value)?;
            let variant = self.variant(&value)?;
            if let Some(Contents::Inner(inner) | Contents::Pointee(inner)) = contents {
                value = inner;
            } else if let Some(variant) = variant {
                passed_enum = true;
                value = variant;
            } else if value.ty.is_pointer() {
                self.check_address(&value)?;
                value = self.target(&value).ok_or(Missing::Unavailable)?;
            } else {
                break;
            }
        }

        let why = explain(complaint, &value.ty);
        // An enum may hold another variant next time, so the expression itself may be right.
        if passed_enum {
            Err(Failure::Unreadable(why))
        } else {
            Err(Failure::Meaningless(why))
        }
    }

    fn try_integer(&mut self, value: &Value) -> Attempt<u128> {
        match value.ty.kind {
            Kind::Integer { .. } | Kind::Character { .. } | Kind::Enumeration(_) => {
                Ok(Some(self.number(value)?))
            }
            _ => Ok(None),
        }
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

    fn member_named(&mut self, value: Value, name: &str) -> Result<Value, Failure> {
        // rustc calls the members of a tuple `__0`, `__1` and so on.
        let stored_name = if name.starts_with(|c: char| c.is_ascii_digit()) {
            format!("__{name}")
        } else {
            name.to_owned()
        };

        let complaint = format!("there is no member `{name}`");
        self.through_layers(value, &complaint, |reader, value| {
            Ok(reader.own_member(value, &stored_name))
        })
    }

    /// A member of the value itself, of a base class, or of an anonymous struct or union in it.
    fn own_member(&mut self, value: &Value, name: &str) -> Option<Value> {
        // What a smart pointer holds comes before its own workings.
        if let Ok(Some(Contents::Pointee(_) | Contents::Inner(_))) = self.contents(value) {
            return None;
        }

        let is_transparent = |member: &Member| member.is_base || member.name.is_none();
        self.find_member(value, is_transparent, |member, _| member.is_named(name))
    }

    fn element(&mut self, value: Value, index: i64) -> Result<Value, Failure> {
        let complaint = "`[]` needs an array, a vector or a pointer";
        let first = self.through_layers(value, complaint, |reader, value| {
            reader.try_first_element(value, index)
        })?;
        Ok(first.nth(index as u64))
    }

    /// The first element of what can be indexed. Where the length is known, `index` is checked
    /// against it.
    fn try_first_element(&mut self, value: &Value, index: i64) -> Attempt<Value> {
        match self.contents(value)? {
            Some(Contents::Elements(elements)) => {
                check_index(index, elements.count)?;
                Ok(Some(elements.first))
            }
            Some(Contents::Pointee(first)) if is_cpp_pointer_to_array(&value.ty) => Ok(Some(first)),
            Some(_) => Ok(None),
            None => {
                // A length of 0 or 1 at the end of a struct is an old way to write a flexible
                // array.
                if let Kind::Array { length, .. } = &value.ty.kind
                    && let &Length::Known(count @ 2..) = length
                {
                    check_index(index, count)?;
                }
                self.try_dereference(value)
            }
        }
    }
}

/// Whether a smart pointer is one such as `unique_ptr<int[]>`.
fn is_cpp_pointer_to_array(pointer: &Type) -> bool {
    pointer.name.contains("[]") && !pointer.name.contains("Box<")
}

fn check_index(index: i64, count: u64) -> Result<(), Failure> {
    if index < 0 || index as u64 >= count {
        let why = format!("index {index} is out of bounds: the length is {count}");
        return Err(Failure::Unreadable(why));
    }
    Ok(())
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
