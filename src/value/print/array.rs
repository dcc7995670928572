//! Printing arrays, slices, vectors and strings.

use super::{Printed, Printer, Syntax, number};
use crate::symbol::types::{Length, Type};
use crate::text;
use crate::value::data::{Storage, Value};
use crate::value::error::Missing;
use crate::value::key;
use crate::value::library::Elements;

/// From this many equal neighbours on, the first stands for all.
const MIN_REPEATS: u64 = 10;
/// How many equal neighbours are counted.
const MAX_REPEATS: u64 = 1 << 12;
/// Elements that are larger than this many bytes are not compared.
const MAX_COMPARED_SIZE: u64 = 64;

impl Printer<'_, '_> {
    /// A string whose length is known, in characters of `width` bytes.
    pub(super) fn text(&mut self, start: &Storage, length: u64, width: u64) -> Printed {
        let shown = length.min(self.limits.text as u64);
        let bytes = self.reader.bytes(start, (shown * width) as usize)?;

        self.put(number::quoted(&key::as_utf8(bytes, width)));
        if shown < length {
            let unit = if width == 1 { "bytes" } else { "characters" };
            self.put(format!("... ({length} {unit})"));
        }
        Ok(())
    }

    /// A string of wide characters that a zero ends, or else `most` of them.
    pub(super) fn wide_text(&mut self, first: &Value, most: u64) -> Printed {
        let width = first.ty.size.unwrap_or(1);
        let mut length = 0;
        while length < most && self.reader.number(&first.nth(length))? != 0 {
            if length == self.limits.text as u64 {
                self.text(&first.storage, length, width)?;
                self.put("...");
                return Ok(());
            }
            length += 1;
        }
        self.text(&first.storage, length, width)
    }

    /// The array that starts with the element `first`.
    pub(super) fn array(&mut self, first: Value, length: &Length, depth: usize) -> Printed {
        let &Length::Known(count) = length else {
            // As for a flexible array member, all that is known is where the array starts.
            let Storage::Memory(address) = first.storage else {
                return Err(Missing::Unavailable);
            };
            self.address(address);
            self.put(" {...}");
            return Ok(());
        };

        if first.ty.is_wide_character() && !self.is_rust() {
            return self.wide_text(&first, count);
        }
        let shown = count.min(self.limits.text as u64) as usize;
        if first.ty.is_byte_character()
            && let Ok(bytes) = self.reader.bytes(&first.storage, shown)
        {
            self.characters(&bytes, count, &first.ty);
            return Ok(());
        }
        self.elements(&Elements::new(first, count), depth)
    }

    /// `bytes` is the start of an array of `count` characters.
    ///
    /// An array of plain `char` is a string, which a zero ends. The other kinds are data, of which
    /// only the zeros at the very end are left out.
    fn characters(&mut self, bytes: &[u8], count: u64, element: &Type) {
        let is_string = element.name == "char";
        let is_cut = (bytes.len() as u64) < count;

        if is_string && let Some(end) = bytes.iter().position(|&byte| byte == 0) {
            self.put(number::quoted(&bytes[..end]));
        } else if is_cut {
            self.put(number::quoted(bytes));
            self.put("...");
        } else {
            let last = bytes.iter().rposition(|&byte| byte != 0);
            self.put(number::quoted(&bytes[..last.map_or(0, |last| last + 1)]));
        }
    }

    pub(super) fn elements(&mut self, elements: &Elements, depth: usize) -> Printed {
        let count = elements.count;
        if count > 0 {
            self.check_readable(&elements.first)?;
        }

        let (open, close) = match self.syntax {
            Syntax::C => ("{", "}"),
            Syntax::Rust => ("[", "]"),
        };
        self.put(elements.prefix);
        self.put(open);

        let mut index = 0;
        let mut shown = 0;
        while index < count && shown < self.limits.elements && self.has_room(depth) {
            if index > 0 {
                self.put(", ");
            }
            index += self.element(&elements.first.nth(index), count - index, depth);
            shown += 1;
        }

        if index < count {
            if index > 0 {
                self.put(", ");
            }
            self.put(format!("... ({})", text::count(count as usize, "element")));
        }
        self.put(close);
        Ok(())
    }

    /// Writes the first of `left` elements, and returns how many of them it stands for.
    fn element(&mut self, element: &Value, left: u64, depth: usize) -> u64 {
        self.value(element, depth + 1);

        let run = self.run_length(element, left);
        if run < MIN_REPEATS {
            return 1;
        }
        self.put(format!(" <repeats {run} times>"));
        run
    }

    /// How many of the `left` elements from this one on have the same bytes.
    fn run_length(&mut self, element: &Value, left: u64) -> u64 {
        let size = match element.ty.size {
            Some(size) if size <= MAX_COMPARED_SIZE && left >= MIN_REPEATS => size as usize,
            _ => return 1,
        };
        let mut bytes_of = |index| self.reader.bytes(&element.nth(index).storage, size);

        let first = bytes_of(0);
        let repeats = (1..left.min(MAX_REPEATS)).take_while(|&index| bytes_of(index) == first);
        1 + repeats.count() as u64
    }
}
