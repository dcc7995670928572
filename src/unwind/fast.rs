//! The common steps, taken by framehop. [`arch::fast`] says which rules it follows exactly.

use super::Memory;
use super::cfi::{Cfi, Row};
use crate::arch::{self, Registers};
use crate::elf::Svma;
use framehop::{ExplicitModuleSectionInfo, Unwinder};
use std::rc::Rc;

pub use crate::arch::fast::Cache;

/// framehop for one module. It works in the file's addresses, so it does not care where the module
/// is loaded.
pub struct FastUnwinder(Rc<arch::fast::Unwinder>);

impl FastUnwinder {
    pub fn new(cfi: &Cfi) -> FastUnwinder {
        let mut unwinder = arch::fast::Unwinder::new();
        if !cfi.eh_frame_hdr.bytes.is_empty() {
            let sections = ExplicitModuleSectionInfo {
                eh_frame: Some(cfi.eh_frame.bytes.clone()),
                eh_frame_svma: Some(cfi.eh_frame.addresses()),
                eh_frame_hdr: Some(cfi.eh_frame_hdr.bytes.clone()),
                eh_frame_hdr_svma: Some(cfi.eh_frame_hdr.addresses()),
                ..Default::default()
            };
            let module = framehop::Module::new(String::new(), 0..u64::MAX, 0, sections);
            unwinder.add_module(module);
        }
        FastUnwinder(Rc::new(unwinder))
    }

    /// The step at `instruction`, whose rules are `row`, if framehop takes it exactly.
    pub fn step_at(&self, instruction: Svma, row: &Row) -> Option<FastStep> {
        // framehop keeps an address within a module in 32 bits.
        if !row.is_primary || row.is_signal || instruction.0 > u32::MAX.into() {
            return None;
        }

        let rule = arch::fast::Rule::of(&row.cfa, |register| row.rule(register))?;
        Some(FastStep {
            unwinder: Rc::clone(&self.0),
            instruction,
            rule,
        })
    }
}

/// The step out of the frame at one instruction.
pub struct FastStep {
    unwinder: Rc<arch::fast::Unwinder>,
    instruction: Svma,
    rule: arch::fast::Rule,
}

impl FastStep {
    /// The caller's program counter, stack pointer and frame pointer. `None` leaves the step, and
    /// the account of what is wrong, to the full unwinder.
    pub fn take(
        &self,
        registers: &Registers,
        memory: &impl Memory,
        cache: &mut Cache,
    ) -> Option<Registers> {
        self.rule
            .step(&self.unwinder, self.instruction.0, registers, memory, cache)
    }
}
