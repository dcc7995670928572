//! Starting a program, following its children, and the ways in which a run ends.

use crate::harness::*;

fn in_shell(options: &str, script: &str) -> Running {
    spawn(
        command(RTOP)
            .args(options.split(' '))
            .args(["--", "sh", "-c", script]),
    )
}

#[test]
fn a_command_keeps_its_streams_signals_limits_and_status() {
    let script = "read line; echo out; echo error >&2; grep -E '^Sig(Blk|Ign)' /proc/self/status; ulimit -n; ls /proc/self/fd; exit 42";
    let mut profiled = in_shell("--export json=/dev/null", script);
    profiled.nudge();
    let (profiled, plain) = (
        profiled.finish().exits(42),
        run(command("sh").args(["-c", script])),
    );
    assert!(
        profiled.stdout == plain.stdout && profiled.stderr.starts_with("error\n"),
        "{profiled:?}\n{plain:?}"
    );
    in_shell("--no-tui", "kill -SEGV $$")
        .finish()
        .exits(128 + libc::SIGSEGV);
    rtop("-- /no/such/program").fails(1, "cannot run /no/such/program");
    assert_eq!(
        rtop("--export json=- -- true").ok().json()["complete"],
        true
    );
}

#[test]
fn a_signal_to_us_reaches_the_command() {
    let tool = in_shell(
        "--export json=-",
        "trap 'exit 9' TERM; echo ready; while :; do sleep 0.01; done",
    )
    .ready()
    .sampling();
    signal(tool.pid(), libc::SIGTERM);
    assert_eq!(tool.finish().exits(9).json()["complete"], true);
}

#[test]
fn children_are_followed_through_fork_and_exec() {
    let split = fixture("numbers/split.c").display().to_string();
    let script = format!("{split} 500 0 1 & sh -c '{split} 0 500 1; true'; wait");
    let alone = Folded::parse(&in_shell("--export folded=-", &script).finish().ok().stdout);
    let family = Folded::parse(
        &in_shell("--children --export folded=-", &script)
            .finish()
            .ok()
            .stdout,
    );
    assert_eq!(alone.under("splitter"), 0.0);
    ["work", "rest"]
        .into_iter()
        .for_each(|function| assert_near(function, family.under(function), 500_000.0, 150_000.0));
}

#[test]
fn children_that_exist_already_are_taken_in() {
    let directory = scratch();
    let target = start(
        fixture("waits/waits.c"),
        &directory.path().join("lock").display().to_string(),
    );
    if possible(
        is_root() || !std::path::Path::new("/proc/sys/kernel/yama").exists(),
        "permission for a process that has not invited us",
    ) {
        let profile = summary(format!("{target} --children -d 0.2"));
        assert!(
            list(&profile["threads"])
                .iter()
                .any(|thread| thread["pid"] == target.child() && number(&thread["wall_us"]) > 0.0)
        );
    }
}

#[test]
fn exports_are_written_when_the_target_exits_first() {
    let target = start(fixture("demo.c"), "");
    let tool = start_rtop(&format!("--attach {target} --export folded=-")).sampling();
    tool.await_ticks(10);
    target.finish();
    let output = tool.finish().ok();
    assert!(
        output.stdout.contains("janitor") && output.stderr.contains("has exited"),
        "{output:?}"
    );
}

#[test]
fn time_for_which_we_were_suspended_is_left_out_and_said_so() {
    let target = start(fixture("parked.c"), "1 1 1");
    let tool = start_rtop(&format!("{target} -d 3 --export json=-")).sampling();
    signal(tool.pid(), libc::SIGTSTP);
    until("it is suspended", || {
        status_of(tool.pid(), "State").starts_with('T')
    });
    std::thread::sleep(std::time::Duration::from_secs(1));
    signal(tool.pid(), libc::SIGCONT);
    let output = tool.finish().ok();
    assert_has(&output.stderr, "nothing was sampled for");
    assert!(
        number(&named(&output.json()["threads"], "busy")["wall_us"])
            <= 1e6 * (number(&output.json()["duration_s"]) - 1.0)
    );
}

#[test]
fn the_files_of_programs_that_have_exited_are_let_go() {
    const PROGRAMS: usize = 300;
    /// The idle modules that the catalog keeps, and some that caches have yet to drop.
    const KEPT: usize = 150;

    let directory = scratch();
    let copy = format!("{}/copy", directory.path().display());
    let script = format!(
        "for n in $(seq {PROGRAMS}); do cp {} {copy}$n; {copy}$n 0 20 1 >/dev/null; done; \
         echo ready; read line; true",
        fixture("numbers/split.c").display()
    );
    let tool = in_shell("--children -r 500 --export json=-", &script).ready();

    let maps = std::fs::read_to_string(format!("/proc/{tool}/maps")).unwrap();
    let mapped = maps.matches(&copy).count();
    let profile = tool.finish().ok().json();
    let seen = profile["modules"].to_string().matches(&copy).count();

    assert!(
        seen > KEPT && mapped <= KEPT,
        "{mapped} of {seen} are mapped"
    );
}
