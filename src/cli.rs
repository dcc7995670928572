//! What the two command lines have in common: shared options, value syntax, and the ways of
//! printing and exiting.

use crate::capture::Choice;
use crate::model::filter::{Folding, ThreadFilter};
use crate::module::Catalog;
use crate::module::debug_file::Search;
use crate::module::debuginfod::{Debuginfod, Progress};
use crate::module::source::SourcePath;
use crate::stdout::print;
use crate::symbol::ownership::Ownership;
use crate::sys::Tid;
use crate::{Result, manual, text};
use regex::Regex;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// Exit statuses.
pub const FAILED: u8 = 1;
pub const WRONG_USAGE: u8 = 2;

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Finding debug information (DEBUGINFOD_URLS is used too)")]
pub struct SearchOptions {
    /// Also look in this directory for debug files and unstripped copies (repeatable)
    #[arg(long, value_name = "DIR", value_parser = directory)]
    pub debuginfo_path: Vec<PathBuf>,
    /// Also look for the target's files under this copy of its root directory
    #[arg(long, value_name = "DIR", value_parser = directory)]
    pub sysroot: Option<PathBuf>,
    /// Look for source files in DIR, or for those that were built in FROM (repeatable). rstack then
    /// shows the source lines of your own frames
    #[arg(long, value_name = "[FROM=]DIR", value_parser = source_path)]
    pub source_path: Vec<SourcePath>,
    /// Show this ELF section of each module that has it, such as a commit id (repeatable). rstack
    /// then lists the modules, and rtop has it in its JSON and its recording
    #[arg(long, value_name = "NAME")]
    pub section: Vec<String>,
    /// Do not use ~/.cache/rstack, which keeps the expanded parts of large compressed debug files
    #[arg(long)]
    pub no_cache: bool,
}

impl SearchOptions {
    /// A catalog of modules that searches where these options and the environment say.
    pub fn catalog(&self, progress: Progress) -> Arc<Catalog> {
        self.catalog_with(Debuginfod::from_environment(progress))
    }

    /// The same without debuginfod, for work that must not wait for a server.
    pub fn local_catalog(&self) -> Arc<Catalog> {
        self.catalog_with(None)
    }

    fn catalog_with(&self, debuginfod: Option<Debuginfod>) -> Arc<Catalog> {
        let search = Search {
            directories: self.debuginfo_path.clone(),
            sysroot: self.sysroot.clone(),
            sources: self.source_path.clone(),
            debuginfod,
            disk_cache: (!self.no_cache).then(Default::default),
            ..Search::default()
        };
        Catalog::showing_sections(search, &self.section)
    }
}

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Your code and that of libraries")]
pub struct FrameOptions {
    /// Fold each run of library and runtime frames into one. On a terminal that is the default
    #[arg(long, overrides_with = "all_frames")]
    brief: bool,
    /// Fold no frames, not even on a terminal
    #[arg(long)]
    all_frames: bool,
    /// Count as your own the functions whose name, source file or module matches (repeatable)
    #[arg(long, value_name = "REGEX", value_parser = regex)]
    own: Vec<Regex>,
    /// Count those that match as a library's (repeatable)
    #[arg(long, value_name = "REGEX", value_parser = regex)]
    library: Vec<Regex>,
}

impl FrameOptions {
    pub fn folding(&self) -> Folding {
        match (self.brief, self.all_frames) {
            (true, _) => Folding::Always,
            (_, true) => Folding::Never,
            _ => Folding::OnTerminal,
        }
    }

    pub fn ownership(&self) -> Ownership {
        Ownership {
            own: self.own.clone(),
            library: self.library.clone(),
        }
    }
}

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Diagnostics")]
pub struct LogOptions {
    /// Log each file that is tried, and each fallback with its cause, on standard error. Give it
    /// twice for more
    #[arg(short, long, action = clap::ArgAction::Count)]
    pub verbose: u8,
}

#[derive(clap::Args, Clone, Default)]
pub struct ThreadOptions {
    /// Only the thread with this id (repeatable, or separated by commas)
    #[arg(
        short,
        long,
        value_name = "TID",
        value_delimiter = ',',
        value_parser = clap::value_parser!(Tid).range(1..)
    )]
    pub tid: Vec<Tid>,
    /// Only the threads whose name matches (repeatable)
    #[arg(long, value_name = "REGEX", value_parser = regex)]
    pub thread: Vec<Regex>,
}

impl ThreadOptions {
    pub fn filter(&self) -> ThreadFilter {
        ThreadFilter {
            tid: self.tid.clone(),
            thread: self.thread.clone(),
        }
    }
}

/// Refuses a `--capture` that contradicts `--no-stop`.
pub fn check_capture(choice: Choice, no_stop: bool) -> Result<(), String> {
    match choice {
        Choice::Ptrace if no_stop => {
            Err("--capture ptrace stops threads, which --no-stop forbids".into())
        }
        _ => Ok(()),
    }
}

fn directory(text: &str) -> Result<PathBuf, String> {
    let path = std::fs::canonicalize(text).map_err(|error| crate::sys::reason(&error))?;
    if path.is_dir() {
        Ok(path)
    } else {
        Err("not a directory".into())
    }
}

/// Parses `[FROM=]DIR`.
fn source_path(text: &str) -> Result<SourcePath, String> {
    let (from, to) = text.split_once('=').unzip();
    Ok(SourcePath {
        from: from.map(PathBuf::from),
        directory: directory(to.unwrap_or(text))?,
    })
}

/// Parses a regular expression, with an error of one line.
pub fn regex(text: &str) -> Result<Regex, String> {
    Regex::new(text).map_err(|error| {
        // The crate's own message takes several lines, the last of which has the cause.
        let message = error.to_string();
        let cause = message.lines().last().unwrap_or_default();
        cause.replace("error: ", "")
    })
}

/// `10`, `2.5s`, `500ms`, `5m`. At most a year.
pub fn duration(text: &str) -> Result<Duration, String> {
    const UNITS: [(&str, f64); 7] = [
        ("", 1.0),
        ("us", 1e-6),
        ("ms", 1e-3),
        ("s", 1.0),
        ("m", 60.0),
        ("min", 60.0),
        ("h", 3600.0),
    ];
    const EXPECTED: &str = "expected a time such as 10, 2.5s, 500ms or 5m";
    const YEAR_SECONDS: f64 = 366.0 * 86400.0;

    let (number, unit) = split_unit(text).ok_or(EXPECTED)?;
    let (_, scale) = UNITS
        .iter()
        .find(|(name, _)| *name == unit)
        .ok_or(EXPECTED)?;

    let seconds = number * scale;
    if seconds > YEAR_SECONDS {
        return Err("it is longer than a year".into());
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// `4096`, `512k`, `1MiB`. Every unit is a power of 1024. From 1 byte to 1 TiB.
pub fn size(text: &str) -> Result<u64, String> {
    const EXPECTED: &str = "expected a size such as 4096, 512k or 1MiB";

    let (number, unit) = split_unit(text).ok_or(EXPECTED)?;
    let power = match unit.to_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        _ => return Err(EXPECTED.into()),
    };

    let bytes = number * 1024_f64.powi(power);
    if !(1.0..=1024_f64.powi(4)).contains(&bytes) {
        return Err("it must be from 1 byte to 1 TiB".into());
    }
    Ok(bytes as u64)
}

/// The number at the start of the text, and the unit after it. `None` if there is no number.
fn split_unit(text: &str) -> Option<(f64, &str)> {
    let ends_number = |character: char| !character.is_ascii_digit() && character != '.';
    let number_end = text.find(ends_number).unwrap_or(text.len());

    let (number, unit) = text.split_at(number_end);
    Some((number.parse().ok()?, unit.trim()))
}

/// Parses the arguments. It exits for `--help`, `--version`, `--generate` and wrong usage.
///
/// `-h` has only the `common` options, each by its id and with a text of one line.
pub fn parse<T: clap::Parser>(program: &str, common: &[(&str, &'static str)]) -> T {
    let command = || manual::with_option(T::command());
    let matches = manual::with_short_help(command(), common)
        .try_get_matches()
        .unwrap_or_else(|error| exit_for(program, &error));

    if let Some(kind) = manual::asked_for(&matches) {
        if let Err(error) = print(|out| manual::write(kind, command(), out)) {
            tell(program, error);
            std::process::exit(FAILED.into());
        }
        std::process::exit(0);
    }

    T::from_arg_matches(&matches).unwrap_or_else(|error| exit_for(program, &error))
}

fn exit_for(program: &str, error: &clap::Error) -> ! {
    // To clap, `--help` and `--version` are errors that go to standard output.
    if !error.use_stderr() {
        error.exit();
    }
    wrong_usage(program, &in_one_line(error))
}

/// The cause and the tip of clap's message, without the paragraphs that follow them.
fn in_one_line(error: &clap::Error) -> String {
    let mut message = error.render().to_string();
    for paragraph in ["\n\nUsage:", "\n\nFor more"] {
        if let Some(start) = message.find(paragraph) {
            message.truncate(start);
        }
    }

    let message = message.replace("\n\n  tip:", ";");
    let words: Vec<&str> = message.split_whitespace().collect();
    words.join(" ").trim_start_matches("error: ").to_owned()
}

/// Says in one line what is wrong with the arguments, and exits.
pub fn wrong_usage(program: &str, message: &str) -> ! {
    tell(program, format_args!("{message} (see {program} --help)"));
    std::process::exit(WRONG_USAGE.into())
}

/// Writes one line on standard error.
pub fn tell(program: &str, message: impl std::fmt::Display) {
    let line = format!("{program}: {}\n", text::printable(&message.to_string()));
    // There is nowhere to report that standard error has failed.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Whether the environment allows colour on a terminal.
pub fn colour_is_allowed() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

pub fn stdout_takes_colour() -> bool {
    io::stdout().is_terminal() && colour_is_allowed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        for (text, millis) in [
            ("10", 10_000),
            ("2.5s", 2500),
            ("500ms", 500),
            ("5m", 300_000),
            (".5", 500),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in [
            "",
            "s",
            "-1",
            "1e9",
            "1.2.3",
            "5 parsecs",
            "99999999999999999999h",
        ] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
