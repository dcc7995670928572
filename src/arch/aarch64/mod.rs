//! The aarch64 back end.
//!
//! A call leaves its return address in the link register, x30. A function saves that only if it makes
//! calls itself, anywhere in its frame, and may sign it first.

pub mod call;
pub mod code;
pub mod detour;
pub mod epilogue;
pub mod exits;
pub mod fast;
pub mod frame;
mod instruction;
pub mod machine;
pub mod prologue;
mod register_copy;
mod registers;
pub mod step;
pub mod syscall;

pub use register_copy::holds_copy_at_call;
pub use registers::*;

use crate::arch::Memory;
use object::elf;
use std::ops::Range;
use std::sync::LazyLock;

/// As messages have it.
pub const NAME: &str = "aarch64";
pub const ELF_MACHINE: elf::Machine = elf::EM_AARCH64;
/// The size of a pointer, and of a slot on the stack.
pub const WORD_SIZE: u64 = 8;
/// The address of every instruction is a multiple of this, and so is its size.
pub const INSTRUCTION_ALIGNMENT: u8 = 4;
/// A process has no memory from this address on, unless it asks the kernel for such an address.
pub const USER_ADDRESS_LIMIT: u64 = 1 << 48;
/// The ABI has no red zone. But Go keeps a function's saved frame pointer just below its stack pointer.
pub const RED_ZONE: u64 = 16;
/// Whether a `long double` is in the x87's format, and not IEEE's of 128 bits.
pub const HAS_X87_LONG_DOUBLE: bool = false;
/// Whose extensions unwind rules may have.
pub const DWARF_VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
/// Why hardware breakpoints and watchpoints are not used, if they are not.
pub const WHY_NO_HARDWARE_TRAPS: Option<&str> = Some(
    "hardware breakpoints and watchpoints are not used on aarch64, where the kernel has to step the \
     thread past each hit, which can keep an atomic update from ever succeeding",
);
/// Whether the registers still have the first argument of a system call when it ends.
pub const KEEPS_FIRST_ARGUMENT: bool = false;

/// How far from each end of a frame its return address is looked for.
const SEARCHED_FOR_RETURN_ADDRESS: u64 = 512;

/// The relocations that tell where a module's thread-locals are.
pub mod tls_relocation {
    use object::elf;

    pub const OFFSET: u32 = elf::R_AARCH64_TLS_TPREL.0;
    pub const MODULE: u32 = elf::R_AARCH64_TLS_DTPMOD.0;
    pub const DESCRIPTOR: u32 = elf::R_AARCH64_TLSDESC.0;
}

/// The address that a pointer leads to. The processor ignores its top byte.
pub fn without_tag(pointer: u64) -> u64 {
    pointer & u64::MAX >> u8::BITS
}

/// The address that a saved return address leads to. Its signature takes all the bits that the kernel
/// does not use for addresses.
///
/// A kernel with 52-bit addresses gives out those above 48 bits only on request, so code is taken not to
/// be there.
pub fn without_signature(return_address: u64) -> u64 {
    /// The main stack is at the very top of the addresses, and the auxiliary vector points into it.
    static MASK: LazyLock<u64> = LazyLock::new(|| match crate::sys::own::main_stack_address() {
        0 => USER_ADDRESS_LIMIT - 1,
        address => u64::MAX >> address.leading_zeros(),
    });
    return_address & *MASK
}

/// Where a function keeps the address that it returns to. `frame` reaches from its stack pointer to
/// that of its caller. `None` if the address is still in the link register.
///
/// gcc and Go save it at the bottom of the frame, and LLVM near the top.
pub fn find_return_address(frame: Range<u64>, address: u64, memory: &impl Memory) -> Option<u64> {
    let slots = |range: Range<u64>| range.step_by(WORD_SIZE as usize);
    let bottom_end = frame.start.saturating_add(SEARCHED_FOR_RETURN_ADDRESS);
    let top_start = frame.end.saturating_sub(SEARCHED_FOR_RETURN_ADDRESS);

    let bottom = slots(frame.start..bottom_end.min(frame.end));
    let top = slots(top_start.max(bottom_end)..frame.end);
    (bottom.chain(top)).find(|&slot| memory.word(slot).map(without_signature) == Some(address))
}

/// The address that a function returns to, at its first instruction or at one that returns.
pub fn return_address_at_edge(registers: &Registers, _: &impl Memory) -> Option<u64> {
    registers.get(LR).map(without_signature)
}

/// The stack pointer with which a function begins, from that of the frame that has called it. A call
/// puts nothing on the stack here.
pub fn return_address_slot(caller_sp: u64) -> u64 {
    caller_sp
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_is_taken_off_and_an_address_is_kept_whole() {
        let code = without_signature as fn(u64) -> u64 as usize as u64;
        let stack = (&raw const code).addr() as u64;

        assert_eq!(without_signature(code | 0x007f << 48), code);
        assert_eq!(without_signature(stack), stack);
        assert_eq!(without_tag(stack | 0xb4 << 56), stack);
    }
}
