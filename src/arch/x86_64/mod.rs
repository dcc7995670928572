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

pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_X86_64;
/// The size of a pointer, and of a slot on the stack.
pub const WORD_SIZE: u64 = 8;
/// The address of every instruction is a multiple of this.
pub const INSTRUCTION_ALIGNMENT: u8 = 1;
/// A process has no memory from this address on, unless it asks the kernel for such an address.
pub const USER_ADDRESS_LIMIT: u64 = 1 << 47;
/// Bytes below the stack pointer that a function may use. In an epilogue, unwind rules still point
/// there.
pub const RED_ZONE: u64 = 128;

/// Where a call has left the address that it returns to, from the stack pointer of the frame that
/// made it.
pub fn return_address_slot(caller_sp: u64) -> u64 {
    caller_sp.wrapping_sub(WORD_SIZE)
}
