//! Memory that is shared with the target. The target can write anything there, so it is only ever
//! seen as atomics.
//!
//! rustix has neither System V shared memory nor `set_robust_list`.

use super::{Tid, check, own, page_size, signal};
use rustix::fs::{FallocateFlags, SealFlags};
use rustix::mm::Advice;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

const WORD_BYTES: usize = size_of::<u64>();
const PULSE_INTERVAL: Duration = Duration::from_millis(50);

/// Our mapping of the shared memory.
pub struct Shared {
    backing: Backing,
    size: usize,
}

enum Backing {
    File {
        file: File,
        map: memmap2::MmapRaw,
    },
    /// A System V segment, and the address at which we have attached it.
    Segment {
        address: usize,
    },
}

impl Shared {
    /// Gives a new memfd its size, and seals it so that neither side can cut the other's mapping
    /// short.
    pub fn of_memfd(file: File, size: usize) -> io::Result<Shared> {
        file.set_len(size as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Shared::of_file(file, size)
    }

    /// Maps a file in memory that has the size already, and that the target has no descriptor to
    /// shorten with.
    pub fn of_file(file: File, size: usize) -> io::Result<Shared> {
        let map = memmap2::MmapOptions::new().len(size).map_raw(&file)?;
        Ok(Shared {
            backing: Backing::File { file, map },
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

            // The segment is marked as removed even if it could not be attached.
            let address = check(libc::shmat(id, std::ptr::null(), 0) as isize);
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            let shared = Shared {
                backing: Backing::Segment {
                    address: address? as usize,
                },
                size,
            };

            let mut status: libc::shmid_ds = std::mem::zeroed();
            status.shm_perm.uid = owner;
            status.shm_perm.gid = own::gid();
            status.shm_perm.mode = OWNER_ONLY as _;
            check(libc::shmctl(id, libc::IPC_SET, &mut status))?;
            Ok((shared, id))
        }
    }

    fn start(&self) -> *mut u8 {
        match &self.backing {
            Backing::File { map, .. } => map.as_mut_ptr(),
            Backing::Segment { address } => *address as *mut u8,
        }
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, cannot shrink, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start().cast(), self.size / WORD_BYTES) }
    }

    /// Starts to fetch the cache line of this byte.
    pub fn prefetch(&self, offset: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 has it.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.start().wrapping_add(offset).cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            let address = self.start().wrapping_add(offset);
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
        }
    }

    /// Allocates every page now, so that it is charged to our cgroup and not to the target's.
    pub fn allocate(&self) {
        match &self.backing {
            Backing::File { file, .. } => {
                let size = self.size as u64;
                if let Err(error) = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size) {
                    log::debug!("cannot allocate the shared memory ahead of its use: {error}");
                }
            }
            Backing::Segment { .. } => {
                let words_per_page = page_size() as usize / WORD_BYTES;
                for word in self.words().iter().step_by(words_per_page) {
                    // This writes to the page without changing it.
                    word.fetch_add(0, Ordering::SeqCst);
                }
            }
        }
    }

    /// Gives back every page. They read as zeros afterwards.
    pub fn release(&self) {
        let start = self.start().cast();
        // SAFETY: the memory is only seen as atomics, which may change at any time.
        let released = unsafe { rustix::mm::madvise(start, self.size, Advice::LinuxRemove) };

        if let Err(error) = released {
            log::debug!("cannot give back the pages of the shared memory: {error}");
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Backing::Segment { address } = self.backing {
            // SAFETY: nothing refers to the memory any more.
            unsafe { libc::shmdt(address as *const _) };
        }
    }
}

/// Tells the target that we are alive. It keeps the id of a thread of ours in a shared word, which
/// the kernel clears when we die, however that happens. Dropping this clears the word too.
///
/// The word is a robust futex. A robust `pthread_mutex_t` would keep pointers of ours in the
/// target's reach.
pub struct LivenessFutex {
    /// Dropping it ends the thread.
    keep_running: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl LivenessFutex {
    /// The thread id goes to the word at `offset`. The word at `pulse_offset` keeps changing unless
    /// we are suspended.
    pub fn new(
        shared: Arc<Shared>,
        offset: usize,
        pulse_offset: usize,
    ) -> io::Result<LivenessFutex> {
        let (keep_running, until_dropped) = mpsc::channel();
        let (report, registered) = mpsc::channel();

        let hold_futex = move || {
            let futex = &shared.words()[offset / WORD_BYTES];
            let pulse = &shared.words()[pulse_offset / WORD_BYTES];
            signal::block_all();

            let list = RobustList::leak(futex);
            let result = list.register();
            // The receiver exists until this has arrived.
            let _ = report.send(result.map(|tid| futex.store(tid as u64, Ordering::SeqCst)));

            while until_dropped.recv_timeout(PULSE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                pulse.fetch_add(1, Ordering::Relaxed);
            }

            // The memory may be unmapped before this thread has ended, so the kernel must not look
            // at the futex then.
            futex.store(0, Ordering::SeqCst);
            list.clear();
        };
        let thread = std::thread::Builder::new()
            .name("presence".into())
            .spawn(hold_futex)?;

        registered.recv().map_err(io::Error::other)??;
        Ok(LivenessFutex {
            keep_running: Some(keep_running),
            thread: Some(thread),
        })
    }
}

impl Drop for LivenessFutex {
    fn drop(&mut self) {
        drop(self.keep_running.take());

        if let Some(thread) = self.thread.take()
            && thread.join().is_err()
        {
            log::debug!("the presence thread has panicked");
        }
    }
}

/// The kernel's `struct robust_list_head`, followed by the only entry of its circular list.
#[repr(C)]
#[derive(Default)]
struct RobustList {
    /// The address of the first entry, or that of the head if the list is empty.
    first: usize,
    /// The distance from an entry to its futex.
    futex_offset: usize,
    list_op_pending: usize,
    /// An entry holds only the address of the next one.
    entry: usize,
}

impl RobustList {
    const HEAD_BYTES: usize = std::mem::offset_of!(RobustList, entry);

    /// A list of one futex. It is leaked, because the kernel reads it after the thread's own code
    /// has ended.
    fn leak(futex: &AtomicU64) -> &'static mut RobustList {
        let list: &mut RobustList = Box::leak(Box::default());
        let entry = list.address() + Self::HEAD_BYTES;

        list.first = entry;
        list.futex_offset = futex.as_ptr().addr().wrapping_sub(entry);
        list.entry = list.address();
        list
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Makes this the list of the calling thread, and returns the id of that thread. It replaces
    /// libc's list, so the thread must use no robust mutex of libc's.
    fn register(&self) -> io::Result<Tid> {
        let head = std::ptr::from_ref(self);
        // SAFETY: the list is leaked, and so is valid for good.
        check(unsafe { libc::syscall(libc::SYS_set_robust_list, head, Self::HEAD_BYTES) })?;
        Ok(rustix::thread::gettid().as_raw_pid())
    }

    fn clear(&mut self) {
        let head = self.address();
        // SAFETY: the pointer is to our own field. The write is volatile since only the kernel
        // reads it.
        unsafe { (&raw mut self.first).write_volatile(head) };
    }
}
