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
        run(command("tmux").args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.path().join("socket")).args(arguments))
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
            assert!(start.elapsed() < DEADLINE / 4, "{part:?} is not on the screen:\n{screen}");
            Some(screen).filter(|screen| screen.contains(part))
        })
    }

    /// Checks that the shell has its screen and its line discipline back.
    #[track_caller]
    fn is_restored(&self, mark: u32) {
        until("the screen is restored", || {
            self.tmux(&["display", "-p", "#{alternate_on}#{cursor_flag}"]).trim() == "01"
        });
        self.press(&[&format!("echo status=$?,$(({mark}+1)),$(stty -a | grep -c -e -icanon)"), "Enter"]);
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
            || std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").map_or(true, |scope| scope.trim() == "0"),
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
    ["attached", "auditor", "SELF%", "clock_nanosleep"].iter().for_each(|part| drop(terminal.shows(part)));
    terminal.press(&["m"]);
    assert!(!terminal.shows("of cpu").contains("janitor  demo"));
    terminal.press(&["5"]);
    ["CPUs used", "CONTEXT-SWITCHES", "█"].iter().for_each(|part| drop(terminal.shows(part)));
    terminal.press(&["4"]);
    ["mutex accounts_lock", "write_ledger at demo.c"].iter().for_each(|part| drop(terminal.shows(part)));
    terminal.press(&["C-z"]);
    terminal.is_restored(10);
    assert!(target.is_free());
    terminal.press(&["fg", "Enter"]);
    terminal.shows("Locks by time waited");
    terminal.tmux(&["resize-window", "-x", "20", "-y", "3"]);
    terminal.press(&["1", "2", "3", "4", "?", "x"]);
    terminal.tmux(&["resize-window", "-x", "100", "-y", "30"]);
    terminal.shows("Held in");
    terminal.press(&["q"]);
    terminal.is_restored(20);
    terminal.shows("status=0,21");
    assert!(terminal.0.path().join(format!("callgrind.out.{target}")).exists() && target.is_free());
}

#[test]
fn a_deadlock_raises_a_banner_and_the_data_outlives_the_target() {
    if may_attach() {
        let target = start(fixture("waits/deadlock.c"), "2");
        let terminal = Terminal::new(&format!("{RTOP} {target}"));
        terminal.shows("DEADLOCK: LWP");
        drop(target);
        terminal.press(&["4"]);
        assert_has(&terminal.shows("EXITED"), "take at deadlock.c");
        terminal.press(&["C-c"]);
        terminal.is_restored(1);
    }
}

#[test]
fn a_closed_terminal_still_gets_its_exports_written() {
    if may_attach() {
        let (target, directory) = (start(fixture("demo.c"), ""), scratch());
        let terminal = Terminal::new(&format!("{RTOP} {target} --export json={}/out", directory.path().display()));
        terminal.shows("auditor");
        drop(terminal);
        until("the export is written", || directory.path().join("out").exists());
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
