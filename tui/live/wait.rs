//! The waits of the main thread outside the UI. Each of them acts on the signals that come.

use crate::signals;
use rstack_tools::session::Session;
use rstack_tools::sys::signal::{self, Received};
use rstack_tools::{Error, Result, cli, lock, text};
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

/// The end of a long run need not be noticed as quickly as that of a short one. So it is looked for
/// after one part in this many of the time so far, within the two bounds below.
const RUN_POLL_DIVISOR: u32 = 50;
const MIN_RUN_POLL: Duration = Duration::from_millis(5);
const MAX_RUN_POLL: Duration = Duration::from_millis(100);
const DRAIN_POLL: Duration = Duration::from_millis(2);
const COMMAND_POLL: Duration = Duration::from_millis(20);

/// Takes the cursor to the start of its line, and erases the line.
const ERASE_LINE: &str = "\r\x1b[K";
/// A shell gives the status of a command that a signal has ended as this plus the signal.
const SIGNAL_STATUS_BASE: i32 = 128;

/// Waits for the end of a run without the UI. A signal ends the run only if we have attached: a
/// command decides for itself what the signal means.
pub fn until_run_ends(session: &Session, child: Option<&Child>, duration: Option<Duration>) {
    let shows_progress = io::stderr().is_terminal() && child.is_none();
    let start = Instant::now();
    let mut seconds_shown = 0;

    while !session.has_ended() {
        let timeout = (start.elapsed() / RUN_POLL_DIVISOR).clamp(MIN_RUN_POLL, MAX_RUN_POLL);
        if let Some(received) = signals::take(timeout) {
            act_on(received, Some(session), child);
            if signals::is_ending(received) && child.is_none() {
                session.cancel_downloads();
                break;
            }
        }

        if shows_progress && start.elapsed().as_secs() > seconds_shown {
            seconds_shown = start.elapsed().as_secs();
            show_progress(&progress_line(session, seconds_shown, duration));
        }
    }

    if seconds_shown > 0 {
        show_progress("");
    }
}

/// The profile is locked only while the line is made, and not while a terminal keeps us waiting.
fn progress_line(session: &Session, seconds: u64, duration: Option<Duration>) -> String {
    let time = match duration {
        Some(duration) => format!("{seconds} of {:.0} s", duration.as_secs_f64()),
        None => format!("{seconds} s"),
    };

    let profile = lock(&session.profile);
    let live_threads = profile.threads.iter().filter(|thread| !thread.has_exited);
    let threads = text::count(live_threads.count(), "thread");
    let rate = profile.achieved_hz();
    let deadlocks = profile.waits.deadlocks.iter();
    let deadlock = match deadlocks.map(|deadlock| deadlock.is_likely).min() {
        None => "",
        Some(true) => ", likely DEADLOCK",
        Some(false) => ", DEADLOCK",
    };

    format!("recording: {time}, {threads}, {rate:.0} Hz{deadlock} (Ctrl-C ends it)")
}

/// Replaces the terminal's current line.
pub fn show_progress(line: &str) {
    // There is nowhere to report that standard error has failed.
    let _ = io::stderr().write_all(format!("{ERASE_LINE}{line}").as_bytes());
}

/// Waits until a detached session has looked up its last names. A signal gives up the downloads
/// that this may be waiting for.
pub fn until_drained(session: &Session, child: Option<&Child>) {
    while !session.is_drained() {
        if let Some(received) = signals::take(DRAIN_POLL) {
            act_on(received, Some(session), child);
            if signals::is_ending(received) {
                session.cancel_downloads();
            }
        }
    }
}

/// Returns the command's exit status, as a shell gives it.
pub fn until_command_exits(mut child: Child) -> Result<u8> {
    loop {
        let exited = child.try_wait();
        if let Some(status) = exited.map_err(Error::io("cannot wait for the command"))? {
            return Ok(shell_status(status));
        }

        if let Some(received) = signals::take(COMMAND_POLL) {
            act_on(received, None, Some(&child));
        }
    }
}

fn shell_status(status: ExitStatus) -> u8 {
    match (status.code(), status.signal()) {
        (Some(code), _) => code as u8,
        (None, Some(signal)) => (SIGNAL_STATUS_BASE + signal) as u8,
        (None, None) => cli::FAILED,
    }
}

/// Suspends us if the signal asks for that, and otherwise passes it on to the command.
pub fn act_on(received: Received, session: Option<&Session>, child: Option<&Child>) {
    if !signals::is_ending(received) {
        match session {
            Some(session) => session.while_paused(signal::suspend_self),
            None => signal::suspend_self(),
        }
        return;
    }

    // A signal from the terminal has gone to the command too.
    if let Some(child) = child
        && !received.is_from_terminal
    {
        signal::forward(child, received.signal);
    }
}
