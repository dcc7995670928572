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

#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The caller gets the stack by itself, as from the clock samples of a [`crate::perf::Feed`].
    Caller,
    Probe(Access),
    Stop,
}

/// The ways in which running threads may be read.
#[derive(Clone, Debug)]
pub struct Plan {
    pub perf: Option<Access>,
    /// Why perf events cannot serve, if they were wanted.
    pub why_no_perf: Option<String>,
    pub may_stop: bool,
    insists_on_perf: bool,
}

impl Plan {
    /// Tries perf events on a thread of the target, or with 0 on ourselves.
    pub fn new(choice: Choice, no_stop: bool, tid: Tid) -> Result<Plan> {
        let found = (choice != Choice::Ptrace)
            .then(|| Access::find(tid))
            .transpose();
        let plan = Plan {
            perf: found.clone().unwrap_or_default(),
            why_no_perf: found.err(),
            may_stop: choice != Choice::Perf && !no_stop,
            insists_on_perf: choice == Choice::Perf,
        };

        if let Some(why) = &plan.why_no_perf {
            plan.without_perf(why)?;
        }
        Ok(plan)
    }

    /// What it means that perf events cannot serve, for this reason: a warning or an error.
    pub fn without_perf(&self, why: &str) -> Result<String> {
        match () {
            _ if self.insists_on_perf => Err(Error::Other(format!(
                "cannot capture with perf events: {why}"
            ))),
            _ if self.may_stop => Ok(format!(
                "running threads are stopped for their stacks, because {why}"
            )),
            _ => Ok(format!("running threads have no stack: {why}")),
        }
    }

    /// The sources of a single stack, the best first. `prefers_stop` is for what only a stop can
    /// give.
    pub fn sources(&self, prefers_stop: bool) -> Vec<Source> {
        let mut sources = Vec::from_iter(self.perf.map(Source::Probe));
        sources.extend(self.may_stop.then_some(Source::Stop));
        if prefers_stop {
            sources.reverse();
        }
        sources
    }
}
