//! The perf events that the command line asks for, and `--list-events`.

use crate::arguments::Arguments;
use crate::tell;
use rstack_tools::counters::Event;
use rstack_tools::counters::event::{Granted, Preset};
use rstack_tools::session::SampledEvents;
use rstack_tools::sys::Tid;
use rstack_tools::{Error, Result, stdout};
use std::io::{self, Write};

/// To perf_event_open, this id means the calling thread.
pub const OWN_THREAD: Tid = 0;

/// Of the events that are unavailable for the same reason, so many are listed by name.
const MAX_NAMES_LISTED: usize = 6;

/// The events to sample on, each of which has been tried on thread `tid`. An event of `-e` has to
/// be available. Of a preset, one is enough.
pub fn choose(arguments: &Arguments, tid: Tid) -> Result<SampledEvents> {
    let mut events = Vec::new();
    for event in &arguments.event {
        events.push(probe(event, tid)?);
    }

    if let Some(preset) = arguments.preset {
        for granted in probe_preset(preset, tid)? {
            if !arguments.names_event(&granted.event.name) {
                events.push(granted);
            }
        }

        let (_, advice) = preset.contents();
        let names: Vec<&str> = events.iter().map(name_of).collect();
        tell(format_args!("sampling on {}: {advice}", names.join(", ")));
    }

    if let Some(metric) = arguments.metric_as_event()
        && !events.iter().any(|granted| name_of(granted) == metric.name)
    {
        return Err(Error::Other(format!(
            "--metric {}: the preset does not sample on that here",
            metric.name
        )));
    }
    Ok(SampledEvents { events })
}

fn name_of(granted: &Granted) -> &str {
    &granted.event.name
}

fn probe(event: &Event, tid: Tid) -> Result<Granted> {
    event
        .probe(tid, true)
        .map_err(|why| Error::Other(format!("cannot sample on {}: {why}", event.name)))
}

/// The events of a preset that are available. The user is told of the others.
fn probe_preset(preset: Preset, tid: Tid) -> Result<Vec<Granted>> {
    let (wanted, _) = preset.contents();
    let mut granted = Vec::new();
    let mut refusals = Vec::new();
    for alternatives in wanted {
        match probe_alternatives(alternatives, tid) {
            Ok(event) => granted.push(event),
            Err(refusal) => refusals.push(refusal),
        }
    }

    if granted.is_empty() && !refusals.is_empty() {
        return Err(refusals.remove(0));
    }
    for refusal in refusals {
        tell(refusal);
    }
    Ok(granted)
}

/// The first available event among names with spaces between them, or why the last is unavailable.
fn probe_alternatives(names: &str, tid: Tid) -> Result<Granted> {
    let probe_name = |name| probe(&Event::parse(name).map_err(Error::Other)?, tid);
    let outcome = names.split(' ').map(probe_name).reduce(Result::or);
    outcome.expect("a split gives at least one part")
}

/// The events that cannot be sampled for one and the same reason.
struct Unavailable {
    reason: String,
    names: Vec<String>,
}

/// Prints which events this machine offers, and why it does not offer the others.
pub fn list() -> Result<()> {
    stdout::print(write_list)?;
    Ok(())
}

fn write_list(out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        "Events that can be sampled here, with -e NAME[:PERIOD]"
    )?;

    let mut groups: Vec<Unavailable> = Vec::new();
    for event in Event::all() {
        match event.probe(OWN_THREAD, true) {
            Ok(granted) => write_available(out, &event, &granted)?,
            Err(reason) => match groups.iter_mut().find(|group| group.reason == reason) {
                Some(group) => group.names.push(event.name),
                None => groups.push(Unavailable {
                    reason,
                    names: vec![event.name],
                }),
            },
        }
    }

    for group in &groups {
        write_unavailable(out, group)?;
    }
    writeln!(
        out,
        "\nA raw hardware code is written as in perf: r01c2. So is a tracepoint, for root: sched:sched_switch"
    )
}

fn write_available(out: &mut dyn Write, event: &Event, granted: &Granted) -> io::Result<()> {
    let kind = if event.is_hardware() {
        "hardware"
    } else {
        "software"
    };
    let period = match granted.period() {
        Some(period) if event.is_clock() => format!("period {period} ns"),
        Some(period) => format!("period {period}"),
        None => "about 1,000 samples a second".into(),
    };
    let scope = if granted.with_kernel {
        ""
    } else {
        ", user space only"
    };

    writeln!(out, "  {:<26} {kind}, {period}{scope}", event.name)
}

fn write_unavailable(out: &mut dyn Write, group: &Unavailable) -> io::Result<()> {
    let Unavailable { reason, names } = group;
    let (listed, others) = names.split_at(names.len().min(MAX_NAMES_LISTED));

    write!(out, "\nNot available: {}", listed.join(", "))?;
    if !others.is_empty() {
        write!(out, " and {} more", others.len())?;
    }
    writeln!(out, "\n  {reason}")
}
