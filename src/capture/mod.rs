//! One thread's stack, by the cheapest and least harmful way that is allowed.
//!
//! A thread that has not run since the last look costs one small read. A blocked thread is read
//! where it sleeps. A running thread's stack comes from a perf sample, or where that is not allowed
//! from a stop.

mod capturer;
mod copy_plan;
pub mod evidence;
mod files;
mod holders;
mod join;
mod reader;
mod snapshot;
mod source;

pub use capturer::Capturer;
pub use evidence::Evidence;
pub use holders::{HolderProbes, read_words};
pub use snapshot::Snapshot;
pub use source::{Choice, Source, SourcePlan};

use crate::model::Nanos;
use crate::sys::{self, Tid};
use crate::target::thread::Schedule;
use crate::unwind::Stack;
use std::ops::Range;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// Not even a sleeping thread is stopped for a register.
    pub no_stop: bool,
    /// Read the kernel's frames of blocked threads too.
    pub kernel: bool,
    /// Hand out the registers and bytes that each stack was unwound from.
    pub keep_snapshots: bool,
    /// Learn all registers: a blocked thread is stopped for them too, if its call comes through
    /// that unchanged.
    pub all_registers: bool,
    /// A thread that wakes as it is read still counts as blocked. Looking again would hide brief
    /// sleeps from a profile.
    pub keep_brief_sleeps: bool,
    /// Read the variables of an interpreter's frames too.
    pub script_variables: bool,
    /// How many files may be kept open between looks.
    pub spare_files: usize,
}

/// What one look at a thread has found.
pub enum Outcome {
    /// The thread has not run since its last capture.
    Unchanged,
    /// The thread can run, and its stack is left to [`Source::Caller`].
    Runnable,
    Captured(Box<Capture>),
    /// There is no stack yet: a stop or a sample has not come, or cannot be asked for at the
    /// moment. The caller should look again later.
    Pending,
    Gone,
}

/// What a thread was doing when it was asked for its stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Blocked,
    Running,
    /// It was waiting for a CPU, since about this time.
    Queued {
        since: Nanos,
    },
    /// It was waiting for a CPU on its way out of a sleep.
    Woken,
    /// It was running or waiting for a CPU, and nothing tells which.
    Runnable,
}

/// Addresses of 32-bit words, with their values.
pub type Words = Vec<(u64, u32)>;

/// The bytes of one of the [`Words`].
fn word_range(address: u64) -> Range<u64> {
    address..address.saturating_add(size_of::<u32>() as u64)
}

/// One thread at one instant.
pub struct Capture {
    pub tid: Tid,
    pub at: Nanos,
    pub verdict: Verdict,
    /// `None` if it was not read this time.
    pub name: Option<String>,
    /// The name that an interpreter has for it.
    pub script_name: Option<String>,
    pub stack: Stack,
    /// What the thread is blocked in. `None` for one that is running or waiting for a CPU.
    pub blocked: Option<Evidence>,
    pub schedule: Option<Schedule>,
    /// How long we held the thread to get this.
    pub stopped: Duration,
    /// The part of that in which it may not have stopped yet, because it waited for a CPU to do so.
    pub queued_for_stop: Duration,
    /// How long it then waited for a CPU, if it had got one by the time its stack was unwound.
    pub wait_after_stop: Option<Nanos>,
    /// The words given to [`Capturer::watch`], as they were when the stack was copied.
    pub watched: Words,
    /// A perf sample gave the stack.
    pub is_sampled: bool,
    /// Only under [`Settings::keep_snapshots`], or while words are watched.
    pub snapshot: Option<Snapshot>,
}

impl Capture {
    pub fn new(tid: Tid, stack: Stack) -> Capture {
        Capture {
            tid,
            at: sys::clock::now(),
            verdict: Verdict::Runnable,
            name: None,
            script_name: None,
            stack,
            blocked: None,
            schedule: None,
            stopped: Duration::ZERO,
            queued_for_stop: Duration::ZERO,
            wait_after_stop: None,
            watched: Vec::new(),
            is_sampled: false,
            snapshot: None,
        }
    }

    /// The state as `ps` shows it.
    pub fn state(&self) -> char {
        self.blocked.as_ref().map_or('R', |evidence| evidence.state)
    }
}
