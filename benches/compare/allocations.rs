//! What tracking the heap costs beside heaptrack, and attaching to busy programs many times over.

use crate::harness::*;
use crate::median;
use crate::soak::{assert_no_client_error, seeded};

const PAIRS: f64 = 2e6;
const RUNS: usize = 7;
const ROUNDS: usize = 300;

fn nanoseconds(target: &mut Running) -> f64 {
    median((0..RUNS).map(|_| target.ask()[0]).collect())
}

pub fn cost() {
    let (directory, program) = (scratch(), fixture("heap/loop.c"));
    let mut target = start(&program, &PAIRS.to_string());
    let untracked = nanoseconds(&mut target);
    println!("A pair of malloc and free, 12 calls deep\n  {:<24} {untracked:>7.1} ns", "untracked");
    let mut tracked = |title: &str, flags: &str| {
        let tool = heap::track(&target, &format!("--export json=- {flags}"));
        let (time, profile) = (nanoseconds(&mut target), heap::end(tool).json());
        let seen = number(&profile["totals"]["alloc_objects"]) / (PAIRS * RUNS as f64);
        println!(
            "  {title:<24} {time:>7.1} ns   {:.2}x untracked   {:.1}% of the calls counted",
            time / untracked,
            100.0 * seen
        );
        assert!(if flags.is_empty() { (seen - 1.0).abs() < 0.15 } else { seen == 1.0 }, "rtop did less work");
        time
    };
    let (_, exact) = (tracked("rtop --heap", ""), tracked("rtop --heap-interval 1", "--heap-interval 1"));
    let mut peer = spawn(command("heaptrack").arg(&program).arg(PAIRS.to_string()).current_dir(directory.path()));
    while peer.line() != "ready\n" {}
    let theirs = nanoseconds(&mut peer);
    let output = peer.finish();
    let counted = (output.stdout + &output.stderr)
        .lines()
        .find_map(|line| line.trim().strip_prefix("allocations:")?.trim().parse::<f64>().ok());
    assert!(counted.is_some_and(|counted| counted >= PAIRS * RUNS as f64), "heaptrack did less work");
    println!("  {:<24} {theirs:>7.1} ns   exact tracking takes {:.2}x of that", "heaptrack", exact / theirs);
}

pub fn pause() {
    println!("The pause of --leaks, as the target's own clock sees it");
    for (blocks, size) in [(1 << 10, 1 << 20), (1 << 20, 1 << 10), (4 << 20, 64)] {
        let mut target = start(fixture("heap/holder.c"), &format!("{blocks} {size}"));
        let tool = heap::track(&target, "--leaks --export json=-");
        target.ask();
        let (profile, [longest, _]) = (heap::end(tool).json(), target.ask());
        // The scan is conservative, and the loser's dead stack may still point to some.
        let found = number(&profile["totals"]["leaked_space"]) / f64::from(size);
        assert!((5.0..=10.0).contains(&found), "{found} of the 10 lost blocks were found");
        println!("  {blocks:>8} live blocks of {size:>8} bytes: {:>6.0} ms", longest / 1e3);
    }
}

pub fn soak() {
    let (mut random, directory) = (seeded(), scratch());
    let (redis, port) = servers::redis(directory.path());
    let (mut load, mut restless) = (servers::redis_load(port, 1_000_000), heap::restless(""));
    for round in 1..=ROUNDS {
        if !load.is_alive() {
            assert_no_client_error(std::mem::replace(&mut load, servers::redis_load(port, 1_000_000)));
        }
        [&redis, &restless].into_iter().for_each(|target| heap::come_and_go(target, round, &mut random));
        if round % 50 == 0 {
            let [harm, allocations] = restless.ask();
            println!("{round} rounds on each; the fixture has checked {allocations} blocks, and {harm} were harmed");
            assert_eq!(harm, 0.0);
        }
    }
    assert_no_client_error(load);
    println!("redis-server: no client error");
}
