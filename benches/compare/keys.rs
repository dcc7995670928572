//! How soon the UI answers a key on a huge profile, and what it uses while paused. It runs on a
//! pseudo-terminal.

use crate::harness::*;
use crate::median;
use rstack_tools::model::record::{CallRecord, LocationRecord, Record, Run, State};
use rstack_tools::model::{LocationId, StackId, ThreadId};
use rstack_tools::recording::Writer;
use rustix::pty::{self, OpenptFlags};
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Child;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

const THREADS: u32 = 5000;
const STACKS: usize = 100_000;
const FUNCTIONS: u32 = 20_000;
/// Each changes the screen. They visit every view, and search, sort, drill and change what is in
/// force.
const KEYS: &str =
    "jjGgss2jjsslj3jjlh4jj\r\x7f/17\rnn3n2n5671\r\r\r\x7f\x7f\x7fm4mM2Mt3t4TTiibjlbww8j1";
/// Output that follows within this time belongs to the same drawing.
const BURST: Duration = Duration::from_millis(2);

/// 100,000 distinct stacks, about 25 frames deep, spread over 5,000 threads.
fn record(path: &Path) {
    let (mut writer, mut random) = (
        Writer::create(path, u64::MAX).unwrap(),
        fastrand::Rng::with_seed(1),
    );
    writer.add(&Record::Run(Run {
        pid: 1,
        command: "huge".into(),
        rate_hz: 99.0,
        ..Run::default()
    }));
    for function in 0..FUNCTIONS {
        let name = format!(
            "server::part{}::Handler<int, std::string>::step{function}(Request const&)",
            function % 97
        );
        let call = CallRecord {
            function: Some(name),
            file: Some("server.cpp".into()),
            line: Some(function),
            ..CallRecord::default()
        };
        writer.add(&Record::Location(LocationRecord {
            address: function.into(),
            calls: vec![call],
            ..LocationRecord::default()
        }));
    }
    (0..THREADS).for_each(|id| {
        writer.add(&Record::Thread {
            pid: 1,
            tid: id as i32 + 1,
            name: format!("worker-{id}"),
        })
    });
    // Each level has half as many stacks again as the one above, and the last has those that are
    // sampled.
    let (mut above, mut next) = (0..0, 0);
    for height in (0..25).rev() {
        let level = next..next + (STACKS as f64 / 1.5_f64.powi(height)) as u32;
        for stack in level.clone() {
            let caller = (!above.is_empty()).then(|| above.start + stack % above.len() as u32);
            writer.add(&Record::Stack {
                caller: caller.map(StackId),
                location: LocationId(random.u32(..FUNCTIONS)),
            });
        }
        (next, above) = (level.end, level);
    }
    for (stack, thread) in above.zip((0..THREADS).cycle()) {
        let elapsed = random.u64(500_000..1_500_000);
        (thread == 0).then(|| {
            writer.add(&Record::Tick {
                elapsed: elapsed + 1_500_000,
                taken: THREADS,
                due: THREADS,
                lost: 0,
            })
        });
        writer.add(&Record::Enter {
            thread: ThreadId(thread),
            ago: elapsed,
            stack: StackId(stack),
            state: if random.bool() {
                State::RUNNING
            } else {
                State::QUEUED
            },
        });
    }
    writer.add(&Record::End);
    writer.flush();
}

struct Ui {
    child: Child,
    keyboard: File,
    output: Receiver<(Instant, Vec<u8>)>,
}

impl Ui {
    fn start(arguments: &str) -> Ui {
        let master =
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        let side = || {
            pty::ioctl_tiocgptpeer(
                &master,
                OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
            )
            .unwrap()
        };
        let script = format!("stty cols 250 rows 70; exec {RTOP} {arguments}");
        let child = command("setsid")
            .args(["--ctty", "sh", "-c", &script])
            .env("TERM", "xterm")
            .stdin(side())
            .stdout(side())
            .stderr(side())
            .spawn();
        let (keyboard, (sender, output)) = (File::from(master), mpsc::channel());
        let (mut screen, mut bytes) = (keyboard.try_clone().unwrap(), vec![0; 1 << 16]);
        std::thread::spawn(move || {
            while screen.read(&mut bytes).is_ok_and(|length| {
                sender
                    .send((Instant::now(), bytes[..length].to_vec()))
                    .is_ok()
            }) {}
        });
        let ui = Ui {
            child: child.unwrap(),
            keyboard,
            output,
        };
        while !String::from_utf8_lossy(&ui.output.recv_timeout(DEADLINE).unwrap().1)
            .contains("quit")
        {}
        ui
    }

    /// When the next drawing was complete, and whether it says that its figures are yet to come.
    fn drawing(&self) -> (Instant, bool) {
        let first = self.output.recv_timeout(DEADLINE).unwrap();
        let parts: Vec<_> = [first]
            .into_iter()
            .chain(std::iter::from_fn(|| self.output.recv_timeout(BURST).ok()))
            .collect();
        let bytes: Vec<u8> = parts.iter().flat_map(|(_, bytes)| bytes).copied().collect();
        (
            parts[parts.len() - 1].0,
            String::from_utf8_lossy(&bytes).contains("updating"),
        )
    }

    /// The milliseconds until the screen has answered, and until it has its new figures.
    fn press(&mut self, key: u8) -> [f64; 2] {
        while self.output.recv_timeout(10 * BURST).is_ok() {}
        let start = Instant::now();
        self.keyboard.write_all(&[key]).unwrap();
        let (answered, is_updating) = self.drawing();
        [
            answered,
            if is_updating {
                self.drawing().0
            } else {
                answered
            },
        ]
        .map(|at| 1e3 * (at - start).as_secs_f64())
    }

    fn report(&mut self, title: &str) {
        let times: Vec<[f64; 2]> = KEYS.bytes().map(|key| self.press(key)).collect();
        let [answers, figures] =
            [0, 1].map(|which| times.iter().map(|time| time[which]).collect::<Vec<_>>());
        let slowest = |times: &[f64]| {
            let index = (0..times.len())
                .max_by(|&a, &b| times[a].total_cmp(&times[b]))
                .unwrap();
            format!(
                "{:.0} ms (after {:?})",
                times[index],
                &KEYS[index.saturating_sub(3)..=index]
            )
        };
        println!("{title}: {} keys at 250x70", times.len());
        println!(
            "  answered in {:.1} ms (median), at most {}; new figures after at most {}",
            median(answers.clone()),
            slowest(&answers),
            slowest(&figures)
        );
    }

    /// In percent of a core, without the threads that sample.
    fn drawing_cpu(&self) -> f64 {
        let pid = self.child.id() as i32;
        let used = || {
            let draws = |&tid: &i32| tid == pid || status_of(tid, "Name") == "summary";
            let time = |tid| {
                std::fs::read_to_string(format!("/proc/{tid}/schedstat"))
                    .unwrap()
                    .split(' ')
                    .next()
                    .unwrap()
                    .parse::<f64>()
                    .unwrap()
            };
            threads_of(pid)
                .into_iter()
                .filter(draws)
                .map(time)
                .sum::<f64>()
        };
        let before = used();
        std::thread::sleep(Duration::from_secs(5));
        (used() - before) / 5e7
    }
}

impl Drop for Ui {
    fn drop(&mut self) {
        self.keyboard.write_all(b"\x03").unwrap();
        assert!(self.child.wait().unwrap().success());
    }
}

pub fn run() {
    let directory = scratch();
    let path = directory.path().join("run");
    record(&path);
    Ui::start(&format!("--open {}", path.display()))
        .report("A recording of 5,000 threads and 100,000 stacks");
    let target = start(fixture("parked.c"), "5000 20 1").settled(1);
    let mut ui = Ui::start(&format!("{target} --save {}", path.display()));
    std::thread::sleep(Duration::from_secs(2));
    ui.report("A live process of 5,000 threads");
    let running = ui.drawing_cpu();
    ui.press(b' ');
    println!(
        "  drawing takes {running:.2}% of a core, and {:.2}% while paused",
        ui.drawing_cpu()
    );
    drop(ui);
    println!(
        "  meanwhile it sampled at {:.1} Hz of 99",
        number(&summary(format!("--open {}", path.display()))["achieved_hz"])
    );
}
