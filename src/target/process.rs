//! One process: its threads, its memory and its view of the file system.

use super::core::{Core, CorePaths, FatalSignal, SavedThread};
use super::maps::{self, Mapping};
use super::shortage;
use super::thread::Stat;
use crate::sys::{self, Tid};
use crate::{Error, Refusal, Result, text};
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, Ordering};

/// The `Key: value` lines of a `status` file.
pub struct Status(String);

impl Status {
    pub fn read(path: &str) -> io::Result<Status> {
        Ok(Status(
            String::from_utf8_lossy(&fs::read(path).inspect_err(shortage::note)?).into_owned(),
        ))
    }

    pub fn words(&self, key: &str) -> std::str::SplitAsciiWhitespace<'_> {
        let value = self
            .0
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        value.unwrap_or_default().split_ascii_whitespace()
    }

    pub fn number<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.words(key).next()?.parse().ok()
    }
}

enum Source {
    /// `/proc/PID/task`. Reading through it fails once the process is gone, even if its pid is used
    /// again.
    Live(File),
    /// Its ids may be those of other processes by now, so nothing is ever looked up by them.
    Core(Box<Core>),
}

pub struct Process {
    pid: Tid,
    source: Source,
    /// A thread that was alive when last tried. A main thread that has exited has no memory and no
    /// files.
    live: AtomicI32,
    in_pid_namespace: bool,
    parent: Tid,
}

impl Process {
    /// Opens the process that has the thread `id`.
    pub fn open(id: Tid) -> Result<Process> {
        let failed = |error: io::Error| match sys::is_gone(&error) {
            true => absent(id),
            false => Error::io(format!("cannot read /proc/{id}"))(error),
        };
        let status = Status::read(&format!("/proc/{id}/status")).map_err(failed)?;
        let pid = status.number("Tgid").unwrap_or(id);
        let tasks = File::open(format!("/proc/{pid}/task"))
            .inspect_err(shortage::note)
            .map_err(failed)?;
        let (in_pid_namespace, parent) = (
            status.words("NSpid").count() > 1,
            status.number("PPid").unwrap_or(0),
        );
        let process = Process {
            pid,
            source: Source::Live(tasks),
            live: pid.into(),
            in_pid_namespace,
            parent,
        };
        process.find_live_thread();
        Ok(process)
    }

    /// Opens the process that a core file holds.
    pub fn of_core(paths: CorePaths) -> Result<Process> {
        let core = Box::new(Core::open(paths)?);
        let (pid, in_pid_namespace) = (core.pid, !core.own_ids.is_empty());
        Ok(Process {
            pid,
            source: Source::Core(core),
            live: pid.into(),
            in_pid_namespace,
            parent: 0,
        })
    }

    pub(super) fn core(&self) -> Option<&Core> {
        match &self.source {
            Source::Live(_) => None,
            Source::Core(core) => Some(core),
        }
    }

    /// Whether its threads can run, so that two reads may see different moments.
    pub fn can_run(&self) -> bool {
        self.core().is_none()
    }

    /// Whether its ids, and those in its memory, can be looked up on this machine.
    pub fn has_current_ids(&self) -> bool {
        self.core().is_none()
    }

    /// Whether all that it has mapped can be read. A core leaves out what files hold, and may be
    /// cut short.
    pub fn has_all_memory(&self) -> bool {
        self.core().is_none()
    }

    /// Whether a thread that it does not list is certain to have exited.
    pub fn has_all_threads(&self) -> bool {
        self.core().is_none_or(Core::has_all_threads)
    }

    /// Whether every thread has a name. A core keeps only that of the main thread.
    pub fn has_thread_names(&self) -> bool {
        self.core().is_none()
    }

    /// The registers of a thread that cannot run.
    pub fn saved_thread(&self, tid: Tid) -> Option<&SavedThread> {
        self.core()?.thread(tid)
    }

    /// The file that it is read from.
    pub fn saved_in(&self) -> Option<&Path> {
        self.core().map(|core| core.path.as_path())
    }

    /// The files on this machine that may hold the memory that it lacks of the file at `path`, the
    /// likeliest first.
    pub fn stand_ins(&self, path: &Path) -> Vec<(PathBuf, File)> {
        self.core()
            .map(|core| core.candidates(path).collect())
            .unwrap_or_default()
    }

    /// Whether the ELF header at this address comes from such a file, and so proves nothing about
    /// it.
    pub fn is_header_from_stand_in(&self, address: u64) -> bool {
        self.core().is_some_and(|core| core.is_borrowed(address))
    }

    /// What the user should know about how much of it can be read.
    pub fn warning(&self) -> Option<String> {
        self.core()?.warning()
    }

    /// The signal that ended it.
    pub fn fatal_signal(&self) -> Option<FatalSignal> {
        self.core()?.signal
    }

    /// The signal that ended it, if this is the thread that got it.
    pub fn fatal_signal_of(&self, tid: Tid) -> Option<FatalSignal> {
        self.fatal_signal().filter(|signal| signal.tid == tid)
    }

    fn tasks(&self) -> io::Result<&File> {
        match &self.source {
            Source::Live(tasks) => Ok(tasks),
            Source::Core(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    pub fn pid(&self) -> Tid {
        self.pid
    }

    /// The parent that it had when it was opened.
    pub fn parent(&self) -> Tid {
        self.parent
    }

    pub fn in_pid_namespace(&self) -> bool {
        self.in_pid_namespace
    }

    /// The process's name as `ps` shows it.
    pub fn command(&self) -> String {
        self.core()
            .map(|core| core.command.clone())
            .or_else(|| Some(self.stat(self.pid)?.name))
            .unwrap_or_default()
    }

    pub fn age(&self) -> Option<std::time::Duration> {
        self.tasks().ok()?;
        let uptime: f64 = fs::read_to_string("/proc/uptime")
            .ok()?
            .split(' ')
            .next()?
            .parse()
            .ok()?;
        std::time::Duration::try_from_secs_f64(
            (uptime - self.stat(self.pid)?.started as f64 / 100.0).max(0.0),
        )
        .ok()
    }

    /// The page faults of all its threads, those that have exited included.
    pub fn faults(&self) -> Option<u64> {
        Some(Stat::parse(&self.read_thread_file(self.pid, "../../stat").ok()?)?.faults)
    }

    pub fn command_line(&self) -> String {
        if let Some(core) = self.core() {
            return core.command_line.clone();
        }
        let bytes = self
            .through_live_thread(|tid| fs::read(format!("/proc/{tid}/cmdline")))
            .unwrap_or_default();
        text::from_bytes(&bytes[..bytes.len().min(4096)])
            .replace('\0', " ")
            .trim_end()
            .to_owned()
    }

    /// The threads in the order of their creation. Empty once the process is gone.
    pub fn threads(&self) -> Vec<Tid> {
        if let Some(core) = self.core() {
            return core.tids();
        }
        let Ok(entries) =
            fs::read_dir(format!("/proc/{}/task", self.pid)).inspect_err(shortage::note)
        else {
            return Vec::new();
        };
        entries
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .collect()
    }

    /// The same without a main thread that has exited.
    pub fn live_threads(&self) -> Vec<Tid> {
        let is_live =
            |&tid: &Tid| tid != self.pid || self.stat(tid).is_some_and(|stat| !stat.is_exiting());
        self.threads().into_iter().filter(is_live).collect()
    }

    /// Far cheaper than listing the threads: the directory has a link for each.
    pub fn thread_count(&self) -> usize {
        match &self.source {
            Source::Live(tasks) => tasks
                .metadata()
                .map_or(0, |metadata| metadata.nlink().saturating_sub(2) as usize),
            Source::Core(core) => core.tids().len(),
        }
    }

    pub fn open_thread_file(&self, tid: Tid, name: &str) -> io::Result<File> {
        sys::fs::open_at(self.tasks()?, &format!("{tid}/{name}")).inspect_err(shortage::note)
    }

    pub fn read_thread_file(&self, tid: Tid, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(1024);
        // `take` spares the `statx` and `lseek` with which a `File` tries to learn its size.
        self.open_thread_file(tid, name)?
            .take(u64::MAX)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn stat(&self, tid: Tid) -> Option<Stat> {
        if let Some(core) = self.core() {
            return core.stat(tid);
        }
        // One read has all that we use of it.
        let mut text = [0; 1024];
        let length = self
            .open_thread_file(tid, "stat")
            .ok()?
            .read(&mut text)
            .ok()?;
        Stat::parse(&text[..length])
    }

    pub fn status(&self, tid: Tid) -> Option<Status> {
        self.tasks().ok()?;
        Status::read(&format!("/proc/{}/task/{tid}/status", self.pid)).ok()
    }

    /// The id that the thread has in its own pid namespace, which is the one that it writes into
    /// locks.
    pub fn own_tid(&self, tid: Tid) -> Option<Tid> {
        if !self.in_pid_namespace {
            return Some(tid);
        }
        if let Some(core) = self.core() {
            return core.own_ids.get(&tid).copied();
        }
        self.status(tid)?.words("NSpid").last()?.parse().ok()
    }

    pub fn live_thread(&self) -> Tid {
        self.live.load(Ordering::Relaxed)
    }

    /// Returns whether any thread is still alive.
    pub fn find_live_thread(&self) -> bool {
        let is_live = |&tid: &Tid| self.stat(tid).is_some_and(|stat| !stat.is_exiting());
        // A listing can miss every thread of a process that replaces them quickly, or that is in
        // `exec`.
        let found = (0..3).find_map(|_| {
            Some(self.pid)
                .filter(is_live)
                .or_else(|| self.threads().into_iter().find(is_live))
        });
        found
            .inspect(|&tid| self.live.store(tid, Ordering::Relaxed))
            .is_some()
    }

    /// As [`Self::find_live_thread`], but it waits for an `exec` by another thread than the main
    /// one. Meanwhile the main thread is a zombie, and gVisor lists no thread at all.
    pub fn await_live_thread(&self) -> bool {
        const PATIENCE_MS: u32 = 500;

        for _ in 0..PATIENCE_MS {
            if self.find_live_thread() {
                return true;
            }
            if !self.counts_several_threads() {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        self.find_live_thread()
    }

    /// The kernel's count includes threads that have exited, and those that `/proc` does not list.
    pub(super) fn counts_several_threads(&self) -> bool {
        let status = Status::read(&format!("/proc/{}/status", self.pid));
        status
            .ok()
            .and_then(|status| status.number::<u32>("Threads"))
            .is_some_and(|count| count > 1)
    }

    /// Runs `action` on a live thread, and again on another if that one turns out to have exited.
    fn through_live_thread<T>(
        &self,
        mut action: impl FnMut(Tid) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut result = action(self.live_thread());
        for _ in 0..4 {
            if !result.as_ref().is_err_and(sys::is_gone) || !self.find_live_thread() {
                break;
            }
            result = action(self.live_thread());
        }
        result
    }

    /// The path of an entry such as `root`, `exe` or `fd/3`, by way of a live thread.
    ///
    /// A core has our root. Its other entries lead nowhere, since they lie below a regular file.
    pub fn path(&self, entry: &str) -> PathBuf {
        match self.core() {
            None => format!("/proc/{}/{entry}", self.live_thread()).into(),
            Some(_) if entry == "root" => "/".into(),
            Some(core) => core.path.join(entry),
        }
    }

    /// The address of the program's first instruction.
    pub fn entry(&self) -> Option<u64> {
        let live = || {
            super::auxiliary_value(
                &self.read_thread_file(self.live_thread(), "auxv").ok()?,
                libc::AT_ENTRY,
            )
        };
        self.core().map_or_else(live, |core| core.entry)
    }

    /// How far the main thread's stack may grow. `None` if without limit, and for a core, which
    /// does not say.
    pub fn stack_limit(&self) -> Option<u64> {
        self.soft_limit("Max stack size")
    }

    /// How many more bytes it may map. `None` if without limit.
    pub fn spare_address_space(&self) -> Option<u64> {
        let used_kib: u64 = self.status(self.live_thread())?.number("VmSize")?;
        Some(
            self.soft_limit("Max address space")?
                .saturating_sub(used_kib << 10),
        )
    }

    fn soft_limit(&self, name: &str) -> Option<u64> {
        let limits =
            String::from_utf8(self.read_thread_file(self.live_thread(), "limits").ok()?).ok()?;
        limits
            .lines()
            .find_map(|line| line.strip_prefix(name))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    }

    pub fn mappings(&self) -> io::Result<Vec<Mapping>> {
        if let Some(core) = self.core() {
            return Ok(core.mappings.clone());
        }
        self.through_live_thread(|tid| match self.read_thread_file(tid, "maps")? {
            text if text.is_empty() => Err(io::Error::from_raw_os_error(libc::ESRCH)),
            text => Ok(maps::parse(&text)),
        })
    }

    /// Reads as much as can be read from `address` on, and returns how much that was.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        if let Some(core) = self.core() {
            return core.read(address, buffer);
        }
        self.through_live_thread(|tid| sys::memory::read(tid, address, buffer))
            .unwrap_or(0)
    }

    /// Copies `ranges` into `buffer`, back to back, up to the first byte that cannot be read.
    /// Returns their number.
    ///
    /// An address that is not mapped is no error. A thread that has exited is one, and so is a lack
    /// of permission.
    pub fn read_ranges(
        &self,
        tid: Tid,
        ranges: &[Range<u64>],
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        let Some(core) = self.core() else {
            return match sys::memory::read_ranges(tid, ranges, buffer) {
                Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Ok(0),
                result => result,
            };
        };
        let mut done = 0;
        for range in ranges {
            let length = (range.end.saturating_sub(range.start) as usize).min(buffer.len() - done);
            let copied = core.read(range.start, &mut buffer[done..][..length]);
            done += copied;
            if copied < length {
                break;
            }
        }
        Ok(done)
    }

    /// As [`Process::read_ranges`], through any live thread and for any number of ranges.
    pub fn read_all(&self, ranges: &[Range<u64>], buffer: &mut [u8]) -> usize {
        if self.core().is_some() {
            return self.read_ranges(self.pid, ranges, buffer).unwrap_or(0);
        }
        let mut done = 0;
        for ranges in ranges.chunks(sys::memory::MAX_RANGES) {
            let copied = self
                .through_live_thread(|tid| {
                    sys::memory::read_ranges(tid, ranges, &mut buffer[done..])
                })
                .unwrap_or(0);
            done += copied;
            if (copied as u64) < ranges.iter().map(|range| range.end - range.start).sum() {
                break;
            }
        }
        done
    }

    pub fn read_array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read(address, &mut bytes) == N).then_some(bytes)
    }
}

/// The error for a pid that `/proc` does not show.
fn absent(pid: Tid) -> Error {
    let exists = sys::memory::read(pid, 0, &mut [0])
        .is_err_and(|error| error.raw_os_error() == Some(libc::EPERM));
    let hides =
        || fs::read_to_string("/proc/self/mounts").is_ok_and(|mounts| mounts.contains("hidepid="));
    if exists && hides() {
        Error::Refused {
            pid,
            refusal: Refusal::Hidden,
        }
    } else {
        Error::NoSuchPid(pid.to_string())
    }
}
