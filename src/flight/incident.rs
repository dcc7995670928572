//! An incident: why a trigger has fired, a dump of that moment, and the time around it.

use super::trigger::Gauge;
use crate::analysis::activity::Activities;
use crate::analysis::stalls::{self, Stall};
use crate::analysis::{findings, programs};
use crate::cli::SearchOptions;
use crate::dump::text::{Grouping, Look, Printer};
use crate::dump::{self, Dumper};
use crate::export::{Choices, Format, Selection};
use crate::model::Micros;
use crate::model::ending::Ending;
use crate::model::record::Record;
use crate::profile::Profile;
use crate::recording::{Past, Tables};
use crate::sys::{Tid, clock};
use crate::target::Process;
use crate::text::{self, printable};
use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

/// How long an incident waits for its dump.
const DUMP_PATIENCE: Duration = Duration::from_secs(30);

/// How the reports and the dumps of incidents are made.
pub struct Reporting {
    pub choices: Choices,
    pub dump: dump::Options,
    pub with_children: bool,
    /// Each dump has a catalog of its own, so that its files are let go afterwards.
    pub search: SearchOptions,
}

impl Reporting {
    pub(super) fn empty_profile(&self) -> Profile {
        Profile::default().with_ownership(self.dump.ownership.clone())
    }

    /// What rstack would print of a process now.
    fn dump(&self, pid: Tid) -> io::Result<Vec<u8>> {
        let process = Arc::new(Process::open(pid).map_err(io::Error::other)?);
        let mut dumper = Dumper::new(self.dump.clone(), self.search.local_catalog());
        let mut dump = match self.with_children {
            true => dump::with_children(&mut dumper, &[process]),
            false => dumper.dump(&[process]),
        };
        dump.diagnose();

        let look = Look {
            grouping: Grouping::WithinProcesses,
            with_headings: true,
            with_titles: self.with_children,
            ..Look::default()
        };
        let mut out = Vec::new();
        Printer::new(&mut out, &dump, &look).stacks()?;
        let errors = dump.errors.iter().map(ToString::to_string);
        for message in dump.warnings.iter().cloned().chain(errors) {
            writeln!(out, "{}", printable(&message))?;
        }
        Ok(out)
    }
}

pub struct Stalled {
    pub tid: Tid,
    /// As much of it as had passed.
    pub time: Range<Micros>,
    pub text: String,
}

pub enum Cause {
    Stall(Stalled),
    Deadlock,
    Level {
        gauge: Gauge,
        limit: u64,
        value: u64,
    },
    Exit(Ending),
    Signal,
}

impl Cause {
    /// The word in the names of the files.
    pub fn code(&self) -> &'static str {
        match self {
            Cause::Stall(_) => "stall",
            Cause::Deadlock => "deadlock",
            Cause::Level { gauge, .. } => gauge.code(),
            Cause::Exit(_) => "exit",
            Cause::Signal => "signal",
        }
    }

    /// The profile begins at `start`. It knows more of a stall than was known at the firing: how long
    /// it has lasted, and who has held the lock.
    fn describe(&self, profile: &Profile, start: Micros) -> String {
        match self {
            Cause::Stall(stalled) => {
                let text = stall_in(profile, start, stalled);
                format!("a stall of {}", text.as_ref().unwrap_or(&stalled.text))
            }
            Cause::Deadlock => match profile.waits.deadlocks.last() {
                Some(deadlock) => format!(
                    "a deadlock: {}",
                    findings::describe_deadlock(profile, deadlock)
                ),
                None => "a deadlock".into(),
            },
            Cause::Level {
                gauge,
                limit,
                value,
            } => format!(
                "{}, with a limit of {}",
                gauge.amount(*value),
                gauge.amount(*limit)
            ),
            Cause::Exit(ending) => format!("the process {ending}"),
            Cause::Signal => "rtop got SIGUSR1".into(),
        }
    }
}

fn stall_in(profile: &Profile, start: Micros, stalled: &Stalled) -> Option<String> {
    let time = stalled.time.start.checked_sub(start)?..stalled.time.end.checked_sub(start)?;
    let activities = Activities::new(profile);
    let all = stalls::stalls(profile, &Vec::from_iter(profile.cells.ids()), &activities);

    let is_it = |it: &&Stall| profile.threads[it.cell.thread].tid == stalled.tid;
    let own = all.iter().filter(is_it).find(|it| it.overlaps(&time))?;
    let mut alike: Vec<&Stall> = all
        .iter()
        .filter(|it| it.cell.state == own.cell.state && it.overlaps(&own.time))
        .collect();
    alike.sort_by_key(|it| (it.holder.is_none(), it.cell.thread != own.cell.thread));
    Some(findings::describe_stalls(profile, &activities, &alike))
}

type Dumping = Receiver<io::Result<Vec<u8>>>;

/// A trigger that has fired.
pub struct Firing {
    pub cause: Cause,
    pub at: Micros,
    pub unix_ms: u64,
    /// `None` if there is no one process to dump.
    dump: Option<Dumping>,
}

/// The contents of an incident's two files, and its cause in words.
pub struct Incident {
    pub headline: String,
    pub recording: Vec<u8>,
    pub report: Vec<u8>,
}

impl Firing {
    /// Starts the dump, on a thread of its own.
    pub fn new(cause: Cause, at: Micros, tables: &Tables, reporting: &Arc<Reporting>) -> Firing {
        let run = &tables.run;
        let has_process = !run.is_of_many && tables.ending.is_none();
        Firing {
            cause,
            at,
            unix_ms: clock::unix_ms_at(clock::now()),
            dump: has_process.then(|| start_dump(run.pid, reporting)),
        }
    }

    pub fn into_incident(self, past: &Past, reporting: &Arc<Reporting>) -> io::Result<Incident> {
        let mut profile = reporting.empty_profile();
        let start = past.fill(&mut profile);
        let headline = self.cause.describe(&profile, start);
        let when = format!(
            "{}, {:.1} s into the recording",
            text::utc(self.unix_ms),
            self.at.saturating_sub(start) as f64 / 1e6
        );

        let mut report = Vec::new();
        writeln!(
            report,
            "Incident: {}\nIt fired at {when}.\n",
            printable(&headline)
        )?;
        let selection = Selection::new(&profile, &reporting.choices).map_err(io::Error::other)?;
        let is_folded = reporting.choices.folding.applies(false);
        Format::Text.write(&selection, None, is_folded, &mut report)?;
        write_notes(&profile, &mut report)?;

        match (self.dump, busiest_live_process(&selection)) {
            (Some(dump), _) => write_dump("The threads when it fired", &dump, &mut report)?,
            (None, Some(pid)) => {
                let title = "The threads of the busiest process, at the end of the recording";
                write_dump(title, &start_dump(pid, reporting), &mut report)?;
            }
            (None, None) => {}
        }

        let note = Record::Note(format!("the incident at {when}: {headline}"));
        let recording = past.encode(&[note]);
        Ok(Incident {
            headline,
            recording,
            report,
        })
    }
}

fn busiest_live_process(selection: &Selection) -> Option<Tid> {
    let processes = programs::processes(selection.profile, &selection.cells);
    let live = processes.iter().filter(|share| !share.has_ended);
    let mut pids = live.filter_map(programs::Share::pid);
    pids.find(|&pid| pid != std::process::id() as Tid)
}

fn start_dump(pid: Tid, reporting: &Arc<Reporting>) -> Dumping {
    let (sender, dumping) = mpsc::channel();
    let reporting = Arc::clone(reporting);
    if let Err(error) = crate::spawn("dump", move || sender.send(reporting.dump(pid))) {
        log::debug!("an incident has no dump: {error}");
    }
    dumping
}

fn write_notes(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    if !profile.quality.notes.is_empty() {
        writeln!(out, "\nNotes")?;
    }
    let mut notes = profile.quality.notes.iter();
    notes.try_for_each(|note| writeln!(out, "  {}", printable(note)))
}

fn write_dump(title: &str, dumping: &Dumping, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "\n{title}\n")?;
    match dumping.recv_timeout(DUMP_PATIENCE) {
        Ok(Ok(dump)) => out.write_all(&dump),
        Ok(Err(error)) => writeln!(out, "There is no dump: {}", printable(&error.to_string())),
        Err(_) => writeln!(out, "There is no dump: it was not done in time"),
    }
}
