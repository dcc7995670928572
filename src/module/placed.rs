//! What an address space answers for an address.

use super::Module;
use crate::elf::Svma;
use std::sync::Arc;

/// A module at its place in a process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placed {
    pub module: Arc<Module>,
    /// What is added to an address of the file to give the address in the process.
    pub bias: u64,
}

impl Placed {
    pub fn svma(&self, address: u64) -> Svma {
        Svma(address.wrapping_sub(self.bias))
    }

    pub fn address(&self, svma: Svma) -> u64 {
        svma.0.wrapping_add(self.bias)
    }
}

/// The kind of code at an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Site {
    Module(Placed),
    /// Executable memory that belongs to no ELF image, as a JIT compiler makes.
    Generated,
    NotCode,
}
