//! What grows: the heap, the resident memory, the threads and the descriptors.

use super::{Finder, Finding, FindingKind, Subject};
use crate::analysis::growth::{Rise, Site};
use crate::analysis::leaks;
use crate::analysis::places::Place;
use crate::analysis::sums::ranked;
use crate::model::script::Language;
use crate::model::{MICROS_PER_SECOND, Micros};
use crate::profile::{Cell, Series};
use crate::text::{self, size, thousands};

/// A rise is noise unless it passes the amount for its level, in more than this time.
const NOISE_TIME: Micros = 3 * MICROS_PER_SECOND / 2;
const NOISE_BYTES: u64 = 4 << 20;
/// The tables of `--heap-check` and `--lock-check`, and the quarantine, add up to this much as they fill.
const CHECKS_BYTES: u64 = 44 << 20;
const NOISE_THREADS: u64 = 8;
const NOISE_DESCRIPTORS: u64 = 8;
/// A group of tasks has to gain more than so many.
pub const LEAST_TASK_GROWTH: u64 = 8;
/// Descriptors are scarce once less than one in so many may still be opened.
pub const SCARCE_BELOW: u64 = 10;

fn rise_above(series: &Series, noise: u64) -> Option<Rise> {
    Rise::of(series).filter(|rise| is_above_noise(rise, noise))
}

pub(super) fn is_above_noise(rise: &Rise, noise: u64) -> bool {
    rise.amount > noise && rise.length > NOISE_TIME
}

impl Finder<'_> {
    pub(super) fn find_growth(&mut self) {
        let findings = [
            self.leaked_blocks(),
            self.growing_site(),
            self.growing_resident(),
            self.growing_threads(),
            self.descriptors(),
        ];
        self.findings.extend(findings.into_iter().flatten());
    }

    fn leaked_blocks(&self) -> Option<Finding> {
        let sites = leaks::leaks(self.profile, self.case.cells)?.certain;
        let stack = sites.first()?.stack;
        let bytes = size(leaks::total(&sites).bytes as f64);
        let text = format!(
            "{bytes} has leaked, above all from {}",
            self.describe_place(stack)
        );

        let mut finding = Finding::new(FindingKind::Growing, text);
        finding.stack = Some(stack);
        Some(finding.about(Subject::Site(stack)))
    }

    fn growing_site(&self) -> Option<Finding> {
        let site = self.case.sites.iter().find(|site| site.grows_steadily())?;
        let rate = text::rate(site.growth());
        let held = size((site.live.bytes + site.mapped) as f64);
        let how = if site.trend.is_steady {
            "from"
        } else {
            "mapped in"
        };
        let place = self.describe_place(site.stack);

        let text = format!("{rate}, {held} so far, {how} {place}");
        let mut finding = Finding::new(FindingKind::Growing, text);
        finding.stack = Some(site.stack);
        Some(finding.about(Subject::Site(site.stack)))
    }

    /// The growth of the resident memory, unless a site explains most of it.
    fn growing_resident(&self) -> Option<Finding> {
        let mut heap = self.profile.heap.iter();
        let is_checked = self.profile.lock_check.is_some() || heap.any(|it| !it.strays.is_none());
        let noise = if is_checked {
            CHECKS_BYTES
        } else {
            NOISE_BYTES
        };
        let rate = rise_above(&self.profile.resident, noise)?.per_second();
        let sites = self.case.sites.iter();
        let is_mostly_tracked = sites.clone().map(Site::growth).sum::<f64>() >= rate / 2.0;

        if let (false, Some((share, place))) = (is_mostly_tracked, self.place_of_page_faults()) {
            let (rate, place) = (text::rate(rate), place.describe(self.profile));
            let text = format!("RSS {rate}; {share:.0}% of the page faults are in {place}");
            return Some(Finding::new(FindingKind::Growing, text));
        }

        let explanation = match (&self.profile.heap, is_mostly_tracked) {
            (None, _) if self.has_objects_outside_heap() => {
                "; `-e page-faults` finds the code that touches it"
            }
            (None, _) => "; --heap, or H in the UI, finds where",
            (Some(_), false) => {
                ", outside the tracked heap: in older blocks, in an allocator of the program's own, \
                 or in files; `rstack --memory` says which, and `-e page-faults` finds the code that touches it"
            }
            (Some(_), true) if sites.clone().any(Site::grows_steadily) => return None,
            (Some(_), true) => ", in the tracked heap but steadily in no one site",
        };
        let text = format!("RSS {}{explanation}", text::rate(rate));
        Some(Finding::new(FindingKind::Growing, text))
    }

    /// Go and Python keep their objects in memory of their own, where `--heap` tells nothing of them.
    fn has_objects_outside_heap(&self) -> bool {
        let mut functions = self.profile.code.functions.iter();
        functions.any(|it| it.script == Some(Language::Python) || it.name == "runtime.goexit")
    }

    /// Where most page faults were, with their percentage, if they have been sampled.
    fn place_of_page_faults(&self) -> Option<(f64, Place)> {
        let profile = self.profile;
        let metric = profile.metrics.named("page-faults")?;
        let faults = self.case.cells.iter().filter_map(|&cell| {
            let faults = profile.value(metric, cell);
            (faults > 0).then(|| (self.place(profile.cells[cell].stack), faults))
        });

        let &(place, most) = ranked(faults).first()?;
        Some((
            text::percent(most, profile.sum(metric, self.case.cells)),
            place,
        ))
    }

    fn growing_threads(&self) -> Option<Finding> {
        let profile = self.profile;
        let counts = &profile.processes.thread_counts;
        let rise = rise_above(counts, NOISE_THREADS)?;
        let mut text = format!(
            "threads +{:.1}/s, {} now",
            rise.per_second(),
            counts.latest()?
        );

        let new = profile
            .threads
            .iter()
            .filter(|thread| thread.known_since >= rise.since);
        let cells = new.filter_map(|thread| Some(profile.cells[thread.current?]));
        let stacks = ranked(cells.clone().map(|cell| (cell.stack, 1)));
        let is_in_commonest = |cell: &Cell| cell.stack == stacks[0].0;
        let Some(cell) = cells.clone().find(is_in_commonest) else {
            return Some(Finding::new(FindingKind::Growing, text));
        };

        let name = &profile.threads[cell.thread].name;
        let place = self.describe_place(cell.stack);
        let wait = self.describe_wait(cell);
        text += &format!("; new ones such as \"{name}\" are in {place}, {wait}");
        Some(Finding::new(FindingKind::Growing, text).at(cell.thread, cell.stack))
    }

    fn descriptors(&self) -> Option<Finding> {
        let processes = &self.profile.processes;
        let latest = processes.descriptors.as_ref()?;
        let rise = rise_above(&processes.descriptor_counts, NOISE_DESCRIPTORS);
        let is_scarce = |&spare: &u64| spare < latest.count.saturating_add(spare) / SCARCE_BELOW;

        let mut text = match rise {
            Some(rise) => format!("+{:.1}/s", rise.per_second()),
            None if latest.spare == Some(0) => "at the limit".to_owned(),
            None => latest
                .spare
                .filter(is_scarce)
                .map(|_| "near the limit".to_owned())?,
        };
        if let Some(stack) = processes.opener {
            text += &format!(", opened in {}", self.describe_place(stack));
        }
        if let Some(kind) = &latest.kind {
            text += &format!(", mostly {kind}");
        }
        if let Some(path) = latest.example.as_ref().filter(|link| link.starts_with('/')) {
            text += &format!(" such as {path}");
        }

        text += &format!("; {} are open", thousands(latest.count));
        if let Some(spare) = latest.spare {
            text += &format!(", and {} more may be", thousands(spare));
        }
        let mut finding = Finding::new(FindingKind::Descriptors, text);
        finding.stack = processes.opener;
        Some(finding)
    }
}
