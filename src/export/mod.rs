//! A profile in other tools' formats, one file for each. All read the same [`Report`].

pub mod annotate;
mod callgrind;
mod diff;
pub mod file;
mod firefox;
mod flamegraph;
mod folded;
mod heap;
mod json;
mod leaks;
mod massif;
mod pprof;
mod text;

use crate::profile::names::Names;
use crate::profile::select::Filter;
use crate::profile::tree::{Shape, Tree};
use crate::profile::{Id, Profile};
use crate::sys::Tid;
use crate::{Error, Result};
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Callgrind,
    Pprof,
    Folded,
    Flamegraph,
    Firefox,
    Massif,
    Text,
    Json,
}

impl Format {
    pub fn default_path(self, pid: Tid) -> PathBuf {
        let extension = match self {
            Format::Callgrind => return format!("callgrind.out.{pid}").into(),
            Format::Massif => return format!("massif.out.{pid}").into(),
            Format::Pprof => "pb.gz",
            Format::Folded => "folded",
            Format::Flamegraph => "svg",
            Format::Firefox => "firefox.json",
            Format::Text => "txt",
            Format::Json => "json",
        };
        format!("rtop.{pid}.{extension}").into()
    }

    pub fn can_show_diff(self) -> bool {
        matches!(self, Format::Text | Format::Flamegraph | Format::Json)
    }

    /// With a `base`, the difference from it, in the formats that can show one.
    pub fn write(
        self,
        report: &Report,
        base: Option<&Report>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        match (self, base) {
            (Format::Callgrind, _) => callgrind::write(report, out),
            (Format::Pprof, _) => pprof::write(report, out),
            (Format::Folded, _) => folded::write(report, out),
            (Format::Flamegraph, _) => flamegraph::write(report, base, out),
            (Format::Firefox, _) => firefox::write(report, out),
            (Format::Massif, _) => massif::write(report, out),
            (Format::Text, None) => text::write(report, out),
            (Format::Text, Some(base)) => diff::write(report, base, out),
            (Format::Json, _) => json::write(report, base, out),
        }
    }
}

/// What the user chose to see.
#[derive(Clone, Default)]
pub struct Choices {
    pub metric: String,
    pub filter: Filter,
    pub by_thread: bool,
    /// Whole names in tables too.
    pub full_names: bool,
}

/// The chosen part of a profile.
pub struct Report<'a> {
    pub profile: &'a Profile,
    pub choices: &'a Choices,
    pub cells: Vec<usize>,
    /// For the formats that hold one.
    pub metric: Id,
}

impl<'a> Report<'a> {
    pub fn new(profile: &'a Profile, choices: &'a Choices) -> Result<Report<'a>> {
        let known = || {
            profile
                .metrics
                .iter()
                .map(|metric| metric.name.as_str())
                .collect::<Vec<_>>()
                .join(", ")
        };
        let metric = profile.metric_named(&choices.metric).ok_or_else(|| {
            Error::Other(format!(
                "there is no metric \"{}\"; there are {}",
                choices.metric,
                known()
            ))
        })?;
        Ok(Report {
            profile,
            choices,
            cells: choices.filter.cells(profile),
            metric,
        })
    }

    /// The same cells under another metric.
    pub fn with_metric(&self, metric: Id) -> Report<'a> {
        Report {
            cells: self.cells.clone(),
            metric,
            ..*self
        }
    }

    fn tree(&self, metrics: &[Id], by_line: bool) -> Tree {
        Tree::new(
            self.profile,
            &self.cells,
            metrics,
            Shape {
                by_line,
                by_thread: self.choices.by_thread,
                bottom_up: false,
            },
        )
    }

    fn whole_names(&self) -> Names {
        Names::new(self.profile, true)
    }

    fn metric_name(&self) -> String {
        crate::text::printable(&self.profile.metrics[self.metric as usize].name).into_owned()
    }

    /// A value of the chosen metric, with its unit.
    fn amount(&self, value: f64) -> String {
        self.profile.metrics[self.metric as usize].amount(value)
    }

    /// `"bank" (pid 4311)`, safe to print.
    fn title(&self) -> String {
        format!(
            "\"{}\" (pid {})",
            crate::text::printable(&self.profile.run.command),
            self.profile.run.pid
        )
    }
}

fn more(
    out: &mut dyn std::io::Write,
    count: usize,
    shown: usize,
    noun: &str,
) -> std::io::Result<()> {
    match count.saturating_sub(shown) {
        0 => Ok(()),
        more => writeln!(
            out,
            "  and {} (--export json has all)",
            crate::text::count(more, &format!("more {noun}"))
        ),
    }
}
