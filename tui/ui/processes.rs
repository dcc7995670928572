//! The machine's processes, for the picker. They are read on a thread of their own, since a read
//! can hang.

use rstack_tools::sys::{self, Tid};
use rstack_tools::target::{Process, user_name};
use rstack_tools::{Error, Refusal};
use rustc_hash::FxHashMap;
use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

/// The second list comes soon, because the use of the CPU shows only then.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
const INTERVAL: Duration = Duration::from_millis(1500);

/// A process, as the picker lists it.
#[derive(Clone)]
pub struct ListedProcess {
    pub pid: Tid,
    pub user: String,
    pub command: String,
    /// The share of a CPU that the process has used since the last list.
    pub cpu: f64,
    /// Its resident memory, in bytes.
    pub resident: u64,
    pub threads: usize,
    /// Why it cannot be attached to.
    pub refusal: Option<String>,
}

/// Starts a thread that keeps sending new lists, until the receiver is dropped.
pub fn watch() -> io::Result<Receiver<Vec<ListedProcess>>> {
    let (sender, lists) = mpsc::channel();
    std::thread::Builder::new()
        .name("processes".into())
        .spawn(move || send_lists(&sender))?;
    Ok(lists)
}

fn send_lists(sender: &Sender<Vec<ListedProcess>>) {
    let mut lister = Lister::default();
    let mut interval = FIRST_INTERVAL;
    while sender.send(lister.list()).is_ok() {
        std::thread::sleep(interval);
        interval = INTERVAL;
    }
}

/// How much CPU time a process had used at some moment.
#[derive(Clone, Copy)]
struct CpuReading {
    at: Instant,
    used: Duration,
}

/// What is remembered from one list to the next.
#[derive(Default)]
struct Lister {
    previous_readings: FxHashMap<Tid, CpuReading>,
    readings: FxHashMap<Tid, CpuReading>,
    user_names: FxHashMap<u32, String>,
}

impl Lister {
    fn list(&mut self) -> Vec<ListedProcess> {
        self.previous_readings = std::mem::take(&mut self.readings);

        let directory = match std::fs::read_dir("/proc") {
            Ok(directory) => directory,
            Err(error) => {
                log::debug!("cannot list /proc: {error}");
                return Vec::new();
            }
        };
        directory
            .filter_map(|file| file.ok()?.file_name().to_str()?.parse().ok())
            .filter_map(|pid| self.describe(pid))
            .collect()
    }

    /// `None` for a process that has gone, for a kernel thread and for ourselves.
    fn describe(&mut self, pid: Tid) -> Option<ListedProcess> {
        let log_omission = |error: &Error| log::trace!("process {pid} is not listed: {error}");
        let process = Process::open(pid).inspect_err(log_omission).ok()?;
        let refusal = match process.check_access() {
            Ok(()) => None,
            Err(Error::Refused { refusal, .. })
                if !matches!(refusal, Refusal::KernelThread | Refusal::Ourselves) =>
            {
                Some(refusal.to_string())
            }
            Err(error) => {
                log_omission(&error);
                return None;
            }
        };

        let status = process.status(process.live_thread())?;
        let cpu = self.measure_cpu(pid);
        let mut command = process.command_line();
        if command.is_empty() {
            command = process.command();
        }
        let resident_kib: u64 = status.number("VmRSS").unwrap_or(0);

        Some(ListedProcess {
            pid,
            user: self.user_name(status.number("Uid")?),
            command,
            cpu,
            resident: 1024 * resident_kib,
            threads: process.thread_count(),
            refusal,
        })
    }

    /// The share of a CPU that the process has used since the last list, or 0 if it is new.
    fn measure_cpu(&mut self, pid: Tid) -> f64 {
        let now = CpuReading {
            at: Instant::now(),
            used: sys::clock::of_process(pid).unwrap_or_default(),
        };
        self.readings.insert(pid, now);

        let Some(before) = self.previous_readings.get(&pid) else {
            return 0.0;
        };
        let used = now.used.saturating_sub(before.used);
        used.div_duration_f64(now.at - before.at)
    }

    fn user_name(&mut self, uid: u32) -> String {
        let look_up = || user_name(uid).unwrap_or_else(|| uid.to_string());
        self.user_names.entry(uid).or_insert_with(look_up).clone()
    }
}
