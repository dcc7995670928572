//! What could not be told, each with the next step. The texts are those of a dump too.

use super::slow::MIN_LOCK_WAITERS;
use super::{Finder, Finding, FindingKind};
use crate::analysis::activity::Activity;
use crate::analysis::clues::Clue;
use crate::analysis::sums::{self, ranked};
use crate::model::frame::End;
use crate::model::metric::HeapMetric;
use crate::model::metric::{CPU, WALL};
use crate::model::script::Language;
use crate::model::task::Runtime;
use crate::model::wait::Kind;
use crate::model::{CellId, MetricId, ObjectId};
use crate::profile::Cell;
use crate::sys::Tid;
use crate::text::{percent, size};

/// Stacks that are cut or nameless are worth a word from this share on.
const MIN_PERCENT: f64 = 20.0;
/// Time is not worth a word unless it keeps so many threads busy on average.
const MIN_THREADS: f64 = 0.05;
/// A single thread in a wait of unknown kind is most likely the main one, which joins the others.
const MIN_UNCLEAR_WAITERS: f64 = 1.1;
/// A parent is idle if its children use so many times its CPU time.
const CHILDREN_BUSIER_BY: f64 = 4.0;

/// `threads` is their number.
pub fn python_locks(threads: &str, pid: Tid) -> String {
    format!(
        "could not tell whether {threads} in Python's locks are idle or deadlocked, since queues \
         and joins wait the same way; `py-spy dump --pid {pid}` reads versions of Python that we cannot"
    )
}

/// `are_several` says that the tasks wait for different locks.
pub fn holders_of_tasks(runtime: Runtime, are_several: bool) -> String {
    let noun = runtime.noun();
    let (what, next_step) = match are_several {
        true => (
            format!("whether the {noun}s that wait for locks are deadlocked"),
            "see in their code whether each has taken another's lock",
        ),
        false => (
            format!("which {noun} holds the lock"),
            "`rstack --tasks --group` shows where the others are",
        ),
    };
    format!("could not tell {what}, since their locks record no holder; {next_step}")
}

pub fn holderless_locks(threads: usize) -> String {
    format!(
        "could not tell whether {threads} threads are deadlocked, since their locks record no \
         holder and no guard was found; see in their stacks whether each has taken another's lock"
    )
}

pub fn nameless_futexes(threads: &str) -> String {
    format!(
        "could not tell whether {threads} on futexes wait for locks or are idle, since the code has \
         no symbols; give an unstripped copy with --debuginfo-path"
    )
}

pub fn nameless_code(pid: Tid) -> String {
    format!(
        "could not name the generated code; for a JVM run `jcmd {pid} Compiler.perfmap` first, and \
         Node.js needs --perf-basic-prof"
    )
}

/// What may give a whole stack in place of one that ends for this reason.
fn remedy(end: &str) -> &'static str {
    let is = |ends: &[End]| ends.iter().any(|known| known.code() == end);
    if is(&[End::NotSampled, End::Moved]) {
        "a higher --rate or a longer run catches more"
    } else if is(&[End::CopyLimit]) {
        "--capture ptrace reads deeper stacks"
    } else if is(&[End::InKernel, End::NotPermitted]) {
        "root can read more"
    } else if is(&[End::NoStop, End::InTransfer, End::Traced]) {
        "perf events, which root may use, need no stop"
    } else if is(&[End::NoUnwindData, End::BadReturnAddress(0)]) {
        "generated code needs frame pointers, which a JVM keeps under -XX:+PreserveFramePointer"
    } else {
        "`rstack PID` gives the reason for each thread"
    }
}

impl Finder<'_> {
    pub(super) fn find_unknowns(&mut self) {
        let texts = [
            self.busy_children(),
            self.foreign_locks(),
            self.unproven_deadlock(),
            self.python_locks(),
            self.nameless_futexes(),
            self.older_leaks(),
            self.heaps_of_children(),
            self.heap_of_python(),
            self.nameless_code(),
            self.cut_stacks(),
        ];
        let finding = |text| Finding::new(FindingKind::Unknown, text);
        self.findings
            .extend(texts.into_iter().flatten().map(finding));
    }

    /// The waits that pass a test, each with its time.
    fn waits(&self, test: impl Fn(Cell, Kind) -> bool) -> impl Iterator<Item = (Cell, u64)> {
        self.case.cells.iter().filter_map(move |&id| {
            let cell = self.profile.cells[id];
            let kind = self.profile.waits.object_of(cell.state)?.kind;
            test(cell, kind).then(|| (cell, self.profile.value(WALL, id)))
        })
    }

    /// "2.0 threads", with one of their processes, unless they are fewer than `least`.
    fn waiters(&self, least: f64, test: impl Fn(Cell, Kind) -> bool) -> Option<(String, Tid)> {
        let threads = &self.profile.threads;
        let by_process = ranked(
            self.waits(test)
                .map(|(cell, time)| (threads[cell.thread].pid, time)),
        );
        let mean = self.mean_threads(by_process.iter().map(|(_, time)| time).sum());
        let &(pid, _) = by_process.first()?;
        (mean >= least).then(|| (format!("{mean:.1} threads"), pid))
    }

    fn foreign_locks(&self) -> Option<String> {
        let lock_of = |cell: Cell| match self.activities.clue(cell.stack) {
            Some(Clue::Lock(lock)) => Some(lock),
            _ => None,
        };
        let waits = self.waits(|_, _| true);
        let by_lock = ranked(waits.filter_map(|(cell, time)| Some((lock_of(cell)?, time))));
        let &(lock, _) = by_lock.first()?;

        let (_, pid) = self.waiters(MIN_LOCK_WAITERS, |cell, _| lock_of(cell) == Some(lock))?;

        // Wakers tell of a likely holder, but not while nobody is woken.
        let mut waits = self.waits(|cell, _| lock_of(cell) == Some(lock));
        let is_told =
            waits.any(|(cell, _)| cell.state.object().is_some_and(|it| !self.lacks_holder(it)));
        let mut threads = self.profile.threads.iter();
        let is_stuck = threads.any(|thread| self.overdue_wait(thread).is_some());
        (is_stuck || !is_told).then(|| lock.what_is_unknown(pid))
    }

    fn lacks_holder(&self, lock: ObjectId) -> bool {
        let mut charges = self.profile.heaviest_charges(lock).iter();
        charges.all(|charge| self.profile.code.is_remark(charge.cell.stack))
    }

    /// Threads that are stuck on different locks, for which no holder has been blamed.
    fn unproven_deadlock(&self) -> Option<String> {
        let profile = self.profile;
        let overdue = profile
            .threads
            .iter()
            .filter_map(|it| self.overdue_wait(it));
        let overdue = overdue.filter(|(cell, _)| {
            !self.is_deadlocked(cell.thread)
                && self
                    .activities
                    .clue(cell.stack)
                    .is_none_or(|it| it == Clue::InTask)
        });
        let locks = overdue.filter_map(|(cell, _)| cell.state.object());
        let locks = ranked(
            locks
                .filter(|&lock| {
                    profile.waits.objects[lock].kind.is_lock() && self.lacks_holder(lock)
                })
                .map(|lock| (lock, 1)),
        );
        let threads: u64 = locks.iter().map(|(_, waiters)| waiters).sum();
        (locks.len() > 1).then(|| holderless_locks(threads as usize))
    }

    fn python_locks(&self) -> Option<String> {
        let is_python = |cell: Cell| self.activities.clue(cell.stack) == Some(Clue::PythonLock);
        let code = &self.profile.code;
        let has_script = |cell: Cell| {
            let mut lines = code.lines_of(cell.stack);
            lines.any(|line| code.is_script(line))
        };
        let (threads, pid) = self.waiters(MIN_UNCLEAR_WAITERS, |cell, kind| {
            is_python(cell) && kind == Kind::Semaphore && !has_script(cell)
        })?;
        Some(python_locks(&threads, pid))
    }

    fn nameless_futexes(&self) -> Option<String> {
        let functions = &self.profile.code.functions;
        let is_nameless = |cell: Cell| !functions[self.place(cell.stack).call.function].is_named;
        let (threads, _) = self.waiters(MIN_UNCLEAR_WAITERS, |cell, kind| {
            kind == Kind::Futex && is_nameless(cell)
        })?;
        Some(nameless_futexes(&threads))
    }

    fn busy_children(&self) -> Option<String> {
        let children = self.profile.processes.unfollowed;
        let cpus = children.cpu as f64 / children.watched.max(1) as f64;
        let all_cells: Vec<CellId> = self.profile.cells.ids().collect();
        let own_cpus = self.mean_threads(self.profile.sum(CPU, &all_cells));

        (cpus >= MIN_THREADS && cpus >= CHILDREN_BUSIER_BY * own_cpus).then(|| {
            format!(
                "the process is nearly idle, but its children use {cpus:.2} CPUs and are not in \
                 this profile; add --children"
            )
        })
    }

    fn older_leaks(&self) -> Option<String> {
        let heap = self.profile.heap.as_ref()?;
        if heap.leaks.is_none() || heap.is_from_start {
            return None;
        }

        let first = self.profile.resident.points.first();
        let memory = first.map_or("memory".into(), |point| size(point.value as f64));
        Some(format!(
            "could not tell what has leaked of the {memory} that the process had before the \
             attach; `rstack --memory` finds old leaks, and `rtop --leaks -- COMMAND` their stacks"
        ))
    }

    fn heaps_of_children(&self) -> Option<String> {
        let profile = self.profile;
        let pid = profile.run.pid;
        let allocated = profile.metrics.of_heap(HeapMetric::AllocSpace)?;

        let is_of_child = |&cell: &CellId| profile.threads[profile.cells[cell].thread].pid != pid;
        let of_children: Vec<CellId> = profile.cells.ids().filter(is_of_child).collect();
        let next_step = if profile.processes.unfollowed.count > 0 {
            "add --children"
        } else if !of_children.is_empty() && profile.sum(allocated, &of_children) == 0 {
            "they have allocated nothing, or the notes say why they were not tracked"
        } else {
            return None;
        };
        Some(format!(
            "the heap has only the blocks of process {pid}, and not those of its children; {next_step}"
        ))
    }

    fn heap_of_python(&self) -> Option<String> {
        let mut functions = self.profile.code.functions.iter();
        let has_python = functions.any(|it| it.script == Some(Language::Python));
        (has_python && self.profile.heap.is_some()).then(|| {
            "could not tell which lines of Python allocate, since the heap's stacks have only native \
             frames; `-e page-faults` finds those that touch new memory, and the program's own \
             `tracemalloc` has them all"
                .into()
        })
    }

    /// The running time of code that no file has, and for which no names were given.
    fn nameless_code(&self) -> Option<String> {
        let code = &self.profile.code;
        let is_nameless = |&id: &CellId| {
            let mut locations = code.locations_of(self.profile.cells[id].stack);
            locations
                .any(|at| at.module.is_none() && !code.functions[at.lines[0].function].is_named)
        };
        let has_any = code
            .functions
            .iter()
            .any(|it| it.module.is_none() && !it.is_named);
        if !has_any {
            return None;
        }

        let nameless: Vec<CellId> = self
            .case
            .cells
            .iter()
            .copied()
            .filter(is_nameless)
            .collect();
        let time = self.profile.sum(CPU, &nameless);
        let share = percent(time, self.profile.sum(CPU, self.case.cells));
        let matters = share >= MIN_PERCENT && self.mean_threads(time) >= MIN_THREADS;
        let thread = self.profile.cells[*nameless.first()?].thread;
        matters.then(|| nameless_code(self.profile.threads[thread].pid))
    }

    /// It goes by the chosen metric. Wall time is mostly idleness, which would hide the rest.
    fn cut_stacks(&self) -> Option<String> {
        let profile = self.profile;
        let metric = self.case.metric;
        if metric != WALL {
            let name = &profile.metrics[metric].name;
            return self.cut_stacks_in(self.case.cells, metric, name);
        }

        let is_work =
            |&id: &CellId| self.activities.of(profile, profile.cells[id]) != Activity::Idle;
        let work: Vec<CellId> = self.case.cells.iter().copied().filter(is_work).collect();
        self.cut_stacks_in(&work, CPU, "the running time")
            .or_else(|| self.cut_stacks_in(&work, WALL, "the time that is not idle"))
    }

    fn cut_stacks_in(&self, cells: &[CellId], metric: MetricId, name: &str) -> Option<String> {
        let cuts = sums::by_cut(self.profile, cells, metric);
        let &(end, _) = cuts.first()?;
        let cut = cuts.iter().map(|(_, value)| value).sum();
        let share = percent(cut, self.profile.sum(metric, cells));

        let is_slight =
            self.profile.metrics[metric].is_time() && self.mean_threads(cut) < MIN_THREADS;
        (share >= MIN_PERCENT && !is_slight).then(|| {
            let remedy = remedy(end);
            format!("{share:.0}% of {name} has no stack, or one that is cut ({end}); {remedy}")
        })
    }
}
