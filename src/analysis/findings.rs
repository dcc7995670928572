//! What an expert would point at first, in plain words.

use super::growth::{self, Site};
use super::locks::{self, Lock};
use super::names::Names;
use super::sums::ranked;
use crate::model::metric::{CPU, RUN_QUEUE};
use crate::model::record::Stuck;
use crate::model::wait::Kind;
use crate::model::{CellId, FunctionId, MICROS_PER_SECOND, Micros, ObjectId, StackId, ThreadId};
use crate::profile::{Cell, Profile, Thread};
use crate::text::{self, percent, size, time};
use std::cmp::Reverse;

/// How many deadlocks are listed, and how many misuses of the heap.
const MAX_GRAVE: usize = 2;
/// How long a thread has to stay in a wait that should be short.
const STUCK_AFTER: Micros = 3 * MICROS_PER_SECOND;
/// A lock is worth a word if so many threads wait for it on average.
const MIN_LOCK_WAITERS: f64 = 0.1;
/// How many of a lock's holding stacks are merged to find the code to blame.
const MAX_HOLDERS: usize = 200;
/// Threads are starved only if more than so many wait for a CPU on average.
const MIN_CPU_WAITERS: f64 = 0.25;

/// Something in a profile that can be looked into.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Thread(ThreadId),
    Lock(ObjectId),
    /// An allocation site.
    Site(StackId),
    Function(FunctionId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FindingKind {
    Deadlock,
    HeapMisuse,
    StuckThread,
    ContendedLock,
    GrowingSite,
    /// The resident memory grows, and the heap has not been tracked.
    GrowingResident,
    Starved,
}

impl FindingKind {
    pub fn label(self) -> &'static str {
        match self {
            FindingKind::Deadlock => "DEADLOCK",
            FindingKind::HeapMisuse => "MISUSE",
            FindingKind::StuckThread => "STUCK",
            FindingKind::ContendedLock => "LOCK",
            FindingKind::GrowingSite | FindingKind::GrowingResident => "GROWING",
            FindingKind::Starved => "STARVED",
        }
    }

    /// Whether something is broken, and not merely slow.
    pub fn is_grave(self) -> bool {
        matches!(self, FindingKind::Deadlock | FindingKind::HeapMisuse)
    }
}

pub struct Finding {
    pub kind: FindingKind,
    /// The text is not yet safe to print.
    pub text: String,
    /// Where to look.
    pub subject: Option<Subject>,
}

/// The gravest finding comes first.
pub fn find(profile: &Profile, cells: &[CellId], names: &Names, sites: &[Site]) -> Vec<Finding> {
    let deadlocks = profile.waits.deadlocks.iter().take(MAX_GRAVE);
    let mut findings: Vec<Finding> = deadlocks.map(|cycle| deadlock(profile, cycle)).collect();
    findings.extend(misuses(profile, names));

    let mild = [
        stuck_thread(profile),
        contended_lock(profile, cells, names),
        growing_site(profile, names, sites).or_else(|| growing_resident(profile)),
        starvation(profile, cells),
    ];
    findings.extend(mild.into_iter().flatten());
    findings
}

fn thread_title(profile: &Profile, thread: ThreadId) -> String {
    let thread = &profile.threads[thread];
    format!("LWP {} \"{}\"", thread.tid, thread.name)
}

fn deadlocked_threads(profile: &Profile) -> impl Iterator<Item = ThreadId> {
    profile
        .waits
        .deadlocks
        .iter()
        .flatten()
        .map(|stuck| stuck.thread)
}

fn deadlock(profile: &Profile, cycle: &[Stuck]) -> Finding {
    let threads: Vec<String> = cycle
        .iter()
        .map(|stuck| thread_title(profile, stuck.thread))
        .collect();
    Finding {
        kind: FindingKind::Deadlock,
        text: threads.join(", "),
        subject: cycle.first().map(|stuck| Subject::Thread(stuck.thread)),
    }
}

fn misuses(profile: &Profile, names: &Names) -> impl Iterator<Item = Finding> {
    let misuses = profile.heap.iter().flat_map(|heap| &heap.misuses);
    misuses.take(MAX_GRAVE).map(|misuse| {
        let freed_in = names.brief_stack(profile, misuse.free.stack, 1);
        Finding {
            kind: FindingKind::HeapMisuse,
            text: format!("{}, in {freed_in}", misuse.title()),
            subject: None,
        }
    })
}

/// A wait that should have been short, and still goes on.
struct OverdueWait {
    cell: Cell,
    seconds: u64,
}

fn overdue_wait(profile: &Profile, thread: &Thread) -> Option<OverdueWait> {
    let cell = profile.cells[thread.current?];
    let kind = profile.waits.object_of(cell.state)?.kind;
    let should_be_short = kind.is_lock() || kind == Kind::Stopped || kind.is_io_in_progress();
    let length = profile
        .time()
        .end
        .checked_sub(thread.since.max(thread.ran_at))?;

    let seconds = length / MICROS_PER_SECOND;
    (should_be_short && length >= STUCK_AFTER).then_some(OverdueWait { cell, seconds })
}

/// The thread with the longest overdue wait, apart from those in a deadlock.
fn stuck_thread(profile: &Profile) -> Option<Finding> {
    let waits: Vec<OverdueWait> = profile
        .threads
        .iter()
        .filter_map(|thread| overdue_wait(profile, thread))
        .filter(|wait| deadlocked_threads(profile).all(|thread| thread != wait.cell.thread))
        .collect();
    let OverdueWait { cell, seconds } = waits
        .iter()
        .max_by_key(|wait| (wait.seconds, Reverse(wait.cell.thread)))?;

    let thread = thread_title(profile, cell.thread);
    let others = match waits.len() - 1 {
        0 => String::new(),
        more => format!(" (and {more} more)"),
    };
    let wait = profile.waits.describe(cell.state);
    Some(Finding {
        kind: FindingKind::StuckThread,
        text: format!("{thread}{others} for {seconds} s, {wait}"),
        subject: Some(Subject::Thread(cell.thread)),
    })
}

fn is_in_deadlock(profile: &Profile, lock: ObjectId) -> bool {
    deadlocked_threads(profile)
        .filter_map(|thread| profile.threads[thread].last)
        .any(|cell| profile.cells[cell].state.object() == Some(lock))
}

/// The lock with the longest wait, apart from those in a deadlock.
fn contended_lock(profile: &Profile, cells: &[CellId], names: &Names) -> Option<Finding> {
    let mut locks = locks::locks(profile, cells).into_iter();
    let lock = locks.find(|lock| {
        lock.mean_waiters >= MIN_LOCK_WAITERS && !is_in_deadlock(profile, lock.object)
    })?;

    let object = &profile.waits.objects[lock.object];
    let name = object.name.clone().unwrap_or_else(|| object.title());
    let mut text = format!("{:.1} threads wait for {name}", lock.mean_waiters);
    if let Some(holder) = main_holder(profile, &lock, names) {
        text += &format!(", held in {holder}");
    }
    Some(Finding {
        kind: FindingKind::ContendedLock,
        text,
        subject: Some(Subject::Lock(lock.object)),
    })
}

/// The call that is most to blame for a lock's wait, unless that is a remark such as
/// "[holder unknown]".
fn main_holder(profile: &Profile, lock: &Lock, names: &Names) -> Option<String> {
    let holders = lock.holders.iter().take(MAX_HOLDERS);
    let calls = ranked(holders.map(|&(stack, time)| (names.brief_stack(profile, stack, 1), time)));
    let (call, _) = calls.into_iter().next()?;
    (!call.starts_with('[')).then_some(call)
}

fn growing_site(profile: &Profile, names: &Names, sites: &[Site]) -> Option<Finding> {
    let site = sites.iter().find(|site| site.trend.is_steady)?;
    let rate = text::rate(site.trend.rate);
    let live = size(site.live.bytes as f64);
    let stack = names.brief_stack(profile, site.stack, 3);
    Some(Finding {
        kind: FindingKind::GrowingSite,
        text: format!("{rate}, {live} so far, from {stack}"),
        subject: Some(Subject::Site(site.stack)),
    })
}

fn growing_resident(profile: &Profile) -> Option<Finding> {
    if profile.heap.is_some() {
        return None;
    }

    let rate = growth::resident_growth(profile)?;
    Some(Finding {
        kind: FindingKind::GrowingResident,
        text: format!("RSS {}", text::rate(rate)),
        subject: None,
    })
}

fn starvation(profile: &Profile, cells: &[CellId]) -> Option<Finding> {
    let running = profile.sum(CPU, cells);
    let queued = profile.sum(RUN_QUEUE, cells);
    let least_queued = MIN_CPU_WAITERS * 1e6 * profile.seconds().max(1.0);
    if queued <= running / 2 || queued as f64 <= least_queued {
        return None;
    }

    let share = percent(queued, queued + running);
    let length = time(queued as f64);
    Some(Finding {
        kind: FindingKind::Starved,
        text: format!("threads that could run wait for a CPU {share:.0}% of the time ({length})"),
        subject: None,
    })
}
