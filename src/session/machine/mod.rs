//! A run of many processes: where the CPU time of a machine or of a cgroup goes. No thread is
//! stopped, and no process is looked at unless it has been sampled.
//!
//! The sampler thread keeps the [`processes`] up to date from the kernel's records, and unwinds each
//! sample. The [`recorder`] thread looks up names, and makes the records.

mod cgroups;
mod own_threads;
mod processes;
mod recorder;
mod sampler;
mod scope;

use super::Finished;
use super::sink::{Destination, Sinks};
use crate::model::record::Run;
use crate::model::{Nanos, SECOND};
use crate::module::Catalog;
use crate::perf::{Access, WideFeed, cgroup, why_refused};
use crate::profile::Profile;
use crate::sys::{self, clock};
use crate::{Error, Result, join, spawn, text};
use cgroups::Cgroups;
use own_threads::OwnThreads;
use recorder::Recorder;
use sampler::Sampler;
use scope::Scope;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// So many batches may wait for their names. The samples of further ones count as lost.
const MAX_WAITING_BATCHES: usize = 64;
/// An endless run forgets its stacks, threads and names at least this often.
const MAX_RENEWAL: Duration = Duration::from_secs(30);
const MIN_RENEWAL: Duration = Duration::from_secs(1);
/// How long we wait for the sampler to end.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Options {
    /// `None` stands for the whole machine.
    pub cgroup: Option<PathBuf>,
    pub rate_hz: f64,
    pub duration: Option<Duration>,
    /// The time that an endless run keeps.
    pub keep: Option<Duration>,
    /// How many descriptors the events on threads may take.
    pub files: usize,
}

/// The events of a run that has yet to start.
pub struct Prepared {
    options: Options,
    feed: WideFeed,
    cgroups: Cgroups,
    /// The first is there if whole CPUs are watched, and otherwise the second.
    scope: Option<Scope>,
    own_threads: Option<OwnThreads>,
    start: Nanos,
    run: Run,
    /// What the user has to know of the run's reach.
    pub notes: Vec<String>,
}

impl Prepared {
    pub fn new(options: Options) -> Result<Prepared> {
        if std::fs::read_link("/proc/self").ok() != Some(std::process::id().to_string().into()) {
            return Err(cannot_sample("/proc is that of another pid namespace"));
        }
        let directory = options.cgroup.as_deref().map(find_cgroup).transpose()?;
        let access = Access::find(sys::perf::OWN_THREAD).map_err(|why| cannot_sample(&why))?;
        let opened = WideFeed::open(access, options.rate_hz);
        let mut feed = opened.map_err(|error| cannot_sample(&why_refused(&error, false)))?;

        let start = clock::now();
        let mut notes = Vec::new();
        let (mut scope, mut own_threads) = (None, None);
        if access.by_cpu {
            scope = Some(
                Scope::watch(directory.clone(), &mut feed).map_err(|why| cannot_sample(&why))?,
            );
        } else {
            notes.push(own_threads::limits(access));
            own_threads = Some(OwnThreads::new(directory.clone(), options.files));
        }

        let whose = if access.by_cpu { "all" } else { "your" };
        let command = match &options.cgroup {
            Some(path) => format!("{whose} processes in {}", text::from_path(path)),
            None => format!("{whose} processes"),
        };
        let run = Run {
            pid: 0,
            command_line: command.clone(),
            command,
            rate_hz: (10.0 * SECOND as f64 / feed.period() as f64)
                .round()
                .max(0.1)
                / 10.0,
            started_unix_ms: clock::unix_ms_at(start),
            is_of_many: true,
        };
        Ok(Prepared {
            options,
            feed,
            cgroups: Cgroups::new(directory),
            scope,
            own_threads,
            start,
            run,
            notes,
        })
    }
}

fn cannot_sample(why: &str) -> Error {
    Error::Other(format!("cannot sample many processes: {why}"))
}

fn find_cgroup(name: &Path) -> Result<PathBuf> {
    cgroup::directory_named(name).ok_or_else(|| {
        Error::Other(format!(
            "there is no cgroup {}; give its directory, or its path as /proc/PID/cgroup has it",
            text::from_path(name)
        ))
    })
}

/// A run that is under way on threads of its own.
pub struct Machine {
    pub profile: Arc<Mutex<Profile>>,
    should_end: Arc<AtomicBool>,
    /// `None` ends the recorder.
    batches: mpsc::SyncSender<Option<sampler::Batch>>,
    sampler: JoinHandle<()>,
    recorder: JoinHandle<Finished>,
}

impl Machine {
    /// Signals must be blocked by now. The catalog should make no downloads.
    pub fn start(
        prepared: Prepared,
        catalog: Arc<Catalog>,
        profile: Profile,
        destination: Destination,
    ) -> Result<Machine> {
        let Prepared { options, start, .. } = prepared;
        let profile = Arc::new(Mutex::new(profile));
        let (batches, arriving) = mpsc::sync_channel(MAX_WAITING_BATCHES);

        let renewal = options
            .keep
            .map(|keep| keep.clamp(MIN_RENEWAL, MAX_RENEWAL));
        let setup = recorder::Setup {
            run: prepared.run,
            notes: prepared.notes,
            start,
            period: prepared.feed.period(),
            renewal,
            catalog: Arc::clone(&catalog),
            sinks: Sinks::new(destination, &profile),
        };
        let ourselves = crate::target::Process::open(std::process::id() as sys::Tid)?;
        let recorder = spawn("recorder", move || {
            Recorder::new(setup, ourselves).run(&arriving)
        })?;

        let should_end = Arc::new(AtomicBool::new(false));
        let setup = sampler::Setup {
            feed: prepared.feed,
            scope: prepared.scope,
            own_threads: prepared.own_threads,
            catalog,
            end: options.duration.map(|it| start + it.as_nanos() as Nanos),
            renewal: renewal.unwrap_or(MAX_RENEWAL),
            should_end: Arc::clone(&should_end),
            batches: batches.clone(),
        };
        let sampler = spawn("sampler", move || {
            Sampler::new(setup, prepared.cgroups).run()
        })?;

        Ok(Machine {
            profile,
            should_end,
            batches,
            sampler,
            recorder,
        })
    }

    /// Whether sampling has ended, by itself or on request.
    pub fn has_ended(&self) -> bool {
        self.sampler.is_finished()
    }

    /// Ends the run, and waits until all of it has been recorded.
    pub fn finish(self) -> Finished {
        self.should_end.store(true, Ordering::SeqCst);
        let asked_at = Instant::now();
        while !self.sampler.is_finished() && asked_at.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(2));
        }
        if self.sampler.is_finished() {
            drop(self.batches);
            join(self.sampler);
            return join(self.recorder);
        }

        _ = self.batches.send(None);
        let why =
            "sampling has hung in the kernel, as on a dead file server, so the profile ends early";
        Finished {
            error: Some(Error::Other(why.into())),
            ..join(self.recorder)
        }
    }
}
