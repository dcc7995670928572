//! The figures of the probes, as every output lists them.

use super::places::Place;
use super::sums::ranked;
use crate::model::probe::{Coverage, Doing, Method, ProbeKind, SlowCall, Store, Tally, Unclosed};
use crate::model::{CellId, MICROSECOND, Nanos, ProbeId, StackId, ThreadId};
use crate::profile::{Line, Probe, Profile};
use crate::text::{self, fine_time, percent, printable, thousands};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

const SLOWEST: usize = 10;

/// A traced function, a watched variable, or the system calls of one name.
pub struct ProbeRow {
    pub probe: ProbeId,
    pub kind: ProbeKind,
    /// It is not yet safe to print.
    pub name: String,
    pub total: Tally,
    /// Of system calls, the one with the most time comes first, and otherwise that with the most hits.
    pub sites: Vec<HitSite>,
    pub slowest: Vec<SlowCall>,
}

/// The hits in one stack. Writes are kept apart by thread too.
pub struct HitSite {
    pub stack: StackId,
    pub thread: Option<ThreadId>,
    pub label: String,
    pub tally: Tally,
}

/// The functions and variables come first, and then the system calls, the one with the most time first.
/// `cells` are in the order of their ids.
pub fn rows(profile: &Profile, cells: &[CellId]) -> Vec<ProbeRow> {
    let probes = profile.probes.all.entries();
    let mut rows = Vec::from_iter(probes.flat_map(|(id, it)| rows_of(id, it, profile, cells)));
    rows.sort_by_key(|it| (it.kind == ProbeKind::Syscalls).then_some(Reverse(it.total.time)));
    rows
}

fn rows_of(id: ProbeId, probe: &Probe, profile: &Profile, cells: &[CellId]) -> Vec<ProbeRow> {
    let kind = probe.about.kind;
    let is_shown = |cell: &CellId| cells.binary_search(cell).is_ok();

    // A function or a variable has its row even without a hit.
    let mut sites_by_name = BTreeMap::<&str, BTreeMap<_, HitSite>>::new();
    if kind != ProbeKind::Syscalls {
        sites_by_name.entry(&probe.about.name).or_default();
    }
    for (&cell, (label, tally)) in probe.tallies.iter().filter(|(cell, _)| is_shown(cell)) {
        let name = if kind == ProbeKind::Syscalls {
            label
        } else {
            &probe.about.name
        };
        let cell = profile.cells[cell];
        let thread = (kind == ProbeKind::Writes).then_some(cell.thread);
        let new_site = || HitSite {
            stack: cell.stack,
            thread,
            label: label.clone(),
            tally: Tally::default(),
        };
        let sites = sites_by_name.entry(name).or_default();
        sites
            .entry((cell.stack, thread))
            .or_insert_with(new_site)
            .tally
            .merge(tally);
    }

    let slowest = probe.slowest.iter().filter(|(cell, _)| is_shown(cell));
    let row = |(name, sites): (&str, BTreeMap<_, HitSite>)| {
        let mut sites = Vec::from_iter(sites.into_values());
        sites.sort_by_key(|it| match kind {
            ProbeKind::Syscalls => Reverse(it.tally.time),
            _ => Reverse(it.tally.count),
        });
        let mut total = Tally::default();
        sites.iter().for_each(|it| total.merge(&it.tally));
        ProbeRow {
            probe: id,
            kind,
            name: name.into(),
            total,
            sites,
            slowest: slowest
                .clone()
                .take(SLOWEST)
                .map(|(_, it)| it.clone())
                .collect(),
        }
    };
    sites_by_name.into_iter().map(row).collect()
}

impl HitSite {
    pub fn is_plain(&self) -> bool {
        self.label == Store::Plain.label()
    }
}

impl ProbeRow {
    pub fn count_in_words(&self, profile: &Profile) -> String {
        hedged(&profile.probes.all[self.probe], self.total.count)
    }

    pub fn per_second(&self, profile: &Profile) -> f64 {
        let time = profile.probes.all[self.probe].coverage.time();
        self.total.count as f64 * 1e6 / time.max(1) as f64
    }

    /// The calls of a function that were seen to begin, and not to end.
    pub fn untimed(&self) -> u64 {
        let seen = self.total.count.saturating_sub(self.total.estimated);
        seen.saturating_sub(self.total.latencies.count())
    }

    /// The number of timed calls for each doubling of the time, from the shortest call to the longest.
    pub fn histogram(&self) -> Vec<(Range<Nanos>, u64)> {
        let mut counts = BTreeMap::<u32, u64>::new();
        for (lengths, count) in self.total.latencies.buckets() {
            let sum = counts.entry((lengths.start | 1).ilog2()).or_default();
            *sum = sum.saturating_add(count);
        }

        let (Some(&first), Some(&last)) = (counts.keys().next(), counts.keys().next_back()) else {
            return Vec::new();
        };
        let bar = |power: u32| {
            (
                1 << power..2 << power,
                counts.get(&power).copied().unwrap_or(0),
            )
        };
        (first..=last).map(bar).collect()
    }

    /// The threads that write with plain stores, the busiest first.
    pub fn plain_writers(&self) -> Vec<ThreadId> {
        let plain = self.sites.iter().filter(|it| it.is_plain());
        let writers = ranked(plain.filter_map(|it| Some((it.thread?, it.tally.count))));
        writers.into_iter().map(|(thread, _)| thread).collect()
    }

    /// "ENOENT 12, EACCES 1". It is not yet safe to print.
    pub fn errors_in_words(&self) -> String {
        let errors = ranked(self.total.errors.iter().map(|(name, &count)| (name, count)));
        let words = errors
            .iter()
            .map(|(name, count)| format!("{name} {}", thousands(*count)));
        Vec::from_iter(words).join(", ")
    }
}

/// A count of a probe's: "1,203", or with words such as "about" if it is not exact.
pub fn hedged(probe: &Probe, count: u64) -> String {
    let hedge = match probe.coverage {
        coverage if coverage.is_exact() => "",
        Coverage { paused: 0, .. } => "at least ",
        Coverage {
            is_partial: true, ..
        } => "very roughly ",
        _ => "about ",
    };
    format!("{hedge}{}", thousands(count))
}

/// Sums up the sites that have the same description. The most time comes first.
pub fn by_place<'a>(
    sites: impl Iterator<Item = &'a HitSite>,
    describe: impl Fn(&HitSite) -> String,
) -> Vec<(String, Tally)> {
    let mut sums = BTreeMap::<String, Tally>::new();
    for site in sites {
        sums.entry(describe(site)).or_default().merge(&site.tally);
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_key(|(_, tally)| Reverse(tally.time));
    sums
}

/// Where hits are, safe to print. For a function, that is its caller.
pub fn describe_site(profile: &Profile, kind: ProbeKind, stack: StackId) -> String {
    let caller = profile.code.stacks[stack]
        .caller()
        .filter(|_| kind != ProbeKind::Writes);
    Place::of(&profile.code, caller.unwrap_or(stack)).describe(profile)
}

/// "running in burn at svc.c:5", safe to print.
pub fn describe_doing(profile: &Profile, doing: &Doing) -> String {
    let place = Place::of(&profile.code, doing.stack).without_entry();
    let state = profile.waits.describe(doing.state);
    format!("{} in {}", printable(&state), place.describe(profile))
}

pub fn share_of_call(doing: &Doing, call: &SlowCall) -> f64 {
    percent(doing.length, call.length / MICROSECOND).min(100.0)
}

/// Why a probe's figures are not exact, if they are not.
pub fn inexactness(probe: &Probe) -> Vec<String> {
    let coverage = probe.coverage;
    let mut reasons = Vec::new();
    if coverage.paused > 0 {
        let share = percent(coverage.armed, coverage.time());
        reasons.push(format!(
            "the figures are estimates: to stay within its budget, the probe was in for {share:.0}% of \
             the time; --probe-budget raises that"
        ));
    }
    if coverage.lost > 0 {
        let lost = thousands(coverage.lost);
        let remedy = match probe.about.method {
            Method::Breakpoints => "; without root, a higher ulimit -l gives more room",
            Method::Uprobes | Method::Tracepoints => "",
        };
        reasons.push(format!(
            "{lost} of its records were lost, and their hits are not counted{remedy}"
        ));
    }
    if coverage.is_partial && coverage.paused == 0 {
        reasons.push("it may have missed some hits".into());
    }
    reasons
}

/// All that the user should know of the figures in one probe's rows, the method first. It is not yet safe
/// to print.
pub fn caveats(probe: &Probe, rows: &[&ProbeRow]) -> Vec<String> {
    let (about, cost) = (&probe.about, fine_time(probe.about.cost));
    let method = about.method.phrase();
    let mut caveats = vec![match about.kind {
        ProbeKind::Writes => format!("seen by {method}, which add about {cost} to a write"),
        _ => format!("seen by {method}, which add about {cost} to a call, partly within its time"),
    }];
    caveats.extend(inexactness(probe));

    let sum =
        |part: fn(&ProbeRow) -> u64| rows.iter().fold(0, |sum, it| part(it).saturating_add(sum));
    if let (ProbeKind::Function, untimed @ 1..) = (about.kind, sum(ProbeRow::untimed)) {
        caveats.push(format!(
            "no end was seen of {}, as after an exception or in a call that goes on, so the times \
             leave that out",
            text::count(untimed as usize, "call")
        ));
    }
    if let inferred @ 1.. = sum(|it| it.total.inferred) {
        caveats.push(format!(
            "{} hits came too fast for whole stacks, and have the outer callers of an earlier one",
            thousands(inferred)
        ));
    }
    caveats.extend(probe.remarks.iter().cloned());
    caveats
}

/// The descriptors that are still open, the most first. Stacks with the same lines count as one.
pub fn unclosed(profile: &Profile, cells: &[CellId]) -> Vec<Unclosed> {
    let mut by_stack = BTreeMap::<Vec<&Line>, Unclosed>::new();
    for (cell, entry) in &profile.probes.unclosed {
        if cells.binary_search(cell).is_ok() {
            let none = || Unclosed {
                count: 0,
                ..entry.clone()
            };
            let sum = by_stack
                .entry(profile.code.lines_of(entry.stack).collect())
                .or_insert_with(none);
            sum.count = sum.count.saturating_add(entry.count);
        }
    }

    let mut list = Vec::from_iter(by_stack.into_values());
    list.sort_by_key(|it| Reverse(it.count));
    list
}
