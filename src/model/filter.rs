//! The user's choice of threads.

use crate::sys::Tid;
use regex::Regex;

/// An empty one admits every thread.
#[derive(Clone, Default)]
pub struct ThreadFilter {
    pub tid: Vec<Tid>,
    pub thread: Vec<Regex>,
}

impl ThreadFilter {
    pub fn is_empty(&self) -> bool {
        self.tid.is_empty() && self.thread.is_empty()
    }

    /// A thread passes if any of the options names it.
    pub fn admits<S: AsRef<str>>(&self, tid: Tid, name: impl FnOnce() -> S) -> bool {
        let by_name = || {
            let name = name();
            self.thread
                .iter()
                .any(|pattern| pattern.is_match(name.as_ref()))
        };
        self.is_empty() || self.tid.contains(&tid) || (!self.thread.is_empty() && by_name())
    }
}
