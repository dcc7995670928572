//! Everything that depends on the processor: registers, system calls, signal frames and instruction
//! decoding.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("rstack and rtop run on x86-64 Linux only");

mod x86_64;
pub use x86_64::*;
