//! `--cgroup` and `--all`. Each test sees only a cgroup or a pid namespace of its own.

use super::*;
use crate::harness::cgroup::Cgroup;

fn burn(function: &str) -> PathBuf {
    fixture_with(
        "always/burn.c",
        &format!("-fomit-frame-pointer -DWORK={function}"),
    )
}

/// A copy of `burn` under a name, which is that of its process.
fn burn_as(name: &str, directory: &Path) -> PathBuf {
    let path = directory.join(name);
    shell(
        directory,
        &format!("cp {} {name}", burn(&format!("work_of_{name}")).display()),
    );
    path
}

/// Samples a cgroup for as long as `work` takes.
fn while_sampled(cgroup: &Cgroup, work: impl FnOnce()) -> Saved {
    let saved = Saved::new();
    let rtop = start_rtop(&format!("--cgroup {} -r 997 {}", cgroup.path, saved.flag()));
    rtop.thread_named("sampler");
    work();
    signal(rtop.pid(), libc::SIGINT);
    rtop.finish().ok();
    saved
}

/// The CPU time of all the processes of a name.
fn cpu_of(profile: &Value, name: &str) -> f64 {
    let processes = list(&profile["processes"]).iter();
    processes
        .filter(|it| it["name"] == name)
        .map(|it| number(&it["cpu_us"]))
        .sum()
}

#[test]
fn shares_agree_with_perf_and_with_the_processes_own_clocks() {
    let Some(cgroup) = Cgroup::new() else { return };
    let directory = scratch();
    let (web, db) = (cgroup.below("web.service"), cgroup.below("db.service"));
    let run_in = |cgroup: &Cgroup, name, turns: [&str; 2]| {
        spawn(cgroup.command(burn_as(name, directory.path())).args(turns)).ready()
    };
    let mut targets = [
        run_in(&web, "nginx", ["23", "19"]),
        run_in(&web, "php", ["7", "31"]),
        run_in(&db, "mysqld", ["11", "89"]),
    ];
    let _outsider = start(burn_as("outsider", directory.path()), "5 50");

    let mut perf = command("perf");
    perf.args([
        "record",
        "-q",
        "-N",
        "-B",
        "-a",
        "-e",
        "cpu-clock",
        "-F",
        "997",
        "-G",
        &cgroup.path[1..],
    ]);
    perf.args([
        "-o",
        "perf.data",
        "--no-bpf-event",
        "--synth=no",
        "--",
        "sh",
        "-c",
        "echo ready; cat",
    ]);
    let perf = spawn(perf.current_dir(directory.path())).ready();

    let mut used = [0.0; 3];
    let saved = while_sampled(&cgroup, || {
        let before = targets.each_mut().map(|it| it.ask_all()[0]);
        until("they have worked", || {
            used = std::array::from_fn(|index| targets[index].ask_all()[0] - before[index]);
            used.iter().sum::<f64>() > 3e6
        });
        perf.finish().ok();
    });

    let profile = saved.summary();
    let (total, all_used) = (
        number(&profile["totals"]["cpu_us"]),
        used.iter().sum::<f64>(),
    );
    let pids = shell(directory.path(), "perf script -i perf.data -F pid");
    let pids = Vec::from_iter(pids.split_whitespace());
    assert_near("the CPU time", total, all_used, 0.2 * all_used);

    for ((name, target), used) in ["nginx", "php", "mysqld"].iter().zip(&targets).zip(used) {
        let share = 100.0 * cpu_of(&profile, name) / total;
        let by_perf = pids
            .iter()
            .filter(|pid| **pid == target.to_string())
            .count();
        assert_near(name, share, 100.0 * by_perf as f64 / pids.len() as f64, 3.0);
        assert_near(name, share, 100.0 * used / all_used, 3.0);
        assert_eq!(named(&profile["processes"], name)["pid"], target.pid());
    }
    assert_eq!(
        list(&profile["processes"]).len(),
        3,
        "{}",
        profile["processes"]
    );
    assert_eq!(named(&profile["containers"], "web.service")["processes"], 2);
    assert_eq!(named(&profile["processes"], "mysqld")["cgroup"], db.path);
    assert_has(&saved.first_lines(), "work_of_nginx");
}

#[test]
fn brief_processes_have_whole_stacks_and_the_kernel_has_its_share() {
    let Some(cgroup) = Cgroup::new() else { return };
    let directory = scratch();
    burn_as("brief", directory.path());
    let script = "for round in $(seq 150); do ./brief 3; done; dd if=/dev/zero of=/dev/null bs=1M count=8000";
    let saved = while_sampled(&cgroup, || {
        cgroup.start_script(directory.path(), script).finish().ok();
    });

    let profile = saved.summary();
    let stacks = folded(saved.opened());
    assert_near("the work", stacks.under("work_of_brief"), 475e3, 125e3);
    for (stack, _) in stacks
        .0
        .iter()
        .filter(|(it, _)| it.iter().any(|name| name == "work_of_brief"))
    {
        assert!(
            stack[0] == "[brief]" && stack[1].starts_with("_start"),
            "{stack:?}"
        );
        assert!(stack.iter().any(|name| name == "handle"), "{stack:?}");
    }

    let dd = named(&profile["processes"], "dd");
    assert!(
        number(&dd["kernel_us"]) > 0.8 * number(&dd["cpu_us"]) && dd["ended"] == true,
        "{dd}"
    );
    assert!(function_names(&profile).contains(&"vfs_read [kernel]"));
    assert!(
        regex::Regex::new(r"brief \(1\d\d ended\)")
            .unwrap()
            .is_match(&saved.first_lines())
    );
}

/// The next build at a path gets the inode of the last, and without PIE the same addresses.
#[test]
fn a_program_that_is_replaced_or_executed_over_gets_no_wrong_name() {
    let Some(cgroup) = Cgroup::new() else { return };
    let directory = scratch();
    for name in ["one", "two"] {
        let program = fixture_with("always/burn.c", &format!("-no-pie -DWORK=work_of_{name}"));
        shell(
            directory.path(),
            &format!("cp {} {name}; ln -s program as_{name}", program.display()),
        );
    }
    let script = "for round in $(seq 25); do for name in one two; do \
                  cp $name program; sh -c \"exec ./as_$name 5\"; rm program; done; done; \
                  for name in one two; do cp $name program; ./as_$name 400; rm program; done";
    let saved = while_sampled(&cgroup, || {
        cgroup.start_script(directory.path(), script).finish().ok();
    });

    let stacks = folded(saved.opened());
    for name in ["one", "two"] {
        let (work, root) = (format!("work_of_{name}"), format!("[as_{name}]"));
        assert!(stacks.under(&work) > 200e3, "{stacks:?}");
        assert!(
            stacks
                .0
                .iter()
                .all(|(stack, _)| !stack.contains(&work) || stack[0] == root),
            "{stacks:?}"
        );
    }
}

#[test]
fn brief_processes_in_a_container_have_names_from_its_files() {
    let Some(cgroup) = Cgroup::new().filter(|_| with_namespaces()) else {
        return;
    };
    let directory = scratch();
    burn_as("inner", directory.path());
    let script = "mkdir app; exec unshare -mpf sh -ec 'mount -t tmpfs app app; cp inner app; \
                  for round in $(seq 100); do app/inner 4; done; echo ready; cat'";

    let saved = while_sampled(&cgroup, || {
        let container = cgroup.start_script(directory.path(), script).ready();
        // rtop needs the container's root until it has read the last samples.
        std::thread::sleep(std::time::Duration::from_secs(1));
        container.finish().ok();
    });
    assert!(folded(saved.opened()).under("work_of_inner") > 300e3);
}

#[test]
fn all_in_a_pid_namespace_is_its_processes_and_a_user_gets_their_own() {
    if !with_namespaces() || !with_perf_by_cpu() {
        return;
    }
    let directory = scratch();
    let _outsider = start(burn_as("outsider", directory.path()), "5 50");
    for name in ["roots", "users", "later"] {
        burn_as(name, directory.path());
    }
    shell(directory.path(), &format!("cp {RTOP} rtop; chmod 777 ."));

    // The last process is not started by any that the user's rtop watches.
    let nobody = format!(
        "setpriv {} env XDG_STATE_HOME=$PWD/state",
        crate::refusals::NOBODY
    );
    let profile_by = |user: &str| {
        let script = format!(
            "sleep 600 | ./roots 10 30 >/dev/null & sleep 600 | {nobody} ./users 10 30 >/dev/null & \
             {user} ./rtop --all -r 499 --export json=- & rtop=$!; \
             while kill -0 $rtop && ! grep -qs sampler /proc/$rtop/task/*/comm; do sleep 0.05; done; \
             {nobody} ./later 2500; kill $rtop; wait $rtop"
        );
        let mut namespace = command("unshare");
        namespace.args(["-pf", "--mount-proc", "sh", "-c", &script]);
        run(namespace.current_dir(directory.path()))
    };

    let profile = profile_by("").ok().json();
    assert_near("the later one", cpu_of(&profile, "later"), 2.5e6, 0.5e6);
    assert!(cpu_of(&profile, "roots") > 0.0 && cpu_of(&profile, "users") > 0.0);
    assert_eq!(cpu_of(&profile, "outsider"), 0.0);

    let level = rstack_tools::sys::kernel::setting("perf_event_paranoid");
    if possible(
        matches!(level.as_deref(), Some("1" | "2")),
        "a perf_event_paranoid of 1 or 2",
    ) {
        let output = profile_by(&nobody).ok();
        assert_has(&output.stderr, "only your own processes are sampled");

        let profile = output.json();
        let later = cpu_of(&profile, "later");
        assert!(
            later > 0.5e6 && later < 3e6 && cpu_of(&profile, "users") > 0.0,
            "{}",
            profile["processes"]
        );
        assert_eq!(
            cpu_of(&profile, "roots") + cpu_of(&profile, "outsider"),
            0.0
        );
        assert!(function_names(&profile).contains(&"work_of_users"));
    }
}

#[test]
fn an_endless_run_fires_on_the_cpu_and_lets_go_of_what_has_ended() {
    let Some(cgroup) = Cgroup::new() else { return };
    let directory = scratch();
    let program = burn_as("hog", directory.path());
    let mut recorder = Recorder::start(&format!(
        "--cgroup {} --keep 2s --trigger cpu:8%",
        cgroup.directory.display()
    ));

    let hog = spawn(cgroup.command(&program).args(["100", "0"])).ready();
    let report = fs::read_to_string(recorder.incident()).unwrap();
    let (tables, dump) = report
        .split_once("The threads of the busiest process")
        .unwrap();
    assert_has(tables, "work_of_hog");
    assert_has(dump, &format!("LWP {hog}"));
    assert_has(&files_held_by(recorder.pid), "/hog");

    hog.finish().ok();
    fs::remove_file(program).unwrap();
    until("the program is let go", || {
        !files_held_by(recorder.pid).contains("/hog")
    });
    until("its time has passed", || {
        list(&opened(&recorder.save())["modules"]).is_empty()
    });
    recorder.stop();
}

#[test]
fn every_format_can_be_exported() {
    let Some(cgroup) = Cgroup::new() else { return };
    let saved = while_sampled(&cgroup, || {
        run(cgroup.command(burn("crunch")).arg("200")).ok();
    });
    for format in crate::exports::FORMATS.iter().filter(|&&it| it != "pprof") {
        assert_has(
            &rtop(&format!("{} --export {format}=-", saved.opened()))
                .ok()
                .stdout,
            "crunch",
        );
    }

    let export = format!(
        "{RTOP} {} --export pprof; go tool pprof -top rtop.all.pb.gz",
        saved.opened()
    );
    assert_has(&shell(saved.0.path(), &export), "crunch");
}

#[test]
fn a_cgroup_that_is_made_again_is_still_sampled() {
    let Some(parent) = Cgroup::new() else { return };
    let first = parent.below("shop.service");
    let mut recorder = Recorder::start(&format!("--cgroup {} --trigger cpu:8%", first.path));
    drop(first);

    let second = parent.below("shop.service");
    let _hog = spawn(second.command(burn("crunch")).args(["100", "0"])).ready();
    let report = fs::read_to_string(recorder.incident()).unwrap();
    assert_has(&report, "crunch");
    assert_has(&report, "the cgroup was removed");
}

#[test]
fn a_process_has_ended_only_when_all_of_it_has() {
    let Some(cgroup) = Cgroup::new() else { return };
    let (here, there) = (cgroup.below("here"), cgroup.below("there"));
    let mut changing = spawn(&mut here.command(fixture("always/changes.c"))).ready();
    let mut mover = spawn(here.command(burn("crunch")).args(["10", "10"])).ready();
    let (changing_pid, mover_pid) = (changing.pid(), mover.pid());

    let saved = while_sampled(&cgroup, || {
        take_step(&mut changing);
        for directory in [&here.directory, &there.directory] {
            fs::write(directory.join("cgroup.procs"), mover.to_string()).unwrap();
            let before = mover.ask_all()[0];
            until("it has worked", || mover.ask_all()[0] > before + 300e3);
        }
        mover.finish().ok();
    });

    let profile = saved.summary();
    let ends_of = |pid: i32| {
        let entries = list(&profile["processes"])
            .iter()
            .filter(|it| it["pid"] == pid);
        Vec::from_iter(entries.map(|it| it["ended"] == true))
    };
    assert!(
        ends_of(changing_pid).len() >= 2 && !ends_of(changing_pid).contains(&true),
        "{}",
        profile["processes"]
    );
    assert_eq!(ends_of(mover_pid), [true, true]);
}
