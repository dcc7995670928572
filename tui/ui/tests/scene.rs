//! A made-up run of `fixtures/demo.c`, the same every time.

use rstack_tools::inspect::wait::{Kind, Object};
use rstack_tools::model::heap::Amounts;
use rstack_tools::model::metric::LOCK_BLAME;
use rstack_tools::model::record::{CallRecord, LocationRecord, Record, Run, State, Stuck};
use rstack_tools::model::{CounterId, LocationId, ModuleIndex, ObjectId, StackId, ThreadId};
use rstack_tools::profile::Profile;
use rstack_tools::symbol::ModuleRecord;
use std::collections::HashMap;

const TICK: u64 = 100_000;
const LIBC: [&str; 4] = [
    "start_thread",
    "pthread_mutex_lock",
    "clock_nanosleep",
    "fsync",
];

#[derive(Clone, Copy)]
pub struct Scene<'a> {
    /// Of each ten ticks, those in which the auditor holds the lock.
    pub held: u64,
    pub has_heap: bool,
    pub has_deadlock: bool,
    /// The names of the busy thread and of its hottest function.
    pub busy: [&'a str; 2],
}

pub const BANK: Scene = Scene {
    held: 7,
    has_heap: false,
    has_deadlock: false,
    busy: ["interest", "compound_interest"],
};

struct Builder {
    profile: Profile,
    stacks: HashMap<(Option<StackId>, String, u32), StackId>,
}

impl Builder {
    fn add(&mut self, record: Record) {
        self.profile.apply(record).unwrap();
    }

    /// The calls of a thread, from the outermost, each with its line.
    fn stack(&mut self, calls: &[(&str, u32)]) -> StackId {
        let mut caller = None;
        for &(function, line) in [(LIBC[0], 0)].iter().chain(calls) {
            let (key, id) = (
                (caller, function.to_owned(), line),
                self.stacks.len() as u32,
            );
            if !self.stacks.contains_key(&key) {
                let file = (!LIBC.contains(&function)).then(|| "fixtures/demo.c".to_owned());
                let (module, line) = (
                    Some(ModuleIndex(file.is_none().into())),
                    file.as_ref().map(|_| line),
                );
                let call = CallRecord {
                    function: Some(function.into()),
                    declared_file: file.clone(),
                    file,
                    line,
                    declared_line: None,
                };
                let address = 0x1000 + 16 * u64::from(key.2);
                self.add(Record::Location(LocationRecord {
                    module,
                    address,
                    calls: vec![call],
                    ..Default::default()
                }));
                self.add(Record::Stack {
                    caller,
                    location: LocationId(id),
                });
            }
            caller = Some(*self.stacks.entry(key).or_insert(StackId(id)));
        }
        caller.unwrap()
    }
}

impl Scene<'_> {
    /// Twenty seconds of it.
    pub fn profile(self) -> Profile {
        let mut run = Builder {
            profile: Profile::default().with_recent(),
            stacks: HashMap::new(),
        };
        run.add(Record::Run(Run {
            pid: 4311,
            command: "bank".into(),
            rate_hz: 10.0,
            ..Run::default()
        }));
        for path in ["/srv/bank", "/lib/libc.so.6"] {
            run.add(Record::Module(ModuleRecord {
                path: path.into(),
                build_id: None,
                debug_file: None,
            }));
        }
        for (tid, name) in (4312..).zip(["teller", "teller", "auditor", self.busy[0], "janitor"]) {
            run.add(Record::Thread {
                pid: 4311,
                tid,
                name: name.into(),
            });
        }
        run.add(Record::Object(Object {
            kind: Kind::Mutex,
            address: Some(0x4040),
            name: Some("accounts_lock".into()),
        }));
        [Kind::Sleep, Kind::Disk]
            .into_iter()
            .for_each(|kind| run.add(Record::Object(Object::of_kind(kind))));
        for name in ["task-clock", "context-switches"] {
            run.add(Record::Counter {
                name: name.into(),
                universal: true,
            });
        }
        run.add(Record::Counter {
            name: "cycles".into(),
            universal: false,
        });
        run.add(Record::Missing {
            counter: CounterId(2),
            why: "this machine has no hardware counters".into(),
        });
        if self.has_heap {
            run.add(Record::Heap {
                interval: 1,
                from_start: false,
                checked: false,
            });
        }
        let [on_lock, asleep, on_disk] = [0, 1, 2].map(ObjectId).map(State::waiting_for);
        let queueing = run.stack(&[("teller", 22), ("transfer", 11), ("pthread_mutex_lock", 0)]);
        let transferring = run.stack(&[("teller", 22), ("transfer", 12)]);
        let writing = run.stack(&[
            ("auditor", 23),
            ("audit", 18),
            ("write_ledger", 8),
            ("fsync", 0),
        ]);
        let resting = run.stack(&[("auditor", 23), ("clock_nanosleep", 0)]);
        let computing = [(self.busy[1], 6), ("round_cents", 7)]
            .map(|call| run.stack(&[("interest", 24), call]));
        let idling = run.stack(&[("janitor", 25), ("clock_nanosleep", 0)]);
        for tick in 0..200 {
            let is_held = (tick / 4 + 7) % 10 < self.held;
            let teller = if is_held {
                (queueing, on_lock)
            } else {
                (transferring, State::RUNNING)
            };
            let auditor = if is_held {
                (writing, on_disk)
            } else {
                (resting, asleep)
            };
            let busy = (
                computing[usize::from(tick % 4 == 0)],
                if (80..100).contains(&tick) {
                    State::QUEUED
                } else {
                    State::RUNNING
                },
            );
            run.add(Record::Tick {
                elapsed: TICK,
                taken: 5,
                due: 5,
                lost: 0,
            });
            for (thread, (stack, state)) in
                (0..)
                    .map(ThreadId)
                    .zip([teller, teller, auditor, busy, (idling, asleep)])
            {
                run.add(Record::Enter {
                    thread,
                    ago: TICK,
                    stack,
                    state,
                });
                run.add(Record::Count {
                    counter: CounterId(0),
                    thread: Some(thread),
                    amount: if state == State::RUNNING {
                        1000 * TICK
                    } else {
                        0
                    },
                    is_scaled: false,
                });
                run.add(Record::Count {
                    counter: CounterId(1),
                    thread: Some(thread),
                    amount: u64::from(thread.0 < 3),
                    is_scaled: false,
                });
            }
            if is_held {
                run.add(Record::Sample {
                    metric: LOCK_BLAME,
                    thread: ThreadId(2),
                    stack: writing,
                    state: on_lock,
                    value: 2 * TICK,
                });
            }
            run.add(Record::Stopped {
                thread: ThreadId(3),
                length: 40,
            });
            run.add(Record::Resident(
                (8 << 20) + if self.has_heap { tick << 17 } else { 0 },
            ));
            if self.has_heap {
                let leak = Amounts {
                    allocated: [1 << 17, 128],
                    live: [1 << 17, 128],
                    mapped: 0,
                };
                let churn = Amounts {
                    allocated: [1 << 20, 512],
                    ..Amounts::default()
                };
                run.add(Record::Blocks {
                    at: (tick + 1) * TICK,
                    changes: vec![
                        ((ThreadId(0), transferring).into(), leak),
                        ((ThreadId(3), computing[0]).into(), churn),
                    ],
                });
            }
        }
        if self.has_deadlock {
            let stuck = |(thread, holder): (u32, &str)| Stuck {
                thread: ThreadId(thread),
                stack: queueing,
                description: format!(
                    "waiting for mutex accounts_lock (0x4040), held by LWP {holder} \"teller\""
                ),
            };
            run.add(Record::Deadlock(
                [(0, "4313"), (1, "4312")].map(stuck).into(),
            ));
        }
        run.profile.snapshot()
    }
}
