//! The thread that names the samples of many processes, and makes the records.

use super::processes::Identity;
use super::sampler::{Batch, Sample};
use crate::inspect::Inspector;
use crate::model::record::{Capture, Program, Record, Run, State};
use crate::model::{Id, MICROSECOND, MILLISECOND, Micros, Nanos, ThreadId};
use crate::module::Catalog;
use crate::session::Finished;
use crate::session::sink::{Flush, Sinks};
use crate::session::stacks::Stacks;
use crate::symbol::Symbolizer;
use crate::sys::{self, Tid};
use crate::target::Process;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

/// How much of the run a killed rtop may lose.
const FLUSH_INTERVAL: Micros = 500 * MILLISECOND / MICROSECOND;

pub struct Setup {
    pub run: Run,
    pub notes: Vec<String>,
    pub start: Nanos,
    /// The CPU time of a sample.
    pub period: Nanos,
    /// An endless run begins anew this often, with empty tables.
    pub renewal: Option<Duration>,
    pub catalog: Arc<Catalog>,
    pub sinks: Sinks,
}

/// The rows of the threads that have been sampled.
#[derive(Default)]
struct Rows {
    by_process: FxHashMap<(Tid, Program), FxHashMap<Tid, ThreadId>>,
    count: usize,
}

impl Rows {
    fn of(&mut self, identity: &Identity, tid: Tid, records: &mut Vec<Record>) -> ThreadId {
        let Identity { pid, program, .. } = identity;
        let rows = self.by_process.entry((*pid, program.clone())).or_default();
        *rows.entry(tid).or_insert_with(|| {
            let thread = ThreadId::from_index(self.count);
            self.count += 1;

            let name = (tid != *pid).then(|| thread_name(*pid, tid)).flatten();
            let name = name.unwrap_or_else(|| program.name.clone());
            let program = program.clone();
            records.push(Record::Thread {
                pid: *pid,
                tid,
                name,
            });
            records.push(Record::Member { thread, program });
            thread
        })
    }
}

fn thread_name(pid: Tid, tid: Tid) -> Option<String> {
    let name = std::fs::read(format!("/proc/{pid}/task/{tid}/comm")).ok()?;
    Some(crate::text::from_bytes(name.strip_suffix(b"\n")?))
}

pub struct Recorder {
    setup: Setup,
    inspector: Inspector,
    stacks: Stacks,
    rows: Rows,
    /// The processes that have generated code, whose names are in a file of theirs. Any other frame
    /// is named without its process, and we stand in for that.
    generating: FxHashMap<Tid, Process>,
    ourselves: Process,
    records: Vec<Record>,
    /// Since the start.
    now: Micros,
    renewed_at: Micros,
    flushed_at: Micros,
}

impl Recorder {
    pub fn new(setup: Setup, ourselves: Process) -> Recorder {
        // Lines would take the debug information of a whole machine.
        let names_only = true;
        Recorder {
            inspector: Inspector::new(Arc::clone(&setup.catalog), Symbolizer::new(names_only)),
            setup,
            stacks: Stacks::default(),
            rows: Rows::default(),
            generating: FxHashMap::default(),
            ourselves,
            records: Vec::new(),
            now: 0,
            renewed_at: 0,
            flushed_at: 0,
        }
    }

    pub fn run(mut self, batches: &Receiver<Option<Batch>>) -> Finished {
        self.begin();
        while let Ok(Some(batch)) = batches.recv() {
            self.add(batch);

            let is_due = self.now >= self.flushed_at + FLUSH_INTERVAL;
            if is_due {
                self.flushed_at = self.now;
            }
            self.deliver(if is_due { Flush::Now } else { Flush::Later });

            let age = Duration::from_micros(self.now - self.renewed_at);
            if self.setup.renewal.is_some_and(|renewal| age >= renewal) {
                self.renew();
            }
        }

        self.records.push(Record::End);
        self.deliver(Flush::Now);
        self.setup.sinks.finish()
    }

    fn deliver(&mut self, flush: Flush) {
        self.setup.sinks.deliver(&mut self.records, flush);
    }

    fn begin(&mut self) {
        let setup = &mut self.setup;
        setup.sinks.begin(setup.start + self.now * MICROSECOND);
        self.records.extend([
            Record::Run(setup.run.clone()),
            Record::CutCalls(0),
            Record::Capture(Capture::Perf),
        ]);
        self.records
            .extend(setup.notes.iter().cloned().map(Record::Note));
        self.deliver(Flush::Now);
    }

    fn renew(&mut self) {
        self.stacks = Stacks::default();
        self.rows = Rows::default();
        self.inspector.symbolizer().forget_modules();
        sys::own::return_free_memory();

        self.renewed_at = self.now;
        self.begin();
    }

    fn since_start(&self, at: Nanos) -> Micros {
        at.saturating_sub(self.setup.start) / MICROSECOND
    }

    fn add(&mut self, batch: Batch) {
        let elapsed = self.since_start(batch.until).saturating_sub(self.now);
        self.now += elapsed;
        self.records.push(Record::Tick {
            elapsed,
            taken: 0,
            due: 0,
            lost: batch.lost,
        });

        for sample in &batch.samples {
            self.add_sample(sample);
        }
        for identity in &batch.ended {
            let row = self.rows.of(identity, identity.pid, &mut self.records);
            self.records.push(Record::Exit(row));
            self.generating.remove(&identity.pid);
            self.inspector.symbolizer().forget_process(identity.pid);
        }
        for note in batch.notes {
            if !self.setup.notes.iter().any(|known| known == note) {
                self.setup.notes.push(note.into());
                self.records.push(Record::Note(note.into()));
            }
        }
    }

    fn add_sample(&mut self, sample: &Sample) {
        let Sample {
            identity, stack, ..
        } = sample;
        let pid = identity.pid;
        let has_generated_code = stack.native().iter().any(|frame| frame.placed.is_none());
        if has_generated_code && !self.generating.contains_key(&pid) {
            self.generating
                .extend(Process::open(pid).map(|it| (pid, it)));
        }
        let process = self.generating.get(&pid).unwrap_or(&self.ourselves);

        // With the program as the outermost frame, a flame graph has a tower for each.
        let records = &mut self.records;
        let program = format!("[{}]", identity.program.name);
        let root = self.stacks.remark(None, program, None, records);
        let stack =
            (self.stacks).id_below(Some(root), stack, process, &mut self.inspector, records);
        let thread = self.rows.of(identity, sample.tid, records);

        let end = self.since_start(sample.at).min(self.now);
        self.records.push(Record::Spent {
            thread,
            ago: self.now - end,
            length: (self.setup.period / MICROSECOND).min(end),
            stack,
            state: State::RUNNING,
        });
    }
}
