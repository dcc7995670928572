//! The ways of reading running threads: which one is used, and that perf samples lose nothing
//! beside stops.

use crate::harness::*;
use crate::refusals::{NOBODY, as_other};

const CHAIN: [&str; 4] = ["leaf", "folded_in", "middle", "outer"];

#[test]
fn by_default_no_thread_is_stopped() {
    if !with_perf_samples() {
        return;
    }
    let as_nobody = as_ordinary_user_with_perf();

    for privileges in [""].into_iter().chain(as_nobody.then_some(NOBODY)) {
        let directory = scratch();
        let target = spawn(&mut as_other(
            directory.path(),
            privileges,
            fixture("stacks/chain.c"),
            "",
        ))
        .ready()
        .settled(1);
        let tool = |program, options: &str| {
            run(&mut as_other(
                directory.path(),
                privileges,
                program,
                &format!("{target} {options}"),
            ))
            .ok()
        };
        let switches = || {
            threads_of(target.pid())
                .into_iter()
                .map(|tid| status_of(tid, "voluntary_ctxt_switches"))
        };
        let before: Vec<String> = switches().collect();

        let process = tool(RSTACK, "--json").process();
        assert_chain(named(&process["threads"], "running"), &CHAIN);
        let profile = tool(RTOP, "-d 1 --metric cpu --export json=-").json();
        let in_middle = number(&named(&profile["functions"], "middle")["total"]);
        assert!(
            in_middle > 0.8 * number(&profile["totals"]["cpu_us"]),
            "{profile}"
        );

        for result in [process, profile] {
            assert!(
                result["capture"] == "perf" && result["cut_calls"] == 0,
                "{result}"
            );
        }
        assert_has(
            &tool(RTOP, "-d 0.1").stdout,
            "from perf samples, without a stop",
        );
        assert_eq!(switches().collect::<Vec<_>>(), before);
    }
}

#[test]
fn without_perf_events_it_says_that_it_stops_threads_or_fails_if_told_not_to() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);

    let output = without_perf(RSTACK, &format!("-j {target}")).ok();
    assert_has(
        &output.stderr,
        "running threads were stopped for a moment, because perf_event_open is forbidden",
    );
    assert_chain(named(&output.process()["threads"], "running"), &CHAIN);
    assert_eq!(output.process()["capture"], "ptrace");

    let output = without_perf(RTOP, &format!("{target} -d 0.2 --export json=-")).ok();
    assert_has(
        &output.stderr,
        "running threads are stopped for their stacks, because perf_event_open is forbidden",
    );
    assert_eq!(output.json()["capture"], "ptrace");

    for program in [RSTACK, RTOP] {
        without_perf(program, &format!("{target} --capture perf"))
            .fails(1, "cannot capture with perf events");
    }
    rtop(&format!("{target} --capture ptrace --no-stop")).fails(2, "--no-stop forbids");
}

#[test]
fn threads_for_which_descriptors_are_lacking_are_stopped_instead() {
    if !as_ordinary_user_with_perf() {
        return;
    }

    let directory = scratch();
    let target = spawn(&mut as_other(
        directory.path(),
        NOBODY,
        fixture("parked.c"),
        "1 1 4",
    ))
    .ready();
    let tool = as_other(
        directory.path(),
        NOBODY,
        RTOP,
        &format!("{target} -d 1 --export json=-"),
    );
    let limit = format!(
        "ulimit -n {}; exec \"$@\"",
        50 + 4 * rstack_tools::sys::own::online_cpus()
    );
    let output = run(command("sh")
        .args(["-c", &limit, "sh", "setpriv"])
        .args(tool.get_args()))
    .ok();

    assert_has(
        &output.stderr,
        "some running threads are stopped, because there are too few descriptors",
    );
    assert_eq!(output.json()["capture"], "mixed");
}

#[test]
fn a_stack_that_is_deeper_than_a_sample_reaches_its_root() {
    let target = start(fixture("stacks/deep_running.c"), "");
    let steady = eventually("it is at the bottom", || {
        let thread = dump(format!("--thread steady {target}"))["threads"][0].take();
        (functions(&thread)[0] == "for_ever").then_some(thread)
    });
    assert_chain(&steady, &["descend", "steady"]);
    assert_eq!(
        functions(&steady)
            .iter()
            .filter(|&&name| name == "descend")
            .count(),
        300
    );
    assert!(
        list(&steady["frames"])
            .iter()
            .all(|frame| frame["guessed"] == false),
        "{steady}"
    );

    let profile = folded(format!("{target} --thread steady -d 1"));
    assert!(
        profile.under("start_thread") > 0.9 * profile.total()
            && profile.percent("for_ever", "steady") > 99.0,
        "{profile:?}"
    );
}

#[test]
fn the_wrong_outer_frames_are_never_joined_on_as_certain() {
    let (target, directory) = (start(fixture("stacks/deep_running.c"), ""), scratch());
    let path = directory.path().join("run");
    rtop(&format!("{target} -r 500 -d 2 --save {}", path.display())).ok();
    let empty = rstack_tools::profile::Profile::default();
    let profile = rstack_tools::recording::open(&path, empty, None).unwrap();

    let (mut deep, mut wrong) = (0, 0);
    for (index, cell) in profile.cells.entries() {
        let has = |name| {
            profile
                .code
                .lines_of(cell.stack)
                .any(|it| profile.code.functions[it.function].name == name)
        };
        let is_guessed = profile
            .code
            .locations_of(cell.stack)
            .any(|location| location.guessed);
        let is_mixed =
            (has("for_left") && has("from_right")) || (has("for_right") && has("from_left"));

        let time = profile.value(rstack_tools::model::metric::WALL, index);
        deep += time * u64::from(has("for_left") || has("for_right"));
        wrong += time * u64::from(is_mixed && !is_guessed);
    }
    // Until two joins have differed, nothing shows that the thread changes its way.
    assert!(deep > 1_000_000 && wrong < deep / 20, "{wrong} of {deep}");
}

#[test]
fn code_that_runs_without_the_lock_is_not_blamed() {
    let target = start(fixture("waits/brief_holds.c"), "");
    for capture in CAPTURES {
        let directory = scratch();
        let path = directory.path().join("run").display().to_string();
        let blamed = folded(format!(
            "{target} --capture {capture} -r 300 -d 3 --save {path} --metric lock-blame"
        ));
        let waited = folded(format!("--open {path} --metric lock-wait")).total();

        assert_near("the time blamed", blamed.total(), waited, 0.01 * waited);
        assert!(
            blamed.under("inside") > 0.3 * waited && blamed.under("outside") < 0.02 * waited,
            "{capture}: {blamed:?}"
        );
    }
}

#[test]
fn real_programs_reach_their_roots_from_perf_samples() {
    if !with_perf_by_cpu() {
        return;
    }
    let check = |name: &str, target: &Running| {
        let profile = folded(format!("{target} -r 500 -d 2 --metric cpu"));
        let is_cut = |stack: &[String]| stack[0].starts_with("[stack cut");
        let cut: f64 = profile
            .0
            .iter()
            .filter(|(stack, _)| is_cut(stack))
            .map(|(_, time)| time)
            .sum();
        let unsampled = profile.under("[no stack: not-sampled]");
        assert!(
            cut < 0.02 * profile.total() && unsampled < 0.2 * profile.total(),
            "{name}: {profile:?}"
        );
    };

    let directory = scratch();
    let (redis, port) = servers::redis(directory.path());
    let load = servers::redis_load(port, 20_000_000);
    check("redis", &redis);
    drop(load);

    check("python", &servers::python(true));
    let go = built_by("go build -ldflags='-s -w' -o fixture $F/stacks/go/chain.go");
    check("go", &spawn(servers::attachable(go).arg("busy")).ready());
}

#[test]
fn a_target_that_changes_its_cgroup_is_still_sampled() {
    let is_hierarchy = |mount: &&str| {
        std::path::Path::new(mount)
            .join("cgroup.controllers")
            .exists()
    };
    let mount = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"]
        .into_iter()
        .find(is_hierarchy)
        .unwrap_or("/none");
    let groups = ["a", "b"].map(|name| format!("{mount}/rtop-test-{}-{name}", std::process::id()));
    if !with_perf_by_cpu()
        || !possible(
            groups
                .iter()
                .all(|group| std::fs::create_dir(group).is_ok()),
            "cgroups",
        )
    {
        return;
    }

    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let join =
        |group: &str| std::fs::write(format!("{group}/cgroup.procs"), target.to_string()).unwrap();
    join(&groups[0]);
    let before = folded(format!("{target} -d 1 --metric cpu"));
    let tool = start_rtop(&format!(
        "{target} -d 4 --from 3 --metric cpu --export folded=-"
    ))
    .sampling();
    tool.await_ticks(5);
    join(&groups[1]);
    let after = tool.finish();

    drop(target);
    groups.iter().for_each(|group| {
        until("the group is removed", || {
            std::fs::remove_dir(group).is_ok()
        })
    });
    for profile in [before, Folded::parse(&after.ok().stdout)] {
        assert!(
            profile.under("middle") > 0.8 * profile.total(),
            "{profile:?}"
        );
    }
}

#[test]
fn running_out_of_descriptors_is_said_as_that() {
    let target = start(fixture("harm/lifecycle.c"), "overlap");
    let tool = start_rtop(&format!("{target} --export json=-")).sampling();
    tool.await_ticks(5);

    let none = rustix::process::Rlimit {
        current: Some(3),
        maximum: Some(3),
    };
    rustix::process::prlimit(
        rustix::process::Pid::from_raw(tool.pid()),
        rustix::process::Resource::Nofile,
        none,
    )
    .unwrap();
    let output = tool.finish().exits(1);
    assert_has(&output.stderr, "ran out of file descriptors");
    assert!(
        !output.stderr.contains("exited") && number(&output.json()["duration_s"]) > 0.0,
        "{}",
        output.stderr
    );

    for program in [RSTACK, RTOP] {
        let output =
            run(command("sh").args(["-c", &format!("ulimit -n 4; exec {program} {target}")]))
                .exits(1);
        assert_has(&output.stderr, "descriptors");
    }
}
