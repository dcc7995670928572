//! rtop's command line, and what it asks for.
//!
//! The doc comments of [`Arguments`] and of its options are the text of `--help` and of the manual.

mod always_on;
mod check;
mod probes;
mod values;

pub use values::Export;

use crate::PROGRAM;
use always_on::AlwaysOnOptions;
use clap::{ArgGroup, Parser};
use probes::ProbeOptions;
use regex::Regex;
use rstack_tools::analysis::select::Filter;
use rstack_tools::analysis::suppress::Suppressions;
use rstack_tools::capture::Choice;
use rstack_tools::cli::{self, FrameOptions, SearchOptions, ThreadOptions};
use rstack_tools::counters::Event;
use rstack_tools::counters::event::Preset;
use rstack_tools::export::{Choices, Format};
use rstack_tools::profile::Profile;
use rstack_tools::sys::Tid;
use rstack_tools::{dump, heap};
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;
use values::{parse_byte, parse_export, parse_rate};

const USAGE: &str = "\
rtop [OPTIONS]
       rtop [OPTIONS] [--attach] <PID|NAME>
       rtop [OPTIONS] -- <COMMAND>...
       rtop [OPTIONS] --all | --cgroup <PATH>
       rtop [OPTIONS] --open <FILE> [--diff <BASE>]
       rtop [OPTIONS] --export <FORMAT>";

const EXIT_STATUS: &str = "Exit status: 0 done, 1 could not be done, 2 wrong usage. \
                           With a COMMAND, that of the command.";

/// What `-h` has.
const COMMON_OPTIONS: [(&str, &str); 9] = [
    ("no_tui", "Print a report in place of the UI"),
    ("duration", "Detach after this long: 10, 500ms, 5m"),
    ("children", "Follow child processes too"),
    ("save", "Where the recording goes"),
    ("keep", "Stay on, and keep only this much of the past"),
    ("trigger", "Save that at stall:100ms, deadlock, exit, ..."),
    ("trace", "Count and time the calls of a function"),
    ("heap", "Track allocations"),
    ("export", "flamegraph, pprof, callgrind, json, ..."),
];

/// With [`OPTIONS_FOR_ONE`], these are the options that make no sense for a recording that is opened.
const LIVE_OPTIONS: [&str; 9] = [
    "keep",
    "trigger",
    "push",
    "duration",
    "rate",
    "capture",
    "no_stop",
    "save",
    "probe_budget",
];

/// The options that need one process, or one with its children.
const OPTIONS_FOR_ONE: [&str; 12] = [
    "children",
    "event",
    "preset",
    "heap",
    "heap_interval",
    "leaks",
    "heap_check",
    "perturb",
    "lock_check",
    "trace",
    "syscalls",
    "watch",
];

/// Show where the wall-clock time of a live process goes, blocked and lock time included, and
/// export it.
#[derive(Parser, Clone)]
#[command(name = PROGRAM, version, args_override_self = true)]
#[command(group = ArgGroup::new("source").args(["target", "attach", "command", "all", "cgroup", "open"]))]
#[command(override_usage = USAGE, after_help = EXIT_STATUS)]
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
    /// The CPU time of every process. An ordinary user gets their own
    #[arg(long, conflicts_with_all = OPTIONS_FOR_ONE)]
    all: bool,
    /// The same for a cgroup and those below it, by its directory or as /proc/PID/cgroup names it
    #[arg(long, value_name = "PATH", conflicts_with_all = OPTIONS_FOR_ONE)]
    pub cgroup: Option<PathBuf>,
    /// Read a saved recording
    #[arg(long, value_name = "FILE", conflicts_with_all = LIVE_OPTIONS)]
    #[arg(conflicts_with_all = OPTIONS_FOR_ONE)]
    pub open: Option<PathBuf>,
    /// Record without the UI, until --duration, a signal or the target's exit
    #[arg(long)]
    pub no_tui: bool,

    /// Detach after this long: 10, 2.5s, 500ms, 5m
    #[arg(short, long, value_name = "TIME", value_parser = cli::duration)]
    #[arg(help_heading = "Sampling")]
    pub duration: Option<Duration>,
    /// Samples of each thread in a second
    #[arg(short, long, value_name = "HZ", default_value = "99", value_parser = parse_rate)]
    #[arg(help_heading = "Sampling")]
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
    /// r01c2, sched:sched_switch (repeatable)
    #[arg(short, long, value_name = "NAME[:PERIOD]", value_delimiter = ',')]
    #[arg(value_parser = Event::parse, help_heading = "Sampling")]
    pub event: Vec<Event>,
    /// Sample on a set of events that suits a question
    #[arg(long, value_name = "NAME", help_heading = "Sampling")]
    pub preset: Option<Preset>,
    /// List the events that this machine offers
    #[arg(long, exclusive = true, help_heading = "Sampling")]
    pub list_events: bool,
    /// Report pthread locks that are taken in both orders, and count and time every hold. This puts
    /// hooks into the process
    #[arg(long, help_heading = "Sampling")]
    lock_check: bool,
    /// Where the recording goes [default: under $XDG_STATE_HOME/rtop]
    #[arg(long, value_name = "FILE", help_heading = "Sampling")]
    pub save: Option<PathBuf>,

    #[command(flatten)]
    pub always_on: AlwaysOnOptions,
    #[command(flatten)]
    pub probes: ProbeOptions,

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
    /// Report writes after a free and past the end of a block, double frees, and a mismatched new,
    /// delete or free. It tracks every allocation, and delays frees
    #[arg(long, help_heading = "Heap")]
    heap_check: bool,
    /// Fill freed blocks with this byte, from 1 to 255, and new ones with its complement. This
    /// changes what a program does that reads them, and may crash it
    #[arg(long, value_name = "BYTE", value_parser = parse_byte, help_heading = "Heap")]
    perturb: Option<u8>,
    /// Leave out the leaks that match a leak:PATTERN line of this LeakSanitizer file (repeatable)
    #[arg(long, value_name = "FILE", help_heading = "Heap")]
    suppressions: Vec<PathBuf>,
    /// Put hooks in even under a seccomp filter that cannot be read and may kill the process, if
    /// a timeout has to start over, if a descriptor has to be taken for a moment, or if address
    /// space is scarce
    #[arg(long, help_heading = "Heap")]
    force: bool,
    // What the files of `--suppressions` hold, once they have been read.
    #[arg(skip)]
    loaded_suppressions: Vec<Suppressions>,

    /// callgrind, pprof, folded, flamegraph, firefox, speedscope, dot, massif, text or json
    /// (repeatable); the path - is standard output. Without a target, the latest recording is
    /// exported
    #[arg(long, value_name = "FORMAT[=PATH]", value_parser = parse_export, help_heading = "Output")]
    pub export: Vec<Export>,
    /// The path, where there is one export
    #[arg(short, long, value_name = "PATH", help_heading = "Output")]
    output: Option<PathBuf>,
    /// For views and formats that hold one metric: wall, cpu, off-cpu, run-queue, lock-wait,
    /// lock-blame, wake-blame, an event, inuse-space, inuse-objects, alloc-space, alloc-objects, mmap-space,
    /// leaked-space, calls, syscalls, syscall-time, syscall-errors or writes [default: wall; for
    /// --annotate, the first event]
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
    /// Not the threads that were idle all the time
    #[arg(long)]
    hide_idle: bool,
    /// Only the time from this far into the run
    #[arg(long, value_name = "TIME", value_parser = cli::duration)]
    from: Option<Duration>,
    /// Only the time up to this far into the run
    #[arg(long, value_name = "TIME", value_parser = cli::duration)]
    to: Option<Duration>,

    #[command(flatten)]
    frames: FrameOptions,
    #[command(flatten)]
    pub search: SearchOptions,
    #[command(flatten)]
    pub log: cli::LogOptions,
}

impl Arguments {
    /// Parses and checks the command line, or exits.
    pub fn read() -> Arguments {
        let mut arguments: Arguments = cli::parse(PROGRAM, &COMMON_OPTIONS);
        if let Err(message) = arguments.check() {
            cli::wrong_usage(PROGRAM, &message);
        }
        arguments
    }

    /// The pid or the name of the process to attach to.
    pub fn target(&self) -> Option<&str> {
        self.attach.as_deref().or(self.target.as_deref())
    }

    /// Makes the process that the user has picked the target.
    pub fn attach_to(&mut self, pid: Tid) {
        self.attach = Some(pid.to_string());
    }

    /// The options for attaching to one of many processes, while those go on being sampled.
    pub fn for_one_of_many(&self, pid: Tid) -> Arguments {
        Arguments {
            attach: Some(pid.to_string()),
            all: false,
            cgroup: None,
            duration: None,
            save: None,
            export: Vec::new(),
            annotate: None,
            metric: None,
            from: None,
            to: None,
            ..self.clone()
        }
    }

    pub fn is_of_many(&self) -> bool {
        self.all || self.cgroup.is_some()
    }

    fn names_processes(&self) -> bool {
        self.target().is_some() || !self.command.is_empty() || self.is_of_many()
    }

    /// Whether a process is to be sampled, as opposed to a recording being read.
    pub fn is_live(&self) -> bool {
        self.names_processes() || self.wants_picker()
    }

    /// Whether the user is to choose a process from a list, since nothing says what to look at.
    pub fn wants_picker(&self) -> bool {
        let has_source = self.names_processes() || self.open.is_some();
        !has_source && !self.has_job_without_source() && self.has_terminal()
    }

    /// Whether there is something to do even if no process or file is named. An export, a diff or
    /// an annotation is then about the latest recording.
    fn has_job_without_source(&self) -> bool {
        !self.export.is_empty()
            || self.diff.is_some()
            || self.annotate.is_some()
            || self.list_events
    }

    /// There is no UI for a command, which keeps the terminal, for an endless run, nor for a recording
    /// that is to be exported or annotated, which is done at once.
    pub fn shows_ui(&self) -> bool {
        self.has_terminal()
            && self.command.is_empty()
            && self.always_on.named().is_none()
            && (self.is_live() || (self.export.is_empty() && self.annotate.is_none()))
    }

    /// Whether there is a terminal that the UI can and may use.
    fn has_terminal(&self) -> bool {
        !self.no_tui
            && io::stdout().is_terminal()
            && io::stdin().is_terminal()
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
    }

    /// Whether `-e` asks for the event of this name.
    pub fn names_event(&self, name: &str) -> bool {
        self.event.iter().any(|event| event.name == name)
    }

    /// The event that `--metric` names, if it names one.
    pub fn metric_as_event(&self) -> Option<Event> {
        Event::parse(self.metric.as_deref()?).ok()
    }

    pub fn tracks_heap(&self) -> bool {
        self.heap || self.heap_interval.is_some() || self.leaks || self.needs_every_block()
    }

    fn needs_every_block(&self) -> bool {
        self.heap_check || self.perturb.is_some()
    }

    /// Whether hooks are put into the process from the start.
    pub fn injects(&self) -> bool {
        self.tracks_heap() || self.lock_check
    }

    pub fn heap_options(&self) -> heap::Options {
        let default_interval = if self.leaks || self.needs_every_block() {
            1
        } else {
            heap::DEFAULT_INTERVAL
        };

        heap::Options {
            // Without any option, these are for the key that starts tracking.
            heap: self.tracks_heap() || !self.lock_check,
            perturb: self.perturb,
            locks: self.lock_check,
            interval: self.heap_interval.unwrap_or(default_interval),
            leaks: self.leaks,
            check: self.heap_check,
            force: self.force,
        }
    }

    /// Reads the files of `--suppressions`.
    pub fn read_suppressions(&mut self) -> rstack_tools::Result<()> {
        for path in &self.suppressions {
            self.loaded_suppressions.push(Suppressions::open(path)?);
        }
        Ok(())
    }

    /// Drops the leaks that those files match.
    pub fn apply_suppressions(&self, profile: &mut Profile) {
        for suppressions in &self.loaded_suppressions {
            suppressions.apply(profile);
        }
    }

    fn exports(&self, format: Format) -> bool {
        self.export.iter().any(|export| export.format == format)
    }

    /// What the views and the exports show of a profile.
    pub fn choices(&self) -> Choices {
        let filter = Filter {
            threads: self.threads.filter(),
            group: None,
            focus: self.focus.clone(),
            ignore: self.ignore.clone(),
        };

        let usual_metric = if self.is_of_many() { "cpu" } else { "wall" };
        Choices {
            metric: self.metric.as_deref().unwrap_or(usual_metric).into(),
            filter,
            by_thread: self.by_thread,
            full_names: self.full_names,
            hides_idle: self.hide_idle,
            folding: self.frames.folding(),
        }
    }

    /// How the dump of an incident is taken.
    pub fn dump_options(&self) -> dump::Options {
        dump::Options {
            capture: self.capture,
            no_stop: self.no_stop || self.is_of_many(),
            ownership: self.frames.ownership(),
            ..dump::Options::default()
        }
    }

    /// A profile to fill. It keeps the time from `--from` to `--to`, and only as much history as
    /// the output needs.
    pub fn empty_profile(&self) -> Profile {
        let microseconds = |time: Duration| time.as_micros() as u64;
        let from = self.from.map_or(0, microseconds);
        let to = self.to.map_or(u64::MAX, microseconds);

        let mut profile = Profile::within(from..to).with_ownership(self.frames.ownership());
        if self.exports(Format::Firefox) {
            profile = profile.with_timeline();
        }
        if self.shows_ui() {
            profile = profile.with_recent();
        }
        profile
    }
}
