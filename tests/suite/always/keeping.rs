//! What `--keep` keeps, and what it lets go of.

use super::*;

#[test]
fn only_the_latest_time_is_kept_and_an_old_sleep_fills_all_of_it() {
    let mut target = troubles("nothing end");
    let mut recorder = Recorder::start(&format!(
        "{target} --keep 2s --save kept --export json=last"
    ));
    assert!(function_names(&opened(&recorder.save())).contains(&"first_phase"));
    take_step(&mut target);
    recorder.save();
    recorder.save();

    // The file of `--save` is whole at any moment.
    let kept = format!("--open {}", recorder.path("kept").display());
    assert_eq!(summary(&kept)["complete"], true);

    let (_, directory) = recorder.stop();
    let last: Value =
        serde_json::from_slice(&fs::read(directory.path().join("last")).unwrap()).unwrap();
    assert_eq!(summary(&kept)["totals"], last["totals"]);

    let seconds = number(&last["duration_s"]);
    assert!(seconds <= 2.0 && seconds > 1.0, "{seconds}");
    assert!(!function_names(&last).contains(&"first_phase"));
    let asleep = number(&named(&last["functions"], "next_phase")["total"]);
    assert_near("the sleep", asleep, seconds * 1e6, 1.0);
}

#[test]
fn kept_time_agrees_with_the_targets_own_clock() {
    let mut target = start(fixture("always/burn.c"), "7 13");
    let mut recorder = Recorder::start(&format!(
        "{target} --keep 8s -d 6 --export json=last -e page-faults"
    ));
    recorder.rtop.await_ticks(1);
    let before = target.ask_all()[0];
    recorder.hear("wrote last");
    let used = target.ask_all()[0] - before;

    let last: Value = serde_json::from_slice(&fs::read(recorder.path("last")).unwrap()).unwrap();
    assert_near(
        "the CPU time",
        number(&last["totals"]["cpu_us"]),
        used,
        0.1 * used,
    );
    assert_eq!(last["events"][0]["name"], "page-faults");
    assert!(
        number(&last["counters"]["context-switches"]) > 50.0,
        "{last}"
    );
}

#[test]
fn a_name_is_waited_for_and_followed_through_restarts() {
    if !with_namespaces() {
        return;
    }
    let mut launcher = command("unshare");
    launcher.args(["-pf", "--mount-proc", "--kill-child"]);
    let mut recorder = Recorder::start_by(launcher, "shop --trigger exit --export json=last");
    recorder.pid = recorder.rtop.child();
    recorder.hear("waiting for a process named shop");

    let program = recorder.path("shop");
    for _ in 0..2 {
        fs::copy(fixture("always/troubles.c"), &program).unwrap();
        let mut enter = command("nsenter");
        enter
            .args(["-t", &recorder.pid.to_string(), "-p", "-m"])
            .arg(&program);
        let shop = spawn(&mut enter).ready();
        recorder.hear("attached to process");
        recorder.save();
        assert_has(&files_held_by(recorder.pid), "/shop");

        fs::remove_file(&program).unwrap();
        shop.finish().exits(7);
        until("the exit is saved", || {
            recorder.files("-exit.txt").len() == recorder.files("-signal.txt").len()
        });
        until("the deleted program is let go", || {
            !files_held_by(recorder.pid).contains("/shop")
        });
    }

    let (said, directory) = recorder.stop();
    assert_has(&said, "has exited with status 7");
    let last: Value =
        serde_json::from_slice(&fs::read(directory.path().join("last")).unwrap()).unwrap();
    assert_eq!(
        (list(&last["threads"]).len(), &last["ending"]["status"]),
        (7, &7.into())
    );
}

#[test]
fn the_deleted_program_of_a_child_is_let_go_while_the_run_goes_on() {
    let directory = scratch();
    let brief = directory.path().join("brief");
    fs::copy(fixture("always/burn.c"), &brief).unwrap();
    let script = format!(
        "read line; {} 1000; (sleep 600 & sleep 1); echo done; read line",
        brief.display()
    );
    let mut shell = spawn(servers::attachable("sh").args(["-c", &script]));

    let mut recorder = Recorder::start(&format!("{shell} --children --keep 60s"));
    recorder.save();
    take_step(&mut shell);
    assert_has(&files_held_by(recorder.pid), "/brief");
    fs::remove_file(&brief).unwrap();
    until("it is let go", || {
        !files_held_by(recorder.pid).contains("/brief")
    });

    // The recording goes on over the renewal, also of the child that has lost its parent.
    let report = recorder.save();
    let (profile, path) = (opened(&report), report.with_extension("rtop"));
    let from = number(&profile["duration_s"]) - 0.5;
    let latest = summary(format!(
        "--open {} --from {from} --thread sleep",
        path.display()
    ));
    assert_near(
        "the orphan's time",
        number(&latest["totals"]["wall_us"]),
        0.5e6,
        0.01e6,
    );
    assert!(function_names(&profile).contains(&"crunch"), "{profile}");
    assert_eq!(
        list(&profile["threads"])
            .iter()
            .filter(|it| it["tid"] == shell.pid())
            .count(),
        1
    );
}
