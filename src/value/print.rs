//! A value as one line of text, as a programmer of its language would write it.
//!
//! Every step writes something or goes one level deeper, so the limits on length and depth also
//! bound the work.

use super::data::{Place, Value, extend};
use super::library::Contents;
use super::types::{Kind, Length, Record, Type};
use super::{Missing, ValueReader, number};
use crate::text;
use std::rc::Rc;

/// From this many equal neighbours on, the first stands for all.
const REPEATS: u64 = 10;
/// How many equal neighbours are counted.
const MAX_REPEATS: u64 = 1 << 12;
const MAX_WRAPPERS: usize = 16;

#[derive(Clone, Copy)]
pub struct Limits {
    /// Beyond this many bytes of output, what is still open is closed with `...`.
    pub length: usize,
    pub depth: usize,
    pub elements: u64,
    pub text: usize,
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

struct Printer<'p, 'a> {
    inspector: &'p mut ValueReader<'a>,
    out: String,
    limits: Limits,
    is_rust: bool,
    /// What the pointers on the way here led to, by address and type.
    path: Vec<(u64, *const Type)>,
}

type Printed = Result<(), Missing>;

impl ValueReader<'_> {
    pub(super) fn print(&mut self, value: &Value, is_rust: bool, limits: Limits) -> String {
        let mut printer = Printer {
            inspector: self,
            out: String::new(),
            limits,
            is_rust,
            path: Vec::new(),
        };
        printer.value(value, 0);
        text::printable(&printer.out).into_owned()
    }
}

impl Printer<'_, '_> {
    fn put(&mut self, text: impl AsRef<str>) {
        self.out.push_str(text.as_ref());
    }

    fn value(&mut self, value: &Value, depth: usize) {
        let before = self.out.len();
        if let Err(why) = self.unwrapped(value.clone(), depth) {
            self.out.truncate(before);
            self.put(why.to_string());
        }
    }

    fn unwrapped(&mut self, mut value: Value, depth: usize) -> Printed {
        if let (Place::Nowhere(why), false) = (&value.place, value.of.size == Some(0)) {
            return Err(*why);
        }
        for _ in 0..MAX_WRAPPERS {
            match self.inspector.contents(&value).transpose()? {
                None => break,
                Some(Contents::Inner(inner)) => {
                    value = inner;
                    continue;
                }
                Some(Contents::Word(word)) => self.put(word),
                Some(Contents::Text(start, length)) => self.text(&start, length)?,
                Some(Contents::Elements(first, count, prefix)) => {
                    self.elements(&first, count, prefix, depth)?
                }
                Some(Contents::Pointee(target)) => self.follow(&target, "", " -> ", depth)?,
            }
            return Ok(());
        }
        self.plain(&value, depth)
    }

    fn plain(&mut self, value: &Value, depth: usize) -> Printed {
        match &value.of.kind {
            Kind::Incomplete => self.put("<incomplete type>"),
            Kind::Opaque => return Err(Missing::Unavailable),
            Kind::Pointer { is_reference, .. } => self.pointer(value, *is_reference, depth)?,
            Kind::Array { element, length } => self.array(value, element, length, depth)?,
            Kind::Record(record) => match self.inspector.variant(value).transpose()? {
                Some(variant) => {
                    // `Some` and `Ok` need no introduction.
                    let name = value.of.name.split('<').next().unwrap_or_default();
                    if !["Option", "Result"].contains(&name) {
                        self.put(format!("{name}::"));
                    }
                    self.record(
                        &variant,
                        variant.of.record().ok_or(Missing::Unavailable)?,
                        depth,
                    )?;
                }
                None => self.record(value, record, depth)?,
            },
            Kind::Complex => {
                let size = value.of.size.unwrap_or(0) / 2;
                let mut part = |place: Place| {
                    let bits = self.inspector.bits(&place, 0, size.saturating_mul(8))?;
                    number::float(bits, size, &value.of.name).ok_or(Missing::Unavailable)
                };
                let (real, imaginary) = (part(value.place.clone())?, part(value.place.plus(size))?);
                self.put(format!("{real} + {imaginary}i"));
            }
            _ => {
                let spelt = self.scalar(value)?;
                self.put(spelt);
            }
        }
        Ok(())
    }

    fn scalar(&mut self, value: &Value) -> Result<String, Missing> {
        let (of, size) = (&value.of, value.of.size.unwrap_or(0));
        if size == 0 && self.is_rust {
            return Ok(match &of.kind {
                Kind::Enumeration { names, .. } if names.len() == 1 => {
                    format!("{}::{}", of.name, names[0].1)
                }
                _ => "()".into(),
            });
        }
        let bits = self.inspector.number(value)?;
        let integer = number::integer(bits, of.is_signed());
        Ok(match &of.kind {
            Kind::Boolean if bits <= 1 => (bits == 1).to_string(),
            Kind::Float => number::float(bits, size, &of.name).ok_or(Missing::Unavailable)?,
            Kind::Character { .. } => match number::character(bits, size) {
                Some(character) if self.is_rust => character,
                Some(character) => format!("{integer} {character}"),
                None => integer,
            },
            Kind::Enumeration {
                is_scoped, names, ..
            } => {
                let scope = if *is_scoped || self.is_rust {
                    format!("{}::", of.name)
                } else {
                    String::new()
                };
                enumerator(bits, size * 8, names, &scope).unwrap_or(integer)
            }
            _ => integer,
        })
    }

    fn pointer(&mut self, pointer: &Value, is_reference: bool, depth: usize) -> Printed {
        if is_reference {
            let target = self.inspector.target(pointer).ok_or(Missing::Unavailable)?;
            return self.follow(&target, "@", ": ", depth);
        }
        let address = self.inspector.number(pointer)? as u64;
        self.address(address);
        if address != 0 && self.inspector.points_to_text(pointer) {
            let text = self.inspector.memory.string(address, self.limits.text);
            let spelt = text.map(|(bytes, is_whole)| {
                number::quoted(&bytes) + if is_whole { "" } else { "..." }
            });
            self.put(format!(
                " {}",
                spelt.unwrap_or(Missing::Unavailable.to_string())
            ));
        }
        Ok(())
    }

    fn address(&mut self, address: u64) {
        self.put(format!("{address:#x}"));
        if let Some(placed) = self.inspector.memory.space.module_at(address)
            && let Some(name) = self
                .inspector
                .symbols
                .pointee(&placed.module, placed.svma(address))
        {
            self.put(format!(" <{}>", text::fit(&name, self.limits.text)));
        }
    }

    /// An address, and what is there.
    fn follow(&mut self, target: &Value, before: &str, between: &str, depth: usize) -> Printed {
        let address = match target.place {
            Place::Memory(address) => address,
            Place::Nowhere(why) => return Err(why),
            Place::Bits(..) => return Err(Missing::Unavailable),
        };
        self.put(before);
        self.address(address);
        let step = (address, Rc::as_ptr(&target.of));
        if address == 0 || matches!(target.of.kind, Kind::Opaque) {
            return Ok(());
        }
        self.put(between);
        if self.path.contains(&step) {
            self.put("<cycle>");
        } else if self.path.len() >= self.limits.depth {
            self.put("...");
        } else {
            self.path.push(step);
            self.value(target, depth);
            self.path.pop();
        }
        Ok(())
    }

    fn text(&mut self, start: &Place, length: u64) -> Printed {
        let shown = length.min(self.limits.text as u64);
        let bytes = self.inspector.bytes(start, shown as usize)?;
        self.put(number::quoted(&bytes));
        if shown < length {
            self.put(format!("... ({length} bytes)"));
        }
        Ok(())
    }

    fn array(
        &mut self,
        array: &Value,
        element: &Rc<Type>,
        length: &Length,
        depth: usize,
    ) -> Printed {
        let count = match (length, &array.place) {
            (Length::Known(count), _) => *count,
            // As for a flexible array member, all that is known is where it starts.
            (_, &Place::Memory(address)) => {
                self.address(address);
                self.put(" {...}");
                return Ok(());
            }
            _ => return Err(Missing::Unavailable),
        };
        let shown = count.min(self.limits.text as u64) as usize;
        if let Some(Ok(bytes)) = element
            .is_byte_character()
            .then(|| self.inspector.bytes(&array.place, shown))
        {
            // An array of plain `char` is a string. The other kinds are data, in which a zero ends
            // nothing.
            let end = match element.name == "char" {
                true => bytes.iter().position(|&byte| byte == 0),
                false => (count == shown as u64).then(|| {
                    bytes
                        .iter()
                        .rposition(|&byte| byte != 0)
                        .map_or(0, |last| last + 1)
                }),
            };
            self.put(number::quoted(&bytes[..end.unwrap_or(shown)]));
            self.put(if end.is_none() && count > shown as u64 {
                "..."
            } else {
                ""
            });
            return Ok(());
        }
        self.elements(
            &Value {
                of: Rc::clone(element),
                place: array.place.clone(),
            },
            count,
            "",
            depth,
        )
    }

    fn elements(&mut self, first: &Value, count: u64, prefix: &str, depth: usize) -> Printed {
        if count > 0 {
            self.check_readable(first)?;
        }
        let (open, close) = if self.is_rust { ("[", "]") } else { ("{", "}") };
        self.put(format!("{prefix}{open}"));
        let (mut index, mut shown) = (0, 0);
        while index < count && shown < self.limits.elements && self.has_room(depth) {
            self.put(if index > 0 { ", " } else { "" });
            let element = first.nth(index);
            self.value(&element, depth + 1);
            let run = self.run_length(&element, count - index);
            if run >= REPEATS {
                self.put(format!(" <repeats {run} times>"));
            }
            (index, shown) = (index + if run >= REPEATS { run } else { 1 }, shown + 1);
        }
        if index < count {
            self.put(format!(
                "{}... ({})",
                if index > 0 { ", " } else { "" },
                text::count(count as usize, "element")
            ));
        }
        self.put(close);
        Ok(())
    }

    /// How many of the `left` elements from this one on have the same bytes.
    fn run_length(&mut self, element: &Value, left: u64) -> u64 {
        const LARGEST: u64 = 64;
        let Some(size) = element
            .of
            .size
            .filter(|&size| size <= LARGEST && left >= REPEATS)
        else {
            return 1;
        };
        let mut bytes_of = |index| {
            self.inspector
                .bytes(&element.nth(index).place, size as usize)
        };
        let first = bytes_of(0);
        1 + (1..left.min(MAX_REPEATS))
            .take_while(|&index| bytes_of(index) == first)
            .count() as u64
    }

    /// Something behind a wild pointer gets one remark, and not one for each of its parts.
    fn check_readable(&mut self, value: &Value) -> Printed {
        match value.place {
            _ if value.of.size == Some(0) => Ok(()),
            Place::Memory(address) => self.inspector.memory.read(address, 1).map(drop),
            Place::Nowhere(why) => Err(why),
            Place::Bits(..) => Ok(()),
        }
    }

    fn has_room(&self, depth: usize) -> bool {
        depth < self.limits.depth && self.out.len() < self.limits.length
    }

    fn record(&mut self, value: &Value, record: &Record, depth: usize) -> Printed {
        if !record.members.is_empty() {
            self.check_readable(value)?;
        }
        let is_tuple = self.is_rust
            && record
                .members
                .first()
                .is_some_and(|first| first.name.as_deref() == Some("__0"));
        let name = value
            .of
            .name
            .split('<')
            .next()
            .filter(|name| self.is_rust && !name.starts_with('('))
            .unwrap_or_default();
        let (open, assign, close) = match (self.is_rust, is_tuple) {
            (false, _) => ("{", " = ", "}"),
            (true, true) => ("(", "", ")"),
            (true, false) if record.members.is_empty() => {
                (if name.is_empty() { "()" } else { "" }, "", "")
            }
            (true, false) => (" {", ": ", "}"),
        };
        self.put(format!("{}{open}", text::fit(name, self.limits.text)));
        let mut separator = "";
        for member in &record.members {
            self.put(std::mem::replace(&mut separator, ", "));
            if !self.has_room(depth) {
                self.put("...");
                break;
            }
            let field = self.inspector.member(value, member);
            let label = if member.is_base {
                Some(format!("<{}>", field.of.name))
            } else {
                member.name.clone()
            };
            if let Some(label) = label.filter(|_| !is_tuple) {
                self.put(format!("{}{assign}", text::fit(&label, self.limits.text)));
            }
            self.value(&field, depth + 1);
        }
        self.put(close);
        Ok(())
    }
}

/// The enumerator with this value or, in an enum of flags, those that make it up.
fn enumerator(bits: u128, width: u64, names: &[(u128, String)], scope: &str) -> Option<String> {
    let values = || {
        names
            .iter()
            .map(|(value, name)| (extend(*value, width, false), name))
    };
    let bits = extend(bits, width, false);
    if let Some((_, name)) = values().find(|&(value, _)| value == bits) {
        return Some(format!("{scope}{name}"));
    }
    let (mut left, mut parts) = (bits, Vec::new());
    for (value, name) in values() {
        if value.count_ones() > 1 {
            return None;
        } else if left & value != 0 {
            left &= !value;
            parts.push(format!("{scope}{name}"));
        }
    }
    (left == 0 && !parts.is_empty()).then(|| format!("({})", parts.join(" | ")))
}

impl ValueReader<'_> {
    /// It does not read the target's type if that is a struct, whose definition may take a search
    /// of the module.
    fn points_to_text(&mut self, pointer: &Value) -> bool {
        let Kind::Pointer {
            target: Some(target),
            ..
        } = &pointer.of.kind
        else {
            return false;
        };
        super::types::is_base_type(target) && self.known.types.get(Some(target)).is_byte_character()
    }
}
