//! A live run, from attaching to the target or starting it to the exports.
//!
//! The first steps have to come in this order:
//!
//! 1. The command is started, before we block a signal or raise a limit, which it would inherit.
//! 2. Signals are blocked, before the session starts its threads, which inherit the mask.
//! 3. The limit on open files is raised, and the descriptors are shared out.
//! 4. The session starts.

mod descriptors;
pub mod endless;
mod finish;
mod flight;
mod launch;
pub mod many;
mod probes;
mod start;
mod wait;

use crate::arguments::Arguments;
use crate::{exit_status, ui};
use launch::{Launched, Target};
use rstack_tools::Result;
use rstack_tools::module::Catalog;
use rstack_tools::profile::Profile;
use rstack_tools::session::Session;
use rstack_tools::sys::signal::{self, Blocked};
use std::process::Child;
use std::sync::{Arc, Mutex};

/// What the steps of a run share.
struct Run<'a> {
    arguments: &'a Arguments,
    with_ui: bool,
    /// The profile of `--diff`.
    base: Option<Arc<Profile>>,
    /// The command, if we started one.
    child: Option<&'a Child>,
    catalog: Arc<Catalog>,
    download: Arc<Mutex<Option<ui::DownloadProgress>>>,
}

/// Profiles a process, and returns the exit status. That of a command that fails comes before ours.
pub fn run(arguments: &Arguments, base: Option<Arc<Profile>>) -> Result<u8> {
    let with_ui = arguments.shows_ui();
    let Launched {
        target,
        child,
        catalog,
        download,
    } = launch::attach_or_spawn(arguments, with_ui)?;

    // Signals stay blocked to the end, so that a second one cannot cut an export short.
    std::mem::forget(Blocked::while_tracing());
    signal::survive_size_limit();

    let run = Run {
        arguments,
        with_ui,
        base,
        child: child.as_ref(),
        catalog,
        download,
    };
    let result = run.profile(target);
    with_status_of(child, result)
}

/// A command is waited for even if profiling it has failed.
fn with_status_of(child: Option<Child>, result: Result<u8>) -> Result<u8> {
    let Some(child) = child else {
        return result;
    };
    let own_status = exit_status(result);
    match wait::until_command_exits(child)? {
        0 => Ok(own_status),
        command_status => Ok(command_status),
    }
}

impl Run<'_> {
    /// Samples the target until the run ends, writes the output, and returns our exit status.
    fn profile(self, target: Target) -> Result<u8> {
        let pid = target.process.pid();
        let session = start::session(&self, target, None)?;

        let mut ui_error = None;
        if self.with_ui {
            ui_error = self.show_ui(&session).err();
            session.cancel_downloads();
        } else {
            wait::until_run_ends(&session, self.child, self.arguments.duration);
        }

        session.detach();
        wait::until_drained(&session, self.child);
        finish::session(&self, session, pid, ui_error)
    }

    fn show_ui(&self, session: &Session) -> Result<()> {
        let source = ui::Source {
            profile: Arc::clone(&session.profile),
            base: self.base.clone(),
            choices: self.arguments.choices(),
            catalog: Arc::clone(&self.catalog),
        };
        let live = ui::Live {
            session,
            heap: self.arguments.heap_options(),
            may_stop: !self.arguments.no_stop,
            has_probes: !self.arguments.probes.requests().is_empty(),
            download: &self.download,
        };
        ui::show(source, Some(live))
    }
}
