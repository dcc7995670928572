//! What `/proc/loadavg` tells: how many threads of the machine can run, and the newest id.

use crate::sys::Tid;
use log::{debug, trace};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// The number of runnable threads is read at most this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(40);

#[derive(Clone, Copy)]
pub struct Load {
    pub runnable: u32,
    /// The id that the newest process or thread was given.
    pub newest_id: Tid,
}

pub struct LoadFile {
    file: Option<File>,
    /// How many threads could run at the last check.
    runnable: u32,
    next_check: Instant,
}

impl LoadFile {
    pub fn open() -> LoadFile {
        let file = File::open("/proc/loadavg")
            .inspect_err(|error| debug!("cannot open /proc/loadavg: {error}"))
            .ok();
        LoadFile {
            file,
            runnable: 0,
            next_check: Instant::now(),
        }
    }

    /// How many threads of the machine could run a moment ago, our own included. It is 0 if that
    /// cannot be told.
    pub fn runnable_lately(&mut self, now: Instant) -> u32 {
        if now >= self.next_check {
            self.runnable = self.read().map_or(0, |load| load.runnable);
            self.next_check = now + CHECK_INTERVAL;
        }
        self.runnable
    }

    pub fn read(&self) -> Option<Load> {
        let mut bytes = [0; 128];
        let length = self
            .file
            .as_ref()?
            .read_at(&mut bytes, 0)
            .inspect_err(|error| trace!("cannot read /proc/loadavg: {error}"))
            .ok()?;
        parse(str::from_utf8(&bytes[..length]).ok()?)
    }
}

/// Parses "0.20 0.18 0.12 1/80 11206": three averages, the runnable threads out of all, and the
/// newest id.
fn parse(text: &str) -> Option<Load> {
    let mut fields = text.split([' ', '/', '\n']).skip(3);
    Some(Load {
        runnable: fields.next()?.parse().ok()?,
        newest_id: fields.nth(1)?.parse().ok()?,
    })
}
