//! What rtop costs when it stays on, and that it does not grow. It sees only a cgroup or a pid
//! namespace that is made for it.

use crate::harness::cgroup::Cgroup;
use crate::harness::*;
use crate::sampling::peak_megabytes;
use rstack_tools::sys::clock;
use std::thread::sleep;
use std::time::{Duration, Instant};

const WARM_UP: Duration = Duration::from_secs(10);
const WINDOW: Duration = Duration::from_secs(30);

const SOAK_MINUTES: usize = 20;
/// Growth is judged from this minute on, by the peaks of the first and the last so many minutes.
const SETTLED_FROM: usize = 2;
const COMPARED_MINUTES: usize = 4;
const LOOKS_IN_A_MINUTE: u32 = 12;

/// Builds a program that differs each time, runs it and deletes it, for ever.
const BUILDS: &str = r#"
round=0
while round=$((round + 1)); do
    gcc -O2 -pthread -DWORK=work_$round "$F/always/burn.c" -o built-$round
    ./built-$round 150
    rm built-$round
    [ $((round % 5)) != 0 ] || g++ -std=c++17 -O1 -S "$F/waits/accounts.cpp" -o /dev/null
    sleep 0.5
done"#;

/// Starts a fresh copy of a server, loads it, ends it and deletes it, for ever.
const SERVERS: &str = r#"
while true; do
    cp "$(command -v redis-server)" shop
    ./shop --port 0 --unixsocket socket --save '' >/dev/null &
    sleep 2
    redis-benchmark -s socket -q -n 20000 -t set,lpush,sadd >/dev/null
    python3 -c 'import json; [json.dumps(list(range(999))) for _ in range(3000)]'
    sleep 2
    kill $!
    wait
    rm shop
done"#;

/// The share of a core that a tool takes once it has settled, in percent, and its peak memory.
fn measure(tool: Running) -> (f64, f64) {
    sleep(WARM_UP);
    let (start, before) = (Instant::now(), clock::of_process(tool.pid()).unwrap());
    sleep(WINDOW);

    let used = clock::of_process(tool.pid()).unwrap() - before;
    let figures = (
        100.0 * used.div_duration_f64(start.elapsed()),
        peak_megabytes(tool.pid()),
    );
    signal(tool.pid(), libc::SIGINT);
    tool.finish();
    figures
}

pub fn cost() {
    let Some(cgroup) = Cgroup::new() else { return };
    let directory = scratch();
    let (burn, path) = (fixture("always/burn.c"), directory.path().display());

    for count in [500, 5000] {
        // Each uses a millisecond now and then, and all together about one CPU.
        let script = format!(
            "exec 3<&0; for _ in $(seq {count}); do {} 1 {count} <&3 >/dev/null & done; \
             echo ready; F={}; {BUILDS}",
            burn.display(),
            source("").display()
        );
        let crowd = cgroup.below("crowd");
        let _load = crowd.start_script(directory.path(), &script).ready();
        println!("{count} processes that all run, and a build, at 99 Hz");

        let perf =
            format!("record -q -N -a -e cpu-clock -F 99 --call-graph dwarf -o {path}/perf.data");
        for (name, program, arguments) in [
            (
                "rtop --keep 30s",
                RTOP,
                format!("--keep 30s --cgroup {}", cgroup.path),
            ),
            ("rtop", RTOP, format!("--cgroup {}", cgroup.path)),
            (
                "perf record",
                "perf",
                format!("{perf} --synth=no -G {}", &cgroup.path[1..]),
            ),
        ] {
            let (cpu, megabytes) = measure(start_tool(program, &arguments));
            println!("  {name:<16} {cpu:>5.2}% of a core, {megabytes:>4.0} MB");
        }
        let written = directory.path().join("perf.data").metadata().unwrap().len();
        println!(
            "  perf has written {:.0} MB, and has yet to unwind them",
            written as f64 / 1e6
        );
    }
}

/// The most that a process has held within a minute.
#[derive(Clone, Copy, Default)]
struct Peaks {
    megabytes: f64,
    descriptors: usize,
    deleted_files: usize,
}

impl Peaks {
    fn of(pid: i32) -> Peaks {
        let kib: f64 = status_of(pid, "VmRSS")
            .trim_end_matches(" kB")
            .parse()
            .unwrap();
        let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap();
        let maps = rstack_tools::target::maps::parse(&maps);
        Peaks {
            megabytes: kib * 1024.0 / 1e6,
            descriptors: std::fs::read_dir(format!("/proc/{pid}/fd"))
                .unwrap()
                .count(),
            deleted_files: maps.iter().filter(|it| it.deleted).count(),
        }
    }

    fn max(self, other: Peaks) -> Peaks {
        Peaks {
            megabytes: self.megabytes.max(other.megabytes),
            descriptors: self.descriptors.max(other.descriptors),
            deleted_files: self.deleted_files.max(other.deleted_files),
        }
    }
}

fn assert_level(name: &str, minutes: &[Peaks]) {
    let peak_of = |minutes: &[Peaks]| minutes.iter().copied().fold(Peaks::default(), Peaks::max);
    let early = peak_of(&minutes[SETTLED_FROM..][..COMPARED_MINUTES]);
    let late = peak_of(&minutes[minutes.len() - COMPARED_MINUTES..]);

    assert!(
        late.megabytes <= 1.1 * early.megabytes,
        "the memory of {name} grows"
    );
    assert!(
        late.descriptors <= early.descriptors + 4,
        "the descriptors of {name} grow"
    );
    assert!(
        late.deleted_files <= 2 * early.deleted_files + 4,
        "{name} keeps deleted files"
    );
}

/// The oldest comes first. The machine's pids may have wrapped around in between, so the order is
/// that of the pids in the new namespace.
fn children_by_age(parent: i32) -> Vec<i32> {
    let mut children = children_of(parent);
    children.sort_by_key(|&pid| {
        let pids = status_of(pid, "NSpid");
        pids.split_whitespace().last()?.parse::<i32>().ok()
    });
    children
}

/// One recorder has all processes, and another follows the server through its restarts.
pub fn soak() {
    if !with_namespaces() || !with_perf_by_cpu() {
        return;
    }
    let directory = scratch();
    let options = [
        "--all --incidents of-all",
        "shop --trigger exit --incidents of-shop",
    ];
    let script = format!(
        "for options in '{}' '{}'; do {RTOP} --keep 30s --max-incidents 5 $options & sleep 1; done; \
         nice sh -ec \"$0\" & nice sh -ec \"$1\" & echo ready; read end",
        options[0], options[1]
    );
    let mut namespace = command("unshare");
    namespace.args([
        "-pf",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-c",
        &script,
        BUILDS,
        SERVERS,
    ]);
    let namespace = spawn(namespace.env("F", source("")).current_dir(directory.path())).ready();
    let children = children_by_age(namespace.child());

    let mut minutes = [Vec::new(), Vec::new()];
    println!("{:>6} {:>28} {:>28}", "", "--all", "a server that restarts");
    println!("minute{}", "       MB  descriptors deleted".repeat(2));
    for minute in 1..=SOAK_MINUTES {
        let mut peaks = [Peaks::default(); 2];
        signal(children[0], libc::SIGUSR1);
        for _ in 0..LOOKS_IN_A_MINUTE {
            sleep(Duration::from_secs(60) / LOOKS_IN_A_MINUTE);
            peaks = std::array::from_fn(|index| peaks[index].max(Peaks::of(children[index])));
        }

        print!("{minute:>6}");
        for (list, peaks) in minutes.iter_mut().zip(peaks) {
            print!(
                " {:>8.1} {:>12} {:>7}",
                peaks.megabytes, peaks.descriptors, peaks.deleted_files
            );
            list.push(peaks);
        }
        println!();
    }

    assert_eq!(
        children_by_age(namespace.child()),
        children,
        "the load has ended"
    );
    for (name, minutes) in options.iter().zip(&minutes) {
        assert_level(name, minutes);
    }
    for (folder, expected) in [("of-all", "[gcc]"), ("of-shop", "aeMain")] {
        let read =
            format!("for file in {folder}/*.rtop; do {RTOP} --open $file --export folded=-; done");
        assert_has(&shell(directory.path(), &read), expected);
        let recordings = shell(directory.path(), &format!("ls {folder}/*.rtop"));
        assert!(
            (5..=6).contains(&recordings.lines().count()),
            "{recordings}"
        );
    }
}
