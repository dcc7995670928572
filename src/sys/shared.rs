//! Memory that is shared with the target. The target can write anything there, so it is only ever seen as atomics.

use super::check;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

pub struct Shared {
    file: File,
    map: memmap2::MmapRaw,
}

impl Shared {
    /// Gives a new memfd its size, and seals it so that neither side can cut the other's mapping short.
    pub fn new(file: File, size: usize) -> io::Result<Shared> {
        file.set_len(size as u64)?;
        // SAFETY: it takes plain numbers.
        check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK | libc::F_SEAL_GROW) })?;
        Ok(Shared { map: memmap2::MmapOptions::new().len(size).map_raw(&file)?, file })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, cannot shrink, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / 8) }
    }

    /// Starts to fetch the cache line of this byte.
    pub fn prefetch(&self, offset: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 has it.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.map.as_ptr().wrapping_add(offset).cast());
        }
    }

    /// Takes the pages from `offset` on, so that they are charged to our cgroup and not to the target's.
    pub fn allocate(&self, offset: usize) {
        self.fallocate(0, offset);
    }

    /// Gives back the pages from `offset` on. They read as zeros afterwards.
    pub fn release(&self, offset: usize) {
        self.fallocate(libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE, offset);
    }

    fn fallocate(&self, mode: i32, offset: usize) {
        // SAFETY: it takes plain numbers.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, offset as i64, (self.map.len() - offset) as i64) };
    }
}

/// Keeps a thread id in a shared word, which the kernel clears when this is dropped or we die, however that happens.
///
/// The word is a robust futex. A robust `pthread_mutex_t` would keep pointers of ours in the target's reach.
pub struct Presence {
    leave: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Presence {
    pub fn new(shared: Arc<Shared>, offset: usize) -> io::Result<Presence> {
        let ((leave, until_left), (report, registered)) = (mpsc::channel(), mpsc::channel());
        let thread = std::thread::Builder::new().name("presence".into()).spawn(move || {
            let word = &shared.words()[offset / 8];
            // The kernel reads the list after this closure has ended: the head's three words, then one entry.
            let list: &mut [usize; 4] = Box::leak(Box::default());
            let (head, entry) = (list.as_ptr().addr(), list.as_ptr().addr() + 24);
            *list = [entry, word.as_ptr().addr().wrapping_sub(entry), 0, head];
            // SAFETY: the list is valid for good, and this thread uses no robust mutex of libc's, whose list it replaces.
            let result = unsafe {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&mut all);
                libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
                check(libc::syscall(libc::SYS_set_robust_list, list.as_ptr(), 24_usize)).map(|_| libc::gettid())
            };
            let _ = report.send(result.map(|tid| word.store(tid as u64, Ordering::SeqCst)));
            let _ = until_left.recv();
            word.store(0, Ordering::SeqCst);
            // SAFETY: the list is emptied, since the word may be unmapped before this thread has ended.
            unsafe { list.as_mut_ptr().write_volatile(head) };
        })?;
        registered.recv().map_err(io::Error::other)??;
        Ok(Presence { leave: Some(leave), thread: Some(thread) })
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        drop(self.leave.take());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
