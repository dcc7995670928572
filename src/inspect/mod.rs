//! From captured threads to their names, waits, holders and deadlocks. Both programs go through
//! the [`Inspector`]. It only reads: no thread is stopped, and no code runs in the target.

pub mod deadlock;
mod flow;
pub mod guards;
pub mod likely;
mod lock_names;
pub mod spin;
pub mod wait;

use crate::capture::Evidence;
use crate::module::{Catalog, Module};
use crate::runtime::Moment;
use crate::symbol::{ModuleRecord, Resolved, Symbolizer};
use crate::sys::Tid;
use crate::target::{NO_POSITIONS, Process, UNREADABLE_CALLS};
use crate::unwind::{End, Frame};
use deadlock::{Deadlock, Waiter};
use guards::{GuardFinder, Guards, Suspect};
use lock_names::LockNames;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use wait::{Explainer, Holder, OwnerField, SpunLock, Wait};

/// Names the frames of any process, and explains the waits of those that it follows.
///
/// Names do not depend on following, because samples can arrive after their process has gone.
pub struct Inspector {
    catalog: Arc<Catalog>,
    symbolizer: Symbolizer,
    /// One for each process that is followed, by pid.
    explainers: FxHashMap<Tid, Explainer>,
    guards: GuardFinder,
    lock_names: LockNames,
}

/// A blocked thread, and what it waits for.
pub struct ThreadWait<'a> {
    pub pid: Tid,
    pub tid: Tid,
    pub wait: &'a Wait,
}

impl Inspector {
    pub fn new(catalog: Arc<Catalog>, symbolizer: Symbolizer) -> Inspector {
        Inspector {
            catalog,
            symbolizer,
            explainers: FxHashMap::default(),
            guards: GuardFinder::default(),
            lock_names: LockNames::default(),
        }
    }

    /// Begins to explain the waits of a process. What was learnt under its pid before is dropped.
    pub fn follow(&mut self, process: &Arc<Process>) {
        let explainer = Explainer::new(Arc::clone(process), Arc::clone(&self.catalog));
        self.explainers.insert(process.pid(), explainer);
        self.guards.forget(process.pid());
    }

    pub fn forget(&mut self, pid: Tid) {
        self.explainers.remove(&pid);
        self.guards.forget(pid);
    }

    pub fn follows(&self, pid: Tid) -> bool {
        self.explainers.contains_key(&pid)
    }

    /// Names the first of `frames`. The others are its callers, which can tell apart functions
    /// that the linker has folded into one.
    pub fn name_frame(&mut self, process: &Process, frames: &[Frame]) -> Arc<Resolved> {
        self.symbolizer.frame(process, frames)
    }

    /// Which file a module is, and where its debug information was found.
    pub fn report_module(&mut self, module: &Arc<Module>) -> ModuleRecord {
        self.symbolizer.report(module)
    }

    /// For reading variables, which takes the same debug information as names do.
    pub fn symbolizer(&mut self) -> &mut Symbolizer {
        &mut self.symbolizer
    }

    /// What a thread with these native frames waits for. `None` if its process is not followed.
    pub fn explain_wait(
        &mut self,
        pid: Tid,
        evidence: &Evidence,
        frames: &[Frame],
    ) -> Option<Wait> {
        let explainer = self.explainers.get_mut(&pid)?;
        Some(explainer.explain(evidence, frames, &mut self.symbolizer))
    }

    /// Reads anew who holds the lock of a wait. It does nothing if the process is not followed.
    pub fn refresh_wait(&mut self, pid: Tid, wait: &mut Wait) {
        if let Some(explainer) = self.explainers.get_mut(&pid) {
            explainer.refresh(wait);
        }
    }

    /// Who holds a lock whose [`OwnerField`] has this value. A thread of another process
    /// counts as [`Holder::Gone`]. `None` if the process is not followed.
    pub fn holder(&mut self, pid: Tid, field: OwnerField, value: u32) -> Option<Holder> {
        Some(self.explainers.get_mut(&pid)?.holder_in(field, value))
    }

    /// Whether this value of a lock's [`OwnerField`] names the thread. Unlike
    /// [`Inspector::holder`], it does not check that the thread is still alive.
    pub fn is_holder(&mut self, pid: Tid, tid: Tid, field: OwnerField, value: u32) -> bool {
        let explainer = self.explainers.get_mut(&pid);
        explainer.is_some_and(|explainer| explainer.names(field, value, tid))
    }

    /// The lock that a thread spins for, as the wait of a thread that is blocked on it would have it.
    pub fn explain_spinning(&mut self, pid: Tid, suspect: &Suspect) -> Option<SpunLock> {
        let explainer = self.explainers.get_mut(&pid)?;
        let process = Arc::clone(explainer.process());
        let frames = suspect.frames;
        let spins = |&index: &usize| {
            let names = self.symbolizer.frame(&process, &frames[index..]);
            spin::is_spinning(&frames[index], &names)
        };

        let frame = (0..frames.len()).rfind(spins)?;
        let address = self.guards.find_wanted(&process, suspect, frame)?;
        Some(explainer.explain_spinning(address, &frames[frame..], &mut self.symbolizer))
    }

    /// `Account::lock`, for the lock that a thread waits for, if its variables tell.
    pub fn name_awaited_lock(&mut self, pid: Tid, waiter: &Suspect) -> Option<String> {
        let process = self.explainers.get(&pid)?.process();
        let mut modules = waiter
            .frames
            .iter()
            .filter_map(|frame| Some(&frame.placed.as_ref()?.module));
        let is_described =
            modules.any(|module| self.symbolizer.has_debug_info(module) && !module.is_libc());
        is_described.then(|| self.lock_names.of_awaited(process, &self.catalog, waiter))?
    }

    /// The locks that a thread of a followed process holds by its guards.
    pub fn find_guards(&mut self, pid: Tid, suspect: &Suspect) -> Guards {
        match self.explainers.get(&pid) {
            Some(explainer) => self
                .guards
                .find(explainer.process(), suspect, &mut self.symbolizer),
            None => Guards::default(),
        }
    }

    /// The same for a thread as it is now. `None` unless it stays in this wait throughout.
    pub fn find_guards_in_wait(&mut self, pid: Tid, tid: Tid, wait: &Wait) -> Option<Guards> {
        let explainer = self.explainers.get_mut(&pid)?;
        let process = Arc::clone(explainer.process());
        let waiter = Waiter {
            process: &process,
            tid,
            wait,
        };
        waiter.while_asleep(|registers| {
            let registers = wait.registers.as_deref().map_or(registers, |all| *all);
            let (space, scripts) = explainer.space_and_scripts();
            let mut stack = self.guards.unwind_asleep(space, registers);
            scripts.notice(&stack.frames, space);
            if let Some(script) = scripts.read(tid, Moment::AtRest(None)) {
                scripts.weave(script, &mut stack);
            }

            let suspect = Suspect {
                frames: &stack.frames,
                registers,
                snapshot: None,
                is_at_rest: true,
                can_be_stopped: false,
                awaited: Some(&wait.object),
            };
            self.guards.find(&process, &suspect, &mut self.symbolizer)
        })
    }

    /// The cycles among these waits that need a [`wait::Likely`] holder. Each is confirmed by
    /// finding its guards again, at a moment through which none of its threads ran.
    pub fn find_likely_deadlocks(&mut self, waits: &[ThreadWait]) -> Vec<Deadlock> {
        let mut cycles = likely::cycles(waits);
        cycles.retain(|cycle| self.is_confirmed(cycle));

        let tids = |cycle: Vec<&ThreadWait>| cycle.iter().map(|member| member.tid).collect();
        cycles.into_iter().map(tids).collect()
    }

    fn is_confirmed(&mut self, cycle: &[&ThreadWait]) -> bool {
        let process_of =
            |it: &&ThreadWait| Some(Arc::clone(self.explainers.get(&it.pid)?.process()));
        let Some(processes): Option<Vec<_>> = cycle.iter().map(process_of).collect() else {
            return false;
        };
        let waiters: Vec<Waiter> = (cycle.iter().zip(&processes))
            .map(|(&&ThreadWait { tid, wait, .. }, process)| Waiter { process, tid, wait })
            .collect();

        let mut is_held_by = |waiter: &Waiter, next: &ThreadWait| match waiter.wait.unowned_lock() {
            None => waiter.has_same_holder(&Default::default()),
            Some(_) if !waiter.process.can_run() => true,
            Some(_) if likely::is_queued_behind(waiter.wait, next.wait) => true,
            Some(lock) => {
                let guards = self.find_guards_in_wait(next.pid, next.tid, next.wait);
                guards.is_some_and(|guards| guards.held.iter().any(|guard| guard.lock == lock))
            }
        };
        deadlock::holds_while_asleep(&Vec::from_iter(&waiters), || {
            let holders = cycle.iter().cycle().skip(1);
            let mut pairs = waiters.iter().zip(holders);
            pairs.all(|(waiter, next)| is_held_by(waiter, next))
        })
    }

    /// The proven deadlocks among these waits. Those of processes that are not followed are left
    /// out.
    pub fn find_deadlocks<'a>(
        &self,
        waits: impl IntoIterator<Item = ThreadWait<'a>>,
    ) -> Vec<Deadlock> {
        let mut waiters = Vec::new();
        for ThreadWait { pid, tid, wait } in waits {
            if let Some(explainer) = self.explainers.get(&pid) {
                let process = explainer.process();
                waiters.push(Waiter { process, tid, wait });
            }
        }
        deadlock::find(&waiters)
    }

    /// What the user should know about the modules that were named, a line each. Later calls
    /// repeat most.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.symbolizer.take_warnings()
    }

    /// What the user should be told if a blocked thread's stack has this end, whose cause lies in
    /// the system and not in the thread.
    pub fn missing_stack_warning(end: End) -> Option<&'static str> {
        match end {
            End::NotPermitted => Some(UNREADABLE_CALLS),
            End::NotInProc => Some(NO_POSITIONS),
            _ => None,
        }
    }
}
