//! A dump as JSON. Fields are only ever added.

use super::details::Printed;
use super::usage::Usage;
use super::{Dump, Line, ProcessDump, Thread};
use crate::inspect::wait::{Holder, Wait};
use crate::sys::Tid;
use crate::target::FatalSignal;
use crate::value::Variable;
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Serialize, Default)]
struct Frame<'a> {
    address: Option<String>,
    function: Option<&'a str>,
    module: Option<&'a str>,
    offset: Option<String>,
    file: Option<&'a str>,
    line: Option<u32>,
    inlined: bool,
    guessed: bool,
    signal: bool,
    shared_with: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<&'a [Variable]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    locals: Option<&'a [Variable]>,
    /// Absent unless asked for, and then `null` if unknown. So it is with the other nested options.
    #[serde(skip_serializing_if = "Option::is_none")]
    stack_bytes: Option<Option<u64>>,
}

impl<'a> Frame<'a> {
    fn new(
        Line {
            frame,
            call,
            is_inlined,
            shared_with,
            variables,
            stack_bytes,
        }: Line<'a>,
        has_usage: bool,
    ) -> Frame<'a> {
        Frame {
            address: Some(hex(frame.address)),
            function: call.function.as_deref(),
            module: frame
                .placed
                .as_ref()
                .map(|placed| placed.module.name.as_str()),
            offset: frame
                .placed
                .as_ref()
                .map(|placed| hex(placed.svma(frame.address).0)),
            file: call.at.file.as_ref().map(|file| file.path.as_str()),
            line: call.at.line,
            inlined: is_inlined,
            guessed: frame.guessed,
            signal: frame.is_signal,
            shared_with,
            args: variables.map(|variables| &variables.arguments[..]),
            locals: variables.map(|variables| &variables.locals[..]),
            stack_bytes: has_usage.then_some(stack_bytes),
        }
    }
}

#[derive(Serialize)]
struct ThreadJson<'a> {
    tid: Tid,
    name: Option<&'a str>,
    state: char,
    stopped_us: u128,
    end: &'static str,
    stuck: Option<bool>,
    wait: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    registers: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stack: Option<Option<Value>>,
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct ProcessJson<'a> {
    pid: Tid,
    command: &'a str,
    consistent: Option<bool>,
    capture: Option<crate::model::record::Capture>,
    cut_calls: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    core: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    signal: Option<Option<Value>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    values: Vec<Value>,
    modules: &'a [crate::symbol::ModuleReport],
    deadlocks: Vec<&'a Vec<Tid>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<Vec<Vec<Tid>>>,
    threads: Vec<ThreadJson<'a>>,
}

#[derive(Serialize)]
struct DumpJson<'a> {
    version: u32,
    processes: Vec<ProcessJson<'a>>,
}

fn wait(wait: &Wait) -> Value {
    json!({
        "kind": wait.object.kind,
        "address": wait.object.address.map(hex),
        "name": wait.object.name,
        "owner": wait.owner(),
        "owner_exited": matches!(wait.holder, Holder::Gone(_)),
        "access": wait.access,
        "fd": wait.fd,
        "description": wait.describe(|_| None),
    })
}

fn signal(
    FatalSignal {
        number,
        name,
        tid,
        address,
        sender,
        ..
    }: FatalSignal,
) -> Value {
    json!({"number": number, "name": name, "tid": tid, "address": address.map(hex), "sender": sender})
}

fn printed(Printed { expression, value }: &Printed) -> Value {
    json!({"expression": expression, "value": value.as_ref().ok(), "error": value.as_ref().err().map(ToString::to_string)})
}

fn usage(usage: &Usage) -> Value {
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

fn thread(thread: &Thread, has_usage: bool) -> ThreadJson<'_> {
    let no_variables = (!thread.details.variables.is_empty()).then_some(&[][..]);
    let kernel = thread.kernel_functions().map(|function| Frame {
        function: Some(function),
        module: Some("[kernel]"),
        args: no_variables,
        locals: no_variables,
        stack_bytes: has_usage.then_some(None),
        ..Frame::default()
    });
    ThreadJson {
        tid: thread.tid,
        name: thread.name.as_deref(),
        state: thread.state,
        stopped_us: thread.stopped.as_nanos().div_ceil(1000),
        end: thread.end.code(),
        stuck: thread.is_stuck,
        wait: thread.wait.as_ref().map(wait),
        registers: thread.details.registers.as_ref().map(|all| {
            all.iter()
                .map(|&(name, value)| (name, value.map(hex)))
                .collect()
        }),
        stack: has_usage.then(|| thread.details.usage.as_ref().map(usage)),
        frames: kernel
            .chain(thread.lines().map(|line| Frame::new(line, has_usage)))
            .collect(),
    }
}

fn process<'a>(dumped: &'a ProcessDump, dump: &'a Dump, grouped: bool) -> ProcessJson<'a> {
    ProcessJson {
        pid: dumped.process.pid(),
        command: &dumped.command,
        consistent: dumped.is_consistent,
        capture: dumped.capture,
        cut_calls: dumped.cuts.len(),
        core: dumped.process.saved_in().map(crate::text::from_path),
        signal: dumped
            .process
            .saved_in()
            .map(|_| dumped.process.fatal_signal().map(signal)),
        values: dumped.printed.iter().map(printed).collect(),
        modules: &dumped.modules,
        deadlocks: dump
            .deadlocks
            .iter()
            .filter(|cycle| {
                dumped
                    .threads
                    .iter()
                    .any(|thread| cycle.contains(&thread.tid))
            })
            .collect(),
        groups: grouped.then(|| {
            dumped
                .groups()
                .iter()
                .map(|group| group.iter().map(|thread| thread.tid).collect())
                .collect()
        }),
        threads: dumped
            .shown()
            .map(|shown| thread(shown, dump.has_usage))
            .collect(),
    }
}

/// One line.
pub fn render(dump: &Dump, grouped: bool) -> String {
    crate::text::json(&DumpJson {
        version: 1,
        processes: dump
            .processes
            .iter()
            .map(|dumped| process(dumped, dump, grouped))
            .collect(),
    })
}
