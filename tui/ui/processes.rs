//! The machine's processes, for the picker. They are read on a thread of their own, since a read
//! can hang.

use rstack_tools::sys::{self, Tid};
use rstack_tools::target::{Process, user_name};
use rstack_tools::{Error, Refusal};
use rustc_hash::FxHashMap;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

/// The second look comes soon, because CPU use shows only then.
const INTERVALS: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(1500)];

#[derive(Clone)]
pub struct Entry {
    pub pid: Tid,
    pub user: String,
    pub command: String,
    /// The share of a CPU that it has used since the last look.
    pub cpu: f64,
    pub resident: u64,
    pub threads: usize,
    /// Why it cannot be attached to.
    pub refusal: Option<String>,
}

pub fn watch() -> std::io::Result<Receiver<Vec<Entry>>> {
    let (sender, lists) = mpsc::channel();
    let work = move || {
        let (mut used, mut users) = (FxHashMap::default(), FxHashMap::default());
        for interval in INTERVALS.into_iter().chain(std::iter::repeat(INTERVALS[1])) {
            let before = std::mem::take(&mut used);
            let entry = |pid: Tid| {
                let process = Process::open(pid).ok()?;
                let refusal = match process.check_access() {
                    Ok(()) => None,
                    Err(Error::Refused { refusal, .. })
                        if ![Refusal::KernelThread, Refusal::Ourselves].contains(&refusal) =>
                    {
                        Some(refusal.to_string())
                    }
                    Err(_) => return None,
                };
                let (status, now) = (
                    process.status(process.live_thread())?,
                    (
                        Instant::now(),
                        sys::clock::of_process(pid).unwrap_or_default(),
                    ),
                );
                used.insert(pid, now);
                let cpu = before.get(&pid).map(|&(at, time): &(Instant, Duration)| {
                    now.1.saturating_sub(time).div_duration_f64(now.0 - at)
                });
                let command = Some(process.command_line())
                    .filter(|line| !line.is_empty())
                    .unwrap_or_else(|| process.command());
                let user = users
                    .entry(status.number("Uid")?)
                    .or_insert_with_key(|&uid| user_name(uid).unwrap_or_else(|| uid.to_string()))
                    .clone();
                let resident = 1024 * status.number("VmRSS").unwrap_or(0);
                Some(Entry {
                    pid,
                    user,
                    command,
                    cpu: cpu.unwrap_or(0.0),
                    resident,
                    threads: process.thread_count(),
                    refusal,
                })
            };
            let pids = std::fs::read_dir("/proc")
                .into_iter()
                .flatten()
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            if sender.send(pids.filter_map(entry).collect()).is_err() {
                return;
            }
            std::thread::sleep(interval);
        }
    };
    std::thread::Builder::new()
        .name("processes".into())
        .spawn(work)
        .map(|_| lists)
}
