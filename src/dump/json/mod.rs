//! A dump as JSON. Fields are only ever added.

mod frames;
mod tasks;

use super::data::{Dump, Evaluation, Finding, ProcessDump, Thread};
use super::stack::Register;
use super::text::{Grouping, Look};
use super::usage::Usage;
use crate::inspect::deadlock::Deadlock;
use crate::inspect::wait::{Holder, Wait};
use crate::model::record::Capture;
use crate::symbol::ModuleRecord;
use crate::sys::Tid;
use crate::target::FatalSignal;
use crate::text;
use frames::FramesJson;
use serde::Serialize;
use serde_json::{Value, json};
use std::io::{self, BufWriter, Write};

const VERSION: u32 = 1;

/// Writes the dump as one line.
pub fn write(out: &mut dyn Write, dump: &Dump, look: &Look) -> io::Result<()> {
    let process_json = |dumped| ProcessJson::new(dumped, dump, look);
    let is_across = look.grouping == Grouping::AcrossProcesses;
    let json = DumpJson {
        version: VERSION,
        groups: is_across.then(|| tids_of(dump.groups())),
        processes: dump.processes.iter().map(process_json).collect(),
    };

    // The pieces are a few bytes each, which is too little for a call through `dyn Write`.
    let mut out = BufWriter::new(out);
    text::write_json(&mut out, &json)?;
    writeln!(out)?;
    out.flush()
}

/// A field that only some dumps have, and that is `null` in those if its value is unknown.
#[derive(Serialize, Default)]
#[serde(untagged)]
enum Optional<T> {
    #[default]
    Absent,
    Present(Option<T>),
}

impl<T> Optional<T> {
    fn present_if(is_present: bool, value: Option<T>) -> Optional<T> {
        if is_present {
            Optional::Present(value)
        } else {
            Optional::Absent
        }
    }

    fn is_absent(&self) -> bool {
        matches!(self, Optional::Absent)
    }
}

#[derive(Serialize)]
struct DumpJson<'a> {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<Vec<Vec<Tid>>>,
    processes: Vec<ProcessJson<'a>>,
}

#[derive(Serialize)]
struct ProcessJson<'a> {
    pid: Tid,
    command: &'a str,
    title: Option<&'a str>,
    findings: Vec<FindingJson<'a>>,
    consistent: Option<bool>,
    capture: Option<Capture>,
    cut_calls: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    core: Option<String>,
    #[serde(skip_serializing_if = "Optional::is_absent")]
    signal: Optional<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    values: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<&'a crate::memory::Report>,
    modules: &'a [ModuleRecord],
    deadlocks: Vec<&'a Deadlock>,
    likely_deadlocks: Vec<&'a Deadlock>,
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<Vec<Vec<Tid>>>,
    threads: Vec<ThreadJson<'a>>,
    #[serde(flatten)]
    tasks: tasks::TasksJson<'a>,
}

impl<'a> ProcessJson<'a> {
    fn new(dumped: &'a ProcessDump, dump: &'a Dump, look: &Look) -> ProcessJson<'a> {
        let core = dumped.process.saved_in();
        let signal = dumped.process.fatal_signal().map(signal_json);
        let has_own_thread = |cycle: &&Deadlock| {
            let mut threads = dumped.threads.iter();
            threads.any(|thread| cycle.contains(&thread.tid))
        };
        let thread_json = |thread| ThreadJson::new(thread, dump, look);
        let finding_json = |finding| FindingJson::new(finding, dumped, dump, look);

        ProcessJson {
            pid: dumped.process.pid(),
            command: &dumped.command,
            title: dumped.title.as_deref(),
            findings: dumped.findings.iter().map(finding_json).collect(),
            memory: dumped.memory.as_ref(),
            consistent: dumped.is_consistent,
            capture: dumped.capture,
            cut_calls: dumped.cuts.len(),
            core: core.map(text::from_path),
            signal: Optional::present_if(core.is_some() || signal.is_some(), signal),
            values: dumped.evaluations.iter().map(evaluation_json).collect(),
            modules: &dumped.modules,
            deadlocks: dump.deadlocks.iter().filter(has_own_thread).collect(),
            likely_deadlocks: dump
                .likely_deadlocks
                .iter()
                .filter(has_own_thread)
                .collect(),
            groups: (look.grouping != Grouping::None).then(|| tids_of(dumped.groups())),
            threads: dumped.shown().map(thread_json).collect(),
            tasks: tasks::TasksJson::new(&dumped.tasks, dump, look),
        }
    }
}

#[derive(Serialize)]
struct FindingJson<'a> {
    kind: &'static str,
    text: &'a str,
    tid: Option<Tid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    task: Option<u64>,
    frames: FramesJson<'a>,
}

impl<'a> FindingJson<'a> {
    fn new(
        finding: &'a Finding,
        dumped: &'a ProcessDump,
        dump: &'a Dump,
        look: &Look,
    ) -> FindingJson<'a> {
        let thread = finding.tid.and_then(|tid| dump.thread(tid));
        let task = finding.task.map(|index| &dumped.tasks.all[index]);
        let of_task = task.map(|task| &dumped.tasks.place_of(task).stack);
        let stack = of_task.or(thread.map(|thread| &thread.stack));
        FindingJson {
            kind: finding.kind.code(),
            text: &finding.text,
            tid: finding.tid,
            task: task.map(|task| task.task.id),
            frames: FramesJson::native(stack, dump, look),
        }
    }
}

#[derive(Serialize)]
struct ThreadJson<'a> {
    tid: Tid,
    name: Option<&'a str>,
    os_name: Option<&'a str>,
    state: char,
    stopped_us: u128,
    end: &'static str,
    stuck: Option<bool>,
    wait: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    registers: Option<Value>,
    #[serde(skip_serializing_if = "Optional::is_absent")]
    stack: Optional<Value>,
    frames: FramesJson<'a>,
}

impl<'a> ThreadJson<'a> {
    fn new(thread: &'a Thread, dump: &'a Dump, look: &Look) -> ThreadJson<'a> {
        let has_usage = dump.has_usage;
        let details = &thread.stack.details;

        ThreadJson {
            tid: thread.tid,
            name: thread.name.as_deref(),
            os_name: thread.os_name.as_deref(),
            state: thread.state,
            stopped_us: thread.stopped.as_nanos().div_ceil(1000),
            end: thread.stack.end.code(),
            stuck: thread.is_stuck,
            wait: thread.wait.as_ref().map(|wait| wait_json(wait, dump)),
            registers: details.registers.as_deref().map(registers_json),
            stack: Optional::present_if(has_usage, details.usage.as_ref().map(usage_json)),
            frames: FramesJson::all(&thread.stack, dump, look),
        }
    }
}

fn tids_of(groups: Vec<Vec<&Thread>>) -> Vec<Vec<Tid>> {
    let tids = |group: Vec<&Thread>| group.iter().map(|thread| thread.tid).collect();
    groups.into_iter().map(tids).collect()
}

fn wait_json(wait: &Wait, dump: &Dump) -> Value {
    json!({
        "kind": wait.object.kind,
        "address": wait.object.address.map(hex),
        "name": wait.object.name,
        "owner": wait.owner(),
        "owner_exited": matches!(wait.holder, Holder::Gone(_)),
        "likely_owner": wait.likely_owners().next(),
        "likely_owners": wait.likely_owners().collect::<Vec<_>>(),
        "evidence": dump.evidence(wait),
        "access": wait.access,
        "fd": wait.fd,
        "description": wait.describe(|_| None),
    })
}

fn signal_json(signal: FatalSignal) -> Value {
    json!({
        "number": signal.number,
        "name": signal.name,
        "tid": signal.tid,
        "address": signal.address.map(hex),
        "sender": signal.sender,
    })
}

fn evaluation_json(
    Evaluation {
        expression,
        tid,
        value,
    }: &Evaluation,
) -> Value {
    json!({
        "expression": expression,
        "tid": tid,
        "value": value.as_ref().ok(),
        "error": value.as_ref().err().map(ToString::to_string),
    })
}

/// An object with a field for each register.
fn registers_json(registers: &[Register]) -> Value {
    let field = |register: &Register| (register.name, register.value.map(hex));
    registers.iter().map(field).collect()
}

fn usage_json(usage: &Usage) -> Value {
    json!({
        "used_bytes": usage.used,
        "size_bytes": usage.size,
        "near_overflow": usage.is_near_overflow(),
        "overflowed": usage.has_overflowed,
    })
}

fn hex(number: u64) -> String {
    format!("{number:#x}")
}
