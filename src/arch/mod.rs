//! Everything that depends on the processor. Each processor is one directory, and this module
//! exports the contents of the one that we are built for.
//!
//! A processor must provide the following, under the same names as `x86_64` does.
//!
//! | Where | What |
//! |---|---|
//! | top level | The sizes of the ABI, such as [`WORD_SIZE`] and [`RED_ZONE`]; [`ELF_MACHINE`] |
//! | top level | [`Registers`] and [`OtherRegisters`], from each source that tells them |
//! | top level | The DWARF numbers [`PC`], [`SP`], [`FP`], [`LINK`] and [`CALLEE_SAVED`] |
//! | top level | Where the vector registers are: [`FIRST_VECTOR`], [`VECTOR_COUNT`] and [`VECTORS_AT`] |
//! | top level | The vector registers that a call preserves, [`CALLEE_SAVED_VECTORS`] |
//! | top level | Where return addresses are, and what is taken off them and off other pointers |
//! | [`syscall`] | Where a system call's number, arguments and result are, and the calls' names |
//! | [`code`] | Recognising calls, PLT stubs, signal trampolines and thread entries; disassembly |
//! | [`fast`] | framehop's types, and the unwind rules that it follows exactly |
//! | [`step`] | Steps from a frame to its caller that need no unwind rules |
//! | [`prologue`], [`epilogue`] | The shape of a frame, from the function's code, for [`step`] |
//! | [`machine`] | What instructions would do to registers and memory, for finding guards |
//! | [`detour`] | Leading the calls of a function to a hook, by changing one instruction |
//! | [`exits`] | Where the calls of a function begin and end |
//! | `stores` | Which instruction has made a write, unless there is a [`WHY_NO_HARDWARE_TRAPS`] |
//! | [`call`], [`frame`] | Making a stopped thread run a call of ours, and come back from it |

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("rstack and rtop run on Linux for x86-64 and aarch64 only");

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod common;
mod registers;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

use crate::model::frame::End;

/// A thread's memory, as far as it is available.
pub trait Memory {
    fn word(&self, address: u64) -> Option<u64>;

    /// As [`Memory::word`], for a word without which a walk has to end.
    fn read(&self, address: u64) -> Result<u64, End> {
        self.word(address).ok_or(End::Unreadable(address))
    }
}

/// The word at `address`, from a copy of the memory that begins at `start`.
pub fn word_in_copy(copy: &[u8], start: u64, address: u64) -> Option<u64> {
    let offset = address.checked_sub(start)? as usize;
    Some(u64::from_le_bytes(*copy.get(offset..)?.first_chunk()?))
}
