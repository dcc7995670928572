//! Starting to sample a process that is running: the probes, the heap's hooks, the recording and the session.

use super::Run;
use super::descriptors::Budget;
use super::launch::Target;
use super::probes;
use crate::arguments::Arguments;
use crate::tell;
use rstack_tools::Result;
use rstack_tools::capture::Settings;
use rstack_tools::heap::Hooks;
use rstack_tools::recording::{Writer, store};
use rstack_tools::session::{Destination, Options, Session, Sink, Start};
use rstack_tools::sys::{self, Tid};
use rstack_tools::target::Process;
use std::sync::Arc;
use std::time::Duration;

/// What differs for one of the sessions of an endless run.
pub struct Endless {
    pub sink: Box<dyn Sink>,
    /// What is left of `--duration`.
    pub duration: Option<Duration>,
    /// Those that the session before has followed.
    pub children: Vec<Process>,
}

/// Signals must be blocked by now, because this starts threads.
pub fn session(run: &Run, target: Target, endless: Option<Endless>) -> Result<Session> {
    let arguments = run.arguments;
    let Target {
        process,
        spawned_at,
        plan,
        early_feed,
        sampled,
        mut hooks,
        probes,
    } = target;

    // A command that has already finished gives an empty profile. One that we may not read is an
    // error.
    if run.child.is_some()
        && let Err(error) = process.check_access()
        && process.find_live_thread()
    {
        return Err(error);
    }

    let file_limit = sys::own::raise_file_limit();
    let probes = match probes {
        Some(probes) => probes,
        None => probes::set(arguments, &process, &run.catalog)?,
    };
    if arguments.injects() && hooks.is_none() {
        let options = arguments.heap_options();
        hooks = Some(Hooks::install(&process, &run.catalog, options)?);
    }
    let (destination, duration, known_children) = match endless {
        Some(it) => (Destination::Endless(it.sink), it.duration, it.children),
        None => (
            recording(arguments, process.pid())?,
            arguments.duration,
            Vec::new(),
        ),
    };

    let budget = Budget::new(
        file_limit.saturating_sub(files_of_probes(arguments)),
        &plan,
        arguments,
    );
    let options = Options {
        start: spawned_at.unwrap_or_else(Start::now),
        rate_hz: arguments.rate,
        duration,
        children: arguments.children,
        known_children: Arc::new(known_children.into()),
        is_ours: spawned_at.is_some(),
        capture: Settings {
            no_stop: arguments.no_stop,
            keep_brief_sleeps: true,
            spare_files: budget.spare,
            ..Settings::default()
        },
        plan,
        early_feed,
        sampled,
        event_files: budget.events,
        feed_files: budget.feed,
        may_use_tracepoints: budget.has_tracepoints,
        max_processes: 1 + budget.children,
    };

    let catalog = Arc::clone(&run.catalog);
    let profile = arguments.empty_profile();
    Session::start(
        process,
        options,
        catalog,
        profile,
        destination,
        hooks,
        probes,
    )
}

/// Creates the file of `--save`, or else one in the store. Only the first is needed for the run to
/// go on.
pub fn recording(arguments: &Arguments, pid: Tid) -> Result<Destination> {
    if let Some(path) = &arguments.save {
        let recording = Writer::create(path, u64::MAX)?;
        store::link(&recording.path, pid);
        return Ok(Destination::Whole(Some(recording)));
    }

    match store::create(pid) {
        Ok(recording) => Ok(Destination::Whole(Some(recording))),
        Err(error) => {
            tell(format_args!(
                "this run is not recorded: {error}; --save FILE records it elsewhere"
            ));
            Ok(Destination::Whole(None))
        }
    }
}

/// Probes can take a descriptor for each thread and CPU, which the rest of the run then lacks.
fn files_of_probes(arguments: &Arguments) -> u64 {
    if arguments.probes.requests().is_empty() {
        return 0;
    }
    std::fs::read_dir("/proc/self/fd").map_or(0, |open| open.count() as u64)
}
