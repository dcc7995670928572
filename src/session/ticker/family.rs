//! The machine's load, and which processes descend from those that we follow. Both come from
//! `/proc/loadavg`.

use crate::sys::Tid;
use crate::target::{Process, Status};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// With more new ids than this, listing all processes is cheaper than trying each.
const MAX_TRIED: Tid = 512;
const LOAD_INTERVAL: Duration = Duration::from_millis(40);

#[derive(Clone, Copy)]
pub struct Load {
    pub runnable: u32,
    /// The id that the newest process or thread was given.
    pub newest: Tid,
}

pub struct LoadFile {
    file: Option<File>,
    /// How many threads could run at the last check, and when the next is due.
    runnable: (u32, Instant),
}

impl LoadFile {
    pub fn open() -> LoadFile {
        LoadFile {
            file: File::open("/proc/loadavg").ok(),
            runnable: (0, Instant::now()),
        }
    }

    /// How many threads of the machine could run a moment ago, our own included.
    pub fn runnable_lately(&mut self, now: Instant) -> u32 {
        if now >= self.runnable.1 {
            self.runnable = (
                self.read().map_or(0, |load| load.runnable),
                now + LOAD_INTERVAL,
            );
        }
        self.runnable.0
    }

    pub fn read(&self) -> Option<Load> {
        let mut text = [0; 128];
        let length = self.file.as_ref()?.read_at(&mut text, 0).ok()?;
        let mut fields = str::from_utf8(&text[..length])
            .ok()?
            .split([' ', '/', '\n'])
            .skip(3);
        Some(Load {
            runnable: fields.next()?.parse().ok()?,
            newest: fields.nth(1)?.parse().ok()?,
        })
    }
}

#[derive(Default)]
pub struct Births {
    checked_to: Option<Tid>,
    /// An id is handed out a moment before `/proc` shows it, so those not found get a second try.
    unseen: Vec<Tid>,
}

impl Births {
    /// The processes born since the last call whose parent `is_followed`, or is among them. At
    /// first, all such.
    pub fn new_children(
        &mut self,
        load: Option<Load>,
        is_followed: impl Fn(Tid) -> bool,
    ) -> Vec<Process> {
        let newest = load.map(|load| load.newest);
        let ids: Vec<Tid> = match std::mem::replace(&mut self.checked_to, newest).zip(newest) {
            Some((from, to)) if (0..MAX_TRIED).contains(&(to - from)) => (from + 1..=to).collect(),
            _ => fs::read_dir("/proc")
                .into_iter()
                .flatten()
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
                .collect(),
        };
        let retried = std::mem::take(&mut self.unseen);
        let mut candidates: Vec<(Tid, Tid)> = Vec::new();
        for (index, &id) in retried.iter().chain(&ids).enumerate() {
            match Status::read(&format!("/proc/{id}/status")) {
                Ok(status) if status.number("Tgid") == Some(id) && !is_followed(id) => {
                    candidates.extend(status.number("PPid").map(|parent: Tid| (id, parent)))
                }
                Err(_) if index >= retried.len() => self.unseen.push(id),
                _ => {}
            }
        }
        let mut children: Vec<Tid> = Vec::new();
        while let Some(index) = candidates
            .iter()
            .position(|&(_, parent)| is_followed(parent) || children.contains(&parent))
        {
            children.push(candidates.remove(index).0);
        }
        children
            .into_iter()
            .filter(|&pid| pid != std::process::id() as Tid)
            .filter_map(|pid| Process::open(pid).ok())
            .collect()
    }
}
