//! `perf_event_open`: an event, its count, and the ring in which the kernel leaves its records.

use super::{Tid, check};
use crate::sys::page_size;
pub use perf_event_open_sys::bindings;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const HEAD: usize = std::mem::offset_of!(bindings::perf_event_mmap_page, data_head);
const TAIL: usize = std::mem::offset_of!(bindings::perf_event_mmap_page, data_tail);

/// What an event has counted, and for how many nanoseconds it was wanted and really had a counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub value: u64,
    pub enabled: u64,
    pub running: u64,
}

/// What an event watches.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    /// The thread 0 is the calling one.
    Thread(Tid),
    ThreadOnCpu(Tid, u32),
    Cpu(u32),
    /// The processes of the cgroup whose directory this is.
    CgroupOnCpu(&'a File, u32),
}

pub struct PerfEvent(File);

impl PerfEvent {
    pub fn open(mut attributes: bindings::perf_event_attr, scope: Scope) -> io::Result<PerfEvent> {
        attributes.size = size_of_val(&attributes) as u32;
        attributes.read_format = (bindings::PERF_FORMAT_TOTAL_TIME_ENABLED
            | bindings::PERF_FORMAT_TOTAL_TIME_RUNNING)
            .into();

        let (who, cpu, flag) = match scope {
            Scope::Thread(tid) => (tid, -1, 0),
            Scope::ThreadOnCpu(tid, cpu) => (tid, cpu as i32, 0),
            Scope::Cpu(cpu) => (-1, cpu as i32, 0),
            Scope::CgroupOnCpu(directory, cpu) => (
                directory.as_raw_fd(),
                cpu as i32,
                bindings::PERF_FLAG_PID_CGROUP,
            ),
        };
        let flags = libc::c_ulong::from(bindings::PERF_FLAG_FD_CLOEXEC | flag);

        // SAFETY: the attributes are valid for the size that they state, and outlive the call.
        let fd = check(unsafe {
            libc::syscall(
                libc::SYS_perf_event_open,
                &raw mut attributes,
                who,
                cpu,
                -1,
                flags,
            )
        })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(PerfEvent(unsafe { File::from_raw_fd(fd as i32) }))
    }

    fn control(&self, request: u32, number: i32) -> io::Result<()> {
        // SAFETY: the requests made through this function take a plain number.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, libc::c_long::from(number)) })
            .map(drop)
    }

    /// It holds for the events that new threads have inherited from this one too.
    pub fn set_enabled(&self, is_enabled: bool) -> io::Result<()> {
        self.control(
            if is_enabled {
                bindings::ENABLE
            } else {
                bindings::DISABLE
            },
            0,
        )
    }

    /// Enables the event until it has taken one sample.
    pub fn enable_once(&self) -> io::Result<()> {
        self.control(bindings::REFRESH, 1)
    }

    /// Has the event write to the ring of another on the same CPU.
    pub fn write_to(&self, ring: &Ring) -> io::Result<()> {
        self.control(bindings::SET_OUTPUT, ring.event.0.as_raw_fd())
    }

    /// The event starts its count towards the next sample anew.
    pub fn set_period(&self, period: u64) -> io::Result<()> {
        // SAFETY: the kernel reads the one word that it is pointed to.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), bindings::PERIOD as _, &raw const period) })
            .map(drop)
    }

    /// It keeps its last value when the thread has exited.
    pub fn read(&self) -> Option<Reading> {
        let mut words = [[0; 8]; 3];
        (&self.0).read_exact(words.as_flattened_mut()).ok()?;
        let [value, enabled, running] = words.map(u64::from_ne_bytes);
        Some(Reading {
            value,
            enabled,
            running,
        })
    }
}

pub struct Ring {
    event: PerfEvent,
    map: memmap2::MmapRaw,
}

impl Ring {
    /// `size` is a power of two, and at least a page.
    pub fn map(event: PerfEvent, size: usize) -> io::Result<Ring> {
        Ok(Ring {
            map: memmap2::MmapOptions::new()
                .len(page_size() as usize + size)
                .map_raw(&event.0)?,
            event,
        })
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is that of an aligned word of the first page, which the kernel
        // accesses atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    pub fn event(&self) -> &PerfEvent {
        &self.event
    }

    /// How many bytes wait to be taken.
    pub fn waiting(&self) -> usize {
        let head = self.word(HEAD).load(Ordering::Acquire);
        (head.wrapping_sub(self.word(TAIL).load(Ordering::Relaxed)) as usize)
            .min(self.map.len() - page_size() as usize)
    }

    /// Hands over the records that are there now, oldest first. Those that come meanwhile stay for
    /// the next call.
    pub fn drain(&mut self, mut take: impl FnMut(Fields)) {
        let mut position = self.word(TAIL).load(Ordering::Relaxed) as usize;
        let end = position + self.waiting();

        while let Some(header) = (Fields {
            ring: self,
            position,
            end,
        })
        .word()
        {
            let length = ((header >> 48) as usize).clamp(8, end - position);
            take(Fields {
                ring: self,
                position,
                end: position + length,
            });
            position += length;
        }

        self.word(TAIL).store(end as u64, Ordering::Release);
    }
}

/// One record in a ring, from its header on. It is read in place, since most of a sample is usually
/// padding.
#[derive(Clone)]
pub struct Fields<'a> {
    ring: &'a Ring,
    position: usize,
    end: usize,
}

impl Fields<'_> {
    pub fn word(&mut self) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(&mut bytes)?;
        Some(u64::from_ne_bytes(bytes))
    }

    pub fn left(&self) -> usize {
        self.end - self.position
    }

    pub fn skip(&mut self, length: usize) -> Option<()> {
        (length <= self.left()).then(|| self.position += length)
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Option<()> {
        let size = self.ring.map.len() - page_size() as usize;
        let start = self.position & (size - 1);
        self.skip(buffer.len())?;

        let (before_wrap, after_wrap) = buffer.split_at_mut(buffer.len().min(size - start));
        for (offset, part) in [(start, before_wrap), (0, after_wrap)] {
            // SAFETY: the range is within the mapping, and between tail and head, where the kernel
            // does not write.
            unsafe {
                self.ring
                    .map
                    .as_ptr()
                    .add(page_size() as usize + offset)
                    .copy_to_nonoverlapping(part.as_mut_ptr(), part.len())
            };
        }
        Some(())
    }
}

/// Sleeps until one of the rings is filling up, or its thread has exited. Returns which have lost
/// their thread.
pub fn wait<'a>(rings: impl Iterator<Item = &'a Ring>, timeout: Duration) -> Vec<bool> {
    let mut fds: Vec<_> = rings
        .map(|ring| libc::pollfd {
            fd: ring.event.0.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        })
        .collect();
    let timeout = libc::timespec {
        tv_sec: timeout.as_secs() as _,
        tv_nsec: timeout.subsec_nanos() as _,
    };
    // SAFETY: the pointer and the length are those of one vector, and the timeout outlives the
    // call.
    unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, &timeout, std::ptr::null()) };
    fds.iter()
        .map(|fd| fd.revents & libc::POLLHUP != 0)
        .collect()
}
