//! The end of a live run: its output, the last messages, and the exit status.

use super::Run;
use crate::output::{self, DefaultOutput};
use crate::tell;
use rstack_tools::model::ending::Ending;
use rstack_tools::profile::Profile;
use rstack_tools::recording::Writer;
use rstack_tools::session::{Finished, Session};
use rstack_tools::sys::Tid;
use rstack_tools::{Error, Result, cli, lock, text};
use std::sync::Arc;

/// The user is told of a rate below this share of the one asked for.
const LOW_RATE_SHARE: f64 = 0.8;
/// A run with time for no more than so many ticks is too short to judge its rate.
const FEW_TICKS: f64 = 20.0;

/// Ends a drained session, writes its output, and returns our exit status. The output is written
/// even if the UI or the sampling has failed, since the profile is good up to there.
pub fn session(run: &Run, session: Session, pid: Tid, ui_error: Option<Error>) -> Result<u8> {
    let arguments = run.arguments;
    let has_exited = session.has_target_exited();
    let profile = Arc::clone(&session.profile);
    let finished = session.finish();
    let mut profile = lock(&profile);
    arguments.apply_suppressions(&mut profile);
    if has_exited && run.child.is_none() {
        let ending = profile.ending().unwrap_or(Ending(None));
        tell(format_args!("process {pid} {ending}"));
    }

    deliver(run, &profile, finished, ui_error)
}

/// Writes the output of a run that has finished, and returns our exit status.
pub fn deliver(
    run: &Run,
    profile: &Profile,
    finished: Finished,
    ui_error: Option<Error>,
) -> Result<u8> {
    let arguments = run.arguments;
    let base = run.base.as_deref();
    let default = default_output(run);
    let mut status = output::deliver(profile, base, arguments, &run.catalog, default)?;
    tell_if_slow(profile, arguments.rate);

    if let Some(recording) = finished.recording {
        tell_of_recording(run, &recording);
        if recording.failure.is_some() && arguments.save.is_some() {
            status = cli::FAILED;
        }
    }

    for error in [ui_error, finished.error].into_iter().flatten() {
        tell(error);
        status = cli::FAILED;
    }
    Ok(status)
}

/// The UI takes the place of the text report, unless the run is for a diff or for a check of the
/// heap or of locks. The scan for leaks comes only after the UI has gone.
fn default_output(run: &Run) -> DefaultOutput {
    let heap = run.arguments.heap_options();
    if !run.with_ui || run.base.is_some() || heap.leaks || heap.check || heap.locks {
        DefaultOutput::TextReport
    } else {
        DefaultOutput::Nothing
    }
}

fn tell_if_slow(profile: &Profile, asked_hz: f64) {
    let achieved_hz = profile.achieved_hz();
    if achieved_hz < LOW_RATE_SHARE * asked_hz && profile.seconds() * asked_hz > FEW_TICKS {
        tell(format_args!(
            "sampled at {achieved_hz:.0} Hz, lower than the {asked_hz} Hz asked for; \
             times are still measured"
        ));
    }
}

/// Says that the recording is incomplete, or where it is if the user has nothing else of the run.
fn tell_of_recording(run: &Run, recording: &Writer) {
    let path = text::from_path(&recording.path);
    if let Some(why) = &recording.failure {
        tell(format_args!("the recording {path} is cut short: {why}"));
    } else if run.with_ui && run.arguments.export.is_empty() {
        tell(format_args!(
            "recorded to {path}; `rtop --export FORMAT` exports it"
        ));
    }
}
