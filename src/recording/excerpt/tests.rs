//! What a ring gives back, against the whole run with a window on the same time.

use crate::model::metric::WALL;
use crate::model::record::{LocationRecord, Record, Run, State};
use crate::model::wait::{Kind, Object};
use crate::model::{LocationId, Micros, ObjectId, StackId, ThreadId};
use crate::profile::Profile;
use crate::recording::{Ring, Tables, read};
use std::collections::BTreeMap;

const TICK: Micros = 10_000;
const THREADS: u32 = 3;
/// Only so many of the newest stacks are used, so that the older ones fall out of use.
const STACKS_IN_USE: u32 = 8;

fn opening() -> Vec<Record> {
    let mut records = vec![Record::Run(Run {
        pid: 1,
        rate_hz: 100.0,
        ..Run::default()
    })];
    for number in 0..THREADS {
        let (tid, name) = (number as i32 + 1, format!("thread {number}"));
        records.push(Record::Thread { pid: 1, tid, name });
        records.push(Record::Object(Object {
            address: Some(number.into()),
            ..Object::of_kind(Kind::Mutex)
        }));
    }
    records
}

/// The first thread begins a sleep that never ends. The others sleep and run by turns.
fn random_run(seed: u64, ticks: u32) -> Vec<Record> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut records = opening();
    let mut is_asleep = [false; THREADS as usize];

    for tick in 0..ticks {
        records.push(Record::Location(LocationRecord::remark(format!("f{tick}"))));
        records.push(Record::Stack {
            caller: tick.checked_sub(1).filter(|_| tick % 4 > 0).map(StackId),
            location: LocationId(tick),
        });
        records.push(Record::Tick {
            elapsed: TICK,
            taken: THREADS,
            due: THREADS,
            lost: 0,
        });

        let thread = ThreadId(if tick == 0 { 0 } else { random.u32(1..THREADS) });
        let stack = StackId(random.u32(tick.saturating_sub(STACKS_IN_USE)..=tick));
        let ago = random.u64(..TICK);
        let is_asleep = &mut is_asleep[thread.0 as usize];
        let was_asleep = std::mem::replace(is_asleep, !*is_asleep && (tick == 0 || random.bool()));
        records.push(match (was_asleep, *is_asleep) {
            (true, _) => Record::Leave { thread, ago },
            (false, true) => Record::Enter {
                thread,
                ago,
                stack,
                state: State::waiting_for(ObjectId(random.u32(..THREADS))),
            },
            (false, false) => Record::Spent {
                thread,
                ago,
                length: random.u64(..TICK * u64::from(tick.min(20))),
                stack,
                state: State::RUNNING,
            },
        });
    }
    records
}

/// Returns the clock after the run.
fn fill(ring: &mut Ring, records: &[Record], mut now: Micros) -> (Micros, Run) {
    let mut tables = Tables::default();
    for record in records {
        tables.add(record);
        match record {
            Record::Run(_) => ring.begin_segment(now, &tables),
            Record::Tick { elapsed, .. } => now += elapsed,
            _ => {}
        }
        ring.add(record, now, &tables);
    }
    (now, tables.run)
}

/// The time of each thread in each stack and state, all by their names.
fn times(profile: &Profile) -> BTreeMap<String, Micros> {
    let mut times = BTreeMap::new();
    for (id, cell) in profile.cells.entries() {
        let lines = profile.code.lines_of(cell.stack);
        let names = Vec::from_iter(lines.map(|line| &profile.code.functions[line.function].name));
        let thread = &profile.threads[cell.thread].name;
        let key = format!("{thread} {names:?} {}", profile.waits.describe(cell.state));

        let time = profile.value(WALL, id);
        assert!(
            time == 0 || times.insert(key, time).is_none(),
            "{names:?} has two ids"
        );
    }
    times
}

#[test]
fn the_kept_time_is_that_of_the_whole_run_and_older_stacks_are_gone() {
    for seed in 0..40 {
        let length = fastrand::Rng::with_seed(seed).u64(10..100) * TICK;
        let records = random_run(seed, 600);
        let mut ring = Ring::new(length);
        let (now, run) = fill(&mut ring, &records, 0);

        let file = ring.past(now - length, &run).encode(&[]);
        let kept = read(&file[..], Profile::default(), None).unwrap();
        let mut whole = Profile::within(now - length..now);
        records.into_iter().for_each(|it| whole.apply(it).unwrap());
        whole.settle();

        assert_eq!(kept.duration(), length, "seed {seed}");
        assert_eq!(times(&kept), times(&whole), "seed {seed}");
        assert!(kept.code.stacks.len() < 150 && kept.quality.is_complete);

        // The sleep that began before the kept time is one episode, over all the segments.
        let sleeper = kept.threads.iter().find(|it| it.tid == 1).unwrap();
        assert!(
            sleeper.current.is_some() && sleeper.since == 0,
            "seed {seed}"
        );
    }
}

#[test]
fn two_runs_share_their_ids_and_only_a_sleep_that_both_have_fills_the_time_between() {
    let mut records = random_run(1, 50);
    for record in &mut records {
        if let Record::Enter {
            thread: ThreadId(0),
            ago,
            ..
        } = record
        {
            *ago = TICK;
        }
    }
    let mut ring = Ring::new(1000 * TICK);
    let (end, _) = fill(&mut ring, &records, 0);
    let (_, run) = fill(&mut ring, &records, end + 7 * TICK);

    let mut both = Profile::default();
    ring.past(0, &run).fill(&mut both);
    let mut one = Profile::default();
    records.into_iter().for_each(|it| one.apply(it).unwrap());
    one.settle();

    let mut expected = times(&one);
    for (key, time) in &mut expected {
        *time = 2 * *time
            + if key.starts_with("thread 0") {
                7 * TICK
            } else {
                0
            };
    }
    assert_eq!(times(&both), expected);
    assert_eq!((both.duration(), both.threads.len()), (107 * TICK, 3));
    assert_eq!(both.threads[ThreadId(0)].since, 0);
}
