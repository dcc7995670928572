//! Pins the JSON of each kind of record. Recordings on users' disks have these very bytes, so a
//! failure here is mended in the types, and not in the expected text.

mod injected;

use super::*;
use crate::model::ModuleIndex;
use crate::model::script::Language;
use crate::model::task::Runtime;
use crate::model::wait::Kind;
use serde::de::DeserializeOwned;
use std::fmt::Debug;

const THREAD: ThreadId = ThreadId(1);
const STACK: StackId = StackId(2);
const SITE: ThreadStack = ThreadStack {
    thread: THREAD,
    stack: STACK,
};

#[track_caller]
fn pin<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T, json: &str) {
    assert_eq!(serde_json::to_string(&value).unwrap(), json);
    assert_eq!(serde_json::from_str::<T>(json).unwrap(), value);
}

#[test]
fn records_of_a_run_of_many_processes() {
    pin(
        Run {
            is_of_many: true,
            ..Run::default()
        },
        r#"{"pid":0,"command":"","command_line":"","rate_hz":0.0,"started_unix_ms":0,"many":true}"#,
    );

    let program = Program {
        name: "a".into(),
        cgroup: Some("/b".into()),
    };
    pin(
        Record::Member {
            thread: THREAD,
            program,
        },
        r#"{"member":[1,{"name":"a","cgroup":"/b"}]}"#,
    );
}

#[test]
fn records_of_the_run() {
    let run = Run {
        pid: 7,
        command: "a".into(),
        command_line: "a b".into(),
        rate_hz: 99.0,
        started_unix_ms: 5,
        is_of_many: false,
    };
    pin(
        Record::Run(run),
        concat!(
            r#"{"run":{"pid":7,"command":"a","command_line":"a b","rate_hz":99.0,"#,
            r#""started_unix_ms":5}}"#
        ),
    );

    pin(
        Record::Tick {
            elapsed: 1,
            taken: 2,
            due: 3,
            lost: 4,
        },
        r#"{"t":[1,2,3,4]}"#,
    );
    pin(Record::Capture(Capture::Perf), r#"{"capture":"perf"}"#);
    pin([Capture::Ptrace, Capture::Mixed], r#"["ptrace","mixed"]"#);
    pin(Record::CutCalls(3), r#"{"cut_calls":3}"#);
    pin(Record::Resident(4096), r#"{"r":4096}"#);
    pin(Record::Note("a".into()), r#"{"note":"a"}"#);
    pin(Record::End, r#""end""#);
}

#[test]
fn records_of_code() {
    let module = ModuleRecord {
        path: "/a".into(),
        build_id: Some("9f".into()),
        ..ModuleRecord::default()
    };
    pin(
        Record::Module(module),
        r#"{"module":{"path":"/a","build_id":"9f","debug_file":null}}"#,
    );

    let call = CallRecord {
        script: None,
        function: Some("f".into()),
        file: Some("a.c".into()),
        line: Some(3),
        declared_file: Some("a.h".into()),
        declared_line: Some(4),
    };
    let location = LocationRecord {
        module: Some(ModuleIndex(1)),
        address: 16,
        start: Some(8),
        calls: vec![call],
        guessed: true,
        cut: None,
    };
    pin(
        Record::Location(location),
        concat!(
            r#"{"location":{"module":1,"address":16,"start":8,"calls":[{"function":"f","#,
            r#""file":"a.c","line":3,"declared_file":"a.h","declared_line":4}],"#,
            r#""guessed":true,"cut":null}}"#
        ),
    );
    pin(
        Record::Stack {
            caller: Some(STACK),
            location: LocationId(3),
        },
        r#"{"n":[2,3]}"#,
    );
}

#[test]
fn records_of_threads() {
    let thread = THREAD;
    let stack = STACK;
    let state = State::waiting_for(ObjectId(3));

    pin(
        Record::Thread {
            pid: 7,
            tid: 8,
            name: "a".into(),
        },
        r#"{"thread":{"pid":7,"tid":8,"name":"a"}}"#,
    );
    pin(
        Record::Rename {
            thread,
            name: "b".into(),
        },
        r#"{"rename":[1,"b"]}"#,
    );
    pin(Record::Exit(thread), r#"{"exit":1}"#);
    pin(Record::Unknown(thread), r#"{"u":1}"#);
    pin(
        Record::Enter {
            thread,
            ago: 10,
            stack,
            state,
        },
        r#"{"e":[1,10,2,5]}"#,
    );
    pin(Record::Leave { thread, ago: 10 }, r#"{"l":[1,10]}"#);
    pin(
        Record::Spent {
            thread,
            ago: 10,
            length: 20,
            stack,
            state,
        },
        r#"{"d":[1,10,20,2,5]}"#,
    );
    pin(
        Record::Stopped { thread, length: 20 },
        r#"{"stopped":[1,20]}"#,
    );
    pin([State::RUNNING, State::QUEUED], "[0,1]");
}

#[test]
fn records_of_waits() {
    let lock = Object {
        lock: None,
        kind: Kind::FileLock,
        address: Some(16),
        name: Some("a".into()),
    };
    pin(
        Record::Object(lock),
        r#"{"object":{"kind":"file-lock","address":16,"name":"a"}}"#,
    );
    pin(Object::of_kind(Kind::Sleep), r#"{"kind":"sleep"}"#);
    pin(
        Record::Waiters {
            object: ObjectId(3),
            count: 4,
        },
        r#"{"w":[3,4]}"#,
    );

    let stuck = Stuck {
        thread: THREAD,
        stack: STACK,
        description: "a".into(),
    };
    pin(
        Record::LikelyDeadlock(vec![stuck.clone()]),
        r#"{"likely_deadlock":[{"thread":1,"stack":2,"description":"a"}]}"#,
    );
    let (object, name) = (ObjectId(1), "a".into());
    pin(Record::Named { object, name }, r#"{"named":[1,"a"]}"#);
    let spinning = Object {
        lock: Some(object),
        ..Object::of_kind(Kind::Spin)
    };
    pin(
        Record::Object(spinning),
        r#"{"object":{"kind":"spin","lock":1}}"#,
    );
    pin(Record::Wakers, r#""wakers""#);
    pin(
        Record::Deadlock(vec![stuck]),
        r#"{"deadlock":[{"thread":1,"stack":2,"description":"a"}]}"#,
    );
}

#[test]
fn records_of_events_and_counters() {
    let metric = MetricId(6);
    pin(
        Record::Metric {
            name: "a".into(),
            unit: Unit::Count,
        },
        r#"{"metric":{"name":"a","unit":"count"}}"#,
    );
    pin(
        [
            Unit::Microseconds,
            Unit::Bytes,
            Unit::Other("joules".into()),
        ],
        r#"["microseconds","bytes","joules"]"#,
    );
    pin(
        Record::Sample {
            metric,
            thread: THREAD,
            stack: STACK,
            state: State::RUNNING,
            value: 9,
        },
        r#"{"s":[6,1,2,0,9]}"#,
    );
    pin(Record::Lost { metric, samples: 9 }, r#"{"lost":[6,9]}"#);

    let counter = CounterId(3);
    pin(
        Record::Counter {
            name: "a".into(),
            universal: true,
        },
        r#"{"counter":{"name":"a","universal":true}}"#,
    );
    pin(
        Record::Missing {
            counter,
            why: "a".into(),
        },
        r#"{"missing":[3,"a"]}"#,
    );
    pin(
        Record::Count {
            counter,
            thread: Some(THREAD),
            amount: 9,
            is_scaled: false,
        },
        r#"{"c":[3,1,9,false]}"#,
    );
}

#[test]
fn records_of_incidents() {
    let stay = Stay {
        thread: THREAD,
        ago: 3,
        length: 4,
        samples: 5,
        call: StackId(0),
        stack: STACK,
    };
    pin(
        Record::Stay(stay),
        r#"{"stay":{"thread":1,"ago":3,"length":4,"samples":5,"call":0,"stack":2}}"#,
    );
    let crash = Crash {
        thread: THREAD,
        signal: 11,
        stack: STACK,
    };
    pin(
        Record::Crash(crash),
        r#"{"crash":{"thread":1,"signal":11,"stack":2}}"#,
    );
    pin(Record::Ended(Ending(Some(256))), r#"{"ended":256}"#);
    pin(Record::Ended(Ending(None)), r#"{"ended":null}"#);
}

#[test]
fn records_of_processes() {
    let descriptors = Descriptors {
        count: 9,
        spare: Some(1),
        kind: Some("pipes".into()),
        example: None,
    };
    pin(
        Record::Descriptors(descriptors),
        r#"{"descriptors":{"count":9,"spare":1,"kind":"pipes","example":null}}"#,
    );
    pin(Record::Opener(STACK), r#"{"opener":2}"#);

    let children = Children {
        count: 1,
        cpu: 2,
        watched: 3,
    };
    pin(
        Record::Children(children),
        r#"{"children":{"count":1,"cpu":2,"watched":3}}"#,
    );
    let title = "a: b".into();
    pin(Record::Title { pid: 7, title }, r#"{"title":[7,"a: b"]}"#);
}

#[test]
fn records_of_runtimes() {
    let call = CallRecord {
        script: Some(Language::Python),
        ..CallRecord::default()
    };
    pin(
        call,
        concat!(
            r#"{"function":null,"file":null,"line":null,"declared_file":null,"#,
            r#""declared_line":null,"script":"python"}"#
        ),
    );

    let group = TaskGroup {
        runtime: Runtime::Go,
        stack: STACK,
        state: State::QUEUED,
        count: 3,
        reason: Some("select".into()),
        creator: Some(StackId(4)),
        is_system: false,
    };
    let tasks = Tasks {
        pid: 7,
        count: 5,
        groups: vec![group],
        shortfalls: vec!["a".into()],
    };
    pin(
        Record::Tasks(tasks),
        concat!(
            r#"{"tasks":{"pid":7,"count":5,"groups":[{"runtime":"go","stack":2,"state":1,"count":3,"#,
            r#""reason":"select","creator":4,"system":false}],"shortfalls":["a"]}}"#
        ),
    );

    let waits = TaskWaits {
        runtime: Runtime::Tokio,
        thread: THREAD,
        stack: STACK,
        state: State::waiting_for(ObjectId(1)),
        length: 6,
        count: 8,
    };
    pin(
        Record::TaskWaits(waits),
        r#"{"task_waits":{"runtime":"tokio","thread":1,"stack":2,"state":3,"length":6,"count":8}}"#,
    );
}

#[test]
fn records_of_probes() {
    use crate::model::probe::*;

    let (probe, thread, stack) = (ProbeId(3), THREAD, STACK);
    let about = About {
        kind: ProbeKind::Function,
        name: "f".into(),
        place: None,
        method: Method::Uprobes,
        cost: 9,
    };
    pin(
        Record::Probe(about),
        r#"{"probe":{"kind":"function","name":"f","place":null,"method":"uprobes","cost_ns":9}}"#,
    );

    let mut tally = Tally {
        count: 6,
        estimated: 5,
        inferred: 4,
        errors: [("EIO".into(), 1)].into(),
        ..Tally::default()
    };
    tally.add_time(64);
    tally.latencies.add(64);
    let label = "read".into();
    pin(
        Record::Hits(Hits {
            probe,
            thread,
            stack,
            label,
            tally,
        }),
        concat!(
            r#"{"hits":{"probe":3,"thread":1,"stack":2,"label":"read","tally":{"count":6,"estimated":5,"#,
            r#""inferred":4,"time_ns":64,"longest_ns":64,"latencies":{"48":1},"errors":{"EIO":1}}}}"#
        ),
    );

    let meanwhile = vec![Doing {
        stack,
        state: State::QUEUED,
        length: 7,
    }];
    pin(
        Record::SlowCall(SlowCall {
            probe,
            thread,
            stack,
            start: 4,
            length: 5,
            meanwhile,
        }),
        concat!(
            r#"{"slow_call":{"probe":3,"thread":1,"stack":2,"start":4,"length_ns":5,"#,
            r#""meanwhile":[{"stack":2,"state":1,"length":7}]}}"#
        ),
    );

    let coverage = Coverage {
        armed: 4,
        paused: 5,
        lost: 6,
        is_partial: true,
    };
    pin(
        Record::Covered { probe, coverage },
        r#"{"covered":[3,{"armed":4,"paused":5,"lost":6,"partial":true}]}"#,
    );
    let text = "a".into();
    pin(Record::Remark { probe, text }, r#"{"remark":[3,"a"]}"#);
    pin(
        Record::Unclosed(vec![Unclosed {
            thread,
            stack,
            count: 4,
            example: None,
        }]),
        r#"{"unclosed":[{"thread":1,"stack":2,"count":4,"example":null}]}"#,
    );
    pin(Record::ProbeEnd(probe), r#"{"probe_end":3}"#);
}
