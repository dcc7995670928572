//! A running process, read through `/proc` and `process_vm_readv`.

mod access;

use super::maps::{self, Mapping};
use super::signal::FatalSignal;
use super::source::{Abilities, Crashed, Identity, SavedThread, Source};
use super::status::Status;
use super::thread::{Stat, TICKS_PER_SECOND};
use super::{auxv, pthread, shortage};
use crate::sys::{self, Tid};
use crate::{Error, Result, text};
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

const MAX_COMMAND_LINE: usize = 4096;
/// How often an action is repeated on another thread after its thread has exited.
const MAX_RETRIES: usize = 4;
/// How often the threads are listed before we conclude that none is alive. One listing can miss
/// every thread of a process that replaces them quickly, or that is in `exec`.
const MAX_LISTINGS: usize = 3;
/// How long we wait for an `exec` to end.
const EXEC_PATIENCE_MS: u32 = 500;

pub struct Live {
    identity: Identity,
    /// `/proc/PID/task`. Reading through it fails once the process is gone, even if its pid is used
    /// again.
    tasks: File,
    live_thread: AtomicI32,
    pub crashed: Option<Crashed>,
}

impl Live {
    /// Opens the process that has the thread `id`.
    pub fn open(id: Tid) -> Result<Live> {
        let explain = |error: io::Error| {
            if sys::is_gone(&error) {
                access::why_absent(id)
            } else {
                Error::io(format!("cannot read /proc/{id}"))(error)
            }
        };

        let status = Status::read(&format!("/proc/{id}/status")).map_err(explain)?;
        let pid = status.number("Tgid").unwrap_or(id);
        let tasks = File::open(format!("/proc/{pid}/task"))
            .inspect_err(shortage::note)
            .map_err(explain)?;

        let process = Live {
            identity: Identity {
                pid,
                parent: status.number("PPid").unwrap_or(0),
                in_pid_namespace: status.words("NSpid").count() > 1,
            },
            tasks,
            live_thread: pid.into(),
            crashed: None,
        };
        process.find_live_thread();
        Ok(process)
    }

    fn pid(&self) -> Tid {
        self.identity.pid
    }

    fn is_alive(&self, tid: Tid) -> bool {
        self.stat(tid).is_some_and(|stat| !stat.is_exiting())
    }

    /// The kernel's count includes threads that have exited, and those that `/proc` does not list.
    fn counts_several_threads(&self) -> bool {
        let status = Status::read(&format!("/proc/{}/status", self.pid()));
        self.or_log("its status", status)
            .and_then(|status| status.number::<u32>("Threads"))
            .is_some_and(|count| count > 1)
    }

    /// Runs `action` on a live thread, and again on another if that one turns out to have exited.
    fn through_live_thread<T>(
        &self,
        mut action: impl FnMut(Tid) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut result = action(self.live_thread());
        for _ in 0..MAX_RETRIES {
            if !result.as_ref().is_err_and(sys::is_gone) || !self.find_live_thread() {
                break;
            }
            result = action(self.live_thread());
        }
        result
    }

    /// Threads exit all the time, so that is the one failure which is not logged.
    fn or_log<T>(&self, what: &str, result: io::Result<T>) -> Option<T> {
        if let Err(error) = &result
            && !sys::is_gone(error)
        {
            log::trace!("process {}: cannot read {what}: {error}", self.pid());
        }
        result.ok()
    }

    /// How many bytes a read from `address` on has copied. A failure copies none, and is logged
    /// unless the address was simply not mapped.
    fn count_or_log(&self, address: u64, result: io::Result<usize>) -> usize {
        result.unwrap_or_else(|error| {
            if !is_unmapped(&error) {
                let pid = self.pid();
                log::trace!("process {pid}: cannot read memory at {address:#x}: {error}");
            }
            0
        })
    }
}

fn is_unmapped(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

impl Source for Live {
    fn identity(&self) -> Identity {
        self.identity
    }

    fn abilities(&self) -> Abilities {
        Abilities {
            can_run: self.crashed.is_none(),
            has_current_ids: true,
            has_all_memory: true,
            has_all_threads: true,
            has_thread_names: true,
        }
    }

    fn check_access(&self) -> Result<()> {
        access::check(self)
    }

    fn command(&self) -> String {
        let stat = self.stat(self.pid());
        stat.map(|stat| stat.name).unwrap_or_default()
    }

    fn command_line(&self) -> String {
        let read = self.through_live_thread(|tid| fs::read(format!("/proc/{tid}/cmdline")));
        let mut bytes = self.or_log("its command line", read).unwrap_or_default();
        bytes.truncate(MAX_COMMAND_LINE);

        let line = text::from_bytes(&bytes).replace('\0', " ");
        line.trim_end().to_owned()
    }

    fn entry(&self) -> Option<u64> {
        let read = self.read_thread_file(self.live_thread(), "auxv");
        auxv::value(&self.or_log("its auxiliary vector", read)?, libc::AT_ENTRY)
    }

    fn path(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.live_thread()).into()
    }

    fn threads(&self) -> Vec<Tid> {
        let listing = fs::read_dir(format!("/proc/{}/task", self.pid()));
        let Some(entries) = self.or_log("its threads", listing.inspect_err(shortage::note)) else {
            return Vec::new();
        };

        entries
            .filter_map(|entry| self.or_log("its threads", entry))
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect()
    }

    /// The directory has a link for each thread, besides the two that every directory has.
    fn thread_count(&self) -> usize {
        self.or_log("the number of its threads", self.tasks.metadata())
            .map_or(0, |metadata| metadata.nlink().saturating_sub(2) as usize)
    }

    fn live_thread(&self) -> Tid {
        self.live_thread.load(Ordering::Relaxed)
    }

    fn find_live_thread(&self) -> bool {
        for _ in 0..MAX_LISTINGS {
            let found = if self.is_alive(self.pid()) {
                Some(self.pid())
            } else {
                self.threads().into_iter().find(|&tid| self.is_alive(tid))
            };
            if let Some(tid) = found {
                self.live_thread.store(tid, Ordering::Relaxed);
                return true;
            }
        }
        false
    }

    fn await_live_thread(&self) -> bool {
        for _ in 0..EXEC_PATIENCE_MS {
            if self.find_live_thread() {
                return true;
            }
            if !self.counts_several_threads() {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.find_live_thread()
    }

    fn stat(&self, tid: Tid) -> Option<Stat> {
        // One read has all that we use of the file.
        let mut text = [0; 1024];
        let read = self
            .open_thread_file(tid, "stat")
            .and_then(|mut file| file.read(&mut text));
        let length = self.or_log("a thread's stat", read)?;
        Stat::parse(&text[..length])
    }

    fn own_tid(&self, tid: Tid) -> Option<Tid> {
        self.status(tid)?.words("NSpid").last()?.parse().ok()
    }

    /// Only a stop would tell the register. But glibc gives the kernel an address within the block
    /// that the register points to.
    fn control_block(&self, tid: Tid) -> Option<u64> {
        let head = self.or_log("a thread's robust list", sys::memory::robust_list_head(tid))?;
        head.checked_sub(pthread::GLIBC_ROBUST_HEAD)
    }

    fn mappings(&self) -> io::Result<Vec<Mapping>> {
        self.through_live_thread(|tid| {
            let text = self.read_thread_file(tid, "maps")?;
            // The file of a thread that has exited can still be read, and is empty.
            if text.is_empty() {
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            }
            Ok(maps::parse(&text))
        })
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let result = self.through_live_thread(|tid| sys::memory::read(tid, address, buffer));
        self.count_or_log(address, result)
    }

    fn read_ranges(&self, tid: Tid, ranges: &[Range<u64>], buffer: &mut [u8]) -> io::Result<usize> {
        match sys::memory::read_ranges(tid, ranges, buffer) {
            Err(error) if is_unmapped(&error) => Ok(0),
            result => result,
        }
    }

    fn read_all(&self, ranges: &[Range<u64>], buffer: &mut [u8]) -> usize {
        let mut done = 0;
        for batch in ranges.chunks(sys::memory::MAX_RANGES) {
            let rest = &mut buffer[done..];
            let result = self.through_live_thread(|tid| sys::memory::read_ranges(tid, batch, rest));
            let copied = self.count_or_log(batch[0].start, result);
            done += copied;

            let wanted: u64 = batch.iter().map(|range| range.end - range.start).sum();
            if (copied as u64) < wanted {
                break;
            }
        }
        done
    }

    fn age(&self) -> Option<Duration> {
        let text = self.or_log("/proc/uptime", fs::read_to_string("/proc/uptime"))?;
        let uptime: f64 = text.split(' ').next()?.parse().ok()?;
        let started = self.stat(self.pid())?.started as f64 / TICKS_PER_SECOND as f64;
        Duration::try_from_secs_f64((uptime - started).max(0.0)).ok()
    }

    fn status(&self, tid: Tid) -> Option<Status> {
        let path = format!("/proc/{}/task/{tid}/status", self.pid());
        self.or_log(&path, Status::read(&path))
    }

    fn open_thread_file(&self, tid: Tid, name: &str) -> io::Result<File> {
        sys::fs::open_at(&self.tasks, &format!("{tid}/{name}")).inspect_err(shortage::note)
    }

    fn saved_thread(&self, tid: Tid) -> Option<&SavedThread> {
        self.crashed.as_ref()?.threads.get(&tid)
    }

    fn fatal_signal(&self) -> Option<FatalSignal> {
        Some(self.crashed.as_ref()?.signal)
    }
}
