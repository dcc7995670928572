//! The x86-64 back end.

pub mod call;
pub mod code;
pub mod epilogue;
pub mod frame;
pub mod prologue;
mod registers;
pub mod syscall;
mod xsave;

pub use registers::*;

pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_X86_64;
/// Bytes below the stack pointer that a function may use. In an epilogue, unwind rules still point
/// there.
pub const RED_ZONE: u64 = 128;

/// Where a call has left the address that it returns to, from the stack pointer of the frame that
/// made it.
pub fn return_address_slot(caller_sp: u64) -> u64 {
    caller_sp.wrapping_sub(8)
}
