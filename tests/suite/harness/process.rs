//! Running targets and tools.

use super::{DEADLINE, system, until};
use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub const RSTACK: &str = env!("CARGO_BIN_EXE_rstack");
pub const RTOP: &str = env!("CARGO_BIN_EXE_rtop");

/// A command that neither reaches a debuginfod server nor touches the user's recordings.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_remove("DEBUGINFOD_URLS")
        .env("XDG_CACHE_HOME", super::run_directory().join("cache"))
        .env("XDG_STATE_HOME", super::run_directory().join("state"));
    command
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn exits(self, code: i32) -> Output {
        assert_eq!(
            self.code,
            Some(code),
            "signal {:?}\n{}\n{}",
            self.signal,
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn ok(self) -> Output {
        self.exits(0)
    }

    /// Checks for this status, and for a single line on standard error that has `part`.
    #[track_caller]
    pub fn fails(self, code: i32, part: &str) -> Output {
        assert!(
            self.stderr.contains(part) && self.stderr.lines().count() == 1,
            "expected one line with {part:?}:\n{}",
            self.stderr
        );
        self.exits(code)
    }
}

/// A child in a process group of its own, all of which ends when this is dropped.
pub struct Running {
    child: Child,
    lines: Receiver<String>,
    stderr: Option<JoinHandle<String>>,
    is_reaped: bool,
}

#[track_caller]
pub fn spawn(command: &mut Command) -> Running {
    spawn_with_streams(
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped()),
    )
}

/// As [`spawn`], with the standard streams that `command` has. One that is not piped reads as empty.
#[track_caller]
pub fn spawn_with_streams(command: &mut Command) -> Running {
    fn or_empty(stream: Option<impl Read + Send + 'static>) -> Box<dyn Read + Send> {
        match stream {
            Some(stream) => Box::new(stream),
            None => Box::new(std::io::empty()),
        }
    }
    system::verify();

    let started = command.process_group(0).spawn();
    let mut child = started.unwrap_or_else(|error| {
        panic!(
            "cannot run {:?} ({error}); scripts/install-tools installs what is needed",
            command.get_program()
        )
    });
    let mut stdout = BufReader::new(or_empty(child.stdout.take()));
    let mut stderr = or_empty(child.stderr.take());

    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        let mut line = Vec::new();
        while stdout
            .read_until(b'\n', &mut line)
            .is_ok_and(|length| length > 0)
        {
            let _ = sender.send(String::from_utf8_lossy(&line).into_owned());
            line.clear();
        }
    });
    let stderr = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = stderr.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    });
    Running {
        child,
        lines,
        stderr: Some(stderr),
        is_reaped: false,
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Output {
    spawn(command).finish()
}

/// `arguments` are split at spaces.
#[track_caller]
pub fn rstack(arguments: &str) -> Output {
    run(command(RSTACK).args(arguments.split_whitespace()))
}

#[track_caller]
pub fn rtop(arguments: &str) -> Output {
    start_rtop(arguments).finish()
}

#[track_caller]
pub fn start_rtop(arguments: &str) -> Running {
    start_tool(RTOP, arguments)
}

/// Starts a tool that heeds signals even if we were told to ignore them, as by `nohup` or a
/// script's `&`.
#[track_caller]
pub fn start_tool(program: &str, arguments: &str) -> Running {
    let tool = spawn(
        command("env")
            .args(["--default-signal", program])
            .args(arguments.split_whitespace()),
    );
    until("the tool runs", || {
        std::path::Path::new(program).ends_with(status_of(tool.pid(), "Name"))
    });
    tool
}

/// Starts a fixture, and waits for it to say that it is ready.
#[track_caller]
pub fn start(program: impl AsRef<OsStr>, arguments: &str) -> Running {
    spawn(command(program).args(arguments.split_whitespace())).ready()
}

/// Signals a process, or with a negative id a group, that we started.
pub fn signal(pid: i32, signal: i32) {
    if let Some(id) = rustix::process::Pid::from_raw(pid.abs()) {
        let signal = rustix::process::Signal::from_named_raw(signal).unwrap();
        let _ = if pid < 0 {
            rustix::process::kill_process_group(id, signal)
        } else {
            rustix::process::kill_process(id, signal)
        };
    }
}

pub fn threads_of(pid: i32) -> Vec<i32> {
    fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn children_of(parent: i32) -> Vec<i32> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| status_of(pid, "PPid") == parent.to_string())
        .collect()
}

/// A line of a thread's `status`. Empty if it is gone.
pub fn status_of(tid: i32, key: &str) -> String {
    let status =
        String::from_utf8_lossy(&fs::read(format!("/proc/{tid}/status")).unwrap_or_default())
            .into_owned();
    status
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))
        .unwrap_or_default()
        .trim()
        .to_owned()
}

/// Waits until all threads but `running` have stayed blocked from one look to the next.
#[track_caller]
pub fn settle(pid: i32, running: usize) {
    let look = || {
        threads_of(pid)
            .into_iter()
            .map(|tid| {
                (
                    status_of(tid, "State"),
                    status_of(tid, "voluntary_ctxt_switches"),
                )
            })
            .collect::<Vec<_>>()
    };
    until("its threads have blocked", || {
        let (before, after) = (look(), look());
        before.len() == after.len()
            && before
                .iter()
                .zip(&after)
                .filter(|(before, after)| before != after || after.0.starts_with('R'))
                .count()
                <= running
    });
}

impl Running {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        self.lines.recv_timeout(DEADLINE).unwrap_or_else(|_| {
            signal(-self.pid(), libc::SIGKILL);
            panic!(
                "the process printed no line: {}",
                self.stderr.take().unwrap().join().unwrap()
            )
        })
    }

    #[track_caller]
    pub fn ready(mut self) -> Running {
        assert_eq!(self.line(), "ready\n");
        system::verify_process(self.pid());
        self
    }

    #[track_caller]
    pub fn settled(self, running: usize) -> Running {
        settle(self.pid(), running);
        self
    }

    /// Sends a line.
    pub fn nudge(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    /// Sends a line, and reads the numbers from an answer such as `harm=0 rounds=7`.
    #[track_caller]
    pub fn ask_all(&mut self) -> Vec<f64> {
        self.nudge();
        self.line()
            .split_whitespace()
            .map(|pair| pair.split_once('=').unwrap().1.parse().unwrap())
            .collect()
    }

    #[track_caller]
    pub fn ask(&mut self) -> [f64; 2] {
        self.ask_all().try_into().unwrap()
    }

    /// The process that this one, such as `unshare -f`, has started.
    pub fn child(&self) -> i32 {
        super::eventually("it has a child", || {
            children_of(self.pid()).first().copied()
        })
    }

    pub fn thread_named(&self, name: &str) -> i32 {
        super::eventually("the thread has its name", || {
            threads_of(self.pid())
                .into_iter()
                .find(|&tid| status_of(tid, "Name") == name)
        })
    }

    /// Waits until an rtop has begun to sample.
    pub fn sampling(self) -> Running {
        self.thread_named("tracer");
        self
    }

    /// Waits until an rtop has slept so many times between its looks.
    pub fn await_ticks(&self, count: u32) {
        let tracer = self.thread_named("tracer");
        let sleeps = || {
            status_of(tracer, "voluntary_ctxt_switches")
                .parse::<u32>()
                .unwrap()
        };
        let before = sleeps();
        until("it has sampled for a while", || sleeps() > before + count);
    }

    pub fn is_alive(&self) -> bool {
        threads_of(self.pid())
            .into_iter()
            .any(|tid| !status_of(tid, "State").starts_with('Z'))
    }

    /// Whether it is alive, with no thread stopped or traced.
    pub fn is_free(&self) -> bool {
        let is_free = |tid| {
            ["0", ""].contains(&status_of(tid, "TracerPid").as_str())
                && !status_of(tid, "State").starts_with(['t', 'T'])
        };
        self.is_alive() && threads_of(self.pid()).into_iter().all(is_free)
    }

    pub fn close_input(&mut self) {
        drop(self.child.stdin.take());
    }

    /// Closes its input, and waits for its end.
    #[track_caller]
    pub fn finish(self) -> Output {
        self.finish_within(DEADLINE)
    }

    #[track_caller]
    pub fn finish_within(mut self, limit: Duration) -> Output {
        self.close_input();
        let (deadline, mut stdout) = (Instant::now() + limit, String::new());
        while let Ok(line) = self
            .lines
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            stdout += &line;
        }
        let status = loop {
            assert!(
                Instant::now() < deadline,
                "the process hangs; it printed:\n{stdout}"
            );
            match self.child.try_wait().unwrap() {
                Some(status) => break status,
                None => std::thread::sleep(Duration::from_micros(200)),
            }
        };
        self.is_reaped = true;
        Output {
            code: status.code(),
            signal: status.signal(),
            stdout,
            stderr: self.stderr.take().unwrap().join().unwrap(),
        }
    }
}

impl std::fmt::Display for Running {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.pid().fmt(f)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.is_reaped {
            signal(-self.pid(), libc::SIGKILL);
            let _ = self.child.wait();
            if let Some(stderr) = self.stderr.take().filter(|_| std::thread::panicking()) {
                std::thread::sleep(Duration::from_millis(100));
                stderr
                    .is_finished()
                    .then(|| eprint!("{}", stderr.join().unwrap_or_default()));
            }
        }
    }
}
