//! What rtop writes of a finished profile: the exports, the annotation, and warnings about what
//! the figures lack. An output that fails does not cost the others.

use crate::arguments::{Arguments, Export};
use crate::tell;
use rstack_tools::analysis::locks;
use rstack_tools::analysis::probes;
use rstack_tools::export::{self, Format, Selection, annotate};
use rstack_tools::model::metric::HeapMetric;
use rstack_tools::module::Catalog;
use rstack_tools::profile::Profile;
use rstack_tools::sys::signal;
use rstack_tools::{Result, cli, stdout, text};
use std::io::{self, IsTerminal};

/// What is written when the command line asks for neither an export nor an annotation.
#[derive(Clone, Copy, PartialEq)]
pub enum DefaultOutput {
    TextReport,
    Nothing,
}

/// Writes everything, and returns the exit status. `base` is the profile of `--diff`.
pub fn deliver(
    profile: &Profile,
    base: Option<&Profile>,
    arguments: &Arguments,
    catalog: &Catalog,
    default: DefaultOutput,
) -> Result<u8> {
    signal::survive_size_limit();

    let choices = arguments.choices();
    let selection = Selection::new(profile, &choices)?;
    let base = match base {
        Some(base) => Some(Selection::new(base, &choices)?),
        None => None,
    };

    let mut status = 0;
    for export in &exports_to_write(arguments, default) {
        if let Err(error) = write_export(export, &selection, base.as_ref()) {
            tell(error);
            status = cli::FAILED;
        }
    }
    if let Some(function) = &arguments.annotate
        && let Err(error) = write_annotation(function, &selection, arguments, catalog)
    {
        tell(error);
        status = cli::FAILED;
    }

    tell_quality(profile);
    tell_heap(profile, arguments, default);
    if !writes_default_report(arguments, default) {
        tell_probes(profile);
        tell_lock_orders(profile);
    }
    if let Some(base) = &base {
        for note in &base.profile.quality.notes {
            tell(format_args!("in the base: {note}"));
        }
    }
    tell_if_empty(&selection);
    Ok(status)
}

fn writes_default_report(arguments: &Arguments, default: DefaultOutput) -> bool {
    let asks_for_output = !arguments.export.is_empty() || arguments.annotate.is_some();
    !asks_for_output && default == DefaultOutput::TextReport
}

fn exports_to_write(arguments: &Arguments, default: DefaultOutput) -> Vec<Export> {
    if !writes_default_report(arguments, default) {
        return arguments.export.clone();
    }

    vec![Export {
        format: Format::Text,
        path: Some("-".into()),
    }]
}

fn write_export(export: &Export, selection: &Selection, base: Option<&Selection>) -> Result<()> {
    let format = export.format;
    let path = match &export.path {
        Some(path) => path.clone(),
        None => format.default_path(selection.profile.run.pid),
    };

    let is_on_terminal =
        format == Format::Text && export::file::is_stdout(&path) && io::stdout().is_terminal();
    let is_folded = selection.choices.folding.applies(is_on_terminal);

    export::file::write(&path, |out| format.write(selection, base, is_folded, out))?;
    if !export::file::is_stdout(&path) {
        tell(format_args!("wrote {}", text::from_path(&path)));
    }
    Ok(())
}

/// Prints the cost of a function by line and by instruction. Without `--metric`, the cost is that
/// of the first event, if any was sampled.
fn write_annotation(
    function: &str,
    selection: &Selection,
    arguments: &Arguments,
    catalog: &Catalog,
) -> Result<()> {
    let metric = match selection.profile.metrics.events().next() {
        Some(first_event) if arguments.metric.is_none() => first_event,
        _ => selection.metric,
    };
    let selection = selection.with_metric(metric);

    let functions = annotate::find(&selection, function)?;
    stdout::print(|out| annotate::write(&selection, &functions, catalog, out))?;
    Ok(())
}

/// Says which samples were lost, and whatever else the run has noted.
fn tell_quality(profile: &Profile) {
    for (&metric, &lost) in &profile.quality.lost_by_metric {
        if lost > 0 {
            let name = &profile.metrics[metric].name;
            tell(format_args!(
                "{lost} samples of {name} were lost, and are not in its total; \
                 -e {name}:PERIOD takes fewer"
            ));
        }
    }

    for note in &profile.quality.notes {
        tell(note);
    }
}

/// Says which probes have figures that are not exact. Most formats have no place for that.
fn tell_probes(profile: &Profile) {
    for probe in profile.probes.all.iter() {
        for reason in probes::inexactness(probe) {
            tell(format_args!("{}: {reason}", probe.about.name));
        }
    }
}

fn tell_lock_orders(profile: &Profile) {
    for cycle in profile.lock_check.iter().flat_map(|check| &check.cycles) {
        let locks = locks::describe_cycle(profile, cycle);
        tell(format_args!("{locks}; --export text has their stacks"));
    }
}

/// Says how the heap was tracked, if it was, and which misuses were found.
fn tell_heap(profile: &Profile, arguments: &Arguments, default: DefaultOutput) {
    let Some(heap) = &profile.heap else {
        return;
    };
    if let Some(warning) = heap.warning() {
        tell(warning);
    }

    // The text report has said the rest itself.
    if writes_default_report(arguments, default) {
        return;
    }

    for misuse in &heap.misuses {
        let title = misuse.title();
        tell(format_args!("{title}; --export text has its stacks"));
    }

    let all_cells: Vec<_> = profile.cells.ids().collect();
    let remark = match profile.heap_sum(HeapMetric::AllocObjects, &all_cells) {
        0 => "; no allocation was seen",
        _ => "",
    };
    tell(format_args!("heap: {}{remark}", heap.method()));
}

/// Says why the output is empty, if the run has samples and the options have left none.
fn tell_if_empty(selection: &Selection) {
    let profile = selection.profile;
    if profile.cells.is_empty() {
        return;
    }

    if selection.cells.is_empty() {
        tell("no sample passes the filters");
    } else if profile.seconds() == 0.0 {
        tell("the run has no time between --from and --to");
    }
}
