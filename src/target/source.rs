//! What a live process and a core file each have to provide.

use super::maps::Mapping;
use super::signal::FatalSignal;
use super::status::Status;
use super::thread::Stat;
use crate::Result;
use crate::arch::syscall::Syscall;
use crate::arch::{OtherRegisters, Registers};
use crate::sys::Tid;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A thread that cannot run, as a core has it.
pub struct SavedThread {
    pub registers: Registers,
    pub other_registers: OtherRegisters,
    /// The system call that the thread was returning from, and its result.
    pub returning: Option<(Syscall, i64)>,
}

/// A live process whose threads are all held, because one of them has got a fatal signal.
pub struct Crashed {
    pub signal: FatalSignal,
    pub threads: FxHashMap<Tid, SavedThread>,
}

/// What is known of a process from the moment when it is opened.
#[derive(Clone, Copy)]
pub struct Identity {
    pub pid: Tid,
    /// 0 if the parent is not known.
    pub parent: Tid,
    pub in_pid_namespace: bool,
}

/// What a source can tell.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub can_run: bool,
    pub has_current_ids: bool,
    pub has_all_memory: bool,
    pub has_all_threads: bool,
    pub has_thread_names: bool,
}

/// Where the facts about a process come from. The methods and fields of the same names are
/// documented on [`Process`](super::Process).
pub trait Source: Send + Sync {
    fn identity(&self) -> Identity;
    fn abilities(&self) -> Abilities;
    fn check_access(&self) -> Result<()>;

    fn command(&self) -> String;
    fn command_line(&self) -> String;
    fn entry(&self) -> Option<u64>;
    fn path(&self, entry: &str) -> PathBuf;

    fn threads(&self) -> Vec<Tid>;
    fn thread_count(&self) -> usize;
    fn live_thread(&self) -> Tid;
    fn find_live_thread(&self) -> bool;
    fn await_live_thread(&self) -> bool;
    fn stat(&self, tid: Tid) -> Option<Stat>;
    /// This is asked only of a process that is in another pid namespace.
    fn own_tid(&self, tid: Tid) -> Option<Tid>;
    fn control_block(&self, tid: Tid) -> Option<u64>;

    fn mappings(&self) -> io::Result<Vec<Mapping>>;
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize;
    fn read_ranges(&self, tid: Tid, ranges: &[Range<u64>], buffer: &mut [u8]) -> io::Result<usize>;
    fn read_all(&self, ranges: &[Range<u64>], buffer: &mut [u8]) -> usize;

    // A source that has no `/proc` behind it leaves the next four as they are.

    fn age(&self) -> Option<Duration> {
        None
    }

    fn status(&self, _tid: Tid) -> Option<Status> {
        None
    }

    fn open_thread_file(&self, _tid: Tid, _name: &str) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn read_thread_file(&self, tid: Tid, name: &str) -> io::Result<Vec<u8>> {
        let file = self.open_thread_file(tid, name)?;
        let mut bytes = Vec::with_capacity(1024);
        // `take` spares the `statx` and `lseek` with which a `File` tries to learn its size.
        file.take(u64::MAX).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    // A source whose threads can run leaves the rest as they are.

    fn saved_in(&self) -> Option<&Path> {
        None
    }

    fn saved_thread(&self, _tid: Tid) -> Option<&SavedThread> {
        None
    }

    fn fatal_signal(&self) -> Option<FatalSignal> {
        None
    }

    fn stand_ins(&self, _path: &Path) -> Vec<(PathBuf, File)> {
        Vec::new()
    }

    fn is_header_from_stand_in(&self, _address: u64) -> bool {
        false
    }

    fn warning(&self) -> Option<String> {
        None
    }
}
