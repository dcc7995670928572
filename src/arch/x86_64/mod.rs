//! The x86-64 back end.

pub mod call;
pub mod code;
pub mod detour;
pub mod epilogue;
pub mod exits;
pub mod fast;
pub mod frame;
pub mod machine;
pub mod prologue;
mod register_copy;
mod registers;
pub mod step;
pub mod stores;
pub mod syscall;
mod undo;
mod xsave;

pub use register_copy::holds_copy_at_call;
pub use registers::*;

use crate::arch::Memory;
use object::elf;
use std::ops::Range;

/// As messages have it.
pub const NAME: &str = "x86-64";
pub const ELF_MACHINE: elf::Machine = elf::EM_X86_64;
/// The size of a pointer, and of a slot on the stack.
pub const WORD_SIZE: u64 = 8;
/// The address of every instruction is a multiple of this.
pub const INSTRUCTION_ALIGNMENT: u8 = 1;
/// A process has no memory from this address on, unless it asks the kernel for such an address.
pub const USER_ADDRESS_LIMIT: u64 = 1 << 47;
/// Bytes below the stack pointer that a function may use. In an epilogue, unwind rules still point
/// there.
pub const RED_ZONE: u64 = 128;
/// Whether a `long double` is in the x87's format, and not IEEE's of 128 bits.
pub const HAS_X87_LONG_DOUBLE: bool = true;
/// Whose extensions unwind rules may have.
pub const DWARF_VENDOR: gimli::Vendor = gimli::Vendor::Default;
/// Why hardware breakpoints and watchpoints are not used, if they are not.
pub const WHY_NO_HARDWARE_TRAPS: Option<&str> = None;
/// Whether the registers still have the first argument of a system call when it ends.
pub const KEEPS_FIRST_ARGUMENT: bool = true;

/// The relocations that tell where a module's thread-locals are.
pub mod tls_relocation {
    use object::elf;

    pub const OFFSET: u32 = elf::R_X86_64_TPOFF64.0;
    pub const MODULE: u32 = elf::R_X86_64_DTPMOD64.0;
    pub const DESCRIPTOR: u32 = elf::R_X86_64_TLSDESC.0;
}

/// The address that a pointer leads to. No bit of it is a tag here.
pub fn without_tag(pointer: u64) -> u64 {
    pointer
}

/// The address that a saved return address leads to. None is signed here.
pub fn without_signature(return_address: u64) -> u64 {
    return_address
}

/// Where a function keeps the address that it returns to. `frame` reaches from its stack pointer to
/// that of its caller.
pub fn find_return_address(frame: Range<u64>, _address: u64, _: &impl Memory) -> Option<u64> {
    Some(return_address_slot(frame.end))
}

/// The address that a function returns to, at its first instruction or at one that returns.
pub fn return_address_at_edge(registers: &Registers, memory: &impl Memory) -> Option<u64> {
    memory.word(registers.sp())
}

/// Where a call has left the address that it returns to, from the stack pointer of the frame that
/// made it.
pub fn return_address_slot(caller_sp: u64) -> u64 {
    caller_sp.wrapping_sub(WORD_SIZE)
}
