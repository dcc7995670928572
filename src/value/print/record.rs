//! Printing structs, classes, unions, tuples and Rust's enums.

use super::{Printed, Printer};
use crate::symbol::types::{Member, Record};
use crate::text;
use crate::value::data::Value;
use crate::value::error::Missing;

/// The signs around and between the members of a record.
struct Punctuation {
    open: &'static str,
    /// What follows a member's name. Without it, the names are left out.
    assign: Option<&'static str>,
    close: &'static str,
}

const C_STRUCT: Punctuation = Punctuation {
    open: "{",
    assign: Some(" = "),
    close: "}",
};
const RUST_STRUCT: Punctuation = Punctuation {
    open: " {",
    assign: Some(": "),
    close: "}",
};
const RUST_TUPLE: Punctuation = Punctuation {
    open: "(",
    assign: None,
    close: ")",
};
/// A struct or a variant that is written as its name alone, such as `None`.
const RUST_UNIT: Punctuation = Punctuation {
    open: "",
    assign: None,
    close: "",
};

impl Printer<'_, '_> {
    pub(super) fn record_or_variant(&mut self, value: &Value, depth: usize) -> Printed {
        let Some(variant) = self.reader.variant(value)? else {
            return self.record(value, depth);
        };

        // `Some` and `Ok` need no introduction.
        let name = value.ty.bare_name();
        if !["Option", "Result"].contains(&name) {
            self.put(format!("{name}::"));
        }
        self.record(&variant, depth)
    }

    fn record(&mut self, value: &Value, depth: usize) -> Printed {
        let record = value.ty.record().ok_or(Missing::Unavailable)?;
        if !record.members.is_empty() {
            self.check_readable(value)?;
        }

        // Rust writes the type's name, unless it is a tuple, whose name is a list of types.
        let name = match value.ty.bare_name() {
            name if self.is_rust() && !name.starts_with('(') => name,
            _ => "",
        };
        let punctuation = self.punctuation(record, name);
        self.put(text::fit(name, self.limits.text));
        self.put(punctuation.open);

        for (index, member) in record.members.iter().enumerate() {
            if index > 0 {
                self.put(", ");
            }
            if !self.has_room(depth) {
                self.put("...");
                break;
            }
            self.member(value, member, &punctuation, depth);
        }

        self.put(punctuation.close);
        Ok(())
    }

    fn punctuation(&self, record: &Record, name: &str) -> Punctuation {
        match record.members.first() {
            _ if !self.is_rust() => C_STRUCT,
            // rustc calls the members of a tuple `__0`, `__1` and so on.
            Some(first) if first.is_named("__0") => RUST_TUPLE,
            Some(_) => RUST_STRUCT,
            None if name.is_empty() => RUST_TUPLE,
            None => RUST_UNIT,
        }
    }

    fn member(&mut self, parent: &Value, member: &Member, punctuation: &Punctuation, depth: usize) {
        let value = self.reader.member(parent, member);
        let label = if member.is_base {
            Some(format!("<{}>", value.ty.name))
        } else {
            member.name.clone()
        };

        if let Some(label) = label
            && let Some(assign) = punctuation.assign
        {
            self.put(text::fit(&label, self.limits.text));
            self.put(assign);
        }
        self.value(&value, depth + 1);
    }
}
