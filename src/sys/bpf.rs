//! The `bpf` system call: maps, programs, and the links that make the kernel run them. Each is a
//! descriptor, so none of it outlives us.
//!
//! rustix does not have this call.

use super::{Tid, check};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP: u32 = 1;
const MAP_UPDATE: u32 = 2;
const PROGRAM_LOAD: u32 = 5;
const RAW_TRACEPOINT_OPEN: u32 = 17;
const LINK_CREATE: u32 = 28;
const UPROBE_MULTI: u32 = 48;
/// The kernel lets a program write perf records only under a licence that it knows.
const LICENCE: &CStr = c"Dual MIT/GPL";

/// Makes the call with a `bpf_attr`, which is given as words.
///
/// # Safety
///
/// Each address among the words must be valid for what the command does with it.
unsafe fn call(command: u32, attributes: &[u64]) -> io::Result<i32> {
    let size = size_of_val(attributes);
    // SAFETY: the attributes have this size, and the caller vouches for the rest.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size) };
    Ok(check(result)? as i32)
}

/// As [`call`], for a command that returns a new descriptor.
unsafe fn open(command: u32, attributes: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes, and nothing else owns a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(call(command, attributes)?)) }
}

/// Two fields of 32 bits that share a word.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

fn address<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

/// Before Linux 5.11, maps count as locked memory, even for root.
pub fn lift_memory_limit() {
    let unlimited = Rlimit {
        current: None,
        maximum: None,
    };
    if super::kernel::version() < Some((5, 11))
        && let Err(error) = setrlimit(Resource::Memlock, unlimited)
    {
        log::debug!("cannot lift the limit on locked memory: {error}");
    }
}

#[derive(Clone, Copy)]
pub enum MapKind {
    Hash = 1,
    Array = 2,
    /// It has the descriptor of a perf event for each CPU.
    Events = 4,
    /// A hash table that drops its least used entry when it is full.
    Cache = 9,
}

/// A table that programs share with each other and with us. Its sizes are in bytes.
pub struct Map<const KEY: usize, const VALUE: usize>(OwnedFd);

impl<const KEY: usize, const VALUE: usize> Map<KEY, VALUE> {
    pub fn new(kind: MapKind, entries: u32) -> io::Result<Self> {
        let attributes = [pair(kind as u32, KEY as u32), pair(VALUE as u32, entries)];
        // SAFETY: there is no address.
        unsafe { open(MAP_CREATE, &attributes).map(Map) }
    }

    pub fn descriptor(&self) -> i32 {
        self.0.as_raw_fd()
    }

    pub fn set(&self, key: [u8; KEY], value: [u8; VALUE]) -> io::Result<()> {
        let attributes = [self.descriptor() as u64, address(&key), address(&value)];
        // SAFETY: the key and the value have the sizes with which the map was made.
        unsafe { call(MAP_UPDATE, &attributes).map(drop) }
    }

    pub fn get(&self, key: [u8; KEY]) -> io::Result<[u8; VALUE]> {
        let mut value = [0; VALUE];
        let place = value.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: as in `set`. No kind of map here has a value for each CPU.
        unsafe {
            call(
                MAP_LOOKUP,
                &[self.descriptor() as u64, address(&key), place],
            )?
        };
        Ok(value)
    }
}

/// What will run a program.
#[derive(Clone, Copy)]
pub enum Trigger {
    /// A perf event of the `uprobe` kind.
    UprobeEvent,
    /// [`Program::link_to_uprobes`].
    UprobeLink,
    RawTracepoint,
}

/// A program that the kernel has verified.
pub struct Program(OwnedFd);

/// The kernel runs a program for as long as this lasts. Dropping it can take tens of milliseconds.
pub struct Link(#[expect(dead_code, reason = "it is only kept open")] OwnedFd);

impl Program {
    pub fn load(trigger: Trigger, instructions: &[u64]) -> io::Result<Program> {
        let (kind, attach_type) = match trigger {
            Trigger::UprobeEvent => (2, 0),
            Trigger::UprobeLink => (2, UPROBE_MULTI),
            Trigger::RawTracepoint => (17, 0),
        };

        let mut attributes = [0; 9];
        attributes[0] = pair(kind, instructions.len() as u32);
        attributes[1] = address(instructions);
        attributes[2] = address(LICENCE);
        attributes[6] = u64::from_le_bytes(*b"rtop\0\0\0\0");
        attributes[8] = pair(0, attach_type);
        // SAFETY: the instructions have the stated number, and the licence is terminated.
        unsafe { open(PROGRAM_LOAD, &attributes).map(Program) }
    }

    pub fn descriptor(&self) -> i32 {
        self.0.as_raw_fd()
    }

    pub fn link_to_tracepoint(&self, name: &CStr) -> io::Result<Link> {
        let attributes = [address(name), self.descriptor() as u64];
        // SAFETY: the name is terminated.
        unsafe { open(RAW_TRACEPOINT_OPEN, &attributes).map(Link) }
    }

    /// Puts uprobes at these offsets of a file, in one process. It needs Linux 6.6.
    pub fn link_to_uprobes(&self, path: &CStr, offsets: &[u64], pid: Tid) -> io::Result<Link> {
        let attributes = [
            self.descriptor() as u64,
            UPROBE_MULTI.into(),
            address(path),
            address(offsets),
            0,
            0,
            offsets.len() as u64,
            pair(pid as u32, 0),
        ];
        // SAFETY: the path is terminated, and the offsets have the stated number.
        unsafe { open(LINK_CREATE, &attributes).map(Link) }
    }
}
