//! A made-up run of `fixtures/demo.c`, the same every time.
//!
//! Two tellers wait for a lock that an auditor holds while it writes to the disk. A fourth thread
//! computes, and a janitor sleeps.

use rstack_tools::inspect::wait::{Kind, Object};
use rstack_tools::model::heap::Amounts;
use rstack_tools::model::metric::LOCK_BLAME;
use rstack_tools::model::record::{
    CallRecord, Descriptors, LocationRecord, Record, Run, State, Stuck,
};
use rstack_tools::model::{CounterId, LocationId, ModuleIndex, ObjectId, StackId, ThreadId};
use rstack_tools::profile::Profile;
use rstack_tools::symbol::ModuleRecord;
use std::collections::HashMap;

const PID: i32 = 4311;
/// The run has twenty seconds at 10 Hz. A tick's length is in microseconds.
const TICKS: u64 = 200;
const TICK: u64 = 100_000;
const LIBC_FUNCTIONS: [&str; 4] = [
    "start_thread",
    "pthread_mutex_lock",
    "clock_nanosleep",
    "fsync",
];

// A profile numbers things in the order of their records.
const PROGRAM: ModuleIndex = ModuleIndex(0);
const LIBC: ModuleIndex = ModuleIndex(1);
const FIRST_TELLER: ThreadId = ThreadId(0);
const SECOND_TELLER: ThreadId = ThreadId(1);
const AUDITOR: ThreadId = ThreadId(2);
const BUSY_THREAD: ThreadId = ThreadId(3);
const JANITOR: ThreadId = ThreadId(4);
const LOCK: ObjectId = ObjectId(0);
const SLEEP: ObjectId = ObjectId(1);
const DISK: ObjectId = ObjectId(2);
const TASK_CLOCK: CounterId = CounterId(0);
const CONTEXT_SWITCHES: CounterId = CounterId(1);
const CYCLES: CounterId = CounterId(2);

/// What can differ from one run to another.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    /// For how many tenths of the time the auditor holds the lock.
    pub held: u64,
    pub has_heap: bool,
    pub has_deadlock: bool,
    /// The thread that computes waits for the disk once, for 200 ms.
    pub has_stall: bool,
    /// The names of the thread that computes, and of its hottest function.
    pub busy_thread: &'a str,
    pub busy_function: &'a str,
}

pub const BANK: Scene = Scene {
    held: 7,
    has_heap: false,
    has_deadlock: false,
    has_stall: false,
    busy_thread: "interest",
    busy_function: "compound_interest",
};

impl Scene<'_> {
    pub fn profile(self) -> Profile {
        let mut run = Builder {
            profile: Profile::default().with_recent(),
            stacks: HashMap::new(),
        };
        run.declare_process(self.busy_thread);
        run.declare_objects();
        run.declare_counters();
        run.add(Record::Descriptors(Descriptors {
            count: 12,
            ..Descriptors::default()
        }));
        if self.has_heap {
            run.add(Record::Heap {
                strays: Default::default(),
                interval: 1,
                from_start: false,
                checked: false,
            });
        }
        let stacks = Stacks::declare(&mut run, self.busy_function);

        for tick in 0..TICKS {
            let is_held = (tick / 4 + 7) % 10 < self.held;
            run.add_tick(is_held, &stacks);
            run.add_busy_thread(tick, self.has_stall, &stacks);

            let leaked = if self.has_heap { tick << 17 } else { 0 };
            run.add(Record::Resident((8 << 20) + leaked));
            if self.has_heap {
                run.add_allocations(tick, &stacks);
            }
        }

        if self.has_deadlock {
            run.add_deadlock(stacks.queueing);
        }
        run.profile.snapshot()
    }
}

/// All the stacks that the threads are seen in.
struct Stacks {
    queueing: StackId,
    transferring: StackId,
    writing: StackId,
    resting: StackId,
    computing: StackId,
    rounding: StackId,
    idling: StackId,
}

impl Stacks {
    fn declare(run: &mut Builder, busy_function: &str) -> Stacks {
        Stacks {
            queueing: run.stack(&[("teller", 22), ("transfer", 11), ("pthread_mutex_lock", 0)]),
            transferring: run.stack(&[("teller", 22), ("transfer", 12)]),
            writing: run.stack(&[
                ("auditor", 23),
                ("audit", 18),
                ("write_ledger", 8),
                ("fsync", 0),
            ]),
            resting: run.stack(&[("auditor", 23), ("clock_nanosleep", 0)]),
            computing: run.stack(&[("interest", 24), (busy_function, 6)]),
            rounding: run.stack(&[("interest", 24), ("round_cents", 7)]),
            idling: run.stack(&[("janitor", 25), ("clock_nanosleep", 0)]),
        }
    }
}

/// What tells one stack from another: its innermost call, and the stack that made it.
#[derive(PartialEq, Eq, Hash)]
struct Call {
    caller: Option<StackId>,
    function: String,
    line: u32,
}

struct Builder {
    profile: Profile,
    stacks: HashMap<Call, StackId>,
}

impl Builder {
    fn add(&mut self, record: Record) {
        self.profile.apply(record).unwrap();
    }

    fn declare_process(&mut self, busy_thread: &str) {
        self.add(Record::Run(Run {
            is_of_many: false,
            pid: PID,
            command: "bank".into(),
            rate_hz: 10.0,
            ..Run::default()
        }));
        for path in ["/srv/bank", "/lib/libc.so.6"] {
            self.add(Record::Module(ModuleRecord {
                path: path.into(),
                ..ModuleRecord::default()
            }));
        }
        for (tid, name) in (PID + 1..).zip(["teller", "teller", "auditor", busy_thread, "janitor"])
        {
            self.add(Record::Thread {
                pid: PID,
                tid,
                name: name.into(),
            });
        }
    }

    fn declare_objects(&mut self) {
        self.add(Record::Object(Object {
            lock: None,
            kind: Kind::Mutex,
            address: Some(0x4040),
            name: Some("accounts_lock".into()),
        }));
        self.add(Record::Object(Object::of_kind(Kind::Sleep)));
        self.add(Record::Object(Object::of_kind(Kind::Disk)));
    }

    fn declare_counters(&mut self) {
        for name in ["task-clock", "context-switches"] {
            self.add(Record::Counter {
                name: name.into(),
                universal: true,
            });
        }
        self.add(Record::Counter {
            name: "cycles".into(),
            universal: false,
        });
        self.add(Record::Missing {
            counter: CYCLES,
            why: "this machine has no hardware counters".into(),
        });
    }

    /// Declares a stack from the calls below `start_thread`, outermost first, each with its line.
    fn stack(&mut self, calls: &[(&str, u32)]) -> StackId {
        let mut stack = self.call(None, "start_thread", 0);
        for &(function, line) in calls {
            stack = self.call(Some(stack), function, line);
        }
        stack
    }

    fn call(&mut self, caller: Option<StackId>, function: &str, line: u32) -> StackId {
        let call = Call {
            caller,
            function: function.into(),
            line,
        };
        if let Some(&known) = self.stacks.get(&call) {
            return known;
        }

        // Each stack gets a location of its own, so the two have the same number.
        let number = self.stacks.len() as u32;
        self.add(Record::Location(location(function, line)));
        self.add(Record::Stack {
            caller,
            location: LocationId(number),
        });
        self.stacks.insert(call, StackId(number));
        StackId(number)
    }

    /// Samples the threads but the busy one. `is_held` says whether the auditor has the lock.
    fn add_tick(&mut self, is_held: bool, stacks: &Stacks) {
        self.add(Record::Tick {
            elapsed: TICK,
            taken: 5,
            due: 5,
            lost: 0,
        });

        if is_held {
            self.add_sample(FIRST_TELLER, stacks.queueing, State::waiting_for(LOCK));
            self.add_sample(SECOND_TELLER, stacks.queueing, State::waiting_for(LOCK));
            self.add_sample(AUDITOR, stacks.writing, State::waiting_for(DISK));
        } else {
            self.add_sample(FIRST_TELLER, stacks.transferring, State::RUNNING);
            self.add_sample(SECOND_TELLER, stacks.transferring, State::RUNNING);
            self.add_sample(AUDITOR, stacks.resting, State::waiting_for(SLEEP));
        }
        self.add_sample(JANITOR, stacks.idling, State::waiting_for(SLEEP));

        if is_held {
            // The auditor is to blame for the wait of both tellers.
            self.add(Record::Sample {
                metric: LOCK_BLAME,
                thread: AUDITOR,
                stack: stacks.writing,
                state: State::waiting_for(LOCK),
                value: 2 * TICK,
            });
        }
        self.add(Record::Stopped {
            thread: BUSY_THREAD,
            length: 40,
        });
    }

    fn add_busy_thread(&mut self, tick: u64, has_stall: bool, stacks: &Stacks) {
        let stack = match tick % 4 {
            0 => stacks.rounding,
            _ => stacks.computing,
        };
        let state = match tick {
            80..100 => State::QUEUED,
            150 if has_stall => State::waiting_for(DISK),
            151 if has_stall => return,
            _ => State::RUNNING,
        };
        self.add_sample(BUSY_THREAD, stack, state);
    }

    /// Records where a thread has spent the last tick, and its counters.
    fn add_sample(&mut self, thread: ThreadId, stack: StackId, state: State) {
        self.add(Record::Enter {
            thread,
            ago: TICK,
            stack,
            state,
        });

        let cpu_nanos = u64::from(state == State::RUNNING) * 1000 * TICK;
        let switches = u64::from([FIRST_TELLER, SECOND_TELLER, AUDITOR].contains(&thread));
        for (counter, amount) in [(TASK_CLOCK, cpu_nanos), (CONTEXT_SWITCHES, switches)] {
            self.add(Record::Count {
                counter,
                thread: Some(thread),
                amount,
                is_scaled: false,
            });
        }
    }

    /// A teller leaks, and the busy thread frees all that it allocates.
    fn add_allocations(&mut self, tick: u64, stacks: &Stacks) {
        let leak = Amounts {
            allocated: [1 << 17, 128],
            live: [1 << 17, 128],
            mapped: 0,
        };
        let churn = Amounts {
            allocated: [1 << 20, 512],
            ..Amounts::default()
        };
        self.add(Record::Blocks {
            at: (tick + 1) * TICK,
            changes: vec![
                ((FIRST_TELLER, stacks.transferring).into(), leak),
                ((BUSY_THREAD, stacks.computing).into(), churn),
            ],
        });
    }

    /// The two tellers wait for each other.
    fn add_deadlock(&mut self, stack: StackId) {
        let stuck = |thread: ThreadId, holder: i32| Stuck {
            thread,
            stack,
            description: format!(
                "waiting for mutex accounts_lock (0x4040), held by LWP {holder} \"teller\""
            ),
        };
        let cycle = [stuck(FIRST_TELLER, 4313), stuck(SECOND_TELLER, 4312)];
        self.add(Record::Deadlock(cycle.into()));
    }
}

/// Only the program has debug information; libc has none.
fn location(function: &str, line: u32) -> LocationRecord {
    let is_own = !LIBC_FUNCTIONS.contains(&function);
    let file = is_own.then(|| "fixtures/demo.c".to_owned());
    let call = CallRecord {
        script: None,
        function: Some(function.into()),
        declared_file: file.clone(),
        file,
        line: is_own.then_some(line),
        declared_line: None,
    };
    LocationRecord {
        module: Some(if is_own { PROGRAM } else { LIBC }),
        address: 0x1000 + 16 * u64::from(line),
        calls: vec![call],
        ..Default::default()
    }
}
