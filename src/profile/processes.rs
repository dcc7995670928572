//! What a profile knows of its processes as a whole: what they hold, and how they have ended.

use super::{Invalid, Profile, Series, Thread, check};
use crate::model::StackId;
use crate::model::ending::Ending;
use crate::model::record::{Children, Crash, Descriptors};
use crate::sys::Tid;
use rustc_hash::FxHashMap;

/// Further crashes are only counted.
const KEPT_CRASHES: usize = 16;

#[derive(Clone, Default)]
pub struct Processes {
    /// The numbers of threads and of open descriptors.
    pub thread_counts: Series,
    pub descriptor_counts: Series,
    /// The latest that is known of the descriptors.
    pub descriptors: Option<Descriptors>,
    /// The stack that opens descriptors which stay open.
    pub opener: Option<StackId>,
    pub unfollowed: Children,
    pub titles: FxHashMap<Tid, String>,
    pub crashes: Vec<Crash>,
    pub crash_count: usize,
    /// `None` if the process of the run has outlived it.
    pub ending: Option<Ending>,
}

impl Profile {
    pub(super) fn add_descriptors(&mut self, descriptors: Descriptors) {
        if self.clock.is_in_window() {
            let counts = &mut self.processes.descriptor_counts;
            counts.add(self.clock.now, descriptors.count);
            self.processes.descriptors = Some(descriptors);
        }
    }

    pub(super) fn add_crash(&mut self, crash: Crash) -> Result<(), Invalid> {
        check(self.threads.has(crash.thread) && self.code.stacks.has(crash.stack))?;
        self.processes.crash_count += 1;
        if self.processes.crashes.len() < KEPT_CRASHES {
            self.processes.crashes.push(crash);
        }
        Ok(())
    }

    /// What a thread is called. The title of its process tells more than the main thread's name.
    pub fn name_of<'a>(&'a self, thread: &'a Thread) -> &'a str {
        self.processes
            .titles
            .get(&thread.tid)
            .unwrap_or(&thread.name)
    }

    /// How the process of the run has ended. Its crash tells that if its status could not be learnt.
    pub fn ending(&self) -> Option<Ending> {
        let Ending(status) = self.processes.ending?;
        let mut crashes = self.processes.crashes.iter();
        let own = crashes.find(|crash| self.threads[crash.thread].pid == self.run.pid);
        Some(Ending(status.or(own.map(|crash| crash.signal))))
    }
}
