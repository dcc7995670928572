//! One thread's stack, by the cheapest way that cannot harm it.
//!
//! A thread that has not run since the last look costs one small read. A blocked thread is read where it sleeps.
//! Only a running thread is stopped, and only while its stack is copied.

mod capturer;
mod files;
mod reach;
mod reader;
mod snapshot;

pub use capturer::Capturer;
pub use snapshot::Snapshot;

use crate::sys::Tid;
use crate::target::thread::Schedule;
use crate::unwind::Stack;
use crate::wait::Evidence;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub no_stop: bool,
    /// Read the kernel's frames of blocked threads too.
    pub kernel: bool,
    /// Hand out the registers and bytes that each stack was unwound from.
    pub keep_snapshots: bool,
    /// Learn all registers: a blocked thread is stopped for them too, if its call comes through that unchanged.
    pub all_registers: bool,
    /// How many files may be kept open between looks.
    pub spare_files: usize,
}

pub enum Outcome {
    /// The thread has not run since its last capture.
    Unchanged,
    Captured(Box<Capture>),
    /// Look again later.
    Pending,
    Gone,
}

pub struct Capture {
    pub tid: Tid,
    /// `None` if it was not read this time.
    pub name: Option<String>,
    pub stack: Stack,
    /// What the thread is blocked in. `None` for one that is running or waiting for a CPU.
    pub blocked: Option<Evidence>,
    /// It is on its way out of a sleep, where a runnable thread is more likely to be queued than running.
    pub is_waking: bool,
    pub schedule: Option<Schedule>,
    /// How long we held the thread to get this.
    pub stopped: Duration,
    /// Kernel functions, innermost first.
    pub kernel: Vec<String>,
    /// The addresses given to [`Capturer::watch`], with the values that they had when the stack was copied.
    pub watched: Vec<(u64, u32)>,
    pub snapshot: Option<Snapshot>,
}

impl Capture {
    pub fn new(tid: Tid, stack: Stack) -> Capture {
        Capture {
            tid,
            name: None,
            stack,
            blocked: None,
            is_waking: false,
            schedule: None,
            stopped: Duration::ZERO,
            kernel: Vec::new(),
            watched: Vec::new(),
            snapshot: None,
        }
    }

    /// The state as `ps` shows it.
    pub fn state(&self) -> char {
        self.blocked.as_ref().map_or('R', |evidence| evidence.state)
    }
}
