//! Each trigger, and the files that it leaves.

use super::*;
use std::os::unix::fs::PermissionsExt;

fn first_line(report: &Path) -> String {
    let text = fs::read_to_string(report).unwrap();
    text.lines().next().unwrap().to_owned()
}

#[test]
fn each_stall_is_one_incident_that_names_its_cause() {
    for capture in CAPTURES {
        let mut target = troubles("stall stall end");
        let options = format!("--trigger stall:400ms --keep 10s --capture {capture}");
        let mut recorder = Recorder::start(&format!("{target} {options}"));
        recorder.save();
        recorder.save();

        for count in 1..=2 {
            take_step(&mut target);
            let report = recorder.incident();
            assert_has(
                &first_line(&report),
                "waiting for mutex store_lock, held in compact",
            );
            assert_has(
                &fs::read_to_string(&report).unwrap(),
                "The threads when it fired",
            );

            let profile = opened(&report);
            assert!(
                functions(&profile["stalls"][0]).contains(&"look_up"),
                "{profile}"
            );
            assert_has(&profile["notes"].to_string(), "held in compact");
            recorder.save();
            assert_eq!(recorder.files("-stall.txt").len(), count);
        }
        recorder.stop();
        assert!(target.is_free());
    }
}

#[test]
fn a_hang_fires_once_though_more_threads_pile_up() {
    let mut target = troubles("hang pile-up end");
    let mut recorder = Recorder::start(&format!("{target} --trigger stall:400ms"));
    recorder.save();

    take_step(&mut target);
    let report = fs::read_to_string(recorder.incident()).unwrap();
    let (_, dump) = report.split_once("The threads when it fired").unwrap();
    assert_has(dump, "2 threads");
    assert_has(dump, &format!("held by LWP {target}"));

    take_step(&mut target);
    let later = opened(&recorder.save());
    let late = named(&later["threads"], "late");
    assert!(
        list(&later["stalls"])
            .iter()
            .any(|it| it["tid"] == late["tid"]),
        "{later}"
    );
    recorder.save();
    assert_eq!(recorder.files("-stall.txt").len(), 1);
}

#[test]
fn a_sleep_that_goes_on_hides_no_later_stall() {
    let mut target = troubles("retire back-off end");
    let mut recorder = Recorder::start(&format!("{target} --trigger stall:400ms"));
    recorder.save();
    recorder.save();

    for function in ["in retire", "in back_off"] {
        take_step(&mut target);
        assert_has(&first_line(&recorder.incident()), function);
        recorder.save();
    }
    assert_eq!(recorder.files("-stall.txt").len(), 2);
}

/// A new name has rtop attach again, as it does every hour.
#[test]
fn a_hang_that_spans_a_renewal_is_one_stall() {
    let mut target = troubles("hang rename end");
    let mut recorder = Recorder::start(&format!("{target} --trigger stall:8s"));
    recorder.save();
    recorder.save();
    take_step(&mut target);
    recorder.save();
    take_step(&mut target);

    let profile = opened(&recorder.incident());
    assert_eq!(profile["command"], "renamed");
    assert!(
        number(&profile["stalls"][0]["duration_us"]) > 8e6,
        "{profile}"
    );
}

#[test]
fn a_deadlock_fires_once_and_stays_in_later_recordings() {
    let mut target = troubles("deadlock end");
    let mut recorder = Recorder::start(&format!("{target} --trigger deadlock --keep 1s"));
    take_step(&mut target);

    let report = fs::read_to_string(recorder.incident()).unwrap();
    assert!(report.starts_with("Incident: a deadlock"), "{report}");
    assert_has(report.lines().next().unwrap(), "wait for each other");

    recorder.save();
    assert_eq!(list(&opened(&recorder.save())["deadlocks"]).len(), 1);
    assert_eq!(recorder.files("-deadlock.txt").len(), 1);
}

#[test]
fn a_level_fires_once_until_it_has_cleared() {
    let mut target = troubles("grow shrink grow end");
    let triggers = "--trigger rss:64MiB --trigger fds:50 --trigger threads:50 --max-incidents 99";
    let mut recorder = Recorder::start(&format!("{target} {triggers}"));
    let counts =
        |it: &Recorder| ["-rss.txt", "-fds.txt", "-threads.txt"].map(|end| it.files(end).len());
    recorder.save();
    assert_eq!(counts(&recorder), [0; 3]);

    for round in 1..=2 {
        take_step(&mut target);
        until("each has fired", || {
            counts(&recorder).iter().all(|&count| count >= round)
        });
        recorder.save();
        assert_eq!(counts(&recorder), [round; 3]);

        if round == 1 {
            take_step(&mut target);
            until("the figures are down", || {
                let profile = opened(&recorder.save());
                number(&profile["rss_bytes"]) < 30e6
                    && number(&profile["descriptors"]["count"]) < 20.0
            });
            recorder.save();
        }
    }
    assert_has(
        &first_line(&recorder.files("-rss.txt")[0]),
        "of RSS, with a limit of 64.0 MiB",
    );
}

#[test]
fn a_busy_thread_fires_the_trigger_on_the_cpu() {
    let mut target = troubles("burn end");
    let mut recorder = Recorder::start(&format!("{target} --trigger cpu:8% --trigger cpu:150%"));
    recorder.save();
    assert_eq!(recorder.files("-cpu.txt").len(), 0);

    take_step(&mut target);
    let report = recorder.incident();
    assert_has(&first_line(&report), "with a limit of 8% of a CPU");
    assert!(function_names(&opened(&report)).contains(&"spin_us"));
    recorder.save();
    assert!(
        !recorder.said.contains("limit of 150%"),
        "{}",
        recorder.said
    );
}

#[test]
fn the_exit_is_saved_and_a_command_keeps_its_status() {
    let program = fixture("always/troubles.c");
    for (step, status, ending) in [("crash", 139, "SIGSEGV"), ("end", 7, "status 7")] {
        let mut recorder =
            Recorder::start(&format!("--trigger exit -- {} {step}", program.display()));
        recorder.save();
        recorder.rtop.nudge();
        recorder.rtop.close_input();

        let report = recorder.incident();
        assert_has(&first_line(&report), ending);
        assert!(function_names(&opened(&report)).contains(&"first_phase"));
        recorder.rtop.finish().exits(status);
    }
}

#[test]
fn incidents_are_private_and_the_oldest_make_room() {
    let target = troubles("");
    let mut recorder = Recorder::start(&format!("{target} --keep 1s --max-incidents 2"));
    let foreign = recorder.path("incidents/20200101T000000.000Z-notes.md");
    fs::write(&foreign, "mine").unwrap();

    let reports = [(); 3].map(|()| recorder.save());
    assert_eq!(recorder.files(".txt"), reports[1..]);
    assert!(foreign.exists() && recorder.files("").len() == 5);

    let mode_of = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode_of(&recorder.path("incidents")), 0o700);
    assert_eq!(
        [
            mode_of(&reports[2]),
            mode_of(&reports[2].with_extension("rtop"))
        ],
        [0o600; 2]
    );

    let bytes: u64 = recorder
        .files("")
        .iter()
        .map(|it| it.metadata().unwrap().len())
        .sum();
    let mut recorder = Recorder::start(&format!("{target} --keep 1s --max-incident-bytes {bytes}"));
    let reports = [(); 4].map(|()| recorder.save());
    let kept: u64 = recorder
        .files("")
        .iter()
        .map(|it| it.metadata().unwrap().len())
        .sum();
    assert!(kept <= bytes && reports[3].exists() && !reports[0].exists());
}

#[test]
fn a_full_disk_loses_that_incident_and_nothing_else() {
    if !with_namespaces() {
        return;
    }
    let target = troubles("");
    let mut launcher = command("unshare");
    let mount = r#"mkdir incidents && mount -t tmpfs -o size=256k disk incidents && exec "$@""#;
    launcher.args(["-m", "sh", "-c", mount, "sh"]);
    let mut recorder =
        Recorder::start_by(launcher, &format!("{target} --keep 1s --max-incidents 1"));
    let disk = PathBuf::from(format!("/proc/{}/cwd/incidents", recorder.pid));
    let listing = || shell(&disk, "ls -A");
    recorder.rtop.await_ticks(10);

    signal(recorder.pid, libc::SIGUSR1);
    recorder.hear("saved");
    fs::write(disk.join("filler"), vec![1; 1 << 20]).unwrap_err();
    let before = listing();

    signal(recorder.pid, libc::SIGUSR1);
    assert_has(&recorder.hear("is lost"), "space left on device");
    assert!(
        listing() == before && before.lines().count() == 3,
        "{before}"
    );

    fs::remove_file(disk.join("filler")).unwrap();
    signal(recorder.pid, libc::SIGUSR1);
    recorder.hear("saved");
    recorder.stop();
}

#[test]
fn wrong_options_get_their_reason() {
    for (arguments, reason) in [
        ("1 --trigger stall:20ms", "100ms at least"),
        ("1 --trigger rss", "rss:2GiB"),
        ("1 --trigger fds:0", "above 0"),
        ("1 --keep 0", "1s at least"),
        ("1 --keep 5s --heap", "attach a second rtop"),
        ("1 --incidents here", "need --trigger or --keep"),
        ("--keep 5s", "give a process"),
        ("--cgroup /none --trigger deadlock", "only the trigger cpu"),
        ("--cgroup /none --heap", "cannot be used with"),
        ("--cgroup /none --metric lock-wait", "only the metric cpu"),
    ] {
        rtop(arguments).fails(2, reason);
    }

    let target = troubles("");
    rtop(&format!("{target} --trigger exit --incidents /proc/none"))
        .fails(1, "cannot write to /proc/none");
    rtop("--cgroup /none/such").fails(1, "there is no cgroup /none/such");
}
