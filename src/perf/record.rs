//! The records of a ring, and the attributes that ask for them. Every record has its thread and its
//! time.

use crate::arch::{self, Registers};
use crate::model::Nanos;
use crate::sys::Tid;
use crate::sys::perf::Fields;
use crate::sys::perf::bindings::{self as perf, perf_event_attr};
use crate::unwind::Memory;
use std::ffi::{CStr, OsStr};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The most of a stack that fits in a record.
pub const MAX_STACK_BYTES: u32 = 65_528;
/// The thread, the time and the CPU, with which every record but a sample ends.
const TRAILER_BYTES: usize = 24;

/// A thread's registers and the top of its stack, from one instant. Nothing has been made of them
/// yet.
#[derive(Clone, Debug)]
pub struct RawSample {
    pub at: Nanos,
    pub cpu: u32,
    /// How many events it stands for, if the format asks for that.
    pub period: Option<u64>,
    /// `None` for a thread that has no user-space state, or that runs 32-bit code.
    pub registers: Option<Registers>,
    /// The bytes from the stack pointer up.
    pub stack: Vec<u8>,
    /// The addresses that the format asks for, innermost first.
    pub callchain: Vec<u64>,
}

impl RawSample {
    /// The addresses of the bytes that were copied.
    pub fn copied(&self) -> Range<u64> {
        let sp = self.registers.map_or(0, |registers| registers.sp());
        sp..sp.saturating_add(self.stack.len() as u64)
    }
}

impl Memory for RawSample {
    fn word(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.registers?.sp())?;
        Some(u64::from_le_bytes(
            *self.stack.get(offset as usize..)?.first_chunk()?,
        ))
    }
}

#[derive(Debug)]
pub struct Record {
    pub at: Nanos,
    pub pid: Tid,
    pub tid: Tid,
    pub change: Change,
}

#[derive(Debug)]
pub enum Change {
    Sample(Box<RawSample>),
    /// A sample from a switch. The thread's next record tells whether it was preempted or went to
    /// sleep.
    Leaving(Box<RawSample>),
    /// The thread was given a CPU.
    SwitchedIn,
    /// It lost its CPU, and could go on.
    Preempted,
    /// It gave up its CPU to wait for something.
    Slept,
    Born {
        parent_pid: Tid,
        parent_tid: Tid,
    },
    Exited,
    /// Its process has replaced its program.
    Executed,
    /// Its process has mapped code at these addresses, from this file or else from none.
    Mapped(Range<u64>, Option<PathBuf>),
    /// The ring had no room for so many records, of any thread.
    Lost(u64),
    /// The kernel holds samples back until its next tick, because they come too fast.
    Throttled,
}

/// What the samples of an event hold.
#[derive(Clone, Copy)]
pub struct Format {
    pub stack_bytes: u32,
    pub with_period: bool,
    pub callchain: Callchain,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callchain {
    None,
    /// The kernel's own frames.
    Kernel,
    /// Where the frame pointer leads in user space. That is a true stack only in code that keeps
    /// one.
    FramePointers,
}

impl Format {
    pub const STACKS: Format = Format {
        stack_bytes: MAX_STACK_BYTES,
        with_period: false,
        callchain: Callchain::FramePointers,
    };

    /// Has an event take samples in this format.
    pub fn apply(self, attributes: &mut perf_event_attr) {
        stamp(attributes);
        attributes.sample_type |=
            u64::from(perf::PERF_SAMPLE_REGS_USER | perf::PERF_SAMPLE_STACK_USER);
        attributes.sample_regs_user = arch::PERF_REGISTERS;
        attributes.sample_stack_user = self.stack_bytes;

        if self.with_period {
            attributes.sample_type |= u64::from(perf::PERF_SAMPLE_PERIOD);
        }
        attributes.sample_type |= u64::from(perf::PERF_SAMPLE_CALLCHAIN);
        attributes.set_exclude_callchain_user((self.callchain != Callchain::FramePointers).into());
        attributes.set_exclude_callchain_kernel((self.callchain != Callchain::Kernel).into());
    }

    /// An event that takes a sample after each `period` on a CPU.
    pub(super) fn clock(self, period: Nanos, with_kernel: bool) -> perf_event_attr {
        let mut attributes = software(perf::PERF_COUNT_SW_CPU_CLOCK, with_kernel);
        attributes.sample_period = period;
        attributes.set_exclude_idle(1);
        self.apply(&mut attributes);
        attributes
    }

    /// An event that samples the thread that leaves a CPU, once in `period` switches. It needs the
    /// kernel's share.
    pub(super) fn switches(self, period: u64) -> perf_event_attr {
        let mut attributes = software(perf::PERF_COUNT_SW_CONTEXT_SWITCHES, true);
        attributes.sample_period = period;
        self.apply(&mut attributes);
        attributes
    }

    /// `None` for a record of no interest. The samples of a process that is not `wanted` are
    /// dropped unread.
    pub fn parse(self, mut fields: Fields, wanted: impl Fn(Tid) -> bool) -> Option<Record> {
        let header = fields.word()?;
        let (kind, flags) = (header as u32, u32::from((header >> 32) as u16));

        if kind == perf::PERF_RECORD_SAMPLE {
            let (pid, tid) = pair(fields.word()?);
            let sample = wanted(pid).then(|| self.parse_sample(fields))??;
            return Some(Record {
                at: sample.at,
                pid,
                tid,
                change: Change::Sample(Box::new(sample)),
            });
        }

        let mut trailer = fields.clone();
        trailer.skip(fields.left().checked_sub(TRAILER_BYTES)?)?;
        let (mut pid, mut tid) = pair(trailer.word()?);
        let at = trailer.word()?;

        let has = |flag: u32| flags & flag != 0;
        let change = match kind {
            perf::PERF_RECORD_SWITCH | perf::PERF_RECORD_SWITCH_CPU_WIDE => match () {
                _ if !has(perf::PERF_RECORD_MISC_SWITCH_OUT) => Change::SwitchedIn,
                _ if has(perf::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT) => Change::Preempted,
                _ => Change::Slept,
            },
            // The trailer of a birth names the parent.
            perf::PERF_RECORD_FORK => {
                let (parent_pid, parent_tid);
                (pid, parent_pid) = pair(fields.word()?);
                (tid, parent_tid) = pair(fields.word()?);
                Change::Born {
                    parent_pid,
                    parent_tid,
                }
            }
            perf::PERF_RECORD_EXIT => Change::Exited,
            perf::PERF_RECORD_COMM if has(perf::PERF_RECORD_MISC_COMM_EXEC) => Change::Executed,
            perf::PERF_RECORD_MMAP => {
                let [_ids, start, length, _offset] = [
                    fields.word()?,
                    fields.word()?,
                    fields.word()?,
                    fields.word()?,
                ];
                Change::Mapped(start..start.saturating_add(length), read_path(fields))
            }
            perf::PERF_RECORD_LOST => {
                let [_event, count] = [fields.word()?, fields.word()?];
                Change::Lost(count)
            }
            perf::PERF_RECORD_THROTTLE => Change::Throttled,
            _ => return None,
        };
        Some(Record {
            at,
            pid,
            tid,
            change,
        })
    }

    fn parse_sample(self, mut fields: Fields) -> Option<RawSample> {
        let at = fields.word()?;
        let cpu = fields.word()? as u32;
        let period = if self.with_period {
            Some(fields.word()?)
        } else {
            None
        };

        let depth = fields.word()?;
        // The highest values are markers, not addresses.
        let callchain = (0..depth)
            .map_while(|_| fields.word())
            .filter(|&word| word < perf::PERF_CONTEXT_MAX)
            .collect();

        let mut sample = RawSample {
            at,
            cpu,
            period,
            registers: None,
            stack: Vec::new(),
            callchain,
        };
        if fields.word()? == u64::from(perf::PERF_SAMPLE_REGS_ABI_64) {
            // A worker that the kernel runs for the process has registers that are all zero.
            sample.registers =
                Registers::of_perf_sample(|| fields.word()).filter(|registers| registers.sp() != 0);
            sample.stack = read_stack(fields).unwrap_or_default();
        }
        Some(sample)
    }
}

/// The record has the room that was asked for, then the room itself, then how much of it was
/// filled.
fn read_stack(mut fields: Fields) -> Option<Vec<u8>> {
    let room = fields.word()? as usize;
    let mut after = fields.clone();
    after.skip(room)?;

    let mut bytes = vec![0; room.min(after.word()? as usize)];
    fields.read(&mut bytes)?;
    Some(bytes)
}

/// The kernel calls memory without a file `//anon`, `[heap]` and the like.
fn read_path(mut fields: Fields) -> Option<PathBuf> {
    let mut bytes = vec![0; fields.left().checked_sub(TRAILER_BYTES)?];
    fields.read(&mut bytes)?;

    let path = CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes();
    (path.starts_with(b"/") && !path.starts_with(b"//")).then(|| OsStr::from_bytes(path).into())
}

/// An event that counts nothing, and serves for its ring or for its records of switches.
pub(super) fn dummy() -> perf_event_attr {
    let mut attributes = software(perf::PERF_COUNT_SW_DUMMY, false);
    stamp(&mut attributes);
    attributes
}

fn software(config: u32, with_kernel: bool) -> perf_event_attr {
    let mut attributes = perf_event_attr {
        type_: perf::PERF_TYPE_SOFTWARE,
        config: config.into(),
        ..Default::default()
    };
    attributes.set_exclude_kernel((!with_kernel).into());
    attributes.set_exclude_hv(1);
    attributes
}

/// Has every record say its thread, its time and its CPU.
fn stamp(attributes: &mut perf_event_attr) {
    attributes.sample_type =
        (perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_CPU).into();
    attributes.set_sample_id_all(1);
    attributes.set_use_clockid(1);
    attributes.clockid = libc::CLOCK_MONOTONIC;
}

/// Two ids that share a word.
fn pair(word: u64) -> (Tid, Tid) {
    (word as Tid, (word >> 32) as Tid)
}
