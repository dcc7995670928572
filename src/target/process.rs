//! One process, live or in a core file: its threads, its memory and its view of the file system.

use super::core::{Core, CorePaths};
use super::live::Live;
use super::maps::{self, Mapping};
use super::signal::FatalSignal;
use super::source::{Abilities, Crashed, Identity, SavedThread, Source};
use super::status::Status;
use super::thread::Stat;
use crate::Result;
use crate::sys::Tid;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The bytes that a process has in memory.
#[derive(Clone, Copy)]
pub struct Resident {
    pub all: u64,
    /// Those of files and of shared memory.
    pub shareable: u64,
}

pub struct Process {
    identity: Identity,
    abilities: Abilities,
    source: Box<dyn Source>,
}

/// Opening a process, and what it can tell.
impl Process {
    /// Opens the process that has the thread `id`.
    pub fn open(id: Tid) -> Result<Process> {
        Live::open(id).map(Process::new)
    }

    /// Opens a live process that is about to die. It is read like a core.
    pub fn of_crashed(crashed: Crashed) -> Result<Process> {
        let mut live = Live::open(crashed.signal.tid)?;
        live.crashed = Some(crashed);
        Ok(Process::new(live))
    }

    /// Opens the process that a core file holds.
    pub fn of_core(paths: CorePaths) -> Result<Process> {
        Core::open(paths).map(Process::new)
    }

    fn new(source: impl Source + 'static) -> Process {
        Process {
            identity: source.identity(),
            abilities: source.abilities(),
            source: Box::new(source),
        }
    }

    pub(super) fn source(&self) -> &dyn Source {
        &*self.source
    }

    /// Checks that the process's stacks can be read. The check does not touch the process.
    pub fn check_access(&self) -> Result<()> {
        self.source.check_access()
    }

    /// Whether its threads can run, so that two reads may see different moments.
    pub fn can_run(&self) -> bool {
        self.abilities.can_run
    }

    /// Whether its ids, and those in its memory, can be looked up on this machine.
    pub fn has_current_ids(&self) -> bool {
        self.abilities.has_current_ids
    }

    /// Whether all that it has mapped can be read. A core leaves out what files hold, and may be
    /// cut short.
    pub fn has_all_memory(&self) -> bool {
        self.abilities.has_all_memory
    }

    /// Whether a thread that it does not list is certain to have exited.
    pub fn has_all_threads(&self) -> bool {
        self.abilities.has_all_threads
    }

    /// Whether every thread has a name. A core keeps only that of the main thread.
    pub fn has_thread_names(&self) -> bool {
        self.abilities.has_thread_names
    }

    /// What the user should know about how much of the process can be read.
    pub fn warning(&self) -> Option<String> {
        self.source.warning()
    }
}

/// The process as a whole.
impl Process {
    pub fn pid(&self) -> Tid {
        self.identity.pid
    }

    /// The parent that the process had when it was opened, or 0 if that is not known.
    pub fn parent(&self) -> Tid {
        self.identity.parent
    }

    /// Whether its threads know themselves by other ids than we do.
    pub fn in_pid_namespace(&self) -> bool {
        self.identity.in_pid_namespace
    }

    /// The process's name as `ps` shows it.
    pub fn command(&self) -> String {
        self.source.command()
    }

    pub fn command_line(&self) -> String {
        self.source.command_line()
    }

    /// What the process has written over its command line to say what it does, as PostgreSQL and
    /// nginx do. Such a title begins with the program's name and a colon.
    pub fn title(&self) -> Option<String> {
        let line = self.command_line();
        let (name, _) = line.split_once(": ")?;
        (!name.contains(' ')).then_some(line)
    }

    /// How much of the process is in memory. `None` once it has exited, when the kernel may say 0.
    pub fn resident(&self) -> Option<Resident> {
        let statm = self.read_optional_file(self.live_thread(), "statm")?;
        let mut pages = str::from_utf8(&statm).ok()?.split(' ').skip(1);
        let mut bytes = || Some(pages.next()?.parse::<u64>().ok()? * crate::sys::page_size());

        let resident = Resident {
            all: bytes()?,
            shareable: bytes()?,
        };
        (resident.all > 0).then_some(resident)
    }

    /// How long ago the process was started.
    pub fn age(&self) -> Option<Duration> {
        self.source.age()
    }

    /// The page faults of all its threads, those that have exited included.
    pub fn faults(&self) -> Option<u64> {
        let text = self.read_optional_file(self.pid(), "../../stat")?;
        Some(Stat::parse(&text)?.faults)
    }

    /// The address of the program's first instruction.
    pub fn entry(&self) -> Option<u64> {
        self.source.entry()
    }

    /// The path of an entry of `/proc/PID` such as `root`, `exe` or `fd/3`, by way of a live
    /// thread. For a core, `root` is our own root, `exe` is the program that the user gave, and all
    /// other entries lead nowhere.
    pub fn path(&self, entry: &str) -> PathBuf {
        self.source.path(entry)
    }

    /// The path of the file that the kernel has started. For a core, it is the program that the user
    /// gave.
    pub fn program_path(&self) -> Option<PathBuf> {
        let link = self.path("exe");
        if self.saved_in().is_some() {
            return link.is_file().then_some(link);
        }
        Some(maps::without_deleted_suffix(&link.read_link().ok()?).into())
    }

    /// How far the main thread's stack may grow. `None` if there is no limit, and for a core, which
    /// does not say.
    pub fn stack_limit(&self) -> Option<u64> {
        self.soft_limit("Max stack size")
    }

    /// How many more bytes the process may map. `None` if there is no limit.
    pub fn spare_address_space(&self) -> Option<u64> {
        let used_kib: u64 = self.status(self.live_thread())?.number("VmSize")?;
        let limit = self.soft_limit("Max address space")?;
        Some(limit.saturating_sub(used_kib << 10))
    }

    /// How many descriptors the process may have open.
    pub fn descriptor_limit(&self) -> Option<u64> {
        self.soft_limit("Max open files")
    }

    fn soft_limit(&self, name: &str) -> Option<u64> {
        let bytes = self.read_optional_file(self.live_thread(), "limits")?;
        let limits = str::from_utf8(&bytes).ok()?;
        let columns = limits.lines().find_map(|line| line.strip_prefix(name))?;
        columns.split_whitespace().next()?.parse().ok()
    }

    /// Reads a thread's file that the caller can do without.
    pub fn read_optional_file(&self, tid: Tid, name: &str) -> Option<Vec<u8>> {
        self.read_thread_file(tid, name)
            .inspect_err(|error| log::trace!("thread {tid}: cannot read {name}: {error}"))
            .ok()
    }
}

/// Its threads.
impl Process {
    /// The threads in the order of their creation. The list is empty once the process is gone.
    pub fn threads(&self) -> Vec<Tid> {
        self.source.threads()
    }

    /// As [`Self::threads`], without a main thread that has exited.
    pub fn live_threads(&self) -> Vec<Tid> {
        let is_live = |tid| self.stat(tid).is_some_and(|stat| !stat.is_exiting());

        let mut threads = self.threads();
        threads.retain(|&tid| tid != self.pid() || is_live(tid));
        threads
    }

    /// This is far cheaper than listing the threads.
    pub fn thread_count(&self) -> usize {
        self.source.thread_count()
    }

    /// A thread that was alive when it was last tried. Memory and files are reached through it,
    /// because a main thread that has exited has neither.
    pub fn live_thread(&self) -> Tid {
        self.source.live_thread()
    }

    /// Chooses [`Self::live_thread`] anew. Returns whether any thread is still alive.
    pub fn find_live_thread(&self) -> bool {
        self.source.find_live_thread()
    }

    /// As [`Self::find_live_thread`], but it waits for an `exec` by another thread than the main
    /// one. Meanwhile the main thread is a zombie, and gVisor lists no thread at all.
    pub fn await_live_thread(&self) -> bool {
        self.source.await_live_thread()
    }

    /// Opens `/proc/PID/task/TID/NAME`. For a core, the error is `Unsupported`.
    pub fn open_thread_file(&self, tid: Tid, name: &str) -> io::Result<File> {
        self.source.open_thread_file(tid, name)
    }

    pub fn read_thread_file(&self, tid: Tid, name: &str) -> io::Result<Vec<u8>> {
        self.source.read_thread_file(tid, name)
    }

    pub fn stat(&self, tid: Tid) -> Option<Stat> {
        self.source.stat(tid)
    }

    pub fn status(&self, tid: Tid) -> Option<Status> {
        self.source.status(tid)
    }

    /// The id that the thread has in its own pid namespace, which is the one that it writes into
    /// locks.
    pub fn own_tid(&self, tid: Tid) -> Option<Tid> {
        if !self.in_pid_namespace() {
            return Some(tid);
        }
        self.source.own_tid(tid)
    }

    /// The address of the C library's control block for the thread. It needs no stop.
    pub fn control_block(&self, tid: Tid) -> Option<u64> {
        self.source.control_block(tid)
    }

    pub fn read_word(&self, address: u64) -> Option<u64> {
        self.read_array(address).map(u64::from_le_bytes)
    }
}

/// Its memory.
impl Process {
    pub fn mappings(&self) -> io::Result<Vec<Mapping>> {
        self.source.mappings()
    }

    /// Reads as much as can be read from `address` on, and returns how much that was. Any failure
    /// other than an unmapped address is logged.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.source.read(address, buffer)
    }

    /// Copies `ranges` into `buffer`, back to back, up to the first byte that cannot be read.
    /// Returns the number of bytes.
    ///
    /// An address that is not mapped is no error. A thread that has exited is one, and so is a lack
    /// of permission.
    pub fn read_ranges(
        &self,
        tid: Tid,
        ranges: &[Range<u64>],
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        self.source.read_ranges(tid, ranges, buffer)
    }

    /// As [`Self::read_ranges`], through any live thread and for any number of ranges. An error is
    /// logged, and ends the copy.
    pub fn read_all(&self, ranges: &[Range<u64>], buffer: &mut [u8]) -> usize {
        self.source.read_all(ranges, buffer)
    }

    pub fn read_array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read(address, &mut bytes) == N).then_some(bytes)
    }
}

/// What only a process has that was saved in a file, or has crashed.
impl Process {
    /// The file that the process is read from.
    pub fn saved_in(&self) -> Option<&Path> {
        self.source.saved_in()
    }

    /// The registers of a thread that cannot run.
    pub fn saved_thread(&self, tid: Tid) -> Option<&SavedThread> {
        self.source.saved_thread(tid)
    }

    /// The signal that ended the process.
    pub fn fatal_signal(&self) -> Option<FatalSignal> {
        self.source.fatal_signal()
    }

    /// The signal that ended the process, if this is the thread that got it.
    pub fn fatal_signal_of(&self, tid: Tid) -> Option<FatalSignal> {
        self.fatal_signal().filter(|signal| signal.tid == tid)
    }

    /// The files on this machine that may be the one that the process had mapped from `path`, the
    /// likeliest first. They stand in for the memory that a core leaves out.
    pub fn stand_ins(&self, path: &Path) -> Vec<(PathBuf, File)> {
        self.source.stand_ins(path)
    }

    /// Whether the ELF header at this address comes from a stand-in, and so cannot prove that the
    /// stand-in is the right file.
    pub fn is_header_from_stand_in(&self, address: u64) -> bool {
        self.source.is_header_from_stand_in(address)
    }
}
