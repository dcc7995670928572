//! rtop: where the wall-clock time of a live process goes.

mod arguments;
mod events;
mod live;
mod output;
mod signals;
mod ui;

use arguments::{Arguments, Export};
use output::DefaultOutput;
use rstack_tools::export::{self, Selection};
use rstack_tools::profile::Profile;
use rstack_tools::{Result, cli, logging, recording};
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

const PROGRAM: &str = "rtop";

/// Writes one line on standard error.
fn tell(message: impl std::fmt::Display) {
    cli::tell(PROGRAM, message);
}

fn main() -> ExitCode {
    let mut arguments = Arguments::read();
    let _log = logging::start(PROGRAM, arguments.log.verbose);
    exit_status(run(&mut arguments)).into()
}

/// Turns an error into a message and the status of a failure.
fn exit_status(result: Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        tell(error);
        cli::FAILED
    })
}

/// Does what the arguments ask for, and returns the exit status.
fn run(arguments: &mut Arguments) -> Result<u8> {
    arguments.read_suppressions()?;
    if arguments.list_events {
        events::list()?;
        return Ok(0);
    }

    check_export_paths(&arguments.export)?;
    let base = match &arguments.diff {
        Some(path) => Some(Arc::new(open_recording(path, arguments)?)),
        None => None,
    };

    if arguments.wants_picker() {
        let Some(pid) = ui::picker::choose()? else {
            return Ok(0);
        };
        arguments.attach_to(pid);
    }

    if arguments.is_of_many() {
        live::many::run(arguments, base)
    } else if arguments.always_on.named().is_some() {
        live::endless::run(arguments, base)
    } else if arguments.is_live() {
        live::run(arguments, base)
    } else {
        show_recording(arguments, base)
    }
}

/// Fails before the run, and not after it, if an export could not be written.
fn check_export_paths(exports: &[Export]) -> Result<()> {
    for Export { format, path } in exports {
        // A default name has the pid in it, which is not known yet. Another name in the same
        // directory stands in for it.
        let stand_in = format.default_path(1).with_file_name("rtop-export");
        export::file::check(path.as_deref().unwrap_or(&stand_in))?;
    }
    Ok(())
}

/// Shows or exports the recording of `--open`, or else the latest one.
fn show_recording(arguments: &Arguments, base: Option<Arc<Profile>>) -> Result<u8> {
    let path = match &arguments.open {
        Some(path) => path.clone(),
        None => recording::store::latest()?,
    };
    let profile = open_recording(&path, arguments)?;

    // This refuses a metric that the recording lacks, where the UI would show wall time instead.
    let choices = arguments.choices();
    Selection::new(&profile, &choices)?;

    if arguments.shows_ui() {
        let is_of_many = profile.run.is_of_many && base.is_none();
        let source = ui::Source {
            profile: Arc::new(Mutex::new(profile)),
            base,
            choices,
            catalog: arguments.search.catalog(Box::new(drop)),
        };
        match is_of_many {
            true => ui::overview::show(source, None)?,
            false => ui::show(source, None)?,
        }
        return Ok(0);
    }

    let catalog = arguments.search.catalog(Box::new(tell));
    let default = DefaultOutput::TextReport;
    output::deliver(&profile, base.as_deref(), arguments, &catalog, default)
}

fn open_recording(path: &Path, arguments: &Arguments) -> Result<Profile> {
    // Debug files are looked for only on request, so that a recording otherwise reads the same on
    // every machine.
    let catalog = arguments.search.catalog(Box::new(tell));
    let search = &catalog.search;
    let wants_search =
        !search.directories.is_empty() || search.sysroot.is_some() || search.debuginfod.is_some();
    let catalog = wants_search.then_some(&*catalog);

    let mut profile = recording::open(path, arguments.empty_profile(), catalog)?;
    arguments.apply_suppressions(&mut profile);
    Ok(profile)
}
