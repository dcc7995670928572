//! From a vtable to the name of its C++ class.

use super::{Symbolizer, name};
use crate::arch::WORD_SIZE as WORD;
use crate::elf::string_at;
use crate::module::{AddressSpace, Placed};

/// A longer name is taken for something else.
const MAX_NAME: usize = 4096;
pub const VTABLE_FOR: &str = "vtable for ";
/// A part lies less far into its object.
const MAX_OFFSET: u64 = 1 << 32;

pub struct Class {
    pub name: String,
    /// The module that has the vtable.
    pub placed: Placed,
    /// How far into the whole object the part with this vtable lies.
    pub offset: u64,
}

/// A name without the scopes before it.
pub fn unqualified(name: &str) -> &str {
    let bare = name.split('<').next().unwrap_or_default();
    &name[bare.rfind("::").map_or(0, |index| index + 2)..]
}

/// The class of an object that has a part which starts with this word. `read` reads a word of the process.
///
/// The two words before the functions of a vtable are the offset to the whole object, and the class's
/// `type_info`. That has the name even in a stripped program. Without RTTI, the symbol has it.
pub fn class_of(
    word: u64,
    read: &dyn Fn(u64) -> Option<u64>,
    space: &mut AddressSpace,
    symbols: &mut Symbolizer,
) -> Option<Class> {
    let placed = space.module_at(word)?;
    let mut constants = Constants { read, space };
    let offset = constants.word(word.checked_sub(2 * WORD)?)?.wrapping_neg();
    if offset > MAX_OFFSET {
        return None;
    }

    let name = constants.name_by_rtti(word).or_else(|| {
        let symbol = symbols.variable(&placed.module, placed.svma(word))?;
        let (class, _offset) = symbol.strip_prefix(VTABLE_FOR)?.rsplit_once('+')?;
        Some(class.to_owned())
    })?;
    Some(Class {
        name,
        placed,
        offset,
    })
}

/// A module's constants: from memory if they are resident, and else from its file.
struct Constants<'a> {
    read: &'a dyn Fn(u64) -> Option<u64>,
    space: &'a mut AddressSpace,
}

impl Constants<'_> {
    fn word(&mut self, address: u64) -> Option<u64> {
        let placed = self.space.module_at(address)?;
        let in_file = || {
            placed
                .module
                .elf
                .bytes_at(placed.svma(address))
                .first_chunk()
        };
        (self.read)(address).or_else(|| in_file().copied().map(u64::from_le_bytes))
    }

    fn name_by_rtti(&mut self, vtable: u64) -> Option<String> {
        let type_info = self.word(vtable - WORD)?;
        let own_vtable = self.word(type_info)?;
        let own_type = self.word(own_vtable.checked_sub(WORD)?)?;

        // A `type_info` is an object too, of one of the C++ runtime's classes.
        let is_type_info = self.name_in(own_type)?.starts_with("__cxxabiv1::");
        self.name_in(type_info).filter(|_| is_type_info)
    }

    fn name_in(&mut self, type_info: u64) -> Option<String> {
        let address = self.word(type_info.checked_add(WORD)?)?;
        let placed = self.space.module_at(address)?;
        let mangled = string_at(placed.module.elf.bytes_at(placed.svma(address)), 0);

        // A star marks a class that is local to its file.
        let mangled = mangled.strip_prefix(b"*").unwrap_or(mangled);
        let symbol =
            name::demangle(&[b"_ZTV", mangled.get(..mangled.len().min(MAX_NAME))?].concat());
        Some(symbol.strip_prefix(VTABLE_FOR)?.to_owned())
    }
}
