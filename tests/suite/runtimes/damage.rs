//! A runtime's memory is untrusted. More and more of it is overwritten, and each dump must still end.

use super::*;
use crate::harness::runtimes::{TOKIOS, go, python, tokio};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

const ROUNDS: u32 = 9;
/// The first round overwrites one word in so many, and each further one twice as many.
const FIRST_RARITY: u32 = 4096;
const MAX_MAPPING: u64 = 16 << 20;

/// Overwrites some of the words that are not 0 in the target's writable memory.
fn scramble(pid: i32, rarity: u32, random: &mut fastrand::Rng) {
    let memory = File::options()
        .read(true)
        .write(true)
        .open(format!("/proc/{pid}/mem"))
        .unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();

    for line in maps.lines().filter(|line| line.contains(" rw-p ")) {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
        let mut bytes = vec![0; (end - start).min(MAX_MAPPING) as usize];
        memory.read_exact_at(&mut bytes, start).unwrap();

        let words = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&word| u64::from_le_bytes(word));
        for (address, word) in (start..).step_by(8).zip(words).filter(|it| it.1 != 0) {
            if random.u32(..rarity) == 0 {
                let near = address - 8 * random.u64(..16);
                let values = [
                    0,
                    u64::MAX,
                    near,
                    word.wrapping_add(8),
                    word ^ 1 << random.u32(..64),
                    random.u64(..),
                ];
                let value = random.choice(values).unwrap();
                memory.write_all_at(&value.to_le_bytes(), address).unwrap();
            }
        }
    }
}

fn assert_dumps_end(target: Running) {
    let target = target.settled(0);
    signal(target.pid(), libc::SIGSTOP);
    until("it has stopped", || {
        threads_of(target.pid())
            .iter()
            .all(|&tid| status_of(tid, "State").starts_with('T'))
    });

    let seed = std::env::var("RSTACK_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    for round in 0..ROUNDS {
        scramble(target.pid(), FIRST_RARITY >> round, &mut random);
        let process = dump(format!("--tasks --args --locals {target}"));
        assert!(!list(&process["threads"]).is_empty());
    }
}

#[test]
fn in_python() {
    assert_dumps_end(python("waits.py", ""));
    assert_dumps_end(python("tasks.py", ""));
}

#[test]
fn in_go() {
    assert_dumps_end(go("", "many 300"));
    assert_dumps_end(go("", "waits"));
}

#[test]
fn in_tokio() {
    assert_dumps_end(tokio(TOKIOS[0], "current"));
}
