//! Read-only file mappings that survive the truncation of their file.
//!
//! Touching a mapped page beyond the end of its file raises `SIGBUS`. For the mappings made here, a
//! handler puts zeros in place of the lost pages and marks the mapping as damaged, so that callers
//! can drop what they read. The handler is installed through libc, since rustix has no
//! `sigaction`.

use super::page_size;
use bytes::Bytes;
use memmap2::Mmap;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};

/// The mappings that exist, by their start.
///
/// The signal handler may lock this. It runs only for a read of mapped bytes, which nobody makes
/// under the lock.
static MAPPINGS: Mutex<BTreeMap<usize, Registered>> = Mutex::new(BTreeMap::new());

/// What the signal handler knows of a mapping.
struct Registered {
    end: usize,
    damage: Damage,
}

/// Tells whether a read has run into a part of a mapped file that is gone.
#[derive(Clone, Default)]
pub struct Damage(Arc<AtomicBool>);

impl Damage {
    pub fn has_occurred(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

/// Maps a whole file. It stays mapped until the last slice of the bytes is dropped.
pub fn map(file: &File, damage: &Damage) -> io::Result<Bytes> {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(install_handler);

    // SAFETY: another process can still change the file. Every reader treats the bytes as untrusted
    // and checks its bounds, and the handler below deals with truncation.
    let mapping = Mapping(unsafe { Mmap::map(file)? });

    let range = mapping.0.as_ptr_range();
    let registered = Registered {
        end: range.end.addr(),
        damage: damage.clone(),
    };
    crate::lock(&MAPPINGS).insert(range.start.addr(), registered);

    Ok(Bytes::from_owner(mapping))
}

/// A mapping that is listed in [`MAPPINGS`] for as long as it exists.
struct Mapping(Mmap);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        crate::lock(&MAPPINGS).remove(&self.0.as_ptr().addr());
    }
}

fn install_handler() {
    // SAFETY: an all-zero `sigaction` is valid, and the handler has the signature that `SA_SIGINFO`
    // calls for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn on_bus_error(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` to an `SA_SIGINFO` handler.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr().addr()) };
    if code == libc::BUS_ADRERR && replace_with_zeros(address) {
        return;
    }

    // SAFETY: both calls are async-signal-safe. The fault is not ours to mend, so it ends the
    // process as usual.
    unsafe {
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
        libc::raise(libc::SIGBUS);
    }
}

/// Replaces the rest of the mapping that has `address`. Returns whether there was one, and that
/// worked.
fn replace_with_zeros(address: usize) -> bool {
    let mappings = crate::lock(&MAPPINGS);
    let below = mappings.range(..=address).next_back();
    let Some((_, mapping)) = below.filter(|(_, mapping)| address < mapping.end) else {
        return false;
    };
    mapping.damage.0.store(true, Ordering::Release);

    let page = address - address % page_size() as usize;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: this replaces the tail of our own mapping, which can no longer be read, by readable
    // zeros.
    unsafe { mmap_anonymous(page as *mut _, mapping.end - page, ProtFlags::READ, flags) }.is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::hint::black_box;
    use std::io::Write;

    #[test]
    fn a_truncated_file_reads_as_zeros_and_is_marked() {
        let page = page_size() as usize;
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![7; 4 * page]).unwrap();
        let damage = Damage::default();
        let bytes = map(&file, &damage).unwrap();

        file.set_len(page as u64).unwrap();
        assert_eq!(black_box(&bytes)[10], 7);
        assert!(!damage.has_occurred());

        assert_eq!(black_box(&bytes)[3 * page], 0);
        assert!(damage.has_occurred());
    }
}
