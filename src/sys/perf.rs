//! `perf_event_open`: an event on one thread, its count, and the ring in which the kernel leaves its samples.

use super::{Tid, check};
pub use perf_event_open_sys::bindings;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const PAGE: usize = 4096;

/// What an event has counted, and for how many nanoseconds it was wanted and really had a counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub value: u64,
    pub enabled: u64,
    pub running: u64,
}

pub struct PerfEvent(File);

impl PerfEvent {
    /// The thread 0 is the calling one.
    pub fn open(mut attributes: bindings::perf_event_attr, tid: Tid) -> io::Result<PerfEvent> {
        attributes.size = size_of_val(&attributes) as u32;
        attributes.read_format =
            (bindings::PERF_FORMAT_TOTAL_TIME_ENABLED | bindings::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
        let flags = libc::c_ulong::from(bindings::PERF_FLAG_FD_CLOEXEC);
        // SAFETY: the attributes are valid for the size that they state, and outlive the call.
        let fd = check(unsafe { libc::syscall(libc::SYS_perf_event_open, &raw mut attributes, tid, -1, -1, flags) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(PerfEvent(unsafe { File::from_raw_fd(fd as i32) }))
    }

    /// It keeps its last value when the thread has exited.
    pub fn read(&self) -> Option<Reading> {
        let mut words = [[0; 8]; 3];
        (&self.0).read_exact(words.as_flattened_mut()).ok()?;
        let [value, enabled, running] = words.map(u64::from_ne_bytes);
        Some(Reading { value, enabled, running })
    }
}

pub struct Ring {
    event: PerfEvent,
    map: memmap2::MmapRaw,
}

impl Ring {
    /// `size` is a power of two, and at least a page.
    pub fn map(event: PerfEvent, size: usize) -> io::Result<Ring> {
        Ok(Ring { map: memmap2::MmapOptions::new().len(PAGE + size).map_raw(&event.0)?, event })
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is that of an aligned word of the first page, which the kernel accesses atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    /// Takes the oldest record, header included. Returns whether there was one.
    pub fn take(&mut self, record: &mut Vec<u8>) -> bool {
        let head = self.word(std::mem::offset_of!(bindings::perf_event_mmap_page, data_head));
        let tail = self.word(std::mem::offset_of!(bindings::perf_event_mmap_page, data_tail));
        let (size, start) = (self.map.len() - PAGE, tail.load(Ordering::Relaxed));
        let available = (head.load(Ordering::Acquire).wrapping_sub(start) as usize).min(size);
        let copy = |length: usize, record: &mut Vec<u8>| {
            let at = start as usize % size;
            let before_end = length.min(size - at);
            record.clear();
            for (offset, length) in [(at, before_end), (0, length - before_end)] {
                // SAFETY: the range is within the mapping, and between tail and head, where the kernel does not write.
                record.extend_from_slice(unsafe {
                    std::slice::from_raw_parts(self.map.as_ptr().add(PAGE + offset), length)
                });
            }
        };
        if available < 8 {
            return false;
        }
        copy(8, record);
        let length = usize::from(u16::from_ne_bytes([record[6], record[7]])).clamp(8, available);
        copy(length, record);
        tail.store(start.wrapping_add(length as u64), Ordering::Release);
        true
    }
}

/// Sleeps until one of the rings is filling up, or its thread has exited. Returns which have lost their thread.
pub fn wait<'a>(rings: impl Iterator<Item = &'a Ring>, timeout: Duration) -> Vec<bool> {
    let mut fds: Vec<_> =
        rings.map(|ring| libc::pollfd { fd: ring.event.0.as_raw_fd(), events: libc::POLLIN, revents: 0 }).collect();
    // SAFETY: the pointer and the length are those of one vector.
    unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, timeout.as_millis() as i32) };
    fds.iter().map(|fd| fd.revents & libc::POLLHUP != 0).collect()
}
