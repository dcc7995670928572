//! A live run of many processes: `--all` and `--cgroup`.

use super::flight::{self, Flight};
use super::{Run, finish, launch, start, wait};
use crate::arguments::Arguments;
use crate::ui::overview::{self, Attaching};
use crate::{signals, tell, ui};
use rstack_tools::profile::Profile;
use rstack_tools::session::Destination;
use rstack_tools::session::machine::{Machine, Options, Prepared};
use rstack_tools::sys::signal::{self, Blocked, Received};
use rstack_tools::sys::{self, Tid};
use rstack_tools::{Result, lock};
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

const POLL: Duration = Duration::from_millis(20);

pub fn run(arguments: &Arguments, base: Option<Arc<Profile>>) -> Result<u8> {
    let keep = arguments.always_on.kept();
    let folder = keep.map(|_| flight::folder(arguments)).transpose()?;
    std::mem::forget(Blocked::while_tracing());
    signal::survive_size_limit();

    let prepared = Prepared::new(Options {
        cgroup: arguments.cgroup.clone(),
        rate_hz: arguments.rate,
        duration: arguments.duration,
        keep,
        files: (sys::own::raise_file_limit() / 2) as usize,
    })?;
    let run = Run {
        arguments,
        with_ui: arguments.shows_ui(),
        base,
        child: None,
        catalog: arguments.search.local_catalog(),
        download: Arc::default(),
    };
    let begin = |prepared, destination| {
        let catalog = Arc::clone(&run.catalog);
        Machine::start(prepared, catalog, arguments.empty_profile(), destination)
    };

    if let Some((keep, folder)) = keep.zip(folder) {
        // The notes of a run come at its end, which is too late for an endless one.
        prepared.notes.iter().for_each(tell);
        let flight = Flight::start(arguments, keep, folder)?;
        let machine = begin(prepared, Destination::Endless(flight.sink()))?;
        await_end(&machine, || flight.pass_time());
        return flight.land(&run, machine.finish());
    }

    let machine = begin(prepared, start::recording(arguments, 0)?)?;
    let mut ui_error = None;
    if run.with_ui {
        ui_error = show_ui(&run, &machine).err();
    } else {
        await_end_with_progress(&machine);
    }

    let profile = Arc::clone(&machine.profile);
    let finished = machine.finish();
    finish::deliver(&run, &lock(&profile), finished, ui_error)
}

fn await_end(machine: &Machine, take_signal: impl Fn() -> Option<Received>) {
    while !machine.has_ended() {
        match take_signal() {
            Some(received) if signals::is_ending(received) => return,
            Some(received) => wait::act_on(received, None, None),
            None => {}
        }
    }
}

fn await_end_with_progress(machine: &Machine) {
    let shows_progress = io::stderr().is_terminal();
    if shows_progress {
        wait::show_progress("recording (Ctrl-C ends it)");
    }
    await_end(machine, || signals::take(POLL));
    if shows_progress {
        wait::show_progress("");
    }
}

fn show_ui(run: &Run, machine: &Machine) -> Result<()> {
    let source = ui::Source {
        profile: Arc::clone(&machine.profile),
        base: run.base.clone(),
        choices: run.arguments.choices(),
        catalog: Arc::clone(&run.catalog),
    };
    let attaching = Attaching {
        has_ended: &|| machine.has_ended(),
        attach: &|pid| attach(run.arguments, pid),
    };
    overview::show(source, Some(attaching))
}

/// Shows one process in the usual UI, with its blocked time, and returns its profile.
fn attach(arguments: &Arguments, pid: Tid) -> Result<Profile> {
    let arguments = &arguments.for_one_of_many(pid);
    let launched = launch::attach_or_spawn(arguments, true)?;
    let run = Run {
        arguments,
        with_ui: true,
        base: None,
        child: None,
        catalog: launched.catalog,
        download: launched.download,
    };

    let session = start::session(&run, launched.target, None)?;
    let shown = run.show_ui(&session);
    session.cancel_downloads();
    let profile = Arc::clone(&session.profile);
    let error = session.finish().error;

    shown.and(error.map_or(Ok(()), Err))?;
    Ok(lock(&profile).snapshot())
}
