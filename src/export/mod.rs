//! A profile in other tools' formats, with a module for each. All read the same [`Selection`].

pub mod annotate;
mod callgrind;
mod dot;
pub mod file;
mod firefox;
mod flamegraph;
mod folded;
mod json;
mod massif;
pub mod pprof;
mod selection;
mod speedscope;
mod text;

pub use selection::{Choices, Selection};

use crate::sys::Tid;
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
    Speedscope,
    Dot,
}

impl Format {
    /// A run of many processes has the pid 0.
    pub fn default_path(self, pid: Tid) -> PathBuf {
        let pid = if pid == 0 {
            "all".into()
        } else {
            pid.to_string()
        };
        let extension = match self {
            Format::Callgrind => return format!("callgrind.out.{pid}").into(),
            Format::Massif => return format!("massif.out.{pid}").into(),
            Format::Pprof => "pb.gz",
            Format::Folded => "folded",
            Format::Flamegraph => "svg",
            Format::Firefox => "firefox.json",
            Format::Text => "txt",
            Format::Json => "json",
            Format::Speedscope => "speedscope.json",
            Format::Dot => "dot",
        };
        format!("rtop.{pid}.{extension}").into()
    }

    pub fn can_show_diff(self) -> bool {
        matches!(self, Format::Text | Format::Flamegraph | Format::Json)
    }

    /// With a `base`, the formats that can show a difference show the one from it. `is_folded` says
    /// that runs of library frames are folded.
    pub fn write(
        self,
        selection: &Selection,
        base: Option<&Selection>,
        is_folded: bool,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        if !is_folded {
            return self.write_as_it_is(selection, base, out);
        }

        let folded = selection.profile.folded();
        let folded_base = base.map(|base| base.profile.folded());
        let base = base.zip(folded_base.as_ref());
        let base = base.map(|(base, folded)| base.folded_in(folded));
        self.write_as_it_is(&selection.folded_in(&folded), base.as_ref(), out)
    }

    fn write_as_it_is(
        self,
        selection: &Selection,
        base: Option<&Selection>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        match (self, base) {
            (Format::Callgrind, _) => callgrind::write(selection, out),
            (Format::Pprof, _) => pprof::write(selection, out),
            (Format::Folded, _) => folded::write(selection, out),
            (Format::Flamegraph, _) => flamegraph::write(selection, base, out),
            (Format::Firefox, _) => firefox::write(selection, out),
            (Format::Massif, _) => massif::write(selection, out),
            (Format::Text, None) => text::write(selection, out),
            (Format::Text, Some(base)) => text::diff::write(selection, base, out),
            (Format::Json, _) => json::write(selection, base, out),
            (Format::Speedscope, _) => speedscope::write(selection, out),
            (Format::Dot, _) => dot::write(selection, out),
        }
    }
}
