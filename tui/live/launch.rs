//! Finding the process to attach to, or starting the command.
//!
//! Whatever can be checked is checked before a command starts. Nothing here blocks a signal or
//! raises a limit ahead of the command, which would inherit that.

use super::probes;
use crate::arguments::Arguments;
use crate::ui::DownloadProgress;
use crate::{events, tell};
use rstack_tools::capture::SourcePlan;
use rstack_tools::heap::{self, Hooks};
use rstack_tools::inject::birth::Newborn;
use rstack_tools::module::Catalog;
use rstack_tools::perf::Wakings;
use rstack_tools::push::CREDENTIALS_VARIABLE;
use rstack_tools::session::{EarlyFeed, SampledEvents, Start};
use rstack_tools::sys::{self, Tid, tracefs};
use rstack_tools::target::{self, Process};
use rstack_tools::{Error, Result, export, lock};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// The process to profile, and how it will be sampled.
pub struct Target {
    pub process: Arc<Process>,
    /// When we started the process, if we did.
    pub spawned_at: Option<Start>,
    pub plan: SourcePlan,
    pub early_feed: EarlyFeed,
    pub sampled: SampledEvents,
    /// The heap's hooks, if the process was started with them.
    pub hooks: Option<Hooks>,
    /// The same for the probes.
    pub probes: Option<probes::Set>,
}

pub struct Launched {
    pub target: Target,
    /// The command, if we started one.
    pub child: Option<Child>,
    pub catalog: Arc<Catalog>,
    /// Where the catalog leaves the progress of its downloads for the UI.
    pub download: Arc<Mutex<Option<DownloadProgress>>>,
}

pub fn attach_or_spawn(arguments: &Arguments, with_ui: bool) -> Result<Launched> {
    let attached = arguments.target().map(find_accessible).transpose()?;
    prepare_for(attached.map(Arc::new), arguments, with_ui)
}

/// Without a process, it starts the command.
pub fn prepare_for(
    attached: Option<Arc<Process>>,
    arguments: &Arguments,
    with_ui: bool,
) -> Result<Launched> {
    // A command has no thread yet, so what perf allows is tried on ourselves.
    let probed_thread = match &attached {
        Some(process) => process.live_thread(),
        None => events::OWN_THREAD,
    };
    let mut sampled = events::choose(arguments, probed_thread)?;
    if let Some(process) = &attached {
        for granted in &mut sampled.events {
            granted.event.adapt_to_huge_pages(process);
        }
    }
    let plan = SourcePlan::new(arguments.capture, arguments.no_stop, probed_thread)?;
    if arguments.asks_for_wake_blame() {
        check_wakers(&plan)?;
    }

    // The file is only checked here. It is not replaced until there is something to record.
    if let Some(path) = &arguments.save {
        export::file::check(path)?;
    }

    let download = Arc::default();
    let catalog = if with_ui {
        catalog_for_ui(arguments, Arc::clone(&download))
    } else {
        arguments.search.catalog(Box::new(tell))
    };

    // A command that gets probes or the heap's hooks is held at its start for longer than the rings last.
    let early_feed = if attached.is_none() && !is_held_at_start(arguments) {
        EarlyFeed::open(&plan, arguments.rate, arguments.children)
    } else {
        EarlyFeed::default()
    };

    let spawned_at = attached.is_none().then(Start::now);
    let running = match attached {
        Some(process) => Running {
            process,
            child: None,
            hooks: None,
            probes: None,
        },
        None => spawn(arguments, &catalog)?,
    };

    Ok(Launched {
        target: Target {
            process: running.process,
            spawned_at,
            plan,
            early_feed,
            sampled,
            hooks: running.hooks,
            probes: running.probes,
        },
        child: running.child,
        catalog,
        download,
    })
}

fn check_wakers(plan: &SourcePlan) -> Result<()> {
    let need = if !plan.perf.is_some_and(|access| access.by_cpu) {
        "root and perf events, to record the machine's wake-ups".into()
    } else if !tracefs::has_our_ids() {
        "the machine's own pid namespace, in whose ids the kernel tells of wake-ups".into()
    } else if let Err(error) = Wakings::check() {
        format!("the kernel's tracepoints: {}", sys::reason(&error))
    } else {
        return Ok(());
    };
    Err(Error::Other(format!("--metric wake-blame needs {need}")))
}

pub fn find_accessible(pid_or_name: &str) -> Result<Process> {
    let process = target::find_process(pid_or_name)?;
    process.check_access()?;
    Ok(process)
}

/// A catalog that leaves its progress in `download`, since printing would disturb the screen.
fn catalog_for_ui(
    arguments: &Arguments,
    download: Arc<Mutex<Option<DownloadProgress>>>,
) -> Arc<Catalog> {
    arguments.search.catalog(Box::new(move |line| {
        let at = Instant::now();
        *lock(&download) = Some(DownloadProgress { at, line });
    }))
}

/// A process, with what we have of it only if we started it.
struct Running {
    process: Arc<Process>,
    child: Option<Child>,
    hooks: Option<Hooks>,
    probes: Option<probes::Set>,
}

fn spawn(arguments: &Arguments, catalog: &Arc<Catalog>) -> Result<Running> {
    let (program, program_arguments) = arguments
        .command
        .split_first()
        .expect("a live run has a target or a command");
    let mut command = Command::new(program);
    command.args(program_arguments);
    command.env_remove(CREDENTIALS_VARIABLE);

    if is_held_at_start(arguments) {
        return prepare(Newborn::spawn(command, catalog)?, arguments, catalog);
    }

    let child = command
        .spawn()
        .map_err(Error::io(format!("cannot run {}", program.display())))?;
    let process = Process::open(child.id() as Tid)?;
    Ok(Running {
        process: Arc::new(process),
        child: Some(child),
        hooks: None,
        probes: None,
    })
}

fn is_held_at_start(arguments: &Arguments) -> bool {
    arguments.injects() || !arguments.probes.requests().is_empty()
}

/// Gives a command its probes and hooks, and lets it go.
fn prepare(mut newborn: Newborn, arguments: &Arguments, catalog: &Arc<Catalog>) -> Result<Running> {
    sys::own::raise_file_limit();
    let process = Arc::clone(&newborn.process);
    let probes = probes::set_in_newborn(arguments, &mut newborn, catalog)?;

    let (child, hooks) = if arguments.injects() {
        let (child, hooks) = heap::hook_newborn(newborn, catalog, arguments.heap_options())?;
        (child, Some(hooks))
    } else {
        (newborn.release()?, None)
    };
    Ok(Running {
        process,
        child: Some(child),
        hooks,
        probes: Some(probes),
    })
}
