//! The records of a ring, and the attributes that ask for them. Every record has its thread and its
//! time. perf_event_open(2) gives their layouts.

mod side_band;

use crate::arch::{self, Registers};
use crate::model::Nanos;
use crate::sys::Tid;
use crate::sys::perf::Fields;
use crate::sys::perf::bindings::{self as perf, perf_event_attr};
use crate::target::maps::Mapping;
use crate::unwind::Memory;
use std::ops::Range;
use std::path::PathBuf;

/// The most of a stack that fits in a record.
pub const MAX_STACK_BYTES: u32 = 65_528;

/// A thread's registers and the top of its stack, from one instant. Nothing has been made of them
/// yet.
#[derive(Clone, Debug)]
pub struct RawSample {
    pub at: Nanos,
    pub cpu: u32,
    /// That of the breakpoint, if the format asks for it.
    pub address: u64,
    /// How many events it stands for, if the format asks for that.
    pub period: Option<u64>,
    /// `None` for a thread that has no user-space state, or that runs 32-bit code.
    pub registers: Option<Registers>,
    /// The bytes from the stack pointer up.
    pub stack: Vec<u8>,
    /// The addresses that the format asks for, innermost first.
    pub callchain: Vec<u64>,
    /// The first two words of a tracepoint's own fields, if the format asks for them.
    pub traced: [u64; 2],
    /// The id of the thread's cgroup, if the format asks for it.
    pub cgroup: Option<u64>,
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
        crate::arch::word_in_copy(&self.stack, self.registers?.sp(), address)
    }
}

/// Something that has happened to a thread.
#[derive(Debug)]
pub struct Record {
    pub at: Nanos,
    pub pid: Tid,
    pub tid: Tid,
    pub change: Change,
}

/// Takes the records from before `time` out of a list that is in the order of time.
pub(super) fn take_before(records: &mut Vec<Record>, time: Nanos) -> Vec<Record> {
    let count = records.partition_point(|record| record.at < time);
    let later = records.split_off(count);
    std::mem::replace(records, later)
}

/// What a record tells.
#[derive(Debug)]
pub enum Change {
    /// A sample from a clock or a counter.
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
    /// It has woken this thread, or the kernel has while it ran.
    Woke {
        woken: Tid,
        context: Context,
    },
    /// It was started by this thread.
    Born {
        parent_pid: Tid,
        parent_tid: Tid,
    },
    Exited,
    /// Its process has replaced its program.
    Executed,
    /// Its process has mapped code at these addresses, from this file or else from none.
    Mapped(Range<u64>, Option<PathBuf>),
    /// In place of `Mapped`, for an event that asks for the file's identity too.
    Loaded(Box<Mapping>),
    /// In place of `Executed`, from [`Format::parse_with_names`]. The thread has got a name, by an
    /// `exec` or on its own request.
    Named {
        name: String,
        by_exec: bool,
    },
    /// The ring had no room for so many records, of any thread.
    Lost(u64),
    /// The kernel holds samples back until its next tick, because they come too fast.
    Throttled,
}

/// What the thread of a record was doing when it woke another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    /// The waking is its own doing.
    Thread,
    /// It was interrupted, as by a timer or a disk.
    HardInterrupt,
    /// It was doing the kernel's deferred work, such as delivering packets.
    SoftInterrupt,
}

/// What the samples of an event hold.
#[derive(Clone, Copy)]
pub struct Format {
    pub stack_bytes: u32,
    pub with_address: bool,
    pub with_period: bool,
    pub with_traced: bool,
    /// This takes Linux 5.7.
    pub with_cgroup: bool,
    pub callchain: Callchain,
}

/// Which return addresses the kernel collects by itself for a sample.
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
    /// The format for profiles: as much of the stack as can be had.
    pub const STACKS: Format = Format {
        stack_bytes: MAX_STACK_BYTES,
        with_address: false,
        with_period: false,
        with_traced: false,
        with_cgroup: false,
        callchain: Callchain::FramePointers,
    };

    /// Makes an event take samples in this format.
    pub fn apply(self, attributes: &mut perf_event_attr) {
        identify_records(attributes);
        attributes.sample_type |=
            u64::from(perf::PERF_SAMPLE_REGS_USER | perf::PERF_SAMPLE_STACK_USER);
        attributes.sample_regs_user = arch::PERF_REGISTERS;
        attributes.sample_stack_user = self.stack_bytes;

        if self.with_address {
            attributes.sample_type |= u64::from(perf::PERF_SAMPLE_ADDR);
        }
        if self.with_period {
            attributes.sample_type |= u64::from(perf::PERF_SAMPLE_PERIOD);
        }
        if self.with_traced {
            attributes.sample_type |= u64::from(perf::PERF_SAMPLE_RAW);
        }
        if self.with_cgroup {
            attributes.sample_type |= u64::from(perf::PERF_SAMPLE_CGROUP);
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

    /// An event that samples the thread that leaves a CPU, once in `period` switches. It needs
    /// the right to sample in the kernel.
    pub(super) fn switches(self, period: u64) -> perf_event_attr {
        let mut attributes = software(perf::PERF_COUNT_SW_CONTEXT_SWITCHES, true);
        attributes.sample_period = period;
        self.apply(&mut attributes);
        attributes
    }

    /// `None` for a record of no interest. The samples of a process that is not `wanted` are
    /// dropped unread.
    pub fn parse(self, mut fields: Fields, wanted: impl Fn(Tid) -> bool) -> Option<Record> {
        let header = Header::read(&mut fields)?;
        if header.kind != perf::PERF_RECORD_SAMPLE {
            return side_band::parse(header, fields);
        }

        let (pid, tid) = read_ids(&mut fields)?;
        if !wanted(pid) {
            return None;
        }

        let sample = self.parse_sample(fields)?;
        Some(Record {
            at: sample.at,
            pid,
            tid,
            change: Change::Sample(Box::new(sample)),
        })
    }

    /// As [`Format::parse`], with a record for each new name of a thread.
    pub fn parse_with_names(self, fields: Fields, wanted: impl Fn(Tid) -> bool) -> Option<Record> {
        let mut body = fields.clone();
        let header = Header::read(&mut body)?;
        if header.kind != perf::PERF_RECORD_COMM {
            return self.parse(fields, wanted);
        }
        side_band::parse_name(header, body)
    }

    fn parse_sample(self, mut fields: Fields) -> Option<RawSample> {
        let at = fields.word()?;
        let address = if self.with_address { fields.word()? } else { 0 };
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
            address,
            period,
            registers: None,
            stack: Vec::new(),
            callchain,
            traced: [0; 2],
            cgroup: None,
        };

        if self.with_cgroup {
            let mut last = fields.clone();
            last.skip(last.left().checked_sub(size_of::<u64>())?)?;
            sample.cgroup = last.word();
        }
        if self.with_traced {
            sample.traced = read_traced(&mut fields)?;
        }
        if fields.word()? == u64::from(perf::PERF_SAMPLE_REGS_ABI_64) {
            // A worker that the kernel runs for the process has registers that are all zero.
            sample.registers =
                Registers::of_perf_sample(|| fields.word()).filter(|registers| registers.sp() != 0);
            sample.stack = read_stack(fields).unwrap_or_default();
        }
        Some(sample)
    }
}

/// The parts of `perf_event_header` that say what a record is.
#[derive(Clone, Copy)]
struct Header {
    kind: u32,
    misc: u16,
}

impl Header {
    fn read(fields: &mut Fields) -> Option<Header> {
        let word = fields.word()?;
        Some(Header {
            kind: word as u32,
            misc: (word >> 32) as u16,
        })
    }

    fn has(self, flag: u32) -> bool {
        u32::from(self.misc) & flag != 0
    }
}

/// The fields of a tracepoint follow their size, and begin with a word that all tracepoints have.
fn read_traced(fields: &mut Fields) -> Option<[u64; 2]> {
    let mut size = [0; 4];
    fields.read(&mut size)?;

    let mut own = fields.clone();
    fields.skip(u32::from_ne_bytes(size) as usize)?;
    let _common = own.word()?;
    Some([own.word()?, own.word()?])
}

/// The record has the size of the room that was asked for, then the room itself, then how much of
/// it was filled.
fn read_stack(mut fields: Fields) -> Option<Vec<u8>> {
    let room = fields.word()? as usize;
    let mut after = fields.clone();
    after.skip(room)?;

    let filled = after.word()? as usize;
    let mut bytes = vec![0; room.min(filled)];
    fields.read(&mut bytes)?;
    Some(bytes)
}

/// An event that counts nothing, and serves for its ring or for its records of switches.
pub(super) fn dummy() -> perf_event_attr {
    let mut attributes = software(perf::PERF_COUNT_SW_DUMMY, false);
    identify_records(&mut attributes);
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

/// Makes every record say its thread, its time and its CPU.
fn identify_records(attributes: &mut perf_event_attr) {
    attributes.sample_type =
        (perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_CPU).into();
    attributes.set_sample_id_all(1);
    attributes.set_use_clockid(1);
    attributes.clockid = libc::CLOCK_MONOTONIC;
}

/// Reads two ids that share a word.
fn read_ids(fields: &mut Fields) -> Option<(Tid, Tid)> {
    let word = fields.word()?;
    Some((word as Tid, (word >> 32) as Tid))
}
