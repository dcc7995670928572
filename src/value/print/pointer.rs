//! Printing pointers and references, and what they lead to.

use super::{Printed, Printer, Visited, number};
use crate::symbol::types::{Kind, Type, is_base_type};
use crate::text;
use crate::value::data::Value;
use crate::value::error::Missing;
use std::rc::Rc;

impl Printer<'_, '_> {
    /// A reference of C++: `@0x7ffc1000: 42`.
    pub(super) fn reference(&mut self, reference: &Value, depth: usize) -> Printed {
        let target = self.reader.target(reference).ok_or(Missing::Unavailable)?;
        self.put("@");
        self.pointee(&target, ": ", depth)
    }

    /// A raw pointer may lead anywhere, so it is followed only to a string.
    pub(super) fn raw_pointer(&mut self, pointer: &Value) -> Printed {
        let address = self.reader.number(pointer)? as u64;
        self.address(address);
        let Some(character) = self.character_behind(pointer).filter(|_| address != 0) else {
            return Ok(());
        };

        self.put(" ");
        if character.is_wide_character() {
            self.or_why_not(|it| it.wide_text(&Value::at(&character, address), u64::MAX));
            return Ok(());
        }
        match self.reader.memory.string(address, self.limits.text) {
            Some(text) => {
                self.put(number::quoted(&text.bytes));
                if !text.is_whole {
                    self.put("...");
                }
            }
            None => self.put(Missing::Unavailable.to_string()),
        }
        Ok(())
    }

    /// The target's type is not read if it is a struct, whose definition may take a search of the
    /// module.
    fn character_behind(&mut self, pointer: &Value) -> Option<Rc<Type>> {
        let Kind::Pointer { target, .. } = &pointer.ty.kind else {
            return None;
        };
        let target = target.as_ref().filter(|it| is_base_type(it))?;
        let ty = self.reader.cache.types.get(Some(target));
        (ty.is_byte_character() || (ty.is_wide_character() && !self.is_rust())).then_some(ty)
    }

    /// An address, with the function or global variable that it lies in: `0x4010 <server+0x10>`.
    pub(super) fn address(&mut self, address: u64) {
        self.put(format!("{address:#x}"));

        let reader = &mut *self.reader;
        if let Some(placed) = reader.memory.space.module_at(address)
            && let Some(name) = reader.symbols.pointee(&placed.module, placed.svma(address))
        {
            self.put(format!(" <{}>", text::fit(&name, self.limits.text)));
        }
    }

    /// The address of a value, then `separator`, and then the value.
    pub(super) fn pointee(&mut self, target: &Value, separator: &str, depth: usize) -> Printed {
        let address = target.storage.address()?;
        self.address(address);
        if address == 0 || matches!(target.ty.kind, Kind::Opaque) {
            return Ok(());
        }
        self.put(separator);

        let visited = Visited {
            address,
            ty: Rc::as_ptr(&target.ty),
        };
        if self.followed.contains(&visited) {
            self.put("<cycle>");
        } else if self.followed.len() >= self.limits.depth {
            self.put("...");
        } else {
            self.followed.push(visited);
            self.object(target, depth);
            self.followed.pop();
        }
        Ok(())
    }
}
