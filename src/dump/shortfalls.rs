//! What a dump lacks, and why.

use super::data::{Dump, ProcessDump};
use super::gather::Obstacles;
use super::options::Options;
use crate::inspect::Inspector;
use crate::sys::kernel;
use crate::target::Process;
use crate::unwind::End;
use crate::{Error, Refusal, text};
use log::debug;
use std::io::ErrorKind;

const NO_KERNEL_FRAMES: &str =
    "no kernel frames: reading them takes root with CAP_SYS_ADMIN, and a kernel that offers them";
const NOT_CONSISTENT: &str =
    "the stacks are not all from one instant: some threads could not be held";

/// The warnings about one process's part of a dump, a line each.
pub fn warnings(dumped: &ProcessDump, options: &Options, obstacles: &Obstacles) -> Vec<String> {
    let ending_in = |end| {
        dumped
            .shown()
            .filter(|thread| thread.stack.end == end)
            .count()
    };
    let mut warnings = Vec::new();

    if let Some(refusal) = &obstacles.refusal {
        warnings.push(format!("running threads cannot be stopped: {refusal}"));
    }
    let unstopped = ending_in(End::NoStop) + ending_in(End::NeedsRegister);
    if options.no_stop && unstopped > 0 {
        let stacks = text::count(unstopped, "stack");
        warnings.push(format!("--no-stop cost all or part of {stacks}"));
    }
    if let Some(why) = &obstacles.why_no_perf
        && dumped.capture.is_some()
        && !options.needs_stops()
    {
        warnings.push(format!(
            "running threads were stopped for a moment, because {why}"
        ));
    }
    warnings.extend(dumped.cuts.iter().map(ToString::to_string));

    for end in [End::NotPermitted, End::NotInProc] {
        let is_told_by_refusal = end == End::NotPermitted && obstacles.refusal.is_some();
        if let Some(warning) = Inspector::missing_stack_warning(end)
            && !is_told_by_refusal
            && ending_in(end) > 0
        {
            warnings.push(warning.into());
        }
    }

    if options.kernel && !has_kernel_stacks(&dumped.process) {
        warnings.push(NO_KERNEL_FRAMES.into());
    }
    if dumped.is_consistent == Some(false) {
        warnings.push(NOT_CONSISTENT.into());
    }
    warnings
}

fn has_kernel_stacks(process: &Process) -> bool {
    let tid = process.live_thread();
    process
        .read_thread_file(tid, "stack")
        .inspect_err(|error| debug!("cannot read the kernel stack of thread {tid}: {error}"))
        .is_ok()
}

/// Why the threads of a process have no stacks after this error. `None` if the error leaves no
/// threads worth listing.
pub fn end_of_unread_stacks(error: &Error) -> Option<End> {
    let Error::Refused { refusal, .. } = error else {
        return None;
    };
    match refusal {
        Refusal::Ourselves
        | Refusal::KernelThread
        | Refusal::Zombie { .. }
        | Refusal::UnlistedThreads
        | Refusal::ForeignProc => None,
        Refusal::Not64Bit => Some(End::Unsupported),
        _ => Some(End::NotPermitted),
    }
}

impl Dump {
    /// Adds an error for each process in which a deadlock could have gone unnoticed.
    pub fn require_deadlock_check(&mut self) {
        for dumped in &self.processes {
            if could_hide_deadlock(dumped) {
                self.errors.push(Error::Unchecked(dumped.process.pid()));
            }
        }
    }

    /// Says what a check that has passed does not rule out. It goes by the findings.
    pub fn warn_of_unchecked_locks(&mut self) {
        if !self.likely_deadlocks.is_empty() {
            let text = "there is a likely deadlock, which only --check=likely fails for";
            self.warnings.push(text.into());
        }
        for dumped in self.processes.iter().filter(|it| it.has_unchecked_locks) {
            self.warnings.push(format!(
                "process {}: --check cannot rule a deadlock out, since some locks that are waited for \
                 have no known holder",
                dumped.process.pid()
            ));
        }
    }
}

/// Finding a deadlock takes the system calls of the sleeping threads, both to see the cycle and to
/// prove it. One sleeper tells whether those can be read.
fn could_hide_deadlock(dumped: &ProcessDump) -> bool {
    if !dumped.process.can_run() {
        return false;
    }
    let Some(sleeper) = dumped.waits().next() else {
        return false;
    };

    let call = dumped.process.open_thread_file(sleeper.tid, "syscall");
    !kernel::has_proc_syscall()
        || call.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}
