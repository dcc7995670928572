//! Probes: counting and timing the calls of a function, system calls, and the writes to a variable.
//! No thread stops for them. `docs/tracing.md` has the method and its limits.
//!
//! Each probe has a thread. That sets its [traps](crate::perf::traps) (`arming`), and then turns their
//! records into [`Report`]s (`probe`) within a budget (`throttle`, `burst`). What a record means is up to a
//! reader: `calls`, `syscalls` or `writes`. Readers keep their sums in a `ledger`.

mod arming;
mod burst;
mod calls;
mod cost;
mod inlined;
mod ledger;
mod lookup;
pub mod name;
mod probe;
mod sites;
mod stacks;
mod syscalls;
mod throttle;
mod unclosed;
#[cfg(target_arch = "x86_64")]
mod variable;
#[cfg(target_arch = "x86_64")]
mod writes;

pub use ledger::{Key, Report, Slow};

use crate::module::{AddressSpace, Catalog};
use crate::sys::signal::Blocked;
use crate::target::Process;
use crate::{Error, Result};
use probe::Control;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

/// So many probes can be in at once, and so many in a whole run.
pub const MAX_PROBES: usize = 16;
const MAX_PROBES_IN_RUN: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    Function(String),
    Syscalls,
    Writes(String),
}

impl Request {
    fn refusal(&self, why: &str) -> Error {
        Error::Other(match self {
            Request::Function(name) => format!("cannot trace {name}: {why}"),
            Request::Syscalls => format!("cannot count system calls: {why}"),
            Request::Writes(expression) => format!("cannot watch {expression}: {why}"),
        })
    }
}

/// Some reports of one probe, after the number that tells it from the others.
pub type Reports = (usize, Vec<Report>);

/// The probes in one process.
pub struct Probes {
    process: Arc<Process>,
    catalog: Arc<Catalog>,
    /// The share of a thread's time that a probe may take.
    share: f64,
    sender: Sender<Reports>,
    all: Vec<Running>,
}

struct Running {
    request: Request,
    control: Arc<Control>,
    thread: JoinHandle<()>,
}

impl Running {
    fn is_in(&self) -> bool {
        !self.thread.is_finished() && !self.control.should_end.load(SeqCst)
    }
}

/// A probe whose traps are being set. That can take seconds in a large program.
pub struct Arming(Receiver<Result<()>>);

impl Arming {
    pub fn wait(self) -> Result<()> {
        let gone = || Err(Error::Other("a probe's thread has failed".into()));
        self.0.recv().unwrap_or_else(|_| gone())
    }
}

impl Probes {
    pub fn new(
        process: &Arc<Process>,
        catalog: &Arc<Catalog>,
        share: f64,
    ) -> (Probes, Receiver<Reports>) {
        let (sender, reports) = mpsc::channel();
        let probes = Probes {
            process: Arc::clone(process),
            catalog: Arc::clone(catalog),
            share,
            sender,
            all: Vec::new(),
        };
        (probes, reports)
    }

    pub fn add(&mut self, request: Request) -> Result<Arming> {
        let count = self.all.iter().filter(|it| it.is_in()).count();
        if count >= MAX_PROBES || self.all.len() >= MAX_PROBES_IN_RUN {
            let why =
                format!("the limit is {MAX_PROBES} probes at once, {MAX_PROBES_IN_RUN} in a run");
            return Err(request.refusal(&why));
        }

        let control = Arc::new(Control::default());
        let (outcome, arming) = mpsc::channel();
        let job = Job {
            request: request.clone(),
            process: Arc::clone(&self.process),
            catalog: Arc::clone(&self.catalog),
            share: self.share,
            control: Arc::clone(&control),
        };
        let (number, sender) = (self.all.len(), self.sender.clone());
        // The thread goes on if nobody listens any more, since it is told when to end.
        let work = move || {
            job.run(
                |it| _ = outcome.send(it),
                |it| _ = sender.send((number, it)),
            )
        };

        // The thread inherits this, and so leaves signals to the main thread.
        let _blocked = Blocked::while_tracing();
        self.all.push(Running {
            thread: crate::spawn("probe", work)?,
            request,
            control,
        });
        Ok(Arming(arming))
    }

    /// Takes out the probe of a function with this whole name. Returns whether there was one.
    pub fn remove_function(&self, name: &str) -> bool {
        let has_name = |it: &&Running| it.control.name.get().is_some_and(|own| own == name);
        let is_function = |it: &&Running| matches!(it.request, Request::Function(_));
        let mut probes = self.all.iter().filter(is_function).filter(has_name);
        let found = probes.find(|it| it.is_in());
        found
            .inspect(|it| it.control.should_end.store(true, SeqCst))
            .is_some()
    }

    /// Runs `action` while all traps are out. Nothing would hold them to their budget meanwhile.
    pub fn while_suspended(&self, action: impl FnOnce()) {
        for probe in &self.all {
            probe.control.should_suspend.store(true, SeqCst);
        }
        let is_busy = |it: &Running| it.is_in() && !it.control.is_suspended.load(SeqCst);
        while self.all.iter().any(is_busy) {
            std::thread::sleep(Duration::from_millis(1));
        }

        action();
        for probe in &self.all {
            probe.control.should_suspend.store(false, SeqCst);
        }
    }

    /// Takes all probes out. Each thread ends once it has sent its last reports.
    pub fn close(self) -> Vec<JoinHandle<()>> {
        let mut threads = Vec::new();
        for probe in self.all {
            probe.control.should_end.store(true, SeqCst);
            threads.push(probe.thread);
        }
        threads
    }
}

/// All that a probe's thread needs.
struct Job {
    request: Request,
    process: Arc<Process>,
    catalog: Arc<Catalog>,
    share: f64,
    control: Arc<Control>,
}

impl Job {
    fn run(self, tell_outcome: impl FnOnce(Result<()>), send: impl Fn(Vec<Report>)) {
        let mut space = AddressSpace::new(self.process, Arc::clone(&self.catalog));
        // The last stacks of a process are unwound when its modules can no longer be opened.
        space.modules();

        match arming::arm(&self.request, &mut space, &self.catalog) {
            Ok(armed) => {
                self.control.name.get_or_init(|| armed.about.name.clone());
                let remarks = armed.remarks.iter().cloned().map(Report::Remark);
                let began = [Report::Began(armed.about.clone())];
                send(began.into_iter().chain(remarks).collect());
                tell_outcome(Ok(()));
                probe::run(armed, space, self.share, &self.control, send);
            }
            Err(why) => tell_outcome(Err(self.request.refusal(&why))),
        }
    }
}
