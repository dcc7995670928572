//! A run without end on one process: a series of sessions that feed one flight recorder.
//!
//! A session ends when its process does, and a target that was given by name is then waited for. A
//! session is also renewed now and then, which drops all that it has gathered.

use super::flight::{self, Flight};
use super::launch::{self, Launched, Target};
use super::start::{self, Endless};
use super::{Run, wait};
use crate::arguments::Arguments;
use crate::{signals, tell};
use rstack_tools::profile::Profile;
use rstack_tools::session::{Finished, Session};
use rstack_tools::sys::signal::{self, Blocked};
use rstack_tools::target::{self, Process};
use rstack_tools::{Error, Refusal, Result, sys};
use std::cell::Cell;
use std::process::Child;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How often a name is looked for. The search may take one part in so many of a CPU.
const SEARCH_INTERVAL: Duration = Duration::from_millis(200);
const SEARCH_SHARE: u32 = 100;
/// A session is asked this often whether it should be renewed, and is at most that often.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

/// Why a session is over.
#[derive(PartialEq)]
enum Outcome {
    Worn,
    TargetExited,
    /// A signal, `--duration` or an error has ended the whole run.
    Over,
}

struct Series<'a> {
    arguments: &'a Arguments,
    flight: &'a Flight,
    child: Option<&'a Child>,
    deadline: Option<Instant>,
    next_renewal: Cell<Instant>,
}

pub fn run(arguments: &Arguments, base: Option<Arc<Profile>>) -> Result<u8> {
    let keep = arguments.always_on.kept().expect("the run is endless");
    let folder = flight::folder(arguments)?;
    let deadline = arguments.duration.map(|duration| Instant::now() + duration);

    let (first, child) = match launch::attach_or_spawn(arguments, false) {
        Ok(mut launched) => {
            let child = launched.child.take();
            (Some(launched), child)
        }
        Err(error) if awaited_name(arguments).is_some() && is_absence(&error) => (None, None),
        Err(error) => return Err(error),
    };
    std::mem::forget(Blocked::while_tracing());
    signal::survive_size_limit();

    let result = Flight::start(arguments, keep, folder).and_then(|flight| {
        let series = Series {
            arguments,
            flight: &flight,
            child: child.as_ref(),
            deadline,
            next_renewal: Cell::new(Instant::now()),
        };
        let error = series.follow(first).err();

        let run = Run {
            arguments,
            with_ui: false,
            base,
            child: child.as_ref(),
            catalog: arguments.search.catalog(Box::new(tell)),
            download: Arc::default(),
        };
        flight.land(
            &run,
            Finished {
                recording: None,
                error,
            },
        )
    });
    super::with_status_of(child, result)
}

fn awaited_name(arguments: &Arguments) -> Option<&str> {
    arguments.target().filter(|it| !target::is_pid(it))
}

fn is_absence(error: &Error) -> bool {
    matches!(
        error,
        Error::NoSuchName(_)
            | Error::NoSuchPid(_)
            | Error::Exited(_)
            | Error::Refused {
                refusal: Refusal::Zombie { .. },
                ..
            }
    )
}

impl Series<'_> {
    fn follow(&self, mut next: Option<Launched>) -> Result<()> {
        loop {
            let Some(launched) = next.take().or_else(|| self.await_target()) else {
                return Ok(());
            };
            let process = Arc::clone(&launched.target.process);

            match self.sample(launched)? {
                Outcome::Over => return Ok(()),
                Outcome::TargetExited if self.child.is_none() => {
                    tell(format_args!(
                        "process {} {}",
                        process.pid(),
                        self.flight.ending()
                    ));
                }
                Outcome::TargetExited => {}
                // The next session notices it if the process has ended meanwhile.
                Outcome::Worn => {
                    next = Some(launch::prepare_for(Some(process), self.arguments, false)?)
                }
            }
            sys::own::return_free_memory();
        }
    }

    fn time_left(&self) -> Option<Duration> {
        Some(self.deadline?.saturating_duration_since(Instant::now()))
    }

    /// Waits a moment, and returns whether a signal has ended the run. A command decides for itself
    /// what the signal means.
    fn is_told_to_end(&self, session: Option<&Session>) -> bool {
        self.flight.pass_time().is_some_and(|received| {
            wait::act_on(received, session, self.child);
            signals::is_ending(received) && self.child.is_none()
        })
    }

    /// `None` if there is no name to wait for, or the run has ended first.
    fn await_target(&self) -> Option<Launched> {
        let name = awaited_name(self.arguments)?;
        let mut told = String::new();
        let mut next_search = Instant::now();

        while self.time_left() != Some(Duration::ZERO) {
            if Instant::now() >= next_search {
                let began = Instant::now();
                let message = match launch::attach_or_spawn(self.arguments, false) {
                    Ok(launched) => {
                        let Target { process, .. } = &launched.target;
                        tell(format_args!("attached to {}", title(process)));
                        return Some(launched);
                    }
                    Err(error) if is_absence(&error) => {
                        format!("waiting for a process named {name}")
                    }
                    Err(error) => format!("still waiting: {error}"),
                };
                if message != told {
                    tell(&message);
                    told = message;
                }
                next_search = began + SEARCH_INTERVAL.max(SEARCH_SHARE * began.elapsed());
            }

            if self.is_told_to_end(None) {
                break;
            }
        }
        None
    }

    fn sample(&self, launched: Launched) -> Result<Outcome> {
        let run = Run {
            arguments: self.arguments,
            with_ui: false,
            base: None,
            child: self.child,
            catalog: launched.catalog,
            download: launched.download,
        };
        let endless = Endless {
            sink: self.flight.sink(),
            duration: self.time_left(),
            children: self.flight.children_of(launched.target.process.pid()),
        };
        let name = launched.target.process.command();
        let session = start::session(&run, launched.target, Some(endless))?;

        let outcome = self.watch(&session, &name);
        session.cancel_downloads();
        session.detach();
        wait::until_drained(&session, self.child);

        let has_exited = session.has_target_exited();
        match session.finish().error {
            Some(error) => Err(error),
            None if has_exited && outcome != Some(Outcome::Over) => Ok(Outcome::TargetExited),
            None => Ok(outcome.unwrap_or(Outcome::Over)),
        }
    }

    /// `None` if the session has ended by itself. `name` is the one that the run is known by, which an
    /// `exec` outdates.
    fn watch(&self, session: &Session, name: &str) -> Option<Outcome> {
        let mut next_check = Instant::now() + CHECK_INTERVAL;
        while !session.has_ended() {
            if self.is_told_to_end(Some(session)) {
                return Some(Outcome::Over);
            }

            let now = Instant::now();
            if now < next_check.max(self.next_renewal.get()) {
                continue;
            }
            next_check = now + CHECK_INTERVAL;
            let is_renamed = ![name, ""].contains(&&*session.process.command());
            if is_renamed || self.flight.is_run_worn() || session.catalog.holds_deleted_file() {
                log::debug!("the session is renewed");
                self.next_renewal.set(now + RENEWAL_INTERVAL);
                return Some(Outcome::Worn);
            }
        }
        None
    }
}

fn title(process: &Process) -> String {
    format!("process {} ({})", process.pid(), process.command())
}
