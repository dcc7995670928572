//! Reading the findings and the first lines of a report.

use super::*;
use serde_json::Value;
use tempfile::TempDir;

/// The cause has to be within so many lines of a report.
pub const FIRST_LINES: usize = 15;

/// A run of rtop, to be read in several ways.
pub struct Saved(pub TempDir);

impl Saved {
    #[expect(clippy::new_without_default, reason = "it makes a directory")]
    pub fn new() -> Saved {
        Saved(scratch())
    }

    /// Records with these arguments until rtop ends by itself.
    pub fn of(arguments: impl std::fmt::Display) -> Saved {
        let saved = Saved::new();
        rtop(&format!("{} {arguments}", saved.flag())).ok();
        saved
    }

    pub fn flag(&self) -> String {
        format!("--save {}/run", self.0.path().display())
    }

    pub fn opened(&self) -> String {
        format!("--open {}/run", self.0.path().display())
    }

    pub fn summary(&self) -> Value {
        summary(self.opened())
    }

    pub fn first_lines(&self) -> String {
        let report = rtop(&self.opened()).ok().stdout;
        let lines: Vec<&str> = report.lines().take(FIRST_LINES).collect();
        lines.join("\n")
    }
}

/// The findings of a kind, in a summary or in a process of a dump.
pub fn findings<'a>(profile: &'a Value, kind: &str) -> Vec<&'a Value> {
    let all = list(&profile["findings"]).iter();
    all.filter(|finding| finding["kind"] == kind).collect()
}

/// The finding of this kind whose text has `part`.
#[track_caller]
pub fn finding<'a>(profile: &'a Value, kind: &str, part: &str) -> &'a Value {
    let has_part = |finding: &&Value| finding["text"].as_str().unwrap().contains(part);
    let found = findings(profile, kind).into_iter().find(has_part);
    found.unwrap_or_else(|| {
        let texts = list(&profile["findings"]).iter().map(|it| &it["text"]);
        panic!("no {kind} with {part:?} in {:#?}", Vec::from_iter(texts))
    })
}

/// "compact at stall.c:24", for the line of a fixture that has this comment.
pub fn place(function: &str, fixture: &str, comment: &str) -> String {
    let file = rstack_tools::text::file_name(fixture);
    format!("{function} at {file}:{}", line_of(fixture, comment))
}
