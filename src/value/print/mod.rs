//! A value as one line of text, as a programmer of its language would write it.
//!
//! Every step writes something or goes one level deeper, so the limits on length and depth also
//! bound the work.

mod array;
mod collection;
mod number;
mod pointer;
mod record;
mod scalar;

use super::ValueReader;
use super::data::{Storage, Value};
use super::dynamic::Derived;
use super::error::Missing;
use super::library::{Collection, Contents};
use crate::symbol::Die;
use crate::symbol::types::{Kind, Type};
use crate::text;

/// How many wrappers around one value are seen through.
const MAX_WRAPPERS: usize = 16;

#[derive(Clone, Copy)]
pub struct Limits {
    /// Beyond this many bytes of output, what is still open is closed with `...`.
    length: usize,
    /// How deeply values may nest, and how many pointers in a row are followed.
    depth: usize,
    /// How many elements of one array are shown.
    elements: u64,
    /// How many bytes of one string or name are shown.
    text: usize,
}

impl Limits {
    pub const ARGUMENT: Limits = Limits {
        length: 400,
        depth: 5,
        ..Limits::LOCAL
    };
    pub const LOCAL: Limits = Limits {
        length: 2 << 10,
        depth: 8,
        elements: 200,
        text: 200,
    };
    pub const GLOBAL: Limits = Limits {
        length: 64 << 10,
        depth: 16,
        elements: 1000,
        text: 4096,
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    /// C and C++, as gdb writes them.
    C,
    Rust,
}

impl Syntax {
    /// The syntax of the unit that has this entry.
    pub fn of(die: &Die) -> Syntax {
        if die.is_rust() {
            Syntax::Rust
        } else {
            Syntax::C
        }
    }
}

struct Printer<'p, 'a> {
    reader: &'p mut ValueReader<'a>,
    out: String,
    limits: Limits,
    syntax: Syntax,
    /// What the pointers on the way to the present value led to. A repetition is a cycle.
    followed: Vec<Visited>,
}

/// A struct has the same address as its first member, so the type counts too.
#[derive(PartialEq)]
struct Visited {
    address: u64,
    ty: *const Type,
}

/// After an error, what was written for the value is replaced by the reason.
type Printed = Result<(), Missing>;

/// What an expression leads to.
pub enum Shown {
    Value(Value),
    /// A pointer has led to it, so it may be the base of a larger object.
    Object(Value),
    Contents(Contents),
    /// So many of the entries that are left of a collection.
    Some(Collection, u64),
}

impl ValueReader<'_> {
    pub(super) fn print(&mut self, shown: Shown, syntax: Syntax, limits: Limits) -> String {
        let mut printer = Printer {
            reader: self,
            out: String::new(),
            limits,
            syntax,
            followed: Vec::new(),
        };
        match shown {
            Shown::Value(value) => printer.value(&value, 0),
            Shown::Object(value) => printer.object(&value, 0),
            Shown::Contents(contents) => printer.or_why_not(|it| it.contents(contents, 0)),
            Shown::Some(collection, count) => printer.collection(collection, Some(count), 0),
        }
        text::printable(&printer.out).into_owned()
    }
}

impl Printer<'_, '_> {
    fn put(&mut self, text: impl AsRef<str>) {
        self.out.push_str(text.as_ref());
    }

    fn is_rust(&self) -> bool {
        self.syntax == Syntax::Rust
    }

    fn has_room(&self, depth: usize) -> bool {
        depth < self.limits.depth && self.out.len() < self.limits.length
    }

    /// Writes a value, or else why there is none.
    fn value(&mut self, value: &Value, depth: usize) {
        self.or_why_not(|it| it.by_contents(value.clone(), depth));
    }

    fn or_why_not(&mut self, print: impl FnOnce(&mut Self) -> Printed) {
        let start = self.out.len();
        if let Err(why) = print(self) {
            self.out.truncate(start);
            self.put(why.to_string());
        }
    }

    /// Writes what a pointer leads to, as the class that it really is.
    fn object(&mut self, value: &Value, depth: usize) {
        let derived = (!self.is_rust())
            .then(|| self.reader.derived(value))
            .flatten();
        let Some(Derived { name, whole }) = derived else {
            return self.value(value, depth);
        };

        let name = text::fit(&name, self.limits.text);
        match &whole {
            Some(_) => self.put(format!("({name}) ")),
            None => self.put(format!(
                "({name}, as {}) ",
                text::fit(&value.ty.name, self.limits.text)
            )),
        }
        self.value(whole.as_ref().unwrap_or(value), depth);
    }

    /// Writes a value of a standard library as what it holds, and any other as its type says.
    fn by_contents(&mut self, mut value: Value, depth: usize) -> Printed {
        if let Storage::Nowhere(why) = value.storage
            && !value.ty.is_zero_sized()
        {
            return Err(why);
        }

        for _ in 0..MAX_WRAPPERS {
            value = match self.reader.contents(&value)? {
                None => break,
                Some(Contents::Inner(inner)) => inner,
                Some(Contents::Noted(inner, note)) => {
                    if !note.is_empty() {
                        self.put(format!("<{note}> "));
                    }
                    inner
                }
                Some(contents) => return self.contents(contents, depth),
            };
        }
        self.by_type(&value, depth)
    }

    fn contents(&mut self, contents: Contents, depth: usize) -> Printed {
        match contents {
            Contents::Text {
                start,
                length,
                width,
            } => return self.text(&start, length, width),
            Contents::Elements(elements) => return self.elements(&elements, depth),
            Contents::Pointee(target) => return self.pointee(&target, " -> ", depth),
            Contents::Inner(inner) | Contents::Noted(inner, _) => self.value(&inner, depth),
            Contents::Collection(collection) => self.collection(collection, None, depth),
            Contents::Members(members) => self.members(&members, depth),
            Contents::Literal(word) => self.put(word),
        }
        Ok(())
    }

    fn by_type(&mut self, value: &Value, depth: usize) -> Printed {
        match &value.ty.kind {
            Kind::Opaque => Err(Missing::Unavailable),
            Kind::Incomplete => {
                self.put("<incomplete type>");
                Ok(())
            }
            Kind::Pointer {
                is_reference: true, ..
            } => self.reference(value, depth),
            Kind::Pointer { .. } => self.raw_pointer(value),
            Kind::Array { element, length } => self.array(value.with_type(element), length, depth),
            Kind::Record(_) => self.record_or_variant(value, depth),
            Kind::Complex => self.complex(value),
            _ => self.scalar(value),
        }
    }

    /// Something behind a wild pointer gets one remark, and not one for each of its parts.
    fn check_readable(&mut self, value: &Value) -> Printed {
        match value.storage {
            _ if value.ty.is_zero_sized() => Ok(()),
            Storage::Memory(address) => self.reader.memory.read(address, 1).map(drop),
            Storage::Bits { .. } => Ok(()),
            Storage::Nowhere(why) => Err(why),
        }
    }
}
