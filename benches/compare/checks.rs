//! What `--heap-check` and `--lock-check` cost beside builds with ASan and TSan, and attaching with
//! them many times over.

use crate::harness::*;
use crate::median;
use crate::soak::{assert_no_client_error, seeded};
use serde_json::Value;

const CALLS: f64 = 1e6;
const RUNS: usize = 3;
/// The tools take turns so many times, so that a drift of the machine's speed falls on all alike.
const TURNS: usize = 7;
const ROUNDS: usize = 300;

struct Loop {
    title: &'static str,
    source: &'static str,
    argument: &'static str,
    flags: String,
    sanitizer: &'static str,
    /// How many rounds of the loop a summary has seen.
    seen: fn(&Value) -> f64,
}

pub fn cost() {
    let locks = |title, argument| Loop {
        title,
        source: "checks/lock_loop.c",
        argument,
        flags: heap::lock_check(),
        sanitizer: "thread",
        seen: |profile| number(&profile["locks"][0]["acquisitions"]),
    };
    compare(locks("A mutex that is taken and released", " 1"));
    compare(locks("Three nested mutexes", " 3"));
    compare(Loop {
        title: "A pair of malloc and free, 12 calls deep",
        source: "heap/loop.c",
        argument: "",
        flags: format!("{} --heap-check", heap::flag()),
        sanitizer: "address",
        seen: |profile| number(&profile["totals"]["alloc_objects"]),
    });
}

fn compare(case: Loop) {
    let arguments = format!("{CALLS}{}", case.argument);
    let mut target = start(fixture(case.source), &arguments);
    let mut peer = spawn(sanitized(case.source, case.sanitizer).args(arguments.split(' '))).ready();

    let turn = |_| {
        let bare = crate::median_answer(&mut target, RUNS);
        let tool = heap::hook(&target, &format!("{} --export json=-", case.flags));
        let ours = crate::median_answer(&mut target, RUNS);
        assert_eq!((case.seen)(&heap::end(tool).json()), CALLS * RUNS as f64);

        let theirs = crate::median_answer(&mut peer, RUNS);
        [bare, ours, theirs, ours / theirs]
    };
    let turns = Vec::from_iter((0..TURNS).map(turn));
    let [bare, ours, theirs, ratio] =
        [0, 1, 2, 3].map(|it| median(turns.iter().map(|turn| turn[it]).collect()));

    println!("{}", case.title);
    println!(
        "  {bare:.0} ns bare, {ours:.0} ns with rtop, {theirs:.0} ns with -fsanitize={}: {ratio:.2}x",
        case.sanitizer
    );
}

pub fn soak() {
    let (mut random, directory) = (seeded(), scratch());
    let (redis, port) = servers::redis(directory.path());
    let (memcached, memcached_port) = servers::memcached();
    let mut load = servers::redis_load(port, 1_000_000);
    let mut fixtures = [
        ("locks", start(fixture("checks/bank.cpp"), "")),
        ("libraries", heap::restless("")),
    ];

    for round in 1..=ROUNDS {
        if !load.is_alive() {
            assert_no_client_error(std::mem::replace(
                &mut load,
                servers::redis_load(port, 1_000_000),
            ));
        }
        heap::check_and_go(&redis, round, &mut random);

        let mut client = random.fork();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..30).for_each(|_| servers::use_memcached(memcached_port, 0, &mut client))
            });
            heap::check_and_go(&memcached, round, &mut random);
        });

        for (name, target) in &mut fixtures {
            heap::check_and_go(target, round, &mut random);
            if round % 50 == 0 {
                let [failed, checks] = target.ask();
                println!("{round} rounds, {name}: {failed} of {checks} checks failed");
                assert_eq!(failed, 0.0);
            }
        }
    }
    assert_no_client_error(load);
    println!("redis-server and memcached: no client error");
}
