//! Memory that is shared with the target. The target can write anything there, so it is only ever
//! seen as atomics.

use super::check;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

const PULSE_INTERVAL: Duration = Duration::from_millis(50);

pub struct Shared {
    backing: Backing,
    size: usize,
}

enum Backing {
    File(File, memmap2::MmapRaw),
    /// A System V segment, by the address at which we have attached it.
    Segment(usize),
}

impl Shared {
    /// Gives a new memfd its size, and seals it so that neither side can cut the other's mapping
    /// short.
    pub fn of_memfd(file: File, size: usize) -> io::Result<Shared> {
        file.set_len(size as u64)?;
        // SAFETY: it takes plain numbers.
        check(unsafe {
            libc::fcntl(
                file.as_raw_fd(),
                libc::F_ADD_SEALS,
                libc::F_SEAL_SHRINK | libc::F_SEAL_GROW,
            )
        })?;
        Shared::of_file(file, size)
    }

    /// Maps a file in memory that has the size already, and that the target has no descriptor to
    /// shorten with.
    pub fn of_file(file: File, size: usize) -> io::Result<Shared> {
        let map = memmap2::MmapOptions::new().len(size).map_raw(&file)?;
        Ok(Shared {
            backing: Backing::File(file, map),
            size,
        })
    }

    /// Makes a System V segment that the user `owner` may attach too, and returns its id with it.
    ///
    /// It is marked as removed at once, so that it ends with its last mapping. Linux still lets
    /// others attach it.
    pub fn new_segment(size: usize, owner: u32) -> io::Result<(Shared, i32)> {
        const OWNER_ONLY: u16 = 0o600;

        // SAFETY: the kernel chooses the address, and reads only `status`, of which all zeros is a
        // valid value.
        unsafe {
            let id = check(libc::shmget(
                libc::IPC_PRIVATE,
                size,
                libc::IPC_CREAT | i32::from(OWNER_ONLY),
            ))?;
            let address = check(libc::shmat(id, std::ptr::null(), 0) as isize);
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            let shared = Shared {
                backing: Backing::Segment(address? as usize),
                size,
            };

            let mut status: libc::shmid_ds = std::mem::zeroed();
            status.shm_perm.uid = owner;
            status.shm_perm.gid = libc::getegid();
            status.shm_perm.mode = OWNER_ONLY;
            check(libc::shmctl(id, libc::IPC_SET, &mut status))?;
            Ok((shared, id))
        }
    }

    fn start(&self) -> *mut u8 {
        match &self.backing {
            Backing::File(_, map) => map.as_mut_ptr(),
            Backing::Segment(address) => *address as *mut u8,
        }
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, cannot shrink, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start().cast(), self.size / 8) }
    }

    /// Starts to fetch the cache line of this byte.
    pub fn prefetch(&self, offset: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 has it.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.start().wrapping_add(offset).cast());
        }
    }

    /// Takes every page, so that it is charged to our cgroup and not to the target's.
    pub fn allocate(&self) {
        const WORDS_PER_PAGE: usize = 512;

        match &self.backing {
            Backing::File(file, _) => {
                // SAFETY: it takes plain numbers.
                _ = unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, self.size as i64) }
            }
            Backing::Segment(_) => {
                self.words()
                    .iter()
                    .step_by(WORDS_PER_PAGE)
                    .for_each(|word| _ = word.fetch_add(0, Ordering::SeqCst));
            }
        }
    }

    /// Gives back every page. They read as zeros afterwards.
    pub fn release(&self) {
        // SAFETY: the memory is only seen as atomics, which may change at any time.
        unsafe { libc::madvise(self.start().cast(), self.size, libc::MADV_REMOVE) };
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Backing::Segment(address) = self.backing {
            // SAFETY: nothing refers to the memory any more.
            unsafe { libc::shmdt(address as *const _) };
        }
    }
}

/// Keeps a thread id in a shared word, which the kernel clears when this is dropped or we die,
/// however that happens.
///
/// The word is a robust futex. A robust `pthread_mutex_t` would keep pointers of ours in the
/// target's reach.
pub struct Presence {
    leave: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Presence {
    /// The word at `pulse_offset` keeps changing unless we are suspended.
    pub fn new(shared: Arc<Shared>, offset: usize, pulse_offset: usize) -> io::Result<Presence> {
        let ((leave, until_left), (report, registered)) = (mpsc::channel(), mpsc::channel());
        let thread = std::thread::Builder::new()
            .name("presence".into())
            .spawn(move || {
                let word = &shared.words()[offset / 8];
                // The kernel reads the list after this closure has ended: the head's three words,
                // then one entry.
                let list: &mut [usize; 4] = Box::leak(Box::default());
                let (head, entry) = (list.as_ptr().addr(), list.as_ptr().addr() + 24);
                *list = [entry, word.as_ptr().addr().wrapping_sub(entry), 0, head];
                // SAFETY: the list is valid for good, and this thread uses no robust mutex of
                // libc's, whose list it replaces.
                let result = unsafe {
                    let mut all = std::mem::zeroed();
                    libc::sigfillset(&mut all);
                    libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
                    check(libc::syscall(
                        libc::SYS_set_robust_list,
                        list.as_ptr(),
                        24_usize,
                    ))
                    .map(|_| libc::gettid())
                };
                let _ = report.send(result.map(|tid| word.store(tid as u64, Ordering::SeqCst)));
                while until_left.recv_timeout(PULSE_INTERVAL)
                    == Err(mpsc::RecvTimeoutError::Timeout)
                {
                    shared.words()[pulse_offset / 8].fetch_add(1, Ordering::Relaxed);
                }
                word.store(0, Ordering::SeqCst);
                // SAFETY: the list is emptied, since the word may be unmapped before this thread
                // has ended.
                unsafe { list.as_mut_ptr().write_volatile(head) };
            })?;
        registered.recv().map_err(io::Error::other)??;
        Ok(Presence {
            leave: Some(leave),
            thread: Some(thread),
        })
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        drop(self.leave.take());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
