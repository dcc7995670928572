//! Offsets in `struct pthread`, the control block that the C library keeps for each thread. On
//! x86-64, the thread pointer holds the address of that block.

/// glibc's block is at most this large.
pub const GLIBC_MAX_SIZE: usize = 2560;
/// `header.self`, which points to the block itself. It has not moved since glibc 2.4.
pub const GLIBC_SELF: usize = 16;
/// `tid`, the id that the thread has in its own pid namespace.
pub const GLIBC_TID: u64 = 0x2d0;
/// `robust_head`, the head of the list of robust mutexes. It has not moved since glibc 2.4.
pub const GLIBC_ROBUST_HEAD: u64 = 0x2e0;

/// `next` in musl's block. With one thread, it and the word before it point to the block itself.
pub const MUSL_NEXT: u64 = 24;
/// `tid` in musl's block.
pub const MUSL_TID: u64 = 0x30;
