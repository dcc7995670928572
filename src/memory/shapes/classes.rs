//! From a vtable to the name of its C++ class.

use crate::elf::string_at;
use crate::memory::WORD;
use crate::memory::pages::{PageReader, words_of};
use crate::module::{AddressSpace, Placed};
use crate::symbol::{Symbolizer, name};

/// A longer name is taken for something else.
const MAX_NAME: usize = 4096;
const VTABLE_FOR: &str = "vtable for ";

/// The class of an object that starts with this word, and the module that has its vtable.
///
/// The two words before the functions of a vtable are the offset to the whole object, and the class's
/// `type_info`. That has the name even in a stripped program. Without RTTI, the symbol has it.
pub fn class_of(
    word: u64,
    reader: &PageReader,
    space: &mut AddressSpace,
    symbols: &mut Symbolizer,
) -> Option<(String, Placed)> {
    let placed = space.module_at(word)?;
    let mut constants = Constants { reader, space };
    if constants.word(word.checked_sub(2 * WORD)?)? != 0 {
        return None;
    }

    let name = constants.name_by_rtti(word).or_else(|| {
        let symbol = symbols.variable(&placed.module, placed.svma(word))?;
        let (class, _offset) = symbol.strip_prefix(VTABLE_FOR)?.rsplit_once('+')?;
        Some(class.to_owned())
    })?;
    Some((name, placed))
}

/// A module's constants: from memory if they are resident, and else from its file.
struct Constants<'a> {
    reader: &'a PageReader<'a>,
    space: &'a mut AddressSpace,
}

impl Constants<'_> {
    fn word(&mut self, address: u64) -> Option<u64> {
        let placed = self.space.module_at(address)?;
        let in_file = || words_of(placed.module.elf.bytes_at(placed.svma(address))).next();
        self.reader.word(address).or_else(in_file)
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
