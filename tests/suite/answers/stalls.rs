//! One pause in a busy thread's life.

use super::*;

const STALL: &str = "answers/stall.c";

/// Records a pause of this kind, and checks that it is the one stall and has its true length.
fn record_stall(way: &str, flags: &str) -> (Saved, Value) {
    let mut target = start(fixture(STALL), way);
    let saved = Saved::new();
    let tool = start_rtop(&format!("{target} {flags} {}", saved.flag())).sampling();
    let [length, queued] = target.ask();
    signal(tool.pid(), libc::SIGINT);
    tool.finish().ok();

    let profile = saved.summary();
    let [stall] = list(&profile["stalls"]) else {
        panic!("{way} {flags}: {}", saved.first_lines());
    };

    assert_eq!(stall["tid"], target.thread_named("server"));
    assert_eq!(stall["ongoing"], false);
    let measured = number(&stall["duration_us"]);
    assert_near(way, measured, length, length / 10.0 + queued);
    (saved, stall.clone())
}

#[test]
fn a_wait_for_a_lock_names_the_code_that_held_it() {
    for capture in CAPTURES {
        let (saved, stall) = record_stall("lock", &format!("--capture {capture}"));
        assert_eq!(stall["state"], "mutex");
        assert!(functions(&stall["holder"]).contains(&"compact"), "{stall}");

        let first = saved.first_lines();
        assert_has(
            &first,
            &format!("held in {}", place("compact", STALL, "the holder")),
        );
        assert_has(&first, &place("look_up", STALL, "the lock"));
    }
}

#[test]
fn a_sleep_within_the_work_is_a_stall_in_every_output() {
    let (saved, stall) = record_stall("sleep", "");
    let cause = place("back_off", STALL, "the sleep");
    assert_has(&saved.first_lines(), &cause);
    finding(&saved.summary(), "stall", &cause);

    let export = format!("{} --export firefox=-", saved.opened());
    let firefox = rtop(&export).ok().json();
    let markers = &named(&firefox["threads"], "server")["markers"];
    assert_eq!(markers["length"], 1, "{markers}");
    let length_ms = number(&markers["endTime"][0]) - number(&markers["startTime"][0]);
    assert_near(
        "the marker",
        length_ms,
        number(&stall["duration_us"]) / 1e3,
        0.01,
    );

    let is_listed = |filter: String| {
        let profile = summary(format!("{} {filter}", saved.opened()));
        list(&profile["stalls"]).contains(&stall)
    };
    let start = number(&stall["start_s"]);
    assert!(is_listed("--focus back_off".into()));
    assert!(is_listed(format!("--from {}", start - 0.1)));
    assert!(!is_listed(format!("--to {}", start - 0.1)));
    assert!(!is_listed("--thread pool".into()));
}

#[test]
fn a_long_stay_in_one_call_is_a_stall() {
    if with_perf_samples() {
        let (saved, stall) = record_stall("spin", "-r 499");
        assert_eq!(stall["state"], "running");
        assert_has(&saved.first_lines(), "rehash at stall.c:");
    }
}

#[test]
fn a_loop_that_falls_in_step_with_the_samples_has_no_stall() {
    if with_perf_samples() {
        let target = start(fixture("answers/steady.c"), "");
        let saved = Saved::of(format!("{target} -d 10"));

        let profile = folded(format!("{} --metric cpu", saved.opened()));
        assert!(profile.under("draw") > 0.2 * profile.total(), "{profile:?}");
        let summary = saved.summary();
        let stalls = list(&summary["stalls"]);
        assert!(stalls.is_empty(), "{}", saved.first_lines());
    }
}

#[test]
fn a_task_that_blocks_its_thread_is_named_and_a_healthy_service_is_left_alone() {
    let blocked = tokio_service("block");
    let saved = Saved::of(format!("{blocked} -d 2"));
    let cause = place("load_config", "answers/service.rs", "the block");
    assert_has(&saved.first_lines(), &cause);
    finding(&saved.summary(), "stall", "within an async task");
    until("a dump meets the blocked task", || {
        let process = dump(&blocked);
        let mut stalls = findings(&process, "stall").into_iter();
        stalls.any(|stall| stall["text"].as_str().unwrap().contains(&cause))
    });

    let healthy = tokio_service("idle");
    let profile = summary(format!("{healthy} -d 2"));
    assert!(
        findings(&profile, "stall").is_empty(),
        "{}",
        profile["findings"]
    );
}
