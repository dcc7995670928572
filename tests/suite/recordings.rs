//! Saving a run, and opening it anywhere, later, or in pieces.

use crate::debug_files::stripped;
use crate::exports::{FORMATS, all_formats};
use crate::harness::*;
use std::fs;
use std::os::unix::fs::PermissionsExt;

#[test]
fn a_reopened_recording_exports_what_the_live_run_did() {
    let (live, later) = (scratch(), scratch());
    shell(
        live.path(),
        &format!("cp {} demo", fixture("demo.c").display()),
    );
    let (target, recording) = (
        start(live.path().join("demo"), ""),
        live.path().join("run").display().to_string(),
    );
    rtop(&format!(
        "{target} -d 1.5 --from 0.2 --save {recording} {}",
        all_formats(live.path())
    ))
    .ok();
    drop(target);
    fs::remove_file(live.path().join("demo")).unwrap();
    rtop(&format!(
        "--open {recording} --from 0.2 {}",
        all_formats(later.path())
    ))
    .ok();
    for format in FORMATS {
        assert!(
            fs::read(live.path().join(format)).unwrap()
                == fs::read(later.path().join(format)).unwrap(),
            "{format} differs"
        );
    }
    assert_has(
        &fs::read_to_string(later.path().join("text")).unwrap(),
        "mutex accounts_lock",
    );
}

#[test]
fn the_last_few_runs_are_kept_for_their_user_alone() {
    let (state, target) = (scratch(), start(fixture("demo.c"), ""));
    let tool = |arguments: &str| {
        run(command(RTOP)
            .env("XDG_STATE_HOME", state.path())
            .args(arguments.split(' ')))
    };
    tool("--export json=-").fails(1, "there is no recording");
    fs::create_dir_all(state.path().join("other")).unwrap();
    for rate in 91..=97 {
        tool(&format!("{target} -d 0.05 -r {rate}")).ok();
    }
    assert_eq!(tool("--export json=-").ok().json()["rate_hz"], 97);
    let modes: Vec<u32> = fs::read_dir(state.path().join("rtop"))
        .unwrap()
        .map(|entry| entry.unwrap().metadata().unwrap().permissions().mode() & 0o777)
        .collect();
    assert_eq!(modes, [0o600; 5]);
    tool(&format!(
        "{target} -d 0.05 -r 50 --save {}/other/run",
        state.path().display()
    ))
    .ok();
    assert_eq!(tool("--export json=-").ok().json()["rate_hz"], 50);
}

#[test]
fn a_killed_run_or_a_full_disk_leaves_a_recording_that_opens() {
    let (directory, target) = (scratch(), start(fixture("demo.c"), ""));
    let path = directory.path().join("run").display().to_string();
    let tool = start_rtop(&format!("{target} --save {path}")).sampling();
    let seconds = || {
        Some(rtop(&format!("--open {path} --export json=-")))
            .filter(|output| output.code == Some(0))
            .map(|output| number(&output.json()["duration_s"]))
    };
    until("a second has been written", || {
        seconds().is_some_and(|seconds| seconds > 1.0)
    });
    signal(tool.pid(), libc::SIGKILL);
    tool.finish();
    let output = rtop(&format!("--open {path}")).ok();
    assert!(
        output.stderr.contains("cut short") && output.stdout.contains("compound_interest"),
        "{output:?}"
    );
    let script =
        format!("ulimit -f 8; exec {RTOP} {target} -d 3 -r 1000 --save {path} --export json=-");
    let limited = run(command("sh").args(["-c", &script])).exits(1);
    assert!(
        limited.stderr.contains("is cut short: File too large")
            && number(&limited.json()["duration_s"]) >= 3.0,
        "{}",
        limited.stderr
    );
    assert!(seconds().unwrap() < 3.0);
}

/// Recordings of released formats, in hex. They must open in every later release: never make them
/// anew.
pub fn released(version: u32) -> Vec<u8> {
    let text = fs::read_to_string(source(&format!("recordings/version-{version}.hex"))).unwrap();
    rstack_tools::text::from_hex(&text.replace('\n', "")).unwrap()
}

/// Checks a recording of the demo against the exports of its release, and returns its summary.
fn assert_demo_opens_whole(version: u32) -> serde_json::Value {
    let directory = scratch();
    fs::write(directory.path().join("run"), released(version)).unwrap();
    let options = format!("--open {}/run", directory.path().display());
    let expected = |name: &str| {
        fs::read_to_string(source(&format!("recordings/version-{version}.{name}"))).unwrap()
    };
    for metric in ["wall", "lock-blame"] {
        assert_eq!(
            rtop(&format!(
                "{options} --by-thread --metric {metric} --export folded=-"
            ))
            .ok()
            .stdout,
            expected(metric)
        );
    }
    let profile = summary(options);
    assert!(
        profile["complete"] == true
            && profile["locks"][0]["name"] == "accounts_lock"
            && list(&profile["threads"]).len() == 7,
        "{profile}"
    );
    profile
}

#[test]
fn version_1_opens_whole() {
    let profile = assert_demo_opens_whole(1);
    assert!(
        profile["capture"].is_null() && profile["cut_calls"].is_null(),
        "{profile}"
    );
}

#[test]
fn version_3_opens_whole() {
    let profile = assert_demo_opens_whole(3);
    assert!(
        profile["capture"] == "perf" && profile["cut_calls"] == 0,
        "{profile}"
    );
    assert_eq!(profile["locks"][0]["peak_waiters"], 3);
    assert!(
        list(&profile["threads"])
            .iter()
            .all(|thread| (number(&thread["wall_us"]) - 1.2e6).abs() < 1e4)
    );
}

/// Its program keeps 10 blocks of 1,000 bytes, loses 5 of 200, frees 100 of 64, gives one of
/// `new[]` to `free`, and touches a mapping of 1 MiB.
#[test]
fn version_2_opens_whole() {
    let directory = scratch();
    fs::write(directory.path().join("run"), released(2)).unwrap();
    let options = format!("--open {}/run", directory.path().display());
    let expected = [
        ("inuse-space", "keep", 10_000.0),
        ("inuse-objects", "keep", 10.0),
        ("inuse-space", "churn", 0.0),
        ("alloc-space", "churn", 6400.0),
        ("alloc-objects", "churn", 100.0),
        ("leaked-space", "main", 1000.0),
        ("leaked-space", "lose", 1000.0),
        ("mmap-space", "map", 1_048_576.0),
        ("page-faults", "map", 256.0),
        ("wall", "main", 596_035.0),
    ];
    for (metric, function, value) in expected {
        assert_eq!(
            folded(format!("{options} --metric {metric}")).under(function),
            value,
            "{metric} of {function}"
        );
    }
    assert_has(
        &rtop(&format!("{options} --export massif=-")).ok().stdout,
        "mem_heap_B=83768\n",
    );
    let profile = summary(options);
    let misuse = &profile["heap"]["misuses"][0];
    assert!(
        profile["complete"] == true && profile["counters"]["context-switches"] == 169,
        "{profile}"
    );
    assert!(
        misuse["allocated_with"] == "new[]" && misuse["free"]["frames"][0]["function"] == "mix",
        "{misuse}"
    );
}

#[test]
fn other_files_get_a_clear_message() {
    let (directory, good) = (scratch(), released(1));
    let with = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    let files = [
        (Vec::new(), "it is empty"),
        (b"events: wall\n".to_vec(), "not an rtop recording"),
        (
            with(8, &[11]),
            "version 11, and this rtop reads up to version 10",
        ),
        (with(12, &[255; 4]), "impossible size"),
        (with(good.len() / 2, b"damage"), "it is corrupt"),
    ];
    for (bytes, message) in files {
        fs::write(directory.path().join("run"), bytes).unwrap();
        rtop(&format!("--open {}/run", directory.path().display())).fails(1, message);
    }
    rtop("--open /dev/zero").fails(1, "not an rtop recording");
    rtop("--open /tmp").fails(1, "Is a directory");
}

#[test]
fn names_that_the_server_lacked_are_added_later() {
    let (directory, target) = (scratch(), start(stripped(), "").settled(1));
    let path = directory.path().join("run").display().to_string();
    assert_eq!(
        folded(format!("{target} -d 0.3 --save {path}")).under("middle"),
        0.0
    );
    let output = rtop(&format!(
        "--open {path} --export folded=- --debuginfo-path {}",
        stripped().with_file_name("away").display()
    ))
    .ok();
    assert_has(&output.stdout, "outer;middle;folded_in;leaf");
    assert!(!output.stderr.contains("fixture"), "{}", output.stderr);
}

#[test]
fn a_diff_is_by_name_and_by_the_second() {
    let directory = scratch();
    let record = |name: &str, flags, phases, seconds| {
        let path = directory.path().join(name).display().to_string();
        let target = start(fixture_with("numbers/split.c", flags), phases);
        rtop(&format!("{target} -d {seconds} --save {path}")).ok();
        path
    };
    let options = format!(
        "--diff {} --open {}",
        record("base", "-O2", "50 150", 1),
        record("new", "-O1", "150 50", 3)
    );
    let changes = summary(&options)["diff"].take();
    let growth = |name| {
        (number(&named(&changes, name)["total_per_s"][1])
            - number(&named(&changes, name)["total_per_s"][0]))
            / 1e6
    };
    [("work", 0.5), ("rest", -0.5), ("main", 0.0)]
        .into_iter()
        .for_each(|(name, expected)| assert_near(name, growth(name), expected, 0.15));
    let text = rtop(&options).ok().stdout;
    let (grew, shrank) = text
        .split_once("Grew, by total")
        .unwrap()
        .1
        .split_once("Shrank")
        .unwrap();
    assert!(
        grew.contains("  work\n") && shrank.contains("  rest\n"),
        "{text}"
    );
    let svg = rtop(&format!("{options} --export flamegraph=-"))
        .ok()
        .stdout;
    let graph = roxmltree::Document::parse(&svg).unwrap();
    let is_red = |name| {
        let frame = graph
            .descendants()
            .find(|node| node.attribute("data-name") == Some(name))
            .unwrap();
        let fill = frame
            .children()
            .find_map(|node| node.attribute("fill"))
            .unwrap();
        fill[1..3] > fill[5..7]
    };
    assert!(is_red("work") && !is_red("rest"));
    rtop(&format!("{options} --export pprof")).fails(2, "--diff can be shown as");
}

/// Its program is `heap/reachable.c`.
#[test]
fn version_4_opens_whole() {
    let directory = scratch();
    fs::write(directory.path().join("run"), released(4)).unwrap();
    let profile = summary(format!("--open {}/run", directory.path().display()));

    let entries = |name: &str| -> Vec<String> {
        let describe = |leak: &serde_json::Value| {
            format!(
                "{} {} {}",
                functions(leak)[0],
                leak["bytes"],
                leak["reason"]
            )
        };
        list(&profile["heap"][name]).iter().map(describe).collect()
    };
    assert_eq!(
        entries("leaks"),
        ["lose_plain 10000 null", "lose_in_thread 2976 null"]
    );

    let doubtful = entries("possible_leaks");
    let first = [
        r#"keep_while_suspended 2000 "below-stack-pointer""#,
        r#"keep_past_end 1024 "interior""#,
        r#"keep_tagged 1000 "disguised""#,
    ];
    assert!(
        doubtful.len() == 8 && doubtful[..3] == first,
        "{doubtful:?}"
    );

    let totals =
        ["leaked_space", "inuse_space", "wall_us"].map(|name| number(&profile["totals"][name]));
    assert_eq!(totals, [12_976.0, 29_000.0, 11_616_461.0]);
    assert_eq!(profile["complete"], true);
}

/// Its program has a title and a child, leaks descriptors, stays in one call for 300 ms, and crashes.
#[test]
fn version_5_opens_whole() {
    let directory = scratch();
    fs::write(directory.path().join("run"), released(5)).unwrap();
    let profile = summary(format!("--open {}/run", directory.path().display()));

    for (kind, function) in [
        ("crash", "boom"),
        ("stall", "rehash"),
        ("descriptors", "open_log"),
    ] {
        let mut findings = list(&profile["findings"]).iter();
        let finding = findings.find(|finding| finding["kind"] == kind).unwrap();
        assert!(functions(finding).contains(&function), "{finding}");
    }
    assert_eq!(profile["stalls"][0]["duration_us"], 290_970);
    assert_eq!(profile["ending"]["signal"], "SIGSEGV");
    assert_eq!(profile["descriptors"]["count"], 83);
    assert_eq!(profile["threads"][0]["title"], "shop: UPDATE");
    assert_eq!(profile["totals"]["wall_us"], 3_722_697);
    assert_eq!(profile["complete"], true);
}

/// Its programs are a deadlock in Rust, a spinlock, and locks on the heap in C++.
#[test]
fn version_6_opens_whole() {
    let directory = scratch();
    fs::write(directory.path().join("run"), released(6)).unwrap();
    let profile = summary(format!("--open {}/run", directory.path().display()));

    assert_eq!(
        profile["likely_deadlocks"],
        serde_json::json!([[10447, 10448]])
    );
    assert_eq!(profile["totals"]["wake_blame_us"], 5_897_863);
    assert_eq!(profile["totals"]["lock_blame_us"], 6_373_570);
    assert_eq!(profile["complete"], true);

    let lock = |name| named(&profile["locks"], name);
    assert_eq!(lock("Account::lock")["wait_us"], 1_989_974);
    assert_eq!(lock("spinlock")["spin_us"], 412_772);
    assert!(
        functions(&lock("guards::FIRST")["likely_holders"][0])
            .contains(&"guards::first_then_second")
    );
}

#[test]
fn version_7_opens_whole() {
    let directory = scratch();
    fs::write(directory.path().join("run"), released(7)).unwrap();
    let profile = summary(format!("--open {}/run", directory.path().display()));

    assert_eq!(profile["totals"]["wall_us"], 25_901_209);
    assert_eq!(profile["complete"], true);

    let gil = &profile["locks"][0];
    assert_eq!(gil["kind"], "gil");
    assert_eq!(gil["wait_us"], 5_005_037);
    assert!(functions(&gil["waiters"][0]).contains(&"polite"));

    assert_eq!(
        named(&profile["locks"], "main.ledger")["wait_us"],
        2_056_971
    );
    assert_eq!(list(&profile["tasks"]).len(), 7);
    assert!(functions(&profile["tasks"][0]).contains(&"main.takeBoth"));
}

#[test]
fn version_8_opens_whole() {
    let directory = scratch();
    fs::write(directory.path().join("run"), released(8)).unwrap();
    let profile = summary(format!("--open {}/run", directory.path().display()));

    assert_eq!(profile["totals"]["wall_us"], 1_800_441);
    assert_eq!(profile["totals"]["syscall_time_us"], 600_508);
    assert_eq!(profile["complete"], true);

    let trace = &profile["traces"][0];
    assert_eq!(trace["calls"], 1);
    assert_eq!(trace["p50_us"], 300_085.168);
    assert_eq!(trace["slowest"][0]["meanwhile"][0]["state"], "mutex");
    assert_eq!(named(&profile["syscalls"], "close")["errnos"]["EBADF"], 1);
    assert_eq!(profile["unclosed"][0]["example"], "/dev/null");
    assert_eq!(profile["watches"][0]["stacks"][0]["store"], "atomic");
}

#[test]
fn version_9_opens_whole() {
    let directory = scratch();
    fs::write(directory.path().join("run"), released(9)).unwrap();
    let profile = summary(format!("--open {}/run", directory.path().display()));

    assert_eq!(profile["totals"]["wall_us"], 659_523);
    assert_eq!(profile["complete"], true);
    assert_eq!(profile["lock_order"][0]["edges"][1]["taken"], "stock");
    assert_eq!(named(&profile["locks"], "stock")["held_ns"], 2_164_318);

    let misuses = list(&profile["heap"]["misuses"]);
    assert_eq!(misuses.len(), 2);
    assert_eq!(functions(&misuses[0]["writer"])[0], "touch");
    assert!(misuses[1]["bytes"] == "21" && misuses[1]["free"].is_null());
}

#[test]
fn version_10_opens_whole() {
    let directory = scratch();
    fs::write(directory.path().join("run"), released(10)).unwrap();
    let options = format!("--open {}/run", directory.path().display());
    let profile = summary(&options);

    assert_eq!(profile["complete"], true);
    assert_eq!(profile["totals"]["cpu_us"], 632_648);
    assert!(profile["totals"]["lock_wait_us"].is_null());
    assert_eq!(
        named(&profile["containers"], "build.service")["processes"],
        9
    );
    assert_eq!(
        named(&profile["processes"], "redis-server")["kernel_us"],
        61_224
    );

    let report = rtop(&format!("{options} --no-tui")).ok().stdout;
    assert_has(
        &report,
        "HOT  redis-benchmark (pid 25504) has 35% of the CPU time",
    );
    assert_has(&report, "cc1 (4 ended)");
    rtop(&format!("{options} --no-tui --metric off-cpu")).fails(1, "only the metric cpu");
}

/// The other frozen recordings were made on x86-64, and the tests for aarch64 open those.
#[test]
fn a_recording_from_aarch64_opens() {
    let directory = scratch();
    let text = fs::read_to_string(source("recordings/aarch64.hex")).unwrap();
    let bytes = rstack_tools::text::from_hex(&text.replace('\n', "")).unwrap();
    fs::write(directory.path().join("run"), bytes).unwrap();

    let open = format!("--open {}/run", directory.path().display());
    assert_has(
        &rtop(&format!("{open} --export folded=-")).ok().stdout,
        "thread_start;start_thread;outer;middle;folded_in;leaf;pause 1839900\n",
    );
}
