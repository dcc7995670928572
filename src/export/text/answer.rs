//! The start of the text report: the findings, where the time went, and the stalls.

use super::parts::{thread_title, write_omitted};
use crate::analysis::activity::Activity;
use crate::analysis::findings::Diagnosis;
use crate::analysis::spots::Spot;
use crate::export::Selection;
use crate::model::{Micros, StackId};
use crate::profile::Profile;
use crate::text::{percent, printable, time};
use std::io::{Result, Write};

/// The activities that are listed by place, with their names.
const LISTED: [(Activity, &str); 4] = [
    (Activity::Running, "running"),
    (Activity::Lock, "lock"),
    (Activity::Io, "I/O"),
    (Activity::Other, "other"),
];
const IN_WORDS: [(Activity, &str); 5] = [
    (Activity::Running, "running"),
    (Activity::Runnable, "waiting for a CPU"),
    (Activity::Lock, "waiting for locks"),
    (Activity::Io, "waiting for I/O"),
    (Activity::Other, "in other waits"),
];
/// How many places are listed for each, if they have this share of the time that is listed.
const PLACES: usize = 3;
const MIN_PERCENT: f64 = 1.0;
const STALLS: usize = 10;

pub struct Answer<'a> {
    profile: &'a Profile,
    is_filtered: bool,
    diagnosis: Diagnosis,
}

impl<'a> Answer<'a> {
    pub fn new(selection: &Selection<'a>) -> Answer<'a> {
        Answer {
            profile: selection.unfolded,
            is_filtered: !selection.choices.filter.is_empty(),
            diagnosis: selection.diagnosis(),
        }
    }

    pub fn write_findings(&self, out: &mut dyn Write) -> Result<()> {
        let findings = &self.diagnosis.findings;
        writeln!(out)?;
        if findings.is_empty() {
            return writeln!(out, "No findings");
        }

        let width = findings.iter().map(|finding| finding.kind.code().len());
        let width = width.max().unwrap_or(0);
        for finding in findings {
            writeln!(
                out,
                "{:width$}  {}",
                finding.kind.label(),
                printable(&finding.text)
            )?;
        }
        Ok(())
    }

    fn spots_of(&self, activity: Activity) -> impl Iterator<Item = &Spot> {
        let spots = self.diagnosis.spots.iter();
        spots.filter(move |spot| spot.activity == activity)
    }

    fn time_of(&self, activity: Activity) -> Micros {
        self.spots_of(activity).map(|spot| spot.time).sum()
    }

    pub fn write_where_time_went(&self, out: &mut dyn Write) -> Result<()> {
        let mut parts = Vec::new();
        for (activity, words) in IN_WORDS {
            if let length @ 1.. = self.time_of(activity) {
                parts.push(format!("{} {words}", time(length as f64)));
            }
        }
        if parts.is_empty() {
            parts.push("no work was seen".into());
        }
        let scope = if self.is_filtered {
            " that passes the filters"
        } else {
            ""
        };
        writeln!(out, "\nThread time{scope}: {}", parts.join(", "))?;

        let listed: Micros = LISTED.iter().map(|&(it, _)| self.time_of(it)).sum();
        for (activity, name) in LISTED {
            let matters = |spot: &&Spot| percent(spot.time, listed) >= MIN_PERCENT;
            for spot in self.spots_of(activity).take(PLACES).filter(matters) {
                let length = time(spot.time as f64);
                writeln!(out, "  {name:<7} {length:>9}  {}", self.describe(spot))?;
            }
        }

        if let Some(longest) = self.spots_of(Activity::Idle).next() {
            let length = time(self.time_of(Activity::Idle) as f64);
            writeln!(
                out,
                "  idle    {length:>9}  above all {}",
                self.describe(longest)
            )?;
        }
        Ok(())
    }

    fn describe(&self, spot: &Spot) -> String {
        let place = spot.place.describe(self.profile);
        if spot.activity == Activity::Running {
            return place;
        }
        let wait = self.diagnosis.activities.describe(self.profile, spot.cell);
        format!("{place}, {}", printable(&wait))
    }

    fn describe_place(&self, stack: StackId) -> String {
        let place = self.diagnosis.activities.place(self.profile, stack);
        place.describe(self.profile)
    }

    pub fn write_stalls(&self, out: &mut dyn Write) -> Result<()> {
        let stalls = &self.diagnosis.stalls;
        if stalls.is_empty() {
            return Ok(());
        }

        writeln!(out, "\nStalls, the longest first")?;
        for stall in stalls.iter().take(STALLS) {
            let length = time(stall.length() as f64);
            let start = stall.time.start as f64 / 1e6;
            let thread = thread_title(&self.profile.threads[stall.cell.thread]);
            let was = if stall.is_ongoing { "is still" } else { "was" };
            let doing = self.diagnosis.activities.describe(self.profile, stall.cell);
            writeln!(
                out,
                "  {length} at {start:.2} s: {thread} {was} {}",
                printable(&doing)
            )?;
            let place = stall.place(self.profile, &self.diagnosis.activities);
            writeln!(out, "      in {}", place.describe(self.profile))?;

            if let Some((holder, stack)) = stall.holder {
                let holder = thread_title(&self.profile.threads[holder]);
                writeln!(
                    out,
                    "      {} by {holder} in {}",
                    self.profile.code.how_held(stack),
                    self.describe_place(stack)
                )?;
            }
        }
        write_omitted(stalls.len(), STALLS, "stall", out)
    }
}
