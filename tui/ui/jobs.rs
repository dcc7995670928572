//! Work that a key asks for and that takes too long for the thread that draws. Each job has a
//! thread of its own.

use super::data::summary::{Summary, select_base};
use rstack_tools::export::{self, Choices, Format, Selection};
use rstack_tools::memory::{self, Progress};
use rstack_tools::module::Catalog;
use rstack_tools::profile::Profile;
use rstack_tools::symbol::Symbolizer;
use rstack_tools::sys::{Tid, signal};
use rstack_tools::target::Process;
use rstack_tools::trace::Arming;
use rstack_tools::{Result, dump, text};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

/// What a job has to show when it is done.
pub enum Outcome {
    /// One line, which may be the message of an error.
    Message(String),
    /// A text to show over the view.
    Text { title: String, lines: Vec<String> },
}

/// Starts jobs, and collects their outcomes.
pub struct Jobs {
    sender: Sender<Outcome>,
    outcomes: Receiver<Outcome>,
}

impl Jobs {
    pub fn new() -> Jobs {
        let (sender, outcomes) = mpsc::channel();
        Jobs { sender, outcomes }
    }

    /// This fails only if no thread can be started.
    pub fn start(&self, job: impl FnOnce() -> Result<Outcome> + Send + 'static) -> io::Result<()> {
        let sender = self.sender.clone();
        let work = move || {
            let outcome = job().unwrap_or_else(|error| Outcome::Message(error.to_string()));
            if sender.send(outcome).is_err() {
                log::debug!("a job has ended after the UI, so its outcome is not shown");
            }
        };

        std::thread::Builder::new().name("job".into()).spawn(work)?;
        Ok(())
    }

    /// Lets a job show how far it has come.
    pub fn progress(&self) -> Progress {
        let sender = self.sender.clone();
        Progress::new(move |line| _ = sender.send(Outcome::Message(line)))
    }

    /// The outcomes that have come since the last call.
    pub fn finished(&self) -> impl Iterator<Item = Outcome> {
        self.outcomes.try_iter()
    }
}

/// Writes to a file what a summary shows.
pub fn export(
    summary: &Summary,
    base: Option<&Profile>,
    choices: &Choices,
    format: Format,
    path: &Path,
) -> Result<Outcome> {
    let selection = Selection {
        profile: &summary.profile,
        unfolded: &summary.profile,
        choices,
        cells: summary.cells.clone(),
        metric: summary.metric,
    };
    let base = base.and_then(|base| select_base(base, choices));
    let is_folded = choices.folding.applies(false);

    export::file::write(path, |out| {
        format.write(&selection, base.as_ref(), is_folded, out)
    })?;
    Ok(Outcome::Message(format!("Wrote {}", text::from_path(path))))
}

/// Reads a thread's stack as it is now, with the values of arguments. This stops the thread.
pub fn stack_with_arguments(pid: Tid, tid: Tid, catalog: &Arc<Catalog>) -> Result<Outcome> {
    // If Ctrl-Z suspended us meanwhile, the thread would stay stopped for as long as we do.
    let _not_suspended = signal::defer_suspension();

    let process = Arc::new(Process::open(pid)?);
    let lines = dump::frames_with_arguments(&process, tid, catalog)?;
    Ok(Outcome::Text {
        title: format!("LWP {tid}, a moment ago"),
        lines,
    })
}

pub fn await_probe(arming: Arming, name: &str) -> Result<Outcome> {
    arming.wait()?;
    Ok(Outcome::Message(format!(
        "Tracing {name}: c shows its calls, and x stops it"
    )))
}

/// As `rstack --memory`. It stops nothing.
pub fn explain_memory(pid: Tid, catalog: &Arc<Catalog>, progress: &Progress) -> Result<Outcome> {
    let process = Arc::new(Process::open(pid)?);
    let (mut symbols, options) = (Symbolizer::for_values(), memory::Options::default());
    let report = memory::explain(&process, catalog, &mut symbols, options, progress)?;

    let mut lines = Vec::new();
    for (kind, finding) in &report.findings {
        lines.push(format!("{} {}", kind.label(), text::printable(finding)));
    }
    for section in memory::text::sections(&report) {
        lines.extend((!lines.is_empty()).then(String::new));
        lines.push(section.heading);
        lines.extend(section.lines);
    }
    Ok(Outcome::Text {
        title: format!("The memory of process {pid}, a moment ago"),
        lines,
    })
}
