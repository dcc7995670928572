//! Where a thread has the thread-local variables of a module.
//!
//! Those of the program lie just below the thread pointer. A library learns where its own are from
//! slots that the loader has filled, and so do we.

use super::ValueReader;
use super::error::Missing;
use crate::arch::WORD_SIZE as WORD;
use crate::elf::{Elf, Svma, array, clipped};
use crate::module::Placed;
use crate::target::locals;
use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};
use std::sync::Arc;

/// No process has more modules with thread-locals.
const MAX_MODULE_ID: u64 = 1 << 16;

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
        let below_pointer = |distance: u64| {
            let start = thread_pointer
                .wrapping_add(distance)
                .wrapping_sub(slot.offset);
            ((distance as i64) < 0).then_some(start)
        };

        if slot.kind == elf::R_X86_64_TPOFF64.0 {
            return below_pointer(self.memory.word(address).ok()?);
        }
        let id_at = if slot.kind == elf::R_X86_64_DTPMOD64.0 {
            address
        } else {
            // A descriptor has that distance too, or else leads to the module's id.
            let argument = self.memory.word(address.wrapping_add(WORD)).ok()?;
            if let Some(start) = below_pointer(argument) {
                return Some(start);
            }
            argument
        };
        let id = self.memory.word(id_at).ok()?;
        self.block_of_module(id, thread_pointer)
    }

    /// Each thread has a table of its blocks by the ids of their modules. A library that was loaded later
    /// gets its block when the thread first uses it.
    fn block_of_module(&mut self, id: u64, thread_pointer: u64) -> Option<u64> {
        let table = self.memory.word(thread_pointer.wrapping_add(WORD)).ok()?;
        let loader = self.memory.space.loader().ok()??;
        let (length_at, stride) = match loader.module.name.contains("ld-musl") {
            true => (table, WORD),
            false => (table.wrapping_sub(2 * WORD), 2 * WORD),
        };

        let length = self.memory.word(length_at).ok()?;
        let id = Some(id).filter(|id| (1..=length.min(MAX_MODULE_ID)).contains(id))?;
        let block = self.memory.word(table.wrapping_add(id * stride)).ok()?;
        (block != 0 && block != u64::MAX).then_some(block)
    }
}

fn own_slots(elf: &Elf) -> impl Iterator<Item = Slot> {
    let symbols = array::<Sym64<LE>>(elf.dynamic_table(elf::DT_SYMTAB));
    let size = elf.dynamic(elf::DT_PLTRELSZ).unwrap_or(0);
    let of_calls = array::<Rela64<LE>>(clipped(elf.dynamic_table(elf::DT_JMPREL), 0, size));
    let kinds = [
        elf::R_X86_64_TPOFF64,
        elf::R_X86_64_DTPMOD64,
        elf::R_X86_64_TLSDESC,
    ];

    let relocations = elf.data_relocations().iter().chain(of_calls);
    let relocations = relocations.filter(move |it| kinds.contains(&it.r_type(LE, false)));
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
