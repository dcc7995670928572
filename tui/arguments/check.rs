//! The rules between options that clap cannot express. An `Err` is the message for the user, who
//! sees that of the first rule that is broken.

use super::{Arguments, Export};
use rstack_tools::capture::Choice;
use rstack_tools::cli;
use rstack_tools::export::{self, Format, Selection};
use rstack_tools::model::metric::{HeapMetric, WAKE_BLAME};
use rstack_tools::model::probe::ProbeMetric;
use std::path::Path;

const MAX_EVENTS: usize = 16;

impl Arguments {
    /// Checks the options. It also folds `--output` into the exports, and gives the event of
    /// `--metric` its usual name.
    pub(super) fn check(&mut self) -> Result<(), String> {
        cli::check_capture(self.capture, self.no_stop)?;
        self.fold_output_into_exports()?;
        self.check_files()?;

        let can_show_diff = |export: &Export| export.format.can_show_diff();
        if self.diff.is_some() && !self.export.iter().all(can_show_diff) {
            return Err("--diff can be shown as text, flamegraph or json only".into());
        }
        if self.from.zip(self.to).is_some_and(|(from, to)| from >= to) {
            return Err("--from must be earlier than --to".into());
        }

        self.check_source()?;
        self.check_events()?;
        self.check_heap()?;
        self.probes.check()?;
        self.check_always_on()?;
        self.check_many()?;
        self.check_metric()
    }

    fn fold_output_into_exports(&mut self) -> Result<(), String> {
        let Some(path) = self.output.take() else {
            return Ok(());
        };

        match &mut self.export[..] {
            [] => self.export.push(Export {
                format: Format::Text,
                path: Some(path),
            }),
            [only] if only.path.is_none() => only.path = Some(path),
            _ => {
                return Err("--output needs a single --export without a path; \
                            use --export FORMAT=PATH for several"
                    .into());
            }
        }
        Ok(())
    }

    fn check_files(&self) -> Result<(), String> {
        if any_pair(&self.export, have_same_destination) {
            return Err("two exports would be written to the same file".into());
        }
        if self.overwrites_a_recording() {
            return Err(
                "a recording would be overwritten; give each file a path of its own".into(),
            );
        }
        if self.save.as_deref().is_some_and(export::file::is_stdout) {
            return Err("--save needs a file".into());
        }
        Ok(())
    }

    fn overwrites_a_recording(&self) -> bool {
        let is_a_recording = |path: &Path| {
            let mut recordings = [&self.save, &self.open, &self.diff].into_iter().flatten();
            recordings.any(|recording| is_same_file(path, recording))
        };
        for export in &self.export {
            if export.path.as_deref().is_some_and(is_a_recording) {
                return true;
            }
        }

        match (&self.save, &self.diff) {
            (Some(save), Some(base)) => is_same_file(save, base),
            _ => false,
        }
    }

    /// Without a process or `--open`, the options have to make sense for the latest recording.
    fn check_source(&self) -> Result<(), String> {
        if self.is_live() || self.open.is_some() {
            return Ok(());
        }

        let needs_process = self.always_on.named().is_some()
            || self.duration.is_some()
            || self.save.is_some()
            || !self.probes.requests().is_empty();
        if needs_process || !self.has_job_without_source() {
            return Err("give a process (rtop --attach PID), a command after --, \
                        or a recording (--open FILE)"
                .into());
        }
        Ok(())
    }

    fn check_always_on(&self) -> Result<(), String> {
        if let Some(option) = self.always_on.named()
            && (self.injects() || !self.probes.requests().is_empty())
        {
            return Err(format!(
                "{option} keeps only the latest time, which does not suit the heap, --lock-check or \
                 probes; attach a second rtop for those"
            ));
        }
        self.always_on.check()
    }

    fn check_many(&self) -> Result<(), String> {
        if !self.is_of_many() {
            return Ok(());
        }

        if self.capture == Choice::Ptrace {
            return Err("many processes are sampled only by perf events, not by ptrace".into());
        }
        if !matches!(
            self.plain_metric_name().as_deref(),
            None | Some("cpu" | "wall")
        ) {
            return Err(Selection::ONLY_CPU.into());
        }
        if !self.always_on.trigger.iter().all(|it| it.suits_many()) {
            return Err("a run of many processes has only the trigger cpu, and SIGUSR1".into());
        }
        Ok(())
    }

    fn check_events(&self) -> Result<(), String> {
        if self.event.len() > MAX_EVENTS
            || any_pair(&self.event, |one, other| one.name == other.name)
        {
            return Err(format!("give each event once, and at most {MAX_EVENTS}"));
        }
        Ok(())
    }

    fn check_heap(&self) -> Result<(), String> {
        if self.needs_every_block() && self.heap_interval.is_some_and(|interval| interval != 1) {
            let option = if self.heap_check {
                "--heap-check"
            } else {
                "--perturb"
            };
            return Err(format!(
                "{option} tracks every allocation, so --heap-interval can only be 1"
            ));
        }

        // What a recording has of the heap is known only once it is open.
        if !self.is_live() {
            return Ok(());
        }

        if !self.suppressions.is_empty() && !self.leaks {
            return Err("--suppressions needs --leaks".into());
        }
        if self.no_stop && self.tracks_heap() {
            return Err("tracking the heap stops a thread, which --no-stop forbids".into());
        }
        if self.no_stop && self.lock_check {
            return Err("--lock-check stops a thread, which --no-stop forbids".into());
        }
        if self.exports(Format::Massif) && !self.tracks_heap() {
            return Err("--export massif needs --heap".into());
        }
        Ok(())
    }

    /// Checks that a live run will have the metric. Those of a recording are known only once it is
    /// open.
    fn check_metric(&mut self) -> Result<(), String> {
        if self.is_live()
            && let Some(metric) = self.metric_of_heap()
        {
            return self.check_heap_metric(metric);
        }

        let name = self.plain_metric_name();
        let mut of_probes = ProbeMetric::ALL.into_iter();
        if self.is_live()
            && let Some(metric) = of_probes.find(|it| Some(it.name()) == name.as_deref())
        {
            return self.probes.check_metric(metric);
        }

        // An event may be given by another of its names, but its metric has only the usual one.
        let event = self.metric_as_event();
        if let Some(event) = &event {
            self.metric = Some(event.name.clone());
        }
        if !self.is_live() || self.asks_for_wake_blame() {
            return Ok(());
        }

        match event {
            Some(event) if self.names_event(&event.name) || self.preset_has(&event.name) => Ok(()),
            Some(event) => Err(format!("--metric {0} needs -e {0}", event.name)),
            // An empty profile has the metrics that every run has.
            None => match Selection::new(&self.empty_profile(), &self.choices()) {
                Ok(_) => Ok(()),
                Err(error) => Err(error.to_string()),
            },
        }
    }

    fn plain_metric_name(&self) -> Option<String> {
        Some(self.metric.as_deref()?.replace('_', "-").to_lowercase())
    }

    /// Whether a run has this metric is known only once it is known what the kernel allows.
    pub fn asks_for_wake_blame(&self) -> bool {
        self.plain_metric_name().as_deref() == Some(WAKE_BLAME)
    }

    fn metric_of_heap(&self) -> Option<HeapMetric> {
        let name = self.plain_metric_name()?;
        HeapMetric::named(&name)
    }

    fn check_heap_metric(&self, metric: HeapMetric) -> Result<(), String> {
        match metric {
            HeapMetric::LeakedSpace if !self.leaks => {
                Err("--metric leaked-space needs --leaks".into())
            }
            _ if !self.tracks_heap() => Err(format!("--metric {} needs --heap", metric.name())),
            _ => Ok(()),
        }
    }

    /// Whether `--preset` may sample on the event of this name, if only in place of another.
    fn preset_has(&self, event: &str) -> bool {
        let Some(preset) = self.preset else {
            return false;
        };

        let (wanted, _) = preset.contents();
        let mut names = wanted.iter().flat_map(|names| names.split(' '));
        names.any(|name| name == event)
    }
}

/// Whether any two of the items pass the test.
pub(super) fn any_pair<T>(items: &[T], test: impl Fn(&T, &T) -> bool) -> bool {
    let mut numbered = items.iter().enumerate();
    numbered.any(|(index, item)| items[..index].iter().any(|earlier| test(item, earlier)))
}

/// Standard output can take any number of exports, and each format has its own default path.
fn have_same_destination(one: &Export, other: &Export) -> bool {
    match (&one.path, &other.path) {
        (Some(path), Some(other_path)) => path == other_path && path != Path::new("-"),
        (None, None) => one.format == other.format,
        _ => false,
    }
}

/// A path that does not exist yet cannot be resolved, and is compared only as it is written.
fn is_same_file(one: &Path, other: &Path) -> bool {
    if one == other {
        return true;
    }

    match (one.canonicalize(), other.canonicalize()) {
        (Ok(one), Ok(other)) => one == other,
        _ => false,
    }
}
