//! rtop: where the wall-clock time of a live process goes.

mod arguments;
mod events;
mod live;
mod ui;

use arguments::{Arguments, Export};
use rstack_tools::export::{self, Format, Selection, annotate};
use rstack_tools::model::metric::HeapMetric;
use rstack_tools::module::Catalog;
use rstack_tools::profile::Profile;
use rstack_tools::stdout;
use rstack_tools::{Result, cli, recording, text};
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

const PROGRAM: &str = "rtop";

fn tell(message: impl std::fmt::Display) {
    cli::tell(PROGRAM, message);
}

fn main() -> ExitCode {
    let mut arguments = Arguments::read();
    let _log = rstack_tools::logging::start(PROGRAM, arguments.log.verbose);
    let status = arguments
        .read_suppressions()
        .and_then(|()| run(&mut arguments))
        .unwrap_or_else(|error| {
            tell(error);
            cli::FAILED
        });
    status.into()
}

fn run(arguments: &mut Arguments) -> Result<u8> {
    if arguments.list_events {
        return events::list().map(|()| 0);
    }
    for Export { format, path } in &arguments.export {
        export::file::check(
            path.as_deref()
                .unwrap_or(&format.default_path(0).with_file_name("rtop-export")),
        )?;
    }
    let base = arguments
        .diff
        .as_deref()
        .map(|path| open(path, arguments).map(Arc::new))
        .transpose()?;
    if arguments.wants_picker() {
        let Some(pid) = ui::picker::choose()? else {
            return Ok(0);
        };
        arguments.attach_to(pid);
    }
    if arguments.is_live() {
        return live::run(arguments, base);
    }
    let path = arguments
        .open
        .clone()
        .map_or_else(recording::store::latest, Ok)?;
    let (profile, choices) = (open(&path, arguments)?, arguments.choices());
    Selection::new(&profile, &choices)?;
    if arguments.shows_ui() {
        let (profile, catalog) = (
            Arc::new(Mutex::new(profile)),
            arguments.search.catalog(Box::new(drop)),
        );
        return ui::show(
            ui::Source {
                profile,
                base,
                choices,
                catalog,
            },
            None,
        )
        .map(|()| 0);
    }
    deliver(
        &profile,
        base.as_deref(),
        arguments,
        &arguments.search.catalog(Box::new(tell)),
        true,
    )
}

fn open(path: &Path, arguments: &Arguments) -> Result<Profile> {
    let catalog = arguments.search.catalog(Box::new(tell));
    // Unless asked to look, a recording reads the same on every machine.
    let is_asked = !catalog.search.directories.is_empty()
        || catalog.search.sysroot.is_some()
        || catalog.search.debuginfod.is_some();
    let mut profile = recording::open(
        path,
        arguments.empty_profile(),
        is_asked.then_some(&catalog),
    )?;
    arguments
        .suppressed
        .iter()
        .for_each(|suppressions| suppressions.apply(&mut profile));
    Ok(profile)
}

/// Writes the exports, or else the text report if `report_by_default`. One that fails does not cost
/// the others.
fn deliver(
    profile: &Profile,
    base: Option<&Profile>,
    arguments: &Arguments,
    catalog: &Catalog,
    report_by_default: bool,
) -> Result<u8> {
    rstack_tools::sys::signal::survive_size_limit();
    let choices = arguments.choices();
    let (report, base) = (
        Selection::new(profile, &choices)?,
        base.map(|base| Selection::new(base, &choices))
            .transpose()?,
    );
    let default = [Export {
        format: Format::Text,
        path: Some("-".into()),
    }];
    let mut status = 0;
    for Export { format, path } in
        if arguments.export.is_empty() && arguments.annotate.is_none() && report_by_default {
            &default
        } else {
            &arguments.export[..]
        }
    {
        let path = path
            .clone()
            .unwrap_or_else(|| format.default_path(profile.run.pid));
        match export::file::write(&path, |out| format.write(&report, base.as_ref(), out)) {
            Ok(()) if export::file::is_stdout(&path) => {}
            Ok(()) => tell(format_args!("wrote {}", text::from_path(&path))),
            Err(error) => {
                tell(error);
                status = cli::FAILED;
            }
        }
    }
    if let Some(name) = &arguments.annotate {
        let report = report.with_metric(
            profile
                .metrics
                .events()
                .next()
                .filter(|_| arguments.metric.is_none())
                .unwrap_or(report.metric),
        );
        if let Err(error) = annotate::find(&report, name).and_then(|functions| {
            stdout::print(|out| annotate::write(&report, &functions, catalog, out))
        }) {
            tell(error);
            status = cli::FAILED;
        }
    }
    for (&metric, lost) in profile
        .quality
        .lost_by_metric
        .iter()
        .filter(|(_, lost)| **lost > 0)
    {
        let name = &profile.metrics[metric].name;
        tell(format_args!(
            "{lost} samples of {name} were lost, and are not in its total; -e {name}:PERIOD takes fewer"
        ));
    }
    profile.quality.notes.iter().for_each(tell);
    if let Some(heap) = &profile.heap {
        heap.warning().into_iter().for_each(tell);
        // The text report has said these itself.
        if !arguments.export.is_empty() || !report_by_default {
            heap.misuses.iter().for_each(|misuse| {
                tell(format_args!(
                    "{}; --export text has its stacks",
                    misuse.title()
                ))
            });
            let allocations = profile.heap_sum(
                HeapMetric::AllocObjects,
                &profile.cells.ids().collect::<Vec<_>>(),
            );
            tell(format_args!(
                "heap: {}{}",
                heap.method(),
                if allocations == 0 {
                    "; no allocation was seen"
                } else {
                    ""
                }
            ));
        }
    }
    base.iter()
        .flat_map(|base| &base.profile.quality.notes)
        .for_each(|note| tell(format_args!("in the base: {note}")));
    if report.cells.is_empty() && !profile.cells.is_empty() {
        tell("no sample passes the filters");
    } else if profile.seconds() == 0.0 && !profile.cells.is_empty() {
        tell("the run has no time between --from and --to");
    }
    Ok(status)
}
