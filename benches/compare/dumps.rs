//! How long a dump takes beside eu-stack and gdb.

use crate::harness::*;
use crate::{PARKED, median};
use std::fs;
use std::time::Instant;

/// The least DWARF of the large program.
const LARGE: u64 = 200_000_000;

pub struct Timed {
    pub milliseconds: f64,
    pub megabytes: f64,
    pub frames: usize,
    /// How many of the frames have a file and a line.
    pub lines: usize,
}

/// Runs each command in turn, so many times over, and gives the medians. A `~` stands for a space
/// within a word.
pub fn time<const N: usize>(commands: [(&str, usize); N]) -> [Timed; N] {
    let directory = scratch();
    let (out, peak) = (directory.path().join("out"), directory.path().join("peak"));
    let once = |line: &str| {
        let mut words = line.split(' ').map(|word| word.replace('~', " "));
        let mut tool = command(words.next().unwrap());
        tool.args(words)
            .stdout(fs::File::create(&out).unwrap())
            .stderr(std::process::Stdio::null());
        let start = Instant::now();
        tool.status().unwrap();
        1e3 * start.elapsed().as_secs_f64()
    };
    let mut times = [const { Vec::new() }; N];
    for round in 0..commands.iter().map(|&(_, runs)| runs).max().unwrap() {
        commands
            .iter()
            .zip(&mut times)
            .filter(|((_, runs), _)| round < *runs)
            .for_each(|((line, _), times)| times.push(once(line)));
    }
    let place = regex::Regex::new(r"\.\w+:\d+").unwrap();
    std::array::from_fn(|index| {
        once(&format!(
            "/usr/bin/time -q -f %M -o {} {}",
            peak.display(),
            commands[index].0
        ));
        let (text, kilobytes) = (
            fs::read_to_string(&out).unwrap(),
            fs::read_to_string(&peak).unwrap(),
        );
        Timed {
            milliseconds: median(times[index].clone()),
            megabytes: kilobytes.trim().parse::<f64>().unwrap() * 1024.0 / 1e6,
            frames: text.lines().filter(|line| line.starts_with('#')).count(),
            lines: place.find_iter(&text).count(),
        }
    })
}

fn compare(title: &str, ours: &str, name: &str, theirs: &str, their_runs: usize) {
    let [ours, theirs] = time([(&format!("{RSTACK} {ours}"), 21), (theirs, their_runs)]);
    report(title, &ours, name, &theirs);
}

fn report(title: &str, ours: &Timed, name: &str, theirs: &Timed) {
    println!("{title}");
    for (
        name,
        Timed {
            milliseconds,
            megabytes,
            frames,
            lines,
        },
    ) in [("rstack", ours), (name, theirs)]
    {
        println!(
            "  {name:<15} {milliseconds:>8.1} ms {megabytes:>7.1} MB {frames:>6} frames {lines:>6} with a line"
        );
    }
    let (speed, memory) = (
        theirs.milliseconds / ours.milliseconds,
        ours.megabytes / theirs.megabytes,
    );
    println!("  rstack is {speed:.1}x faster, in {memory:.2}x the memory");
    // gdb makes up frames for tail calls.
    assert!(
        theirs.frames > 0
            && 10 * ours.frames >= 9 * theirs.frames
            && 10 * ours.lines >= 9 * theirs.lines,
        "rstack did less work"
    );
}

/// `least` names a command that does only what no dump can do without, and so bounds the ratio.
fn names_only(title: &str, target: &Running, their_runs: usize, least: (&str, &str)) {
    let [ours, theirs, floor] = time([
        (&format!("{RSTACK} --names-only {target}"), 21),
        (&format!("eu-stack -p {target}"), their_runs),
        (least.1, 21),
    ]);
    report(&format!("{title}, names only"), &ours, "eu-stack", &theirs);
    println!(
        "  {} takes {:.1} ms, which is {:.1}x faster",
        least.0,
        floor.milliseconds,
        theirs.milliseconds / floor.milliseconds
    );
}

fn gdb(target: &Running) -> String {
    format!("gdb -batch -nx -p {target} -ex thread~apply~all~bt")
}

fn against_gdb(title: &str, target: &Running) {
    compare(title, &target.to_string(), "gdb", &gdb(target), 3);
}

pub fn run() {
    let target = start(fixture("parked.c"), &format!("{PARKED} 0")).settled(0);
    let title = "1,000 parked threads, 25 frames deep";
    compare(
        title,
        &target.to_string(),
        "eu-stack -i -s",
        &format!("eu-stack -i -s -p {target}"),
        7,
    );
    against_gdb(title, &target);

    let reader = fixture("numbers/bare_reads.c");
    let bare_reads = format!("{} {target}", reader.display());
    assert_eq!(shell(&reader.with_file_name(""), &bare_reads), "1001\n");
    names_only(title, &target, 7, ("a bare reader", &bare_reads));

    let directory = scratch();
    let start_up = ("rstack --version", &*format!("{RSTACK} --version"));
    let redis = servers::redis(directory.path()).0;
    names_only("redis-server", &redis, 21, start_up);
    let rustc = servers::waiting_rustc(directory.path());
    names_only("A waiting rustc", &rustc, 21, start_up);

    large_program();
}

fn large_program() {
    let directory = scratch();
    let dwarf = |file: &str| {
        let sum = format!("size -A {file} | awk '/^.debug_/ {{ sum += $2 }} END {{ print sum }}'");
        shell(directory.path(), &sum).trim().parse::<u64>().unwrap()
    };
    let link = |copies: u64| {
        shell(
            directory.path(),
            &format!(
                "g++ -fuse-ld=lld -pthread main.o {} -o large",
                "bulk.o ".repeat(copies as usize)
            ),
        );
        dwarf("large")
    };
    shell(
        directory.path(),
        "g++ -std=c++17 -O1 -g -c $F/sizes/bulk.cpp; g++ -g -DMAIN -c $F/sizes/bulk.cpp -o main.o",
    );
    let size = link(LARGE / (link(2) - link(1)) + 1);
    assert!(size >= LARGE);
    shell(
        directory.path(),
        "objcopy --compress-debug-sections=zlib large packed",
    );

    let title = format!("A C++ program with {} MB of DWARF", size / 1_000_000);
    let run = |file| start(directory.path().join(file), "").settled(0);
    against_gdb(&title, &run("large"));

    let target = run("packed");
    let new_cache = format!("{}/cache-$$", directory.path().display());
    let first_run = format!("sh -c XDG_CACHE_HOME={new_cache}~exec~{RSTACK}~{target}");
    let [cold, warm, uncached, theirs] = time([
        (&first_run, 7),
        (&format!("{RSTACK} {target}"), 21),
        (&format!("{RSTACK} --no-cache {target}"), 7),
        (&gdb(&target), 3),
    ]);
    for (ours, remark) in [
        (cold, "the first run"),
        (warm, "later runs"),
        (uncached, "--no-cache"),
    ] {
        let title = format!("{title}, compressed, {remark}");
        report(&title, &ours, "gdb", &theirs);
    }
}
