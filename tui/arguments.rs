//! rtop's command line.

use crate::PROGRAM;
use clap::{ArgGroup, Parser, ValueEnum};
use regex::Regex;
use rstack_tools::analysis::select::Filter;
use rstack_tools::analysis::suppress::Suppressions;
use rstack_tools::capture::Choice;
use rstack_tools::cli::{self, SearchOptions, ThreadOptions};
use rstack_tools::counters::Event;
use rstack_tools::counters::event::Preset;
use rstack_tools::export::{Choices, Format};
use rstack_tools::heap;
use rstack_tools::model::metric::HeapMetric;
use rstack_tools::profile::Profile;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

const MAX_EVENTS: usize = 16;

/// Show where the wall-clock time of a live process goes, blocked and lock time included, and
/// export it.
#[derive(Parser)]
#[command(name = PROGRAM, version, args_override_self = true, group = ArgGroup::new("source").args(["target", "attach", "command", "open"]))]
#[command(
    override_usage = "rtop [OPTIONS]\n       rtop [OPTIONS] [--attach] <PID|NAME>\n       rtop [OPTIONS] -- <COMMAND>...\n       \
                            rtop [OPTIONS] --open <FILE> [--diff <BASE>]\n       rtop [OPTIONS] --export <FORMAT>"
)]
#[command(
    after_help = "Exit status: 0 done, 1 could not be done, 2 wrong usage. With a COMMAND, that of the command."
)]
pub struct Arguments {
    /// The process to profile, by pid, by the id of one of its threads, or by name. Without one, a
    /// list to choose from
    #[arg(value_name = "PID|NAME")]
    target: Option<String>,
    /// A program to start and profile. It keeps the terminal, so there is no UI
    #[arg(last = true)]
    pub command: Vec<OsString>,
    /// The same as a bare PID or NAME
    #[arg(short = 'p', long, value_name = "PID|NAME")]
    attach: Option<String>,
    /// Read a saved recording
    #[arg(long, value_name = "FILE", conflicts_with_all = ["duration", "rate", "children", "capture", "no_stop", "save", "event", "preset", "heap", "heap_interval", "leaks", "heap_check"])]
    pub open: Option<PathBuf>,
    /// Record without the UI, until --duration, a signal or the target's exit
    #[arg(long)]
    pub no_tui: bool,

    /// Detach after this long: 10, 2.5s, 500ms, 5m
    #[arg(short, long, value_name = "TIME", value_parser = cli::duration, help_heading = "Sampling")]
    pub duration: Option<Duration>,
    /// Samples of each thread in a second
    #[arg(short, long, value_name = "HZ", default_value = "99", value_parser = rate, help_heading = "Sampling")]
    pub rate: f64,
    /// Follow child processes, both those that exist and those to come
    #[arg(long, help_heading = "Sampling")]
    pub children: bool,
    /// How running threads are read
    #[arg(
        long,
        value_name = "HOW",
        default_value = "auto",
        help_heading = "Sampling"
    )]
    pub capture: Choice,
    /// Never stop a thread. Where perf events are not allowed, running threads then have no stack
    #[arg(long, help_heading = "Sampling")]
    pub no_stop: bool,
    /// Sample stacks on a perf event too, which becomes a metric: page-faults, cache-misses:10000,
    /// r01c2 (repeatable)
    #[arg(short, long, value_name = "NAME[:PERIOD]", value_delimiter = ',', value_parser = Event::parse, help_heading = "Sampling")]
    pub event: Vec<Event>,
    /// Sample on a set of events that suits a question
    #[arg(long, value_name = "NAME", help_heading = "Sampling")]
    pub preset: Option<Preset>,
    /// List the events that this machine offers
    #[arg(long, exclusive = true, help_heading = "Sampling")]
    pub list_events: bool,
    /// Where the recording goes [default: under $XDG_STATE_HOME/rtop]
    #[arg(long, value_name = "FILE", help_heading = "Sampling")]
    pub save: Option<PathBuf>,

    /// Track allocations. This puts hooks into the process; blocks from before the attach are not
    /// seen
    #[arg(long, help_heading = "Heap")]
    heap: bool,
    /// Sample one allocation in this many bytes on average; 1 tracks every one [default: 512k; with
    /// --leaks, 1]
    #[arg(long, value_name = "SIZE", value_parser = cli::size, help_heading = "Heap")]
    heap_interval: Option<u64>,
    /// At the end, find the tracked blocks that nothing points to. It pauses the process while its
    /// memory is read
    #[arg(long, help_heading = "Heap")]
    leaks: bool,
    /// Selection double frees, and a mismatched new, delete or free. It tracks every allocation
    #[arg(long, help_heading = "Heap")]
    heap_check: bool,
    /// Leave out the leaks that match a leak:PATTERN line of this LeakSanitizer file (repeatable)
    #[arg(long, value_name = "FILE", help_heading = "Heap")]
    suppressions: Vec<PathBuf>,
    /// Track the heap even under a seccomp filter that cannot be read and may kill the process, if
    /// a timeout has to start over, if a descriptor has to be taken for a moment, or if address
    /// space is scarce
    #[arg(long, help_heading = "Heap")]
    force: bool,
    #[arg(skip)]
    pub suppressed: Vec<Suppressions>,

    /// callgrind, pprof, folded, flamegraph, firefox, massif, text or json (repeatable); the path -
    /// is standard output. Without a target, the latest recording is exported
    #[arg(long, value_name = "FORMAT[=PATH]", value_parser = export, help_heading = "Output")]
    pub export: Vec<Export>,
    /// The path, where there is one export
    #[arg(short, long, value_name = "PATH", help_heading = "Output")]
    output: Option<PathBuf>,
    /// For views and formats that hold one metric: wall, cpu, off-cpu, run-queue, lock-wait,
    /// lock-blame, an event, inuse-space, inuse-objects, alloc-space, alloc-objects, mmap-space or
    /// leaked-space [default: wall; for --annotate, the first event]
    #[arg(long, value_name = "NAME", help_heading = "Output")]
    pub metric: Option<String>,
    /// Print a function's cost by source line and by instruction
    #[arg(long, value_name = "FUNCTION", help_heading = "Output")]
    pub annotate: Option<String>,
    /// Show what grew and shrank since this recording, in the UI or as text, flamegraph or json
    #[arg(long, value_name = "BASE", help_heading = "Output")]
    pub diff: Option<PathBuf>,
    /// Keep threads apart in exports
    #[arg(long, help_heading = "Output")]
    by_thread: bool,
    /// Show parameters and template arguments in tables too
    #[arg(long, help_heading = "Output")]
    full_names: bool,

    #[command(flatten, next_help_heading = "Filters")]
    threads: ThreadOptions,
    /// Only the stacks with a function that matches (repeatable)
    #[arg(long, value_name = "REGEX", value_parser = cli::regex)]
    focus: Vec<Regex>,
    /// Not the stacks with a function that matches (repeatable)
    #[arg(long, value_name = "REGEX", value_parser = cli::regex)]
    ignore: Vec<Regex>,
    /// Only the time from this far into the run
    #[arg(long, value_name = "TIME", value_parser = cli::duration)]
    from: Option<Duration>,
    /// Only the time up to this far into the run
    #[arg(long, value_name = "TIME", value_parser = cli::duration)]
    to: Option<Duration>,

    #[command(flatten)]
    pub search: SearchOptions,
    #[command(flatten)]
    pub log: cli::LogOptions,
}

#[derive(Clone)]
pub struct Export {
    pub format: Format,
    pub path: Option<PathBuf>,
}

fn export(text: &str) -> Result<Export, String> {
    let (name, path) = text
        .split_once('=')
        .map_or((text, None), |(name, path)| (name, Some(path)));
    let names = || {
        Format::value_variants()
            .iter()
            .filter_map(|format| Some(format.to_possible_value()?.get_name().to_owned()))
            .collect::<Vec<_>>()
    };
    let format = Format::from_str(name, true)
        .map_err(|_| format!("the formats are {}", names().join(", ")))?;
    if path == Some("") {
        Err("the path after = is empty".into())
    } else {
        Ok(Export {
            format,
            path: path.map(PathBuf::from),
        })
    }
}

fn rate(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|rate| (0.01..=1e6).contains(rate))
        .ok_or("expected a number from 0.01 to 1000000".into())
}

impl Arguments {
    /// Parses and checks the command line, or exits.
    pub fn read() -> Arguments {
        let mut arguments: Arguments = cli::parse(PROGRAM);
        arguments
            .check()
            .unwrap_or_else(|message| cli::wrong_usage(PROGRAM, &message));
        arguments
    }

    fn check(&mut self) -> Result<(), String> {
        cli::check_capture(self.capture, self.no_stop)?;
        match (self.output.take(), &mut self.export[..]) {
            (None, _) => {}
            (path, []) => self.export.push(Export {
                format: Format::Text,
                path,
            }),
            (path, [only @ Export { path: None, .. }]) => only.path = path,
            _ => {
                return Err(
                    "--output needs a single --export without a path; use --export FORMAT=PATH for several".into()
                );
            }
        }
        let is_clash = |a: &Export, b: &Export| {
            a.path == b.path
                && (a.path.is_some() || a.format == b.format)
                && a.path != Some("-".into())
        };
        if self
            .export
            .iter()
            .enumerate()
            .any(|(index, a)| self.export[..index].iter().any(|b| is_clash(a, b)))
        {
            return Err("two exports would be written to the same file".into());
        }
        let is_same_file = |a: &PathBuf, b: &PathBuf| {
            a == b
                || a.canonicalize()
                    .is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
        };
        let mut written = self.export.iter().filter_map(|export| export.path.as_ref());
        if written.any(|path| {
            [&self.save, &self.open, &self.diff]
                .into_iter()
                .flatten()
                .any(|recording| is_same_file(path, recording))
        }) || self
            .save
            .as_ref()
            .zip(self.diff.as_ref())
            .is_some_and(|(save, base)| is_same_file(save, base))
        {
            return Err(
                "a recording would be overwritten; give each file a path of its own".into(),
            );
        }
        if self
            .save
            .as_deref()
            .is_some_and(rstack_tools::export::file::is_stdout)
        {
            return Err("--save needs a file".into());
        }
        if self.diff.is_some()
            && self
                .export
                .iter()
                .any(|export| !export.format.can_show_diff())
        {
            return Err("--diff can be shown as text, flamegraph or json only".into());
        }
        if self.from.zip(self.to).is_some_and(|(from, to)| from >= to) {
            return Err("--from must be earlier than --to".into());
        }
        if !self.is_live()
            && self.open.is_none()
            && (self.duration.is_some()
                || self.save.is_some()
                || (self.export.is_empty()
                    && self.diff.is_none()
                    && self.annotate.is_none()
                    && !self.list_events))
        {
            return Err("give a process (rtop --attach PID), a command after --, or a recording (--open FILE)".into());
        }
        if self.event.len() > MAX_EVENTS
            || self
                .event
                .iter()
                .enumerate()
                .any(|(index, a)| self.event[..index].iter().any(|b| a.name == b.name))
        {
            return Err(format!("give each event once, and at most {MAX_EVENTS}"));
        }
        if self.heap_check && self.heap_interval.is_some_and(|interval| interval != 1) {
            return Err(
                "--heap-check tracks every allocation, so --heap-interval can only be 1".into(),
            );
        }
        if self.is_live() {
            let massif = self
                .export
                .iter()
                .any(|export| export.format == Format::Massif);
            let metric = self
                .metric
                .as_deref()
                .map(|name| name.replace('_', "-").to_lowercase());
            match metric.as_deref().and_then(HeapMetric::named) {
                _ if !self.suppressions.is_empty() && !self.leaks => {
                    return Err("--suppressions needs --leaks".into());
                }
                _ if self.no_stop && self.tracks_heap() => {
                    return Err("tracking the heap stops a thread, which --no-stop forbids".into());
                }
                _ if massif && !self.tracks_heap() => {
                    return Err("--export massif needs --heap".into());
                }
                Some(HeapMetric::LeakedSpace) if !self.leaks => {
                    return Err("--metric leaked-space needs --leaks".into());
                }
                Some(metric) if !self.tracks_heap() => {
                    return Err(format!("--metric {} needs --heap", metric.name()));
                }
                Some(_) => return Ok(()),
                None => {}
            }
        }
        // An event's other name stands for it too. A recording's metrics are known only once it is
        // open.
        let event = self
            .metric
            .as_deref()
            .and_then(|name| Event::parse(name).ok());
        self.metric = event
            .as_ref()
            .map(|event| event.name.clone())
            .or(self.metric.take());
        let in_preset = |name: &str| {
            self.preset.is_some_and(|preset| {
                preset
                    .contents()
                    .0
                    .iter()
                    .flat_map(|names| names.split(' '))
                    .any(|known| known == name)
            })
        };
        match event {
            _ if !self.is_live() => Ok(()),
            Some(event)
                if self.event.iter().any(|asked| asked.name == event.name)
                    || in_preset(&event.name) =>
            {
                Ok(())
            }
            Some(event) => Err(format!("--metric {0} needs -e {0}", event.name)),
            None => rstack_tools::export::Selection::new(&self.empty_profile(), &self.choices())
                .map(drop)
                .map_err(|error| error.to_string()),
        }
    }

    pub fn tracks_heap(&self) -> bool {
        self.heap || self.heap_interval.is_some() || self.leaks || self.heap_check
    }

    pub fn heap_options(&self) -> heap::Options {
        let usual = if self.leaks || self.heap_check {
            1
        } else {
            heap::DEFAULT_INTERVAL
        };
        heap::Options {
            interval: self.heap_interval.unwrap_or(usual),
            leaks: self.leaks,
            check: self.heap_check,
            force: self.force,
        }
    }

    pub fn read_suppressions(&mut self) -> rstack_tools::Result<()> {
        self.suppressed = self
            .suppressions
            .iter()
            .map(|path| Suppressions::open(path))
            .collect::<Result<_, _>>()?;
        Ok(())
    }

    pub fn target(&self) -> Option<&str> {
        self.attach.as_deref().or(self.target.as_deref())
    }

    pub fn is_live(&self) -> bool {
        self.target().is_some() || !self.command.is_empty() || self.wants_picker()
    }

    fn has_terminal(&self) -> bool {
        !self.no_tui
            && io::stdout().is_terminal()
            && io::stdin().is_terminal()
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
    }

    /// Nothing says what to look at. An export, a diff or an annotation alone is about the latest
    /// recording.
    pub fn wants_picker(&self) -> bool {
        let has_source = self.target().is_some() || !self.command.is_empty() || self.open.is_some();
        !has_source
            && self.export.is_empty()
            && self.diff.is_none()
            && self.annotate.is_none()
            && !self.list_events
            && self.has_terminal()
    }

    pub fn attach_to(&mut self, pid: rstack_tools::sys::Tid) {
        self.attach = Some(pid.to_string());
    }

    /// A command keeps the terminal, and an export of a recording is written at once.
    pub fn shows_ui(&self) -> bool {
        self.has_terminal()
            && self.command.is_empty()
            && (self.is_live() || (self.export.is_empty() && self.annotate.is_none()))
    }

    pub fn choices(&self) -> Choices {
        let filter = Filter {
            threads: self.threads.filter(),
            focus: self.focus.clone(),
            ignore: self.ignore.clone(),
        };
        Choices {
            metric: self.metric.as_deref().unwrap_or("wall").into(),
            filter,
            by_thread: self.by_thread,
            full_names: self.full_names,
        }
    }

    pub fn empty_profile(&self) -> Profile {
        let microseconds = |time: Duration| time.as_micros() as u64;
        let needs_timeline = self
            .export
            .iter()
            .any(|export| export.format == Format::Firefox);
        let window = self.from.map_or(0, microseconds)..self.to.map_or(u64::MAX, microseconds);
        let mut profile = Profile::within(window);
        if needs_timeline {
            profile = profile.with_timeline();
        }
        if self.shows_ui() {
            profile.with_recent()
        } else {
            profile
        }
    }
}
