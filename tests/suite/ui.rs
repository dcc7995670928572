//! The real binary in a real terminal, which tmux provides.

use crate::harness::*;
use tempfile::TempDir;

struct Terminal(TempDir);

impl Terminal {
    /// Runs a line in an interactive shell, on a tmux server of its own.
    fn new(line: &str) -> Terminal {
        let terminal = Terminal(scratch());
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "100",
            "-y",
            "30",
            "-c",
            terminal.0.path().to_str().unwrap(),
            "PS1='shell> ' exec bash --norc",
        ]);
        terminal.shows("shell>");
        terminal.press(&[line, "Enter"]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        run(command("tmux")
            .args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.0.path().join("socket"))
            .args(arguments))
        .stdout
    }

    fn press(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    #[track_caller]
    fn shows(&self, part: &str) -> String {
        let start = std::time::Instant::now();
        eventually(part, || {
            let screen = self.tmux(&["capture-pane", "-p"]);
            assert!(
                start.elapsed() < DEADLINE / 4,
                "{part:?} is not on the screen:\n{screen}"
            );
            Some(screen).filter(|screen| screen.contains(part))
        })
    }

    #[track_caller]
    fn shows_all(&self, parts: &[&str]) {
        for part in parts {
            self.shows(part);
        }
    }

    /// Checks that the shell has its screen and its line discipline back.
    #[track_caller]
    fn is_restored(&self, mark: u32) {
        until("the screen is restored", || {
            self.tmux(&[
                "display",
                "-p",
                "#{alternate_on}#{mouse_any_flag}#{cursor_flag}",
            ])
            .trim()
                == "001"
        });
        self.press(&[
            &format!("echo status=$?,$(({mark}+1)),$(stty -a | grep -c -e -icanon)"),
            "Enter",
        ]);
        self.shows(&format!(",{},0", mark + 1));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

/// tmux leaves our family of processes, and with it the fixtures' invitation.
fn may_attach() -> bool {
    possible(
        is_root()
            || std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
                .map_or(true, |scope| scope.trim() == "0"),
        "root, or no Yama",
    )
}

#[test]
fn threads_functions_and_locks_are_live_and_q_exports() {
    if !may_attach() {
        return;
    }
    let target = start(fixture("demo.c"), "");
    let terminal = Terminal::new(&format!("{RTOP} --attach {target} --export callgrind"));
    terminal.shows_all(&[
        "attached",
        "auditor",
        "threads wait for accounts_lock, held in write_ledger",
    ]);
    terminal.press(&["2", "m"]);
    terminal.shows_all(&["of cpu", "compound_interest", "round_cents"]);
    terminal.press(&["4", "/", "round_c", "Enter"]);
    terminal.shows_all(&["Flame graph", "% matches", "*round_cents"]);
    terminal.press(&["8"]);
    terminal.shows_all(&["void round_cents(void)", "Instructions in fixture"]);
    terminal.press(&["7"]);
    terminal.shows_all(&["CPUs used", "CONTEXT-SWITCHES", "█"]);
    // A click on the fifth tab, as a terminal reports it.
    let screen = terminal.shows("5 Locks");
    let (row, column) = screen
        .lines()
        .enumerate()
        .find_map(|(row, line)| Some((row, line.find("5 Locks")?)))
        .unwrap();
    terminal.press(&["-l", &format!("\x1b[<0;{};{}M", column + 1, row + 1)]);
    terminal.shows_all(&["mutex accounts_lock", "write_ledger at demo.c"]);
    terminal.press(&["C-z"]);
    terminal.is_restored(10);
    assert!(target.is_free());
    terminal.press(&["fg", "Enter"]);
    terminal.shows("MEAN WAITERS");
    terminal.tmux(&["resize-window", "-x", "20", "-y", "3"]);
    terminal.press(&["1", "2", "3", "4", "5", "?", "x"]);
    terminal.tmux(&["resize-window", "-x", "100", "-y", "30"]);
    terminal.shows("Held in");
    terminal.press(&["q"]);
    terminal.is_restored(20);
    terminal.shows("status=0,21");
    assert!(
        terminal
            .0
            .path()
            .join(format!("callgrind.out.{target}"))
            .exists()
            && target.is_free()
    );
}

#[test]
fn a_deadlock_raises_a_banner_and_the_data_outlives_the_target() {
    if may_attach() {
        let target = start(fixture("waits/deadlock.c"), "2");
        let terminal = Terminal::new(&format!("{RTOP} {target}"));
        terminal.shows("DEADLOCK  LWP");
        drop(target);
        terminal.press(&["!"]);
        terminal.shows_all(&["EXITED", "take at deadlock.c"]);
        terminal.press(&["C-c"]);
        terminal.is_restored(1);
    }
}

#[test]
fn a_picked_process_has_its_leak_found_exported_and_reopened() {
    if !may_attach() {
        return;
    }
    let target = start(fixture("heap/forgetful.cpp"), "");
    let force = heap::flag().trim_start_matches("--heap");
    let terminal = Terminal::new(&format!("{RTOP} --save run {force}"));
    terminal.shows("Choose a process");
    terminal.press(&["/", &target.to_string()]);
    terminal.shows(&format!(">{:>7} ", target.pid()));
    terminal.press(&["Enter"]);
    terminal.shows(&format!("(pid {target})  attached"));
    terminal.press(&["H"]);
    terminal.shows("Track the heap?");
    assert_eq!(heap::hooked_words(target.pid()), 0);
    terminal.press(&["y"]);
    terminal.shows("so far, from remember at forgetful.cpp");
    terminal.press(&["Enter", "Enter"]);
    terminal.shows_all(&["/* the leak */", "m:inuse-space"]);
    terminal.press(&["e", "j", "j", "j", "Enter", "C-u", "leak", "Enter"]);
    terminal.shows("Wrote leak");
    assert!(
        Folded::parse(&std::fs::read_to_string(terminal.0.path().join("leak")).unwrap())
            .under("remember(long)")
            > 1e5
    );
    terminal.press(&["6", "H", "y"]);
    terminal.shows("Stopped. Heap");
    until("the hooks are out", || {
        heap::hooked_words(target.pid()) == 0
    });
    terminal.press(&["o"]);
    terminal.shows_all(&["The memory of process", "Who holds it", "-> map node"]);
    terminal.press(&["Escape"]);
    terminal.shows("Stopped. Heap");
    terminal.press(&["d"]);
    terminal.shows("detached");
    terminal.press(&["q"]);
    terminal.is_restored(1);
    terminal.press(&[&format!("{RTOP} --open run --diff run"), "Enter"]);
    terminal.shows_all(&["recording", "Functions against the base"]);
    terminal.press(&["6"]);
    terminal.shows("remember at forgetful.cpp");
}

#[test]
fn a_frame_shows_its_arguments_and_a_signal_restores_the_terminal() {
    if may_attach() {
        let target = start(fixture_with("parked.c", "-O0"), "1 3 0").settled(0);
        let terminal = Terminal::new(&format!("NO_COLOR=1 {RTOP} {target}"));
        terminal.shows("condition variable");
        terminal.press(&["/", "condition", "Enter", "a"]);
        terminal.shows_all(&["descend (depth=1)", "descend (depth=3)"]);
        let (screen, colour) = (
            terminal.tmux(&["capture-pane", "-p", "-e"]),
            regex::Regex::new("\x1b\\[[349][0-8]").unwrap(),
        );
        assert!(
            screen.contains('\x1b') && !colour.is_match(&screen),
            "{screen:?}"
        );
        let shell = terminal
            .tmux(&["display", "-p", "#{pane_pid}"])
            .trim()
            .parse()
            .unwrap();
        signal(children_of(shell)[0], libc::SIGTERM);
        terminal.is_restored(1);
    }
}

#[test]
fn a_closed_terminal_still_gets_its_exports_written() {
    if may_attach() {
        let (target, directory) = (start(fixture("demo.c"), ""), scratch());
        let terminal = Terminal::new(&format!(
            "{RTOP} {target} --export json={}/out",
            directory.path().display()
        ));
        terminal.shows("auditor");
        drop(terminal);
        until("the export is written", || {
            directory.path().join("out").exists()
        });
    }
}

#[test]
fn a_long_run_without_the_ui_shows_progress() {
    if may_attach() {
        let target = start(fixture("demo.c"), "");
        let terminal = Terminal::new(&format!("{RTOP} {target} --no-tui -d 10m --export json"));
        terminal.shows(" of 600 s, 7 threads");
        terminal.press(&["C-c"]);
        terminal.shows("wrote rtop.");
    }
}

#[test]
fn the_log_waits_until_the_screen_is_given_back() {
    if !may_attach() {
        return;
    }
    let target = start(fixture("demo.c"), "");
    let terminal = Terminal::new(&format!("{RTOP} -vv --attach {target}"));

    let screen = terminal.shows("held in write_ledger");
    assert!(!screen.contains("rtop: ["), "{screen}");

    terminal.press(&["q"]);
    terminal.is_restored(10);
    assert_has(
        &terminal.tmux(&["capture-pane", "-p", "-S", "-"]),
        "rtop: [",
    );
}

#[test]
fn the_tasks_view_has_a_leak_of_goroutines_and_leads_to_its_source() {
    let target = runtimes::go("", "leak");
    // At this rate, hardly ever does a sample fall in a goroutine that only waits.
    let terminal = Terminal::new(&format!("{RTOP} --attach {target} -r 5"));
    terminal.shows(" 0 Tasks");
    terminal.press(&["0"]);

    terminal.shows_all(&[
        "tasks, by where they are",
        "main.forgotten at scenes.go:",
        "waiting on a channel",
        "Created by main.leak at scenes.go:",
        "GROWING goroutines +",
    ]);
    terminal.press(&["Enter"]);
    terminal.shows("<-reply /* the leak */");
}

#[test]
fn a_key_traces_the_function_under_the_cursor() {
    if !may_attach() || !with_perf_samples() {
        return;
    }
    let target = start(fixture("demo.c"), "");
    let terminal = Terminal::new(&format!("{RTOP} --attach {target}"));
    terminal.shows("write_ledger");
    terminal.press(&["c"]);
    terminal.shows("Nothing has been counted");

    terminal.press(&["2", "/", "write_ledger", "Enter", "x"]);
    terminal.shows("Tracing write_ledger");
    terminal.press(&["c"]);
    terminal.shows_all(&[
        "Calls that took from this long",
        "audit at demo.c",
        "sleeping in write_ledger",
    ]);
    terminal.press(&["x"]);
    terminal.shows("write_ledger (ended)");
    until("the code is as it was", || {
        heap::changed_code(target.pid()) == 0
    });
}

#[test]
fn the_findings_of_the_checks_lead_to_their_views() {
    let directory = scratch();
    let path = directory.path().join("run");
    std::fs::write(&path, crate::recordings::released(9)).unwrap();
    let terminal = Terminal::new(&format!("{RTOP} --open {}", path.display()));

    terminal.shows("write after free of 32 bytes");
    terminal.press(&["!"]);
    terminal.shows("  written in touch at shop.c:8");
    terminal.press(&["5"]);
    terminal.shows_all(&[
        "stock and orders are taken in both orders",
        "takes stock while it holds orders, in refill",
        "TAKEN",
        "2.2 ms mutex stock",
    ]);
}

#[test]
fn many_processes_start_from_a_table_and_attaching_adds_blocked_time() {
    let Some(cgroup) = cgroup::Cgroup::new() else {
        return;
    };
    let bank = cgroup.below("bank.service");
    let target = spawn(&mut bank.command(fixture("demo.c"))).ready();
    let terminal = Terminal::new(&format!("{RTOP} --cgroup {} --save run", cgroup.path));
    terminal.tmux(&["resize-window", "-x", "80", "-y", "24"]);
    terminal.shows_all(&[
        "bank.service",
        &target.to_string(),
        "round_cents",
        "Enter attach",
    ]);

    terminal.press(&["Enter"]);
    terminal.shows_all(&["attached", "threads wait for accounts_lock"]);
    terminal.press(&["q"]);
    terminal.shows_all(&["Containers and their processes", "BLOCKED"]);
    assert!(target.is_free());

    terminal.press(&["c"]);
    terminal.shows_all(&["of cpu", "compound_interest"]);
    terminal.press(&["1"]);
    terminal.shows("That view needs one process");
    terminal.press(&["q"]);
    terminal.shows("Containers and their processes");
    terminal.press(&["q"]);
    terminal.is_restored(10);

    terminal.press(&[&format!("clear; {RTOP} --open run"), "Enter"]);
    terminal.shows_all(&["bank.service", "Enter its CPU time"]);
    terminal.press(&["q"]);
    terminal.is_restored(20);
}
