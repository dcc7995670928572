//! What an expert would point at first, in plain words. The gravest comes first.

use super::Subject;
use rstack_tools::inspect::wait::Kind;
use rstack_tools::profile::growth::Site;
use rstack_tools::profile::names::Names;
use rstack_tools::profile::{CPU, Id, Profile, RUN_QUEUE, locks, select};
use rstack_tools::text::{self, percent, size, time};

/// How long a thread has to stay in a wait that should be short, in microseconds.
const STUCK_AFTER: u64 = 3_000_000;
/// A lock is worth a word if so many threads wait for it on average.
const MIN_WAITERS: f64 = 0.1;

pub struct Finding {
    pub label: &'static str,
    pub text: String,
    /// Something is broken, not merely slow.
    pub is_grave: bool,
    /// Where to look.
    pub subject: Option<Subject>,
}

pub fn find(profile: &Profile, cells: &[usize], names: &Names, sites: &[Site]) -> Vec<Finding> {
    let thread = |id: Id| {
        format!(
            "LWP {} \"{}\"",
            profile.threads[id as usize].tid, profile.threads[id as usize].name
        )
    };
    let gist = |stack: Id| names.gist(profile, stack, 1);
    let grave = |label, text, subject| Finding {
        label,
        text,
        is_grave: true,
        subject,
    };
    let mild = |label, text, subject| Finding {
        label,
        text,
        is_grave: false,
        subject,
    };
    let mut findings = Vec::new();
    for cycle in profile.deadlocks.iter().take(2) {
        let threads: Vec<String> = cycle.iter().map(|stuck| thread(stuck.thread)).collect();
        findings.push(grave(
            "DEADLOCK",
            threads.join(", "),
            cycle.first().map(|stuck| Subject::Thread(stuck.thread)),
        ));
    }
    for misuse in profile.heap.iter().flat_map(|heap| &heap.misuses).take(2) {
        findings.push(grave(
            "MISUSE",
            format!("{}, in {}", misuse.title(), gist(misuse.free.1)),
            None,
        ));
    }
    let is_deadlocked = |id: Id| {
        profile
            .deadlocks
            .iter()
            .flatten()
            .any(|stuck| stuck.thread == id)
    };
    let stuck = (0..).zip(&profile.threads).filter_map(|(id, thread)| {
        let (cell, length) = (
            profile.cells[thread.current?],
            profile
                .time()
                .end
                .checked_sub(thread.since.max(thread.ran_at))?,
        );
        let object = profile.object_of(cell.state)?;
        let is_due = object.kind.is_lock()
            || object.kind == Kind::Stopped
            || (object.kind.is_io() && object.kind != Kind::Read);
        (is_due && length >= STUCK_AFTER && !is_deadlocked(id)).then_some((
            length,
            std::cmp::Reverse(id),
            cell,
        ))
    });
    let stuck: Vec<_> = stuck.collect();
    if let Some(&(length, _, cell)) = stuck
        .iter()
        .max_by_key(|&&(length, id, _)| (length / 1_000_000, id))
    {
        let others = if stuck.len() > 1 {
            format!(" (and {} more)", stuck.len() - 1)
        } else {
            String::new()
        };
        let text = format!(
            "{}{others} for {} s, {}",
            thread(cell.thread),
            length / 1_000_000,
            profile.describe(cell.state)
        );
        findings.push(mild("STUCK", text, Some(Subject::Thread(cell.thread))));
    }
    let is_in_deadlock = |object: Id| {
        profile.deadlocks.iter().flatten().any(|stuck| {
            profile.threads[stuck.thread as usize]
                .last
                .is_some_and(|cell| profile.cells[cell].state.object() == Some(object))
        })
    };
    if let Some(lock) = locks::locks(profile, cells)
        .into_iter()
        .find(|lock| lock.mean_waiters >= MIN_WAITERS && !is_in_deadlock(lock.object))
    {
        let object = &profile.objects[lock.object as usize];
        let holders = select::ranked(
            lock.holders
                .iter()
                .take(200)
                .map(|&(stack, value)| (gist(stack), value)),
        );
        let held = holders
            .first()
            .filter(|(gist, _)| !gist.starts_with('['))
            .map(|(gist, _)| format!(", held in {gist}"));
        let name = object.name.clone().unwrap_or_else(|| object.title());
        let text = format!(
            "{:.1} threads wait for {name}{}",
            lock.mean_waiters,
            held.unwrap_or_default()
        );
        findings.push(mild("LOCK", text, Some(Subject::Lock(lock.object))));
    }
    if let Some(site) = sites.iter().find(|site| site.is_steady) {
        let text = format!(
            "{}, {} so far, from {}",
            text::rate(site.growth),
            size(site.live[0] as f64),
            names.gist(profile, site.stack, 3)
        );
        findings.push(mild("GROWING", text, Some(Subject::Site(site.stack))));
    } else if let Some(rate) = resident_growth(profile).filter(|_| profile.heap.is_none()) {
        findings.push(mild(
            "GROWING",
            format!("RSS {}; H tracks the heap, to find where", text::rate(rate)),
            None,
        ));
    }
    let [running, queued] = [CPU, RUN_QUEUE].map(|metric| profile.sum(metric, cells));
    if queued > running / 2 && queued as f64 > 0.25e6 * profile.seconds().max(1.0) {
        let share = percent(queued, queued + running);
        findings.push(mild(
            "STARVED",
            format!(
                "threads that could run wait for a CPU {share:.0}% of the time ({})",
                time(queued as f64)
            ),
            None,
        ));
    }
    findings
}

/// Bytes a second, if the resident memory has risen in each of the last four parts of the run, and
/// by more than noise.
fn resident_growth(profile: &Profile) -> Option<f64> {
    let points = &profile.resident.points;
    let marks = [1, 2, 3, 4, 5].map(|fifth| {
        points
            .get((points.len() * fifth / 5).checked_sub(1)?)
            .copied()
    });
    let marks: Vec<(u64, u64)> = marks.into_iter().collect::<Option<_>>()?;
    let (bytes, length) = (marks[4].1.checked_sub(marks[0].1)?, marks[4].0 - marks[0].0);
    (marks.is_sorted_by(|a, b| a.1 < b.1) && bytes > 4 << 20 && length > 2_000_000)
        .then(|| bytes as f64 * 1e6 / length as f64)
}
