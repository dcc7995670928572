//! Where the stacks of running threads come from: what the user chose, and what this machine
//! allows.

use crate::perf::Access;
use crate::sys::Tid;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Choice {
    /// From perf samples where those are allowed, and otherwise by stops
    #[default]
    Auto,
    /// From perf samples, which stop nothing; it is an error where those are not allowed
    Perf,
    /// By stopping each for a moment, which can cut a system call short
    Ptrace,
}

/// One way to the stack of a thread that can run.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The caller gets the stack by itself, as from the clock samples of a [`crate::perf::Feed`].
    Caller,
    /// A perf event that is opened for a single sample.
    Probe(Access),
    /// A ptrace stop.
    Stop,
}

/// The ways in which running threads may be read.
#[derive(Clone, Debug)]
pub struct SourcePlan {
    pub perf: Option<Access>,
    /// Why perf events cannot serve, if they were wanted.
    pub why_no_perf: Option<String>,
    pub may_stop: bool,
    insists_on_perf: bool,
}

impl SourcePlan {
    /// Tries perf events on a thread of the target, or with 0 on ourselves.
    pub fn new(choice: Choice, no_stop: bool, tid: Tid) -> Result<SourcePlan> {
        let mut plan = SourcePlan {
            perf: None,
            why_no_perf: None,
            may_stop: choice != Choice::Perf && !no_stop,
            insists_on_perf: choice == Choice::Perf,
        };
        if choice == Choice::Ptrace {
            return Ok(plan);
        }

        match Access::find(tid) {
            Ok(access) => plan.perf = Some(access),
            Err(why) => {
                log::debug!("perf events cannot give stacks: {why}");
                plan.without_perf(&why)?;
                plan.why_no_perf = Some(why);
            }
        }
        Ok(plan)
    }

    /// What it means that perf events cannot serve, for this reason: a warning or an error.
    pub fn without_perf(&self, why: &str) -> Result<String> {
        if self.insists_on_perf {
            Err(Error::Other(format!(
                "cannot capture with perf events: {why}"
            )))
        } else if self.may_stop {
            Ok(format!(
                "running threads are stopped for their stacks, because {why}"
            ))
        } else {
            Ok(format!("running threads have no stack: {why}"))
        }
    }

    /// The sources of a single stack, the best first. `prefers_stop` is for what only a stop can
    /// give.
    pub fn sources(&self, prefers_stop: bool) -> Vec<Source> {
        let mut sources = Vec::new();
        if let Some(access) = self.perf {
            sources.push(Source::Probe(access));
        }
        if self.may_stop {
            sources.push(Source::Stop);
        }

        if prefers_stop {
            sources.reverse();
        }
        sources
    }
}
