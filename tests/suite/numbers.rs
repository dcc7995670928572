//! Shares and units, against what programs measure of themselves.

use crate::harness::*;

#[test]
fn work_and_sleep_read_as_the_program_measured_them() {
    let (mut target, directory) = (start(fixture("numbers/split.c"), "150 50"), scratch());
    let recording = directory.path().join("run").display().to_string();
    let before = target.ask();
    let wall = folded(format!("{target} -d 6 --save {recording}"));
    let after = target.ask();
    let (worked, rested) = (after[0] - before[0], after[1] - before[1]);
    assert_near(
        "the share of work",
        wall.percent("work", "splitter"),
        100.0 * worked / (worked + rested),
        3.0,
    );
    assert_near(
        "the share of rest",
        wall.percent("rest", "splitter"),
        100.0 * rested / (worked + rested),
        3.0,
    );
    let cpu = folded(format!("--open {recording} --metric cpu"));
    assert!(
        cpu.percent("work", "splitter") > 98.0 && cpu.under("main") == 0.0,
        "{cpu:?}"
    );
    assert_eq!(
        cpu.total() + folded(format!("--open {recording} --metric off_cpu")).total(),
        wall.total()
    );
}

#[test]
fn ninety_to_ten_at_any_rate() {
    for (rate, phases, tolerance) in [
        (10, "4500 500 1", 4.0),
        (100, "900 100 2", 3.0),
        (500_000, "450 50 2", 3.0),
    ] {
        let profile = folded(format!(
            "-r {rate} -- {} {phases}",
            fixture("numbers/split.c").display()
        ));
        assert_near(
            "the share of work",
            profile.percent("work", "splitter"),
            90.0,
            tolerance,
        );
        let expected: f64 = phases
            .split(' ')
            .skip(1)
            .map(|number| number.parse::<f64>().unwrap())
            .product::<f64>()
            * 10_000.0;
        assert_near(
            "the microseconds",
            profile.under("splitter"),
            expected,
            expected / 10.0,
        );
    }
}

/// Sleeping threads are not looked at one by one while the records of switches, or the process's
/// CPU clock, show that none has run.
#[test]
fn a_thread_that_wakes_among_many_sleepers_is_seen() {
    CAPTURES.into_iter().for_each(wake_among_sleepers);
}

fn wake_among_sleepers(capture: &str) {
    let mut target = start(fixture("parked.c"), "200 1 1").settled(1);
    let tool = start_rtop(&format!("{target} --capture {capture} --export folded=-")).sampling();
    tool.await_ticks(20);
    target.nudge();
    assert_eq!(target.line(), "moved\n");
    std::thread::sleep(std::time::Duration::from_millis(500));
    signal(tool.pid(), libc::SIGINT);
    assert!(Folded::parse(&tool.finish().ok().stdout).under("after_input") >= 450_000.0);
}

#[test]
fn a_thread_that_waits_its_turn_is_seen() {
    let target = start(fixture("numbers/turns.c"), "50000");
    let profile = folded(format!("{target} -d 3"));
    assert_near(
        "the share of waiting",
        profile.percent("wait_for_turn", "player"),
        48.0,
        7.0,
    );
    assert_near(
        "the share of work",
        profile.percent("use_turn", "player"),
        48.0,
        7.0,
    );
}

#[test]
fn time_in_the_kernel_goes_to_the_call_that_caused_it() {
    let target = start(fixture("numbers/flusher.c"), "");
    let profile = folded(format!("{target} -d 2"));
    assert!(
        profile.percent("write_line", "writer") > 90.0
            && profile.percent("fflush", "writer") > 30.0,
        "{profile:?}"
    );
}

#[test]
fn work_in_libraries_counts_like_any_other() {
    let program = built_by(
        "cc='gcc -O2 -g -pthread'; source=$F/numbers/layers.c
         $cc -DPART=1 -c $source -o part.o; ar rcs libstatic.a part.o; $cc -DPART=2 -shared -fPIC $source -o libshared.so
         $cc $source -L. -lstatic -lshared -Wl,-z,lazy,-rpath,$PWD -o fixture",
    );
    let target = start(program, "");
    // On a busy machine, the shares of a run of four seconds scatter by two points.
    let profile = folded(format!("{target} -d 12"));
    for (function, share) in [
        ("in_executable", 20.0),
        ("in_static_library", 30.0),
        ("in_shared_library", 50.0),
    ] {
        assert_near(function, profile.percent(function, "worker"), share, 5.0);
    }
}
