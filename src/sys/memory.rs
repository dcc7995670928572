//! Another process's memory. Reading it needs no stop, and the process cannot tell.
//!
//! rustix has neither `process_vm_readv`, `process_vm_writev` nor `get_robust_list`.

use super::{Tid, check};
use std::io;
use std::ops::Range;

/// The kernel takes at most this many ranges in one call.
pub const MAX_RANGES: usize = 1024;

/// Copies `ranges` of the thread's memory into `buffer`, back to back.
///
/// Returns how many bytes were copied. The copy ends at the first page that cannot be read.
pub fn read_ranges(tid: Tid, ranges: &[Range<u64>], buffer: &mut [u8]) -> io::Result<usize> {
    let remote: Vec<libc::iovec> = ranges
        .iter()
        .take(MAX_RANGES)
        .map(|range| libc::iovec {
            iov_base: range.start as *mut _,
            iov_len: range.end.saturating_sub(range.start) as usize,
        })
        .collect();
    let local = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };

    // SAFETY: the kernel writes at most `buffer.len()` bytes to `buffer`. The remote addresses are
    // not ours.
    let copied = check(unsafe {
        libc::process_vm_readv(tid, &local, 1, remote.as_ptr(), remote.len() as _, 0)
    })?;
    Ok(copied as usize)
}

/// As [`read_ranges`], for the bytes at one address.
pub fn read(tid: Tid, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let range = address..address.saturating_add(buffer.len() as u64);
    read_ranges(tid, &[range], buffer)
}

/// The address that the thread has registered for its list of robust mutexes, or 0.
pub fn robust_list_head(tid: Tid) -> io::Result<u64> {
    let mut head = 0_u64;
    let mut length = 0_usize;

    // SAFETY: the kernel writes one word through each of the two pointers.
    check(unsafe {
        libc::syscall(
            libc::SYS_get_robust_list,
            tid,
            &raw mut head,
            &raw mut length,
        )
    })?;
    Ok(head)
}

/// Writes to memory that the process itself could write to. Only the heap agent's region and a
/// borrowed thread's free stack are ever written.
pub fn write(tid: Tid, address: u64, bytes: &[u8]) -> io::Result<()> {
    let local = libc::iovec {
        iov_base: bytes.as_ptr().cast_mut().cast(),
        iov_len: bytes.len(),
    };
    let remote = libc::iovec {
        iov_base: address as *mut _,
        iov_len: bytes.len(),
    };

    // SAFETY: the kernel only reads `bytes`. The remote address is not ours.
    let written = check(unsafe { libc::process_vm_writev(tid, &local, 1, &remote, 1, 0) })?;
    if written as usize == bytes.len() {
        Ok(())
    } else {
        Err(io::Error::from_raw_os_error(libc::EFAULT))
    }
}
