//! `perf_event_open`: an event, its count, and the ring in which the kernel leaves its records.
//!
//! rustix has neither that call nor its ioctls.

use super::{Tid, check, page_size, timespec};
pub use perf_event_open_sys::bindings;
use rustix::event::{PollFd, PollFlags};
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// Where the first page of a ring says how far the kernel has written, and how far we have read.
const HEAD: usize = std::mem::offset_of!(bindings::perf_event_mmap_page, data_head);
const TAIL: usize = std::mem::offset_of!(bindings::perf_event_mmap_page, data_tail);

/// `size_of::<perf_event_header>()`.
const HEADER_BYTES: usize = 8;
/// The position of `size` in a `perf_event_header` that is read as one word.
const HEADER_SIZE_SHIFT: u32 = 48;

/// As arguments of `perf_event_open`.
const ANY_THREAD: i32 = -1;
const ANY_CPU: i32 = -1;
const NO_GROUP: i32 = -1;

/// What an event has counted, and for how many nanoseconds it was wanted and really had a counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub value: u64,
    pub enabled: u64,
    pub running: u64,
}

/// In a [`Scope`], the calling thread.
pub const OWN_THREAD: Tid = 0;

/// What an event watches.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Thread(Tid),
    ThreadOnCpu(Tid, u32),
    Cpu(u32),
    /// The processes of the cgroup whose directory this is.
    CgroupOnCpu(&'a File, u32),
}

/// An open event. Dropping it closes it.
pub struct PerfEvent(File);

impl PerfEvent {
    pub fn open(mut attributes: bindings::perf_event_attr, scope: Scope) -> io::Result<PerfEvent> {
        attributes.size = size_of_val(&attributes) as u32;
        attributes.read_format |= u64::from(
            bindings::PERF_FORMAT_TOTAL_TIME_ENABLED | bindings::PERF_FORMAT_TOTAL_TIME_RUNNING,
        );

        let (watched, cpu, flag) = match scope {
            Scope::Thread(tid) => (tid, ANY_CPU, 0),
            Scope::ThreadOnCpu(tid, cpu) => (tid, cpu as i32, 0),
            Scope::Cpu(cpu) => (ANY_THREAD, cpu as i32, 0),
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
                watched,
                cpu,
                NO_GROUP,
                flags,
            )
        })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(PerfEvent(unsafe { File::from_raw_fd(fd as i32) }))
    }

    /// A uprobe at an offset of a file, in the process of a thread. It takes no samples of its own.
    pub fn open_uprobe(path: &CStr, offset: u64, tid: Tid) -> io::Result<PerfEvent> {
        let kind = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
        let mut attributes = bindings::perf_event_attr {
            type_: kind.trim().parse().map_err(io::Error::other)?,
            ..Default::default()
        };
        attributes.uprobe_path = path.as_ptr().expose_provenance() as u64;
        attributes.probe_offset = offset;
        PerfEvent::open(attributes, Scope::Thread(tid))
    }

    pub fn descriptor(&self) -> i32 {
        self.0.as_raw_fd()
    }

    /// Makes the kernel run a program at each hit.
    pub fn set_program(&self, program: &super::bpf::Program) -> io::Result<()> {
        self.control(bindings::SET_BPF, program.descriptor())
    }

    fn control(&self, request: u32, number: i32) -> io::Result<()> {
        // SAFETY: the requests made through this function take a plain number.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, libc::c_long::from(number)) })
            .map(drop)
    }

    /// Enables or disables the event, and those that new threads have inherited from it.
    pub fn set_enabled(&self, is_enabled: bool) -> io::Result<()> {
        let request = if is_enabled {
            bindings::ENABLE
        } else {
            bindings::DISABLE
        };
        self.control(request, 0)
    }

    /// Enables the event until it has taken one sample.
    pub fn enable_once(&self) -> io::Result<()> {
        self.control(bindings::REFRESH, 1)
    }

    /// Makes the event write to the ring of another event on the same CPU.
    pub fn write_to(&self, ring: &Ring) -> io::Result<()> {
        self.control(bindings::SET_OUTPUT, ring.event.0.as_raw_fd())
    }

    /// Sets the distance between samples. The event starts its count towards the next sample anew.
    pub fn set_period(&self, period: u64) -> io::Result<()> {
        // SAFETY: the kernel reads the one word that it is pointed to.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), bindings::PERIOD as _, &raw const period) })
            .map(drop)
    }

    /// Makes the event of a tracepoint ignore the hits whose fields do not pass this test.
    pub fn set_filter(&self, filter: &CStr) -> io::Result<()> {
        let request = bindings::SET_FILTER;
        // SAFETY: the kernel only reads the string, up to its end.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, filter.as_ptr()) }).map(drop)
    }

    /// The count so far. An event keeps its last value when its thread has exited.
    pub fn read(&self) -> Option<Reading> {
        let [value, enabled, running] = self.read_words()?;
        Some(Reading {
            value,
            enabled,
            running,
        })
    }

    /// How many samples the kernel has dropped so far. `None` unless the event was opened with
    /// `PERF_FORMAT_LOST`.
    pub fn lost_samples(&self) -> Option<u64> {
        let [_value, _enabled, _running, lost] = self.read_words()?;
        Some(lost)
    }

    /// It fails unless `N` is the number of words in the event's `read_format`.
    fn read_words<const N: usize>(&self) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        if let Err(error) = (&self.0).read_exact(words.as_flattened_mut()) {
            log::trace!("cannot read {N} words from an event: {error}");
            return None;
        }
        Some(words.map(u64::from_ne_bytes))
    }
}

/// The ring buffer of an event. Its mapping is a page of control words, followed by the data.
pub struct Ring {
    event: PerfEvent,
    map: memmap2::MmapRaw,
    data_offset: usize,
    data_size: usize,
}

impl Ring {
    /// `size` is a power of two, and at least a page.
    pub fn map(event: PerfEvent, size: usize) -> io::Result<Ring> {
        let data_offset = page_size() as usize;
        let map = memmap2::MmapOptions::new()
            .len(data_offset + size)
            .map_raw(&event.0)?;

        Ok(Ring {
            event,
            map,
            data_offset,
            data_size: size,
        })
    }

    fn control_word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is that of an aligned word of the first page, which the kernel
        // accesses atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    pub fn event(&self) -> &PerfEvent {
        &self.event
    }

    /// How many bytes wait to be taken.
    pub fn waiting(&self) -> usize {
        let head = self.control_word(HEAD).load(Ordering::Acquire);
        let tail = self.control_word(TAIL).load(Ordering::Relaxed);
        (head.wrapping_sub(tail) as usize).min(self.data_size)
    }

    /// Hands over the records that are there now, oldest first. Those that come meanwhile stay for
    /// the next call.
    pub fn drain(&mut self, mut take: impl FnMut(Fields)) {
        let mut position = self.control_word(TAIL).load(Ordering::Relaxed) as usize;
        let end = position + self.waiting();

        while let Some(header) = self.fields(position, end).word() {
            let stated_length = (header >> HEADER_SIZE_SHIFT) as usize;
            let length = stated_length.clamp(HEADER_BYTES, end - position);
            take(self.fields(position, position + length));
            position += length;
        }

        self.control_word(TAIL).store(end as u64, Ordering::Release);
    }

    fn fields(&self, position: usize, end: usize) -> Fields<'_> {
        Fields {
            ring: self,
            position,
            end,
        }
    }
}

/// A cursor over one record in a ring, from its header on. The record is read in place, since most
/// of a sample is usually padding. Each method gives `None` if the record is too short.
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

    /// How many bytes of the record have not been read.
    pub fn left(&self) -> usize {
        self.end - self.position
    }

    pub fn skip(&mut self, length: usize) -> Option<()> {
        if length > self.left() {
            return None;
        }
        self.position += length;
        Some(())
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Option<()> {
        let size = self.ring.data_size;
        let start = self.position & (size - 1);
        self.skip(buffer.len())?;

        let (before_wrap, after_wrap) = buffer.split_at_mut(buffer.len().min(size - start));
        for (offset, part) in [(start, before_wrap), (0, after_wrap)] {
            // SAFETY: the range is within the mapping, and between tail and head, where the kernel
            // does not write.
            unsafe {
                let source = self.ring.map.as_ptr().add(self.ring.data_offset + offset);
                source.copy_to_nonoverlapping(part.as_mut_ptr(), part.len());
            }
        }
        Some(())
    }
}

/// Sleeps until one of the rings is filling up, or its thread has exited. Returns which have lost
/// their thread.
pub fn wait<'a>(rings: impl Iterator<Item = &'a Ring>, timeout: Duration) -> Vec<bool> {
    wait_for_events(rings.map(Ring::event), timeout)
}

/// The same for events that write to a ring. One that is inherited has lost its thread only when all
/// the heirs have exited too.
pub fn wait_for_events<'a>(
    events: impl Iterator<Item = &'a PerfEvent>,
    timeout: Duration,
) -> Vec<bool> {
    let mut polled: Vec<_> = events
        .map(|event| PollFd::new(&event.0, PollFlags::IN))
        .collect();

    if let Err(error) = rustix::event::poll(&mut polled, Some(&timespec(timeout))) {
        log::trace!("the wait for samples ended early: {error}");
    }

    let has_hung_up = |ring: &PollFd| ring.revents().contains(PollFlags::HUP);
    polled.iter().map(has_hung_up).collect()
}
