//! Attaching, sampling and signalling the tools at random moments, against self-checking targets
//! and a loaded server.

use crate::harness::*;
use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGTSTP};
use std::time::{Duration, Instant};

const ROUNDS: usize = 1000;
const TIME_LIMIT: Duration = Duration::from_secs(900);

pub fn run() {
    let (mut random, directory, began) = (seeded(), scratch(), Instant::now());
    let names = [
        "harm/blocking_calls.c",
        "harm/wait_loops.c",
        "harm/signals.c",
    ];
    let mut checkers = names.map(|name| start(fixture(name), ""));
    settle(checkers[0].pid(), 1);
    let (redis, port) = servers::redis(directory.path());
    let mut load = servers::redis_load(port, 1_000_000);
    for round in 1..=ROUNDS {
        assert!(began.elapsed() < TIME_LIMIT, "the soak is out of time");
        if !load.is_alive() {
            assert_no_client_error(std::mem::replace(
                &mut load,
                servers::redis_load(port, 1_000_000),
            ));
        }
        let target = checkers.get(round % 4).unwrap_or(&redis);
        let capture = random.choice(CAPTURES).unwrap();
        let tool = match random.u8(..4) {
            0 => start_tool(
                RSTACK,
                &format!(
                    "{target} --capture {capture} --repeat=100000 --interval=1ms {}",
                    if random.bool() { "--consistent" } else { "" }
                ),
            ),
            _ => start_rtop(&format!(
                "{target} --capture {capture} -d 60 -r {}",
                random.choice([99, 1000]).unwrap()
            )),
        };
        std::thread::sleep(Duration::from_micros(random.u64(..150_000)));
        let number = random
            .choice([SIGINT, SIGTERM, SIGHUP, SIGTSTP, SIGKILL])
            .unwrap();
        signal(tool.pid(), number);
        if number == SIGTSTP {
            until("the tool is suspended", || {
                status_of(tool.pid(), "State").starts_with('T')
            });
            assert!(
                target.is_free(),
                "round {round}: a thread is held by a suspended tool"
            );
            [SIGCONT, SIGTERM]
                .into_iter()
                .for_each(|number| signal(tool.pid(), number));
        }
        let output = tool.finish();
        assert!(
            output.code == Some(0)
                || output
                    .signal
                    .is_some_and(|signal| signal == number || signal == SIGTERM),
            "round {round}: {output:?}"
        );
        assert!(
            target.is_free(),
            "round {round}: a thread is still held after signal {number}"
        );
        if round % 100 == 0 {
            println!("{round} rounds, {:.0} s", began.elapsed().as_secs_f64());
        }
    }
    assert_no_client_error(load);
    for (name, checker) in names.iter().zip(&mut checkers) {
        let [harm, checks] = checker.ask();
        println!("{name}: {harm} failed of {checks} checks");
        assert_eq!(harm, 0.0);
    }
    println!("redis-server: no client error");
}

pub fn seeded() -> fastrand::Rng {
    let seed =
        std::env::var("SOAK_SEED").map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap());
    println!("SOAK_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

pub fn assert_no_client_error(load: Running) {
    let output = load.finish().ok();
    assert!(
        !(output.stdout + &output.stderr)
            .to_lowercase()
            .contains("error")
    );
}
