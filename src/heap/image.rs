//! The compiled agent, and where its parts are.

use super::protocol::{CODE_SIZE, HOOK_EXIT_END, HOOK_SIZE};
use crate::arch::detour::Code;
use crate::elf::Elf;
use crate::module::symtab::SymbolTable;
use bytes::Bytes;
use std::ops::Range;
use std::sync::LazyLock;

pub const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
const _: () = assert!(AGENT.len() <= CODE_SIZE);

/// All are offsets from the agent's start.
pub struct Image {
    pub entry: u64,
    pub hooks: Range<u64>,
    /// It calls the function in r11 from a frame of its own.
    pub wrapper: u64,
    /// The room for the code of detours.
    pub detours: Range<u64>,
}

pub static IMAGE: LazyLock<Image> = LazyLock::new(|| {
    let elf = Elf::parse(Bytes::from_static(AGENT)).expect("the agent is an ELF file");
    let symbols = SymbolTable::functions(&elf, None);
    let range = |name| symbols.defined(name).expect("the agent has it").range();
    // The agent of a processor without detours has no room for them.
    let optional = |name| symbols.defined(name).map_or(0..0, |it| it.range());
    Image {
        entry: range("rtop_command").start,
        hooks: range("rtop_hooks"),
        wrapper: optional("rtop_wrapper").start,
        detours: optional("rtop_detours"),
    }
});

impl Image {
    /// The hook of the function at this position in the table.
    pub fn hook(&self, row: usize) -> u64 {
        self.hooks.start + (row * HOOK_SIZE) as u64
    }

    /// A hook's jump to the real function, with the room after it.
    pub fn exit(&self, row: usize) -> Range<u64> {
        let address = self.hook(row);
        let bytes = &AGENT[address as usize..][..HOOK_EXIT_END];
        let jump = Code { bytes, address }.first_indirect_jump();
        jump.expect("every hook has one")..address + HOOK_EXIT_END as u64
    }
}
