//! Read-only file mappings that survive the truncation of their file.
//!
//! Touching a mapped page beyond the end of its file raises `SIGBUS`. For the mappings made here, a handler puts
//! zeros in place of the lost pages and marks the mapping as damaged, so that callers can drop what they read.

use std::fs::File;
use std::io;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

const PAGE: usize = 4096;

/// A file that stays mapped until we exit, which lets parsers borrow from it freely.
pub struct Mapped {
    bytes: &'static [u8],
    damaged: AtomicBool,
    older: AtomicPtr<Mapped>,
}

/// The newest mapping. The list only grows, so the signal handler walks it without a lock.
static NEWEST: AtomicPtr<Mapped> = AtomicPtr::new(ptr::null_mut());

impl Mapped {
    pub fn new(file: &File) -> io::Result<&'static Mapped> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(install_handler);
        // SAFETY: another process can still change the file. Every reader treats the bytes as untrusted and checks
        // its bounds, and the handler below deals with truncation.
        let map = unsafe { memmap2::Mmap::map(file)? };
        let mapped: &'static Mapped = Box::leak(Box::new(Mapped {
            bytes: Box::leak(Box::new(map)),
            damaged: AtomicBool::new(false),
            older: AtomicPtr::default(),
        }));
        let _ = NEWEST.fetch_update(Ordering::AcqRel, Ordering::Acquire, |older| {
            mapped.older.store(older, Ordering::Release);
            Some(ptr::from_ref(mapped).cast_mut())
        });
        Ok(mapped)
    }

    pub fn bytes(&self) -> &'static [u8] {
        self.bytes
    }

    /// Whether a read has run into a part of the file that is gone.
    pub fn is_damaged(&self) -> bool {
        self.damaged.load(Ordering::Acquire)
    }
}

fn install_handler() {
    // SAFETY: an all-zero `sigaction` is valid, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn on_bus_error(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` to an `SA_SIGINFO` handler.
    let address = unsafe { (*info).si_addr() } as usize;
    let mut next = NEWEST.load(Ordering::Acquire);
    // SAFETY: every pointer in the list is null or comes from a leaked box.
    while let Some(mapped) = unsafe { next.as_ref() } {
        let range = mapped.bytes.as_ptr_range();
        if (range.start as usize..range.end as usize).contains(&address) {
            mapped.damaged.store(true, Ordering::Release);
            let page = address & !(PAGE - 1);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            // SAFETY: this replaces the tail of our own mapping, which can no longer be read, by readable zeros.
            let zeros = unsafe { libc::mmap(page as *mut _, range.end as usize - page, libc::PROT_READ, flags, -1, 0) };
            if zeros != libc::MAP_FAILED {
                return;
            }
        }
        next = mapped.older.load(Ordering::Acquire);
    }
    // SAFETY: both calls are async-signal-safe. The fault is not ours to mend, so it ends the process as usual.
    unsafe {
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
        libc::raise(libc::SIGBUS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn a_truncated_file_reads_as_zeros_and_is_marked() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[7; 4 * PAGE]).unwrap();
        let mapped = Mapped::new(&file).unwrap();
        file.set_len(PAGE as u64).unwrap();
        assert_eq!(std::hint::black_box(mapped.bytes())[10], 7);
        assert!(!mapped.is_damaged());
        assert_eq!(std::hint::black_box(mapped.bytes())[3 * PAGE], 0);
        assert!(mapped.is_damaged());
    }
}
