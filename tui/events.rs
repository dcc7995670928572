//! The events that the command line asks for, and `--list-events`.

use crate::arguments::Arguments;
use crate::tell;
use rstack_tools::counters::Event;
use rstack_tools::session::Sampled;
use rstack_tools::stdout;
use rstack_tools::sys::Tid;
use rstack_tools::{Error, Result};

/// Tries the events on a thread of the target, or with 0 on ourselves.
pub fn choose(arguments: &Arguments, tid: Tid) -> Result<Sampled> {
    let by_name = |event: &Event| {
        event
            .probe(tid, true)
            .map_err(|why| Error::Other(format!("cannot sample on {}: {why}", event.name)))
    };
    let mut events = arguments
        .event
        .iter()
        .map(by_name)
        .collect::<Result<Vec<_>>>()?;
    if let Some((wanted, advice)) = arguments.preset.map(|preset| preset.contents()) {
        let first_of = |names: &&str| {
            names
                .split(' ')
                .map(|name| {
                    Event::parse(name)
                        .map_err(Error::Other)
                        .and_then(|event| by_name(&event))
                })
                .reduce(Result::or)
        };
        let (granted, refused): (Vec<_>, Vec<_>) =
            wanted.iter().filter_map(first_of).partition(Result::is_ok);
        let mut refused = refused.into_iter().filter_map(Result::err);
        if granted.is_empty()
            && let Some(error) = refused.next()
        {
            return Err(error);
        }
        refused.for_each(tell);
        events.extend(granted.into_iter().flatten().filter(|new| {
            arguments
                .event
                .iter()
                .all(|named| named.name != new.event.name)
        }));
        tell(format_args!(
            "sampling on {}: {advice}",
            events
                .iter()
                .map(|granted| granted.event.name.as_str())
                .collect::<Vec<_>>()
                .join(", ")
        ));
    }
    let metric = arguments
        .metric
        .as_deref()
        .and_then(|name| Event::parse(name).ok());
    if let Some(metric) = metric.filter(|metric| {
        events
            .iter()
            .all(|granted| granted.event.name != metric.name)
    }) {
        return Err(Error::Other(format!(
            "--metric {}: the preset does not sample on that here",
            metric.name
        )));
    }
    Ok(Sampled { events })
}

pub fn list() -> Result<()> {
    let mut refused: Vec<(String, Vec<String>)> = Vec::new();
    let printed = stdout::print(|out| {
        writeln!(
            out,
            "Events that can be sampled here, with -e NAME[:PERIOD]"
        )?;
        for event in Event::all() {
            match event.probe(0, true) {
                Ok(granted) => {
                    let period =
                        granted
                            .period()
                            .map_or("about 1,000 samples a second".into(), |period| {
                                format!(
                                    "period {period}{}",
                                    if event.is_clock() { " ns" } else { "" }
                                )
                            });
                    let (kind, scope) = (
                        if event.is_hardware() {
                            "hardware"
                        } else {
                            "software"
                        },
                        if granted.with_kernel {
                            ""
                        } else {
                            ", user space only"
                        },
                    );
                    writeln!(out, "  {:<26} {kind}, {period}{scope}", event.name)?;
                }
                Err(why) => match refused.iter_mut().find(|(known, _)| *known == why) {
                    Some((_, names)) => names.push(event.name),
                    None => refused.push((why, vec![event.name])),
                },
            }
        }
        for (why, names) in &refused {
            let more = names
                .len()
                .checked_sub(7)
                .map_or(String::new(), |more| format!(" and {} more", more + 1));
            writeln!(
                out,
                "\nNot available: {}{more}\n  {why}",
                names[..names.len().min(6)].join(", ")
            )?;
        }
        writeln!(out, "\nA raw hardware code is written as in perf: r01c2")
    });
    printed.map(drop)
}
