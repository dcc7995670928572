//! A dump as JSON. Fields are only ever added.

use super::{Dump, Line, ProcessDump, Thread};
use crate::sys::Tid;
use crate::wait::{Holder, Wait};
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
}

impl<'a> From<Line<'a>> for Frame<'a> {
    fn from(Line { frame, call, is_inlined, shared_with }: Line<'a>) -> Frame<'a> {
        Frame {
            address: Some(format!("{:#x}", frame.address)),
            function: call.function.as_deref(),
            module: frame.placed.map(|placed| placed.module.name.as_str()),
            offset: frame.placed.map(|placed| format!("{:#x}", placed.svma(frame.address).0)),
            file: call.at.file.as_ref().map(|file| file.path.as_str()),
            line: call.at.line,
            inlined: is_inlined,
            guessed: frame.guessed,
            signal: frame.is_signal,
            shared_with,
        }
    }
}

#[derive(Serialize)]
struct ThreadJson<'a> {
    tid: Tid,
    name: &'a str,
    state: char,
    stopped_us: u128,
    end: &'static str,
    stuck: Option<bool>,
    wait: Option<Value>,
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct ProcessJson<'a> {
    pid: Tid,
    command: &'a str,
    consistent: Option<bool>,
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
        "address": wait.object.address.map(|address| format!("{address:#x}")),
        "name": wait.object.name,
        "owner": wait.owner(),
        "owner_exited": matches!(wait.holder, Holder::Gone(_)),
        "access": wait.access,
        "fd": wait.fd,
        "description": wait.describe(|_| None),
    })
}

fn thread(thread: &Thread) -> ThreadJson<'_> {
    let kernel = thread.kernel.iter().map(|function| Frame {
        function: Some(function),
        module: Some("[kernel]"),
        ..Frame::default()
    });
    ThreadJson {
        tid: thread.tid,
        name: &thread.name,
        state: thread.state,
        stopped_us: thread.stopped.as_nanos().div_ceil(1000),
        end: thread.end.code(),
        stuck: thread.is_stuck,
        wait: thread.wait.as_ref().map(wait),
        frames: kernel.chain(thread.lines().map(Frame::from)).collect(),
    }
}

fn process<'a>(dumped: &'a ProcessDump, dump: &'a Dump, grouped: bool) -> ProcessJson<'a> {
    ProcessJson {
        pid: dumped.process.pid(),
        command: &dumped.command,
        consistent: dumped.is_consistent,
        modules: &dumped.modules,
        deadlocks: dump
            .deadlocks
            .iter()
            .filter(|cycle| dumped.threads.iter().any(|thread| cycle.contains(&thread.tid)))
            .collect(),
        groups: grouped
            .then(|| dumped.groups().iter().map(|group| group.iter().map(|thread| thread.tid).collect()).collect()),
        threads: dumped.shown().map(thread).collect(),
    }
}

/// One line.
pub fn render(dump: &Dump, grouped: bool) -> String {
    crate::text::json(&DumpJson {
        version: 1,
        processes: dump.processes.iter().map(|dumped| process(dumped, dump, grouped)).collect(),
    })
}
