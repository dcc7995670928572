//! What the two command lines have in common: shared options, value syntax, and the ways of
//! printing and exiting.

use crate::capture::Choice;
use crate::model::filter::ThreadFilter;
use crate::module::Catalog;
use crate::module::debug_file::Search;
use crate::module::debuginfod::{Debuginfod, Progress};
use crate::stdout::print;
use crate::sys::Tid;
use crate::{Result, manual, text};
use regex::Regex;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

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
}

impl SearchOptions {
    pub fn catalog(&self, progress: Progress) -> Arc<Catalog> {
        let (directories, sysroot) = (self.debuginfo_path.clone(), self.sysroot.clone());
        Catalog::new(Search {
            directories,
            sysroot,
            debuginfod: Debuginfod::from_environment(progress),
        })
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
    #[arg(short, long, value_name = "TID", value_delimiter = ',', value_parser = clap::value_parser!(Tid).range(1..))]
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

pub fn regex(text: &str) -> Result<Regex, String> {
    // The crate's own message takes several lines, the last of which has the cause.
    Regex::new(text).map_err(|error| {
        error
            .to_string()
            .lines()
            .last()
            .unwrap_or_default()
            .replace("error: ", "")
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
    let (number, unit) = split_unit(text);
    let scale = UNITS
        .iter()
        .find(|(name, _)| *name == unit)
        .map(|(_, scale)| scale);
    let seconds = number.zip(scale).map(|(number, scale)| number * scale);
    let seconds = seconds.ok_or("expected a time such as 10, 2.5s, 500ms or 5m")?;
    if seconds <= 366.0 * 86400.0 {
        Ok(Duration::from_secs_f64(seconds))
    } else {
        Err("it is longer than a year".into())
    }
}

/// `4096`, `512k`, `1MiB`. Every unit is a power of 1024. From 1 byte to 1 TiB.
pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = split_unit(text);
    let unit = unit.to_lowercase();
    let power = ["", "k", "m", "g", "t"].iter().position(|prefix| {
        ["", "b", "ib"]
            .iter()
            .any(|end| unit == format!("{prefix}{end}") && unit != "ib")
    });
    let bytes = number
        .zip(power)
        .map(|(number, power)| number * 1024_f64.powi(power as i32));
    let bytes = bytes.ok_or("expected a size such as 4096, 512k or 1MiB")?;
    if (1.0..=1024_f64.powi(4)).contains(&bytes) {
        Ok(bytes as u64)
    } else {
        Err("it must be from 1 byte to 1 TiB".into())
    }
}

fn split_unit(text: &str) -> (Option<f64>, &str) {
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    (number.parse().ok(), unit.trim())
}

/// Parses the arguments, or exits. Wrong usage gets one line.
pub fn parse<T: clap::Parser>(program: &str) -> T {
    let command = || manual::with_option(T::command());
    let parsed =
        command()
            .try_get_matches()
            .and_then(|matches| match manual::asked_for(&matches) {
                Some(kind) => {
                    let printed = print(|out| manual::write(kind, command(), out));
                    std::process::exit(
                        printed
                            .map_err(|error| tell(program, error))
                            .map_or(FAILED.into(), |_| 0),
                    )
                }
                None => T::from_arg_matches(&matches),
            });
    parsed.unwrap_or_else(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        let message = error.render().to_string();
        let message = message
            .split("\n\nUsage:")
            .next()
            .unwrap_or_default()
            .split("\n\nFor more")
            .next()
            .unwrap_or_default();
        let message = message
            .replace("\n\n  tip:", ";")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        wrong_usage(program, message.trim_start_matches("error: "))
    })
}

pub fn wrong_usage(program: &str, message: &str) -> ! {
    tell(program, format_args!("{message} (see {program} --help)"));
    std::process::exit(WRONG_USAGE.into())
}

/// One line on standard error.
pub fn tell(program: &str, message: impl std::fmt::Display) {
    let _ = io::stderr()
        .write_all(format!("{program}: {}\n", text::printable(&message.to_string())).as_bytes());
}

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
