//! Setting up the flight recorder of an endless run, and its output at the end.

use super::{Run, finish};
use crate::arguments::Arguments;
use crate::{signals, tell};
use rstack_tools::flight::{self, FlightRecorder, Folder, Reporting};
use rstack_tools::model::ending::Ending;
use rstack_tools::recording::store;
use rstack_tools::session::{Finished, Sink};
use rstack_tools::sys::Tid;
use rstack_tools::sys::signal::{self, Received};
use rstack_tools::target::Process;
use rstack_tools::{Error, Result, cli, export, lock, text};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How long the end of a session, or of the time after a trigger, can go unnoticed.
const POLL: Duration = Duration::from_millis(100);

pub struct Flight(Arc<Mutex<FlightRecorder>>);

/// Checks where the incidents will go, before anything has started.
pub fn folder(arguments: &Arguments) -> Result<Folder> {
    let options = &arguments.always_on;
    let is_needed = options.incidents.is_some() || !options.trigger.is_empty();
    let path = match (options.incidents.clone(), store::directory()) {
        (Some(path), _) => path,
        (None, Ok(state)) => state.join("incidents"),
        (None, Err(error)) if is_needed => {
            return Err(Error::Other(format!("{error}; give --incidents DIR")));
        }
        (None, Err(_)) => PathBuf::from("rtop-incidents"),
    };
    if let Some(path) = &arguments.save {
        export::file::check(path)?;
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            return Err(Error::Other(
                "with --keep, --save needs a regular file".into(),
            ));
        }
    }

    let folder = Folder::new(path, options.limits());
    if is_needed {
        let failed = Error::io(format!(
            "cannot write to {}",
            text::from_path(folder.path())
        ));
        folder.prepare().map_err(failed)?;
    }
    Ok(folder)
}

impl Flight {
    /// Signals must be blocked by now, because this starts threads.
    pub fn start(arguments: &Arguments, keep: Duration, folder: Folder) -> Result<Flight> {
        signal::block_saving();
        let options = &arguments.always_on;
        let choices = arguments.choices();
        let mut push = options.push_settings().map_err(Error::Other)?;
        if let Some(push) = &mut push {
            push.filter = choices.filter.clone();
        }

        let mut occasions: Vec<String> = options.trigger.iter().map(ToString::to_string).collect();
        occasions.push(format!("`kill -USR1 {}`", std::process::id()));
        tell(format_args!(
            "keeping the last {} s; an incident goes to {} at {}",
            keep.as_secs_f64(),
            text::from_path(folder.path()),
            occasions.join(", or at ")
        ));

        let recorder = FlightRecorder::start(flight::Settings {
            keep,
            triggers: options.trigger.clone(),
            folder,
            reporting: Reporting {
                choices,
                dump: arguments.dump_options(),
                with_children: arguments.children,
                search: arguments.search.clone(),
            },
            save: arguments.save.clone(),
            push,
            tell: |line| tell(line),
        })?;
        Ok(Flight(Arc::new(Mutex::new(recorder))))
    }

    pub fn sink(&self) -> Box<dyn Sink> {
        Box::new(Arc::clone(&self.0))
    }

    pub fn is_run_worn(&self) -> bool {
        lock(&self.0).is_run_worn()
    }

    /// The processes that the latest session has followed, if that was one on this process.
    pub fn children_of(&self, pid: Tid) -> Vec<Process> {
        let mut pids = lock(&self.0).live_pids();
        if !pids.remove(&pid) {
            return Vec::new();
        }
        pids.into_iter()
            .filter_map(|it| Process::open(it).ok())
            .collect()
    }

    pub fn ending(&self) -> Ending {
        lock(&self.0).ending().unwrap_or(Ending(None))
    }

    /// Waits a moment, and returns any signal that ends or suspends rtop.
    pub fn pass_time(&self) -> Option<Received> {
        let received = signals::take_or_save(POLL, || lock(&self.0).fire_for_signal());
        lock(&self.0).pass_time();
        received
    }

    /// Writes what is pending, and the recording and the output of the time that is kept. Returns our
    /// exit status.
    pub fn land(self, run: &Run, finished: Finished) -> Result<u8> {
        let mut recorder = lock(&self.0);
        recorder.land();
        if !recorder.has_records() {
            return Err(finished
                .error
                .unwrap_or(Error::Other("nothing has been recorded".into())));
        }

        let past = recorder.past();
        let mut profile = run.arguments.empty_profile();
        past.fill(&mut profile);
        let saved = save(run.arguments, profile.run.pid, &past.encode(&[]));
        let saved = saved.inspect_err(|error| tell(error));

        let status = finish::deliver(run, &profile, finished, None)?;
        let is_save_lost = saved.is_err() && run.arguments.save.is_some();
        Ok(if is_save_lost { cli::FAILED } else { status })
    }
}

fn save(arguments: &Arguments, pid: Tid, recording: &[u8]) -> Result<()> {
    let path = match &arguments.save {
        Some(path) => path.clone(),
        None => store::new_path(pid)?,
    };
    let failed = Error::io(format!("cannot write {}", text::from_path(&path)));
    flight::replace_privately(&path, recording).map_err(failed)?;

    if arguments.save.is_some() {
        store::link(&path, pid);
    }
    Ok(())
}
