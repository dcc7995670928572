//! `--push`, against a strict stand-in for the server and with pprof as the reader.

use super::pyroscope::{Pyroscope, Stored, answer};
use super::*;
use crate::harness::cgroup::Cgroup;
use rstack_tools::model::record::{LocationRecord, Record, Run, State};
use rstack_tools::model::{LocationId, StackId, ThreadId};
use rstack_tools::profile::Profile;
use rstack_tools::push;

fn without_proxies() -> Command {
    let mut launcher = command("env");
    for name in [
        "http_proxy",
        "all_proxy",
        "ALL_PROXY",
        "no_proxy",
        "NO_PROXY",
    ] {
        launcher.env_remove(name);
    }
    launcher
}

fn pushing(server: &Pyroscope, arguments: &str) -> Recorder {
    Recorder::start_by(
        without_proxies(),
        &format!("--push {} {arguments}", server.url),
    )
}

/// What pprof makes of these profiles together.
fn pprof(profiles: &[Stored], options: &str) -> String {
    let directory = scratch();
    for (number, profile) in profiles.iter().enumerate() {
        fs::write(
            directory.path().join(format!("{number}.pb.gz")),
            &profile.compressed,
        )
        .unwrap();
    }
    shell(
        directory.path(),
        &format!("go tool pprof {options} *.pb.gz 2>&1"),
    )
}

fn last_summary(directory: &TempDir) -> Value {
    serde_json::from_slice(&fs::read(directory.path().join("last")).unwrap()).unwrap()
}

#[test]
fn the_intervals_add_up_to_the_run_and_pprof_reads_them() {
    let (server, target) = (Pyroscope::start(&[]), start(fixture("demo.c"), ""));
    let options =
        "--push-interval 500ms --label region=eu-1 --push-tenant team.a --export json=last";
    let recorder = pushing(&server, &format!("{target} {options}"));
    until("profiles have come", || server.series("mutex").len() >= 4);
    let last = last_summary(&recorder.stop().1);

    for (series, total, function) in [
        ("process_cpu", "cpu_us", "compound_interest"),
        ("wall", "wall_us", "write_ledger"),
        ("mutex", "lock_wait_us", "pthread_mutex_lock"),
    ] {
        let profiles = server.series(series);
        let (pushed, total) = (
            profiles.iter().map(|it| it.total).sum::<f64>(),
            number(&last["totals"][total]),
        );
        assert_near(series, pushed / 1000.0, total, 0.05 * total);
        assert_has(&pprof(&profiles, "-top -cum"), function);
    }

    let wall = server.series("wall");
    assert_has(&pprof(&wall[..1], "-raw"), "PeriodType: wall nanoseconds");
    for pair in wall.windows(2) {
        assert_near(
            "the next start",
            (pair[1].start_ns - pair[0].start_ns) as f64,
            pair[0].length_ns as f64,
            20e6,
        );
    }
    assert!(wall[0].labels["service_name"] == "fixture" && wall[0].labels["region"] == "eu-1");
    let headers = &server.state().requests[0].headers;
    assert!(headers["x-scope-orgid"] == "team.a" && !headers.contains_key("authorization"));
}

#[test]
fn only_passing_failures_are_tried_again_and_not_too_soon() {
    let server = Pyroscope::start(&[
        answer("503 Service Unavailable", "", ""),
        answer("429 Too Many Requests", "Retry-After: 3\r\n", ""),
        answer(
            "400 Bad Request",
            "",
            r#"{"code":"invalid_argument","message":"no\u001b[2J good"}"#,
        ),
        answer("307 Temporary Redirect", "Location: /elsewhere\r\n", ""),
        answer("200 OK", "Content-Type: text/html\r\n", "<p>Welcome"),
    ]);
    let target = troubles("");
    let mut recorder = pushing(&server, &format!("{target} --push-interval 500ms"));
    recorder.hear("being pushed again");
    let (said, _) = recorder.stop();

    let requests = server.state().requests.clone();
    let is_repeated = Vec::from_iter(requests.windows(2).map(|pair| pair[0].body == pair[1].body));
    assert_eq!(is_repeated[..5], [true, true, false, false, false]);
    let wait = |index: usize| (requests[index + 1].at - requests[index].at).as_secs_f64();
    assert!(wait(0) >= 0.5 && wait(1) >= 3.0);

    assert_has(&said, "503 Service Unavailable; it will be tried again");
    assert_has(&said, "good); that profile is dropped");
    assert_has(&said, "with a web page");
    assert_has(&said, "rtop: 3 of ");
    assert!(!said.contains('\x1b'));
}

#[test]
fn a_server_that_never_answers_or_is_absent_costs_no_sample() {
    let target = troubles("");
    let silent = Pyroscope::start(&vec![String::new(); 100]);
    let absent = format!("http://127.0.0.1:{}", servers::free_port());

    for url in [&silent.url, &absent] {
        let mut rtop = without_proxies();
        rtop.args([RTOP, &target.to_string(), "--push", url]);
        let output =
            run(rtop.args(["--push-interval", "100ms", "-d", "3", "--export", "json=-"])).ok();
        assert_has(&output.stderr, "did not get through");

        let profile = output.json();
        assert_near("the run", number(&profile["duration_s"]), 3.0, 0.5);
        let main = number(&named(&profile["functions"], "first_phase")["total"]);
        assert_near(
            "the main thread",
            main,
            number(&profile["duration_s"]) * 1e6,
            0.1e6,
        );
    }
    assert_eq!(silent.state().requests.len(), 1);
}

#[test]
fn credentials_reach_the_server_and_nothing_else() {
    const BASIC: &str = "MTIzOmh1bnRlcjI=";
    let echo = format!(r#"{{"message": "who is hunter2, or {BASIC}?"}}"#);
    let server = Pyroscope::start(&[
        answer("400 Bad Request", "", &echo),
        answer("401 Unauthorized", "", r#"{"message": "not hunter%32"}"#),
        answer("502 Bad Gateway", "", "hunter%32"),
    ]);
    let directory = scratch();
    let file = directory.path().join("secret");
    fs::write(&file, "\u{feff}123:hunter2\r\n").unwrap();

    let mut launcher = without_proxies();
    launcher.env("RTOP_PUSH_CREDENTIALS", "hunter3");
    let options = format!(
        "--push {} --push-interval 200ms -vv --save kept",
        server.url
    );
    let from_file = format!("--push-credentials {} -- sh -c 'env; cat'", file.display());
    let mut recorder = Recorder::start_by(launcher, &format!("{options} {from_file}"));
    assert_has(
        &recorder.hear("cannot push"),
        "(who is [hidden], or [hidden]?)",
    );
    assert_eq!(
        server.state().requests[0].headers["authorization"],
        format!("Basic {BASIC}")
    );

    // The file is read anew, and may be UTF-16.
    let text = "\u{feff}hunter4\r\n".encode_utf16();
    fs::write(&file, Vec::from_iter(text.flat_map(u16::to_le_bytes))).unwrap();
    let has_sent = |header: &str| {
        server
            .state()
            .requests
            .iter()
            .any(|it| it.headers["authorization"] == header)
    };
    until("the new token is sent", || has_sent("Bearer hunter4"));
    recorder.hear("502 Bad Gateway");
    let report = fs::read_to_string(recorder.save()).unwrap();

    let kept = recorder.path("kept");
    let said = recorder.said + &recorder.rtop.finish().ok().stdout;
    let recorded = summary(format!("--open {}", kept.display())).to_string();
    for text in [said, report, recorded] {
        assert!(!text.contains("hunter") && !text.contains(BASIC), "{text}");
    }

    let mut rtop = without_proxies();
    rtop.env("RTOP_PUSH_CREDENTIALS", "hunter3");
    run(rtop.args([RTOP, "--push", &server.url, "--", "sleep", "0.3"])).ok();
    assert!(has_sent("Bearer hunter3"));
}

/// No program gives so many stacks in a short time, so the profile is made up.
#[test]
fn a_large_profile_is_split_to_fit_the_limits() {
    const STACKS: u32 = 40_000;
    const DEEP_ONES: u32 = 1500;
    let (thread, name) = (ThreadId(0), String::from("main"));
    let mut records = vec![
        Record::Run(Run {
            command: "\x1b".repeat(3000),
            rate_hz: 99.0,
            ..Run::default()
        }),
        Record::Thread {
            pid: 1,
            tid: 1,
            name,
        },
        Record::Tick {
            elapsed: 10,
            taken: 1,
            due: 1,
            lost: 0,
        },
    ];
    for number in 0..STACKS {
        let function = format!(
            "f{number}_{}",
            "x".repeat(if number < STACKS / 2 { 100 } else { 0 })
        );
        records.extend([
            Record::Location(LocationRecord::remark(function)),
            Record::Stack {
                caller: (1..DEEP_ONES)
                    .contains(&number)
                    .then(|| StackId(number - 1)),
                location: LocationId(number),
            },
            Record::Spent {
                thread,
                ago: 0,
                length: 10,
                stack: StackId(number),
                state: State::RUNNING,
            },
        ]);
    }
    let mut profile = Profile::default();
    records
        .into_iter()
        .for_each(|it| profile.apply(it).unwrap());

    let server = Pyroscope::start(&[]);
    let interval = push::Interval {
        profile: &profile,
        start_unix_ms: std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64,
        length: 10,
    };
    let requests = push::requests(&interval, &Default::default(), &[]);
    requests
        .iter()
        .for_each(|body| server.state().store_body(body).unwrap());

    let parts = server.series("process_cpu");
    assert_eq!(
        parts.iter().map(|it| it.total).sum::<f64>(),
        f64::from(STACKS) * 10e3
    );
    assert!(requests.len() > 4);
    assert_has(&pprof(&parts, "-top -nodecount=1"), "of 400ms total");
}

#[test]
fn each_service_of_a_machine_has_its_own_series() {
    let Some(cgroup) = Cgroup::new() else { return };
    let shop = cgroup.below("shop.service");
    let burn = |cgroup: &Cgroup| {
        spawn(cgroup.command(fixture("always/burn.c")).args(["10", "20"])).ready()
    };
    let _targets = [burn(&cgroup), burn(&shop)];

    let server = Pyroscope::start(&[]);
    let recorder = pushing(
        &server,
        &format!("--cgroup {} --push-interval 1s --keep 1s", cgroup.path),
    );
    for service in ["shop", "fixture"] {
        let profiles = eventually("the service has profiles", || {
            let mut profiles = server.series("process_cpu");
            profiles.retain(|it| it.labels["service_name"] == service);
            (profiles.len() >= 2).then_some(profiles)
        });
        assert_has(&pprof(&profiles, "-top"), "crunch");
    }
    recorder.stop();
    assert!(server.series("wall").is_empty());
}

#[test]
fn plain_http_is_forwarded_by_its_proxy() {
    let (proxy, server) = (Pyroscope::start(&[]), Pyroscope::start(&[]));
    let mut rtop = without_proxies();
    rtop.env("http_proxy", &proxy.url);
    run(rtop.args([
        RTOP,
        "--push",
        &format!("{}/base/", server.url),
        "--",
        "sleep",
        "0.3",
    ]))
    .ok();

    let line = format!(
        "POST {}/base/push.v1.PusherService/Push HTTP/1.1",
        server.url
    );
    assert_eq!(proxy.state().requests[0].target, line);
    assert!(server.state().requests.is_empty());
}

#[test]
fn wrong_options_get_their_reason_without_any_secret() {
    let directory = scratch();
    let file = directory.path().join("secret");
    fs::write(&file, "user=me\npassword=hunter2\n").unwrap();

    let url = "--push http://127.0.0.1:1";
    for (arguments, reason) in [
        (
            "--push http://me:hunter2@127.0.0.1:1".into(),
            "use --push-credentials",
        ),
        ("--push 127.0.0.1:1".into(), "needs a URL"),
        (
            format!("{url} --push-credentials {}", file.display()),
            "expected one line",
        ),
        (
            format!("{url} --push-credentials /none"),
            "credentials in /none",
        ),
        (format!("{url} --push-tenant a/b"), "a tenant has"),
        (format!("{url} --label a-b=c"), "only letters"),
        (format!("{url} --label __name__=c"), "the server's"),
        (format!("{url} --label a=1 --label a=2"), "each label once"),
        ("--label a=1".into(), "--push"),
    ] {
        let output = rtop(&format!("{arguments} -- true")).fails(2, reason);
        assert!(!output.stderr.contains("hunter"));
    }
}
