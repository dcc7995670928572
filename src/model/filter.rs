//! The user's choice of threads and of frames.

use crate::sys::Tid;
use regex::Regex;

/// The threads that `--tid` and `--thread` name. An empty filter admits every thread.
#[derive(Clone, Default)]
pub struct ThreadFilter {
    pub tid: Vec<Tid>,
    pub thread: Vec<Regex>,
}

impl ThreadFilter {
    pub fn is_empty(&self) -> bool {
        self.tid.is_empty() && self.thread.is_empty()
    }

    /// A thread passes if any of the options names it. `name` is called only if it is needed, since
    /// it may have to read `/proc`.
    pub fn admits<S: AsRef<str>>(&self, tid: Tid, name: impl FnOnce() -> S) -> bool {
        if self.is_empty() || self.tid.contains(&tid) {
            return true;
        }
        if self.thread.is_empty() {
            return false;
        }

        let name = name();
        self.thread
            .iter()
            .any(|pattern| pattern.is_match(name.as_ref()))
    }
}

/// When runs of library frames are folded.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Folding {
    #[default]
    OnTerminal,
    Always,
    Never,
}

impl Folding {
    pub fn applies(self, is_on_terminal: bool) -> bool {
        match self {
            Folding::OnTerminal => is_on_terminal,
            Folding::Always => true,
            Folding::Never => false,
        }
    }
}
