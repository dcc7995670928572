//! What tracking the heap costs beside heaptrack, and attaching to busy programs many times over.

use crate::harness::*;
use crate::median;
use crate::soak::{assert_no_client_error, seeded};
use std::path::Path;

const PAIRS: f64 = 2e6;
const RUNS: usize = 5;
/// The tools take turns so many times, so that a drift of the machine's speed falls on all alike.
const TURNS: usize = 9;
const ROUNDS: usize = 300;

fn under_rtop(target: &mut Running, flags: &str) -> f64 {
    let tool = heap::track(target, &format!("--export json=- {flags}"));
    let (time, profile) = (crate::median_answer(target, RUNS), heap::end(tool).json());
    let seen = number(&profile["totals"]["alloc_objects"]) / (PAIRS * RUNS as f64);
    assert!(
        if flags.is_empty() {
            (seen - 1.0).abs() < 0.2
        } else {
            seen == 1.0
        },
        "rtop counted {seen} of the calls"
    );
    time
}

fn under_heaptrack(program: &Path) -> f64 {
    let directory = scratch();
    let mut peer = spawn(
        command("heaptrack")
            .arg(program)
            .arg(PAIRS.to_string())
            .current_dir(directory.path()),
    );
    while peer.line() != "ready\n" {}
    let (time, output) = (crate::median_answer(&mut peer, RUNS), peer.finish());
    let counted = (output.stdout + &output.stderr).lines().find_map(|line| {
        line.trim()
            .strip_prefix("allocations:")?
            .trim()
            .parse::<f64>()
            .ok()
    });
    assert!(
        counted.is_some_and(|counted| counted >= PAIRS * RUNS as f64),
        "heaptrack did less work"
    );
    time
}

pub fn cost() {
    let program = fixture("heap/loop.c");
    let mut target = start(&program, &PAIRS.to_string());
    let mut turn = || {
        let ours = [
            crate::median_answer(&mut target, RUNS),
            under_rtop(&mut target, ""),
        ];
        [
            ours[0],
            ours[1],
            under_rtop(&mut target, "--heap-interval 1"),
            under_heaptrack(&program),
        ]
    };
    let turns: Vec<[f64; 4]> = (0..TURNS).map(|_| turn()).collect();
    let ratio = |ours: usize, theirs: usize| {
        let mut all: Vec<f64> = turns.iter().map(|turn| turn[ours] / turn[theirs]).collect();
        all.sort_by(f64::total_cmp);
        format!(
            "{:.2}x ({:.2} to {:.2})",
            all[TURNS / 2],
            all[0],
            all[TURNS - 1]
        )
    };
    println!("A pair of malloc and free, 12 calls deep");
    for (index, name) in [
        "untracked",
        "rtop --heap",
        "rtop --heap-interval 1",
        "heaptrack",
    ]
    .iter()
    .enumerate()
    {
        println!(
            "  {name:<24} {:>7.1} ns",
            median(turns.iter().map(|turn| turn[index]).collect())
        );
    }
    println!(
        "  sampling takes {} of untracked, exact tracking {} of heaptrack",
        ratio(1, 0),
        ratio(2, 3)
    );
}

pub fn built_in_cost() {
    println!("The same loop with the allocator in the program, where its code is patched");
    for (name, flags) in [
        ("jemalloc", heap::STATIC_JEMALLOC),
        ("tcmalloc", "-l:libtcmalloc_minimal.a -lstdc++ -lm"),
        ("static glibc", "-static"),
    ] {
        let mut target = start(fixture_with("heap/loop.c", flags), &PAIRS.to_string());
        let fastest = |target: &mut Running| {
            (0..4 * RUNS)
                .map(|_| target.ask()[0])
                .fold(f64::MAX, f64::min)
        };

        // The difference is a nanosecond, and any neighbour on the machine adds more than that.
        let [mut bare, mut sampled] = [f64::MAX; 2];
        for _ in 0..TURNS {
            bare = bare.min(fastest(&mut target));
            let tool = heap::track(&target, "--export json=-");
            sampled = sampled.min(fastest(&mut target));
            assert!(number(&heap::end(tool).json()["totals"]["alloc_objects"]) > PAIRS);
        }
        let ratio = sampled / bare;
        println!(
            "  {name:<14} {bare:>5.1} ns untracked, {sampled:>5.1} ns with --heap: {ratio:.2}x"
        );
    }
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
        assert!(
            (5.0..=10.0).contains(&found),
            "{found} of the 10 lost blocks were found"
        );
        println!(
            "  {blocks:>8} live blocks of {size:>8} bytes: {:>6.0} ms",
            longest / 1e3
        );
    }
}

pub fn soak() {
    let (mut random, directory) = (seeded(), scratch());
    let (redis, port) = servers::redis(directory.path());
    let mut load = servers::redis_load(port, 1_000_000);
    let mut fixtures = [
        ("through slots", heap::restless("")),
        ("patched", heap::restless_with(heap::STATIC_JEMALLOC, "")),
    ];
    for round in 1..=ROUNDS {
        if !load.is_alive() {
            assert_no_client_error(std::mem::replace(
                &mut load,
                servers::redis_load(port, 1_000_000),
            ));
        }
        heap::come_and_go(&redis, round, &mut random);
        for (way, target) in &mut fixtures {
            heap::come_and_go(target, round, &mut random);
            if round % 50 == 0 {
                let [harm, allocations] = target.ask();
                println!(
                    "{round} rounds, {way}: {harm} of {allocations} checked blocks were harmed"
                );
                assert_eq!(harm, 0.0);
            }
        }
    }
    let (_, patched) = &fixtures[1];
    heap::come_and_go(patched, 1, &mut random);
    assert_eq!(heap::changed_code(patched.pid()), 0);
    assert_no_client_error(load);
    println!("redis-server: no client error");
}

/// Our own memory, where each block has a stack of its own.
pub fn memory_for_sites() {
    let mut target = start(fixture("heap/many_sites.c"), "");
    let saved = answers::Saved::new();
    let tool = heap::track(&target, &format!("--heap-interval 1 {}", saved.flag()));
    target.nudge();
    assert_eq!(target.line(), "ready\n");
    std::thread::sleep(std::time::Duration::from_secs(5));
    let while_tracking = crate::sampling::peak_megabytes(tool.pid());

    signal(tool.pid(), libc::SIGINT);
    let mut with_report = while_tracking;
    while let Some(kib) = status_of(tool.pid(), "VmHWM").strip_suffix(" kB") {
        with_report = kib.parse::<f64>().unwrap() * 1024.0 / 1e6;
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    tool.finish().ok();

    assert!(number(&saved.summary()["totals"]["inuse_objects"]) >= 91_000.0);
    println!(
        "91,000 blocks with distinct stacks of 40 frames: {while_tracking:.0} MB while tracking, \
         {with_report:.0} MB with the report"
    );
}
