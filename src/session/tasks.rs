//! The thread that lists the tasks of the followed processes, as often as its budget allows.
//!
//! It has a thread of its own because one listing can take seconds: that of a million goroutines, or
//! the first of a large tokio program. The run does not wait for it at its end.

use super::observation::Event;
use super::task_groups::{Listed, groups_of};
use crate::budget::{Budget, CpuTimer};
use crate::model::{MILLISECOND, Nanos};
use crate::module::{AddressSpace, Catalog, ModuleCache, ModuleId, Placed};
use crate::runtime::TaskLister;
use crate::symbol::Symbolizer;
use crate::sys::{Tid, clock};
use crate::target::Process;
use crate::unwind::Stack;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

/// Listing may take one part in so many of a CPU.
const SHARE: u64 = 25;
/// The mean time between two listings, if the last has found tasks and if it has not. It varies at
/// random, so that no loop of the target stays in step with it.
const INTERVAL: Nanos = 50 * MILLISECOND;
const INTERVAL_WITHOUT_TASKS: Nanos = 1000 * MILLISECOND;
/// So many modules of a process are looked at for a runtime.
const MAX_MODULES: usize = 1024;

/// What the recorder tells this thread.
pub enum Hint {
    /// A stack of the process has a frame in this module.
    Module(Arc<Process>, Placed),
    ProcessGone(Tid),
}

/// The recorder's end of the hints. It sends each once.
#[derive(Default)]
pub struct Hints {
    sender: Option<Sender<Hint>>,
    /// By pid, the modules and their places.
    sent: FxHashMap<Tid, FxHashSet<(ModuleId, u64)>>,
}

impl Hints {
    pub fn send_to(&mut self, sender: Sender<Hint>) {
        self.sender = Some(sender);
    }

    /// Ends the thread.
    pub fn close(&mut self) {
        self.sender = None;
    }

    pub fn add_stack(&mut self, process: &Arc<Process>, stack: &Stack) {
        let sent = self.sent.entry(process.pid()).or_default();
        let runs = stack.frames.chunk_by(|one, next| one.placed == next.placed);
        for placed in runs.filter_map(|run| run[0].placed.as_ref()) {
            if sent.len() < MAX_MODULES && sent.insert((placed.module.id, placed.bias)) {
                send(
                    &self.sender,
                    Hint::Module(Arc::clone(process), placed.clone()),
                );
            }
        }
    }

    pub fn forget_process(&mut self, pid: Tid) {
        if self.sent.remove(&pid).is_some() {
            send(&self.sender, Hint::ProcessGone(pid));
        }
    }
}

fn send(sender: &Option<Sender<Hint>>, hint: Hint) {
    if sender.as_ref().is_some_and(|it| it.send(hint).is_err()) {
        log::debug!("the thread that lists tasks has ended before the run");
    }
}

struct Watcher {
    catalog: Arc<Catalog>,
    symbols: Symbolizer,
    has_runtime: ModuleCache<bool>,
    listers: FxHashMap<Tid, TaskLister>,
    budget: Budget,
    next_listing: Nanos,
}

/// Runs until the hints end.
pub fn watch(catalog: Arc<Catalog>, hints: &Receiver<Hint>, events: &Sender<Vec<Event>>) {
    let mut watcher = Watcher {
        catalog,
        symbols: Symbolizer::new(false),
        has_runtime: ModuleCache::default(),
        listers: FxHashMap::default(),
        budget: Budget::default(),
        next_listing: 0,
    };

    loop {
        let wait = match watcher.listers.is_empty() {
            true => Duration::MAX,
            false => Duration::from_nanos(watcher.next_listing.saturating_sub(clock::now())),
        };
        match hints.recv_timeout(wait) {
            Ok(hint) => watcher.take(hint),
            Err(RecvTimeoutError::Timeout) if events.send(watcher.list()).is_ok() => {}
            Err(_) => return,
        }
    }
}

impl Watcher {
    fn take(&mut self, hint: Hint) {
        match hint {
            Hint::Module(process, placed) => {
                let look = || TaskLister::has_runtime(&placed);
                if *self.has_runtime.get_or_insert_with(&placed.module, look) {
                    let space =
                        || AddressSpace::new(Arc::clone(&process), Arc::clone(&self.catalog));
                    self.listers
                        .retain(|&pid, it| pid != process.pid() || it.is_current());
                    let known = self.listers.entry(process.pid());
                    known
                        .or_insert_with(|| TaskLister::new(space()))
                        .notice(&placed);
                }
            }
            Hint::ProcessGone(pid) => _ = self.listers.remove(&pid),
        }
    }

    fn list(&mut self) -> Vec<Event> {
        let timer = CpuTimer::start();
        let mut events = Vec::new();
        let mut interval = INTERVAL_WITHOUT_TASKS;

        // Of a process that has exited or called `exec`, nothing can be read any more.
        self.listers.retain(|&pid, lister| {
            let at = clock::now();
            let listing = lister.list(&mut self.symbols);
            if !listing.tasks.is_empty() {
                interval = INTERVAL;
            }

            let is_current = lister.is_current();
            if is_current {
                events.push(Event::Tasks(Listed {
                    pid,
                    at,
                    groups: groups_of(listing.tasks),
                    shortfalls: listing.shortfalls,
                }));
            }
            is_current
        });

        self.budget.charge(timer, SHARE);
        let planned = clock::now() + fastrand::u64(interval / 2..interval * 3 / 2);
        self.next_listing = planned.max(self.budget.next_allowed());
        events
    }
}
