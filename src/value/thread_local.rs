//! Where a thread has the thread-local variables of a module.
//!
//! Those of the program lie beside the thread pointer. A library learns where its own are from
//! slots that the loader has filled, and so do we.

use super::ValueReader;
use super::error::Missing;
use crate::arch::{WORD_SIZE as WORD, tls_relocation};
use crate::elf::{Elf, Svma, array, clipped};
use crate::module::{Module, Placed, symtab};
use crate::symbol::Die;
use crate::symbol::name::demangle;
use crate::target::{locals, pthread};
use gimli::Operation;
use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};
use std::ops::Range;
use std::sync::Arc;

/// No process has more modules with thread-locals.
const MAX_MODULE_ID: u64 = 1 << 16;
/// The state of glibc's loader, whose layout differs with each release.
const GLIBC_LOADER: &[u8] = b"_rtld_global";
const MAX_LOADER_WORDS: usize = 2048;
/// A variable that only musl's loader has.
const MUSL_LOADER: &[u8] = b"_dl_debug_addr";

/// A slot that is about one of a module's own thread-locals.
struct Slot {
    kind: u32,
    address: Svma,
    /// Of that variable among the module's.
    offset: u64,
}

impl ValueReader<'_> {
    /// The start of a module's thread-locals, in the thread that we have turned to.
    pub(super) fn thread_locals(&mut self, placed: &Placed) -> Result<u64, Missing> {
        self.has_met_thread_local = true;
        let tid = self.thread.ok_or(Missing::Unavailable)?;
        let process = Arc::clone(self.memory.space.process());

        let start = if self.program().as_ref() == Some(placed) {
            locals::of_program(&process, tid, &placed.module.elf)
        } else {
            let pointer = locals::thread_pointer(&process, tid).ok_or(Missing::Unavailable)?;
            own_slots(&placed.module.elf).find_map(|slot| self.start_by(&slot, placed, pointer))
        };
        start.ok_or(Missing::Unavailable)
    }

    fn start_by(&mut self, slot: &Slot, placed: &Placed, thread_pointer: u64) -> Option<u64> {
        let address = placed.address(slot.address);
        let beside_pointer = |distance: u64| {
            let start = thread_pointer
                .wrapping_add(distance)
                .wrapping_sub(slot.offset);
            pthread::is_distance_of_local(distance).then_some(start)
        };

        if slot.kind == tls_relocation::OFFSET {
            return beside_pointer(self.memory.word(address).ok()?);
        }
        let id_at = if slot.kind == tls_relocation::MODULE {
            address
        } else {
            // A descriptor has that distance too, or else leads to the module's id.
            let argument = self.memory.word(address.wrapping_add(WORD)).ok()?;
            if let Some(start) = beside_pointer(argument) {
                return Some(start);
            }
            argument
        };
        let id = self.memory.word(id_at).ok()?;
        self.block_of_module(id, placed, thread_pointer)
    }

    /// Each thread has a table of its blocks by the ids of their modules. A library that was loaded later
    /// gets its block when the thread first uses it.
    fn block_of_module(&mut self, id: u64, placed: &Placed, thread_pointer: u64) -> Option<u64> {
        let table = self
            .memory
            .word(thread_pointer.wrapping_add(pthread::TABLE_OF_LOCALS))
            .ok()?;
        let id = Some(id).filter(|id| (1..=MAX_MODULE_ID).contains(id))?;

        let (length_at, stride) = if let Some(loader) = self.variable_of_loader(GLIBC_LOADER) {
            // A table that is older than the module may have the block of one that had its id before.
            let mut words = loader.step_by(WORD as usize).take(MAX_LOADER_WORDS);
            let loaded_in = words.find_map(|word| self.generation_by(word, id, placed))?;
            let is_current = self.memory.word(table).ok()? >= loaded_in;
            is_current.then_some((table.wrapping_sub(2 * WORD), 2 * WORD))?
        } else {
            self.variable_of_loader(MUSL_LOADER)?;
            (table, WORD)
        };

        let is_listed = id <= self.memory.word(length_at).ok()?;
        let block = self.memory.word(table.wrapping_add(id * stride)).ok()?;
        (is_listed && block != 0 && block != u64::MAX).then_some(block)
    }

    fn variable_of_loader(&mut self, name: &[u8]) -> Option<Range<u64>> {
        let modules = self.memory.space.modules();
        modules.iter().rev().find_map(|placed| {
            let symbol = self
                .cache
                .globals
                .symbols(&placed.module)
                .named(name)
                .next()?;
            let start = placed.address(Svma(symbol.start));
            Some(start..placed.address(Svma(symbol.end)))
        })
    }

    /// The generation in which glibc has loaded a module, if the word at this address leads to glibc's list
    /// of ids. Each part of the list has a length, a link, and then a generation and a `link_map` for each id.
    fn generation_by(&mut self, address: u64, id: u64, placed: &Placed) -> Option<u64> {
        let mut word =
            |base: u64, index: u64| self.memory.word(base.wrapping_add(index * WORD)).ok();
        let (mut part, mut index) = (word(address, 0)?, id);
        loop {
            let length = word(part, 0).filter(|it| (1..=MAX_MODULE_ID).contains(it))?;
            let Some(rest) = index.checked_sub(length) else {
                break;
            };
            (part, index) = (word(part, 1)?, rest);
        }

        let link_map = word(part, 3 + 2 * index)?;
        let is_module = word(link_map, 0)? == placed.address(Svma(0));
        word(part, 2 + 2 * index).filter(|_| is_module)
    }
}

/// The symbols of a module's thread-locals, each with its offset among them.
pub(super) fn symbols(module: &Module) -> Vec<(Vec<u8>, u64)> {
    symtab::thread_locals(&module.elf, module.debug_file().map(|file| &file.elf))
}

/// Where a variable is among the thread-locals of its module.
pub(super) fn offset(module: &Module, variable: &Die) -> Option<u64> {
    let stated = match variable.location_operations().next()? {
        Operation::UnsignedConstant { value } => value,
        Operation::ConstantIndex { index } => variable.unit().address(index).ok()?,
        _ => return None,
    };
    corrected(module, variable, stated)
}

/// The offsets of the thread-locals whose symbols have the name of a variable without a location.
/// Compilers for aarch64 give none to any thread-local, for want of a relocation.
pub(super) fn by_symbol(module: &Module, variable: &Die) -> Vec<u64> {
    if !cfg!(target_arch = "aarch64") || variable.has_storage() {
        return Vec::new();
    }

    // gcc gives a static variable of C++ a mangled symbol, but no linkage name.
    let (linkage_name, qualified_name) = (variable.linkage_name(), variable.qualified_name());
    let is_own = |symbol: &[u8]| {
        linkage_name.as_deref() == Some(symbol)
            || !variable.is_rust() && qualified_name.as_deref() == Some(&demangle(symbol))
    };
    let own = symbols(module).into_iter().filter(|it| is_own(&it.0));

    let mut offsets = Vec::from_iter(own.map(|(_, offset)| offset));
    offsets.dedup();
    offsets
}

/// The offset that a variable's DWARF states is wrong in two cases, which only the symbols tell. The linker
/// leaves 0 for a variable that it drops. With `-gsplit-dwarf`, gcc gives an address in the file.
pub(super) fn corrected(module: &Module, variable: &Die, stated: u64) -> Option<u64> {
    let segment = module.elf.segment(elf::PT_TLS)?;
    let first = variable.location_operations().next();
    let is_split = matches!(first, Some(Operation::ConstantIndex { .. }));
    let from_address = stated.checked_sub(segment.address).filter(|_| is_split);
    let mut offsets = Vec::from_iter([Some(stated), from_address].into_iter().flatten());
    offsets.retain(|&offset| offset <= segment.memory_size);

    if stated == 0 || offsets.len() > 1 {
        let (symbols, name) = (symbols(module), variable.linkage_name()?);
        let is_own = |symbol: &[u8]| memchr::memmem::find(symbol, &name).is_some();
        let has_symbol = |offset: &u64| symbols.iter().any(|it| it.1 == *offset && is_own(&it.0));
        offsets.retain(|offset| symbols.is_empty() || has_symbol(offset));
        offsets.dedup();
    }
    <[u64; 1]>::try_from(offsets).ok().map(|[only]| only)
}

fn own_slots(elf: &Elf) -> impl Iterator<Item = Slot> {
    let symbols = array::<Sym64<LE>>(elf.dynamic_table(elf::DT_SYMTAB));
    let size = elf.dynamic(elf::DT_PLTRELSZ).unwrap_or(0);
    let of_calls = array::<Rela64<LE>>(clipped(elf.dynamic_table(elf::DT_JMPREL), 0, size));
    let kinds = [
        tls_relocation::OFFSET,
        tls_relocation::MODULE,
        tls_relocation::DESCRIPTOR,
    ];

    let relocations = elf.data_relocations().iter().chain(of_calls);
    let relocations = relocations.filter(move |it| kinds.contains(&it.r_type(LE, false).0));
    let mut slots = Vec::from_iter(relocations.filter_map(|relocation| {
        let index = relocation.r_sym(LE, false) as usize;
        let symbol = symbols.get(index)?;
        let slot = Slot {
            kind: relocation.r_type(LE, false).0,
            address: Svma(relocation.r_offset.get(LE)),
            offset: symbol
                .st_value
                .get(LE)
                .wrapping_add_signed(relocation.r_addend.get(LE)),
        };
        (index == 0 || symbol.st_shndx.get(LE) != elf::SHN_UNDEF).then_some((index, slot))
    }));

    // A slot with a symbol may have been bound to another module's variable, so those come last.
    slots.sort_by_key(|&(index, _)| index != 0);
    slots.into_iter().map(|(_, slot)| slot)
}
