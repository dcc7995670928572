//! What is counted, and where it is shown.

use super::{play, scene, tracked, under};
use crate::harness::*;
use serde_json::Value;
use std::path::Path;

const EXACT: &str = "--heap-interval 1";

#[track_caller]
pub fn assert_exact(program: &Path, preload: &str, flags: &str) {
    let mut target = spawn(command(program).env("LD_PRELOAD", preload)).ready();
    let mut own = [0.0; 2];
    let profile = tracked(&mut target, flags, |target| {
        assert!(heap::hooked_words(target.pid()) + heap::changed_code(target.pid()) > 0);
        own = target.ask();
    });
    let sites = &profile["heap"]["sites"];
    let ours = ["inuse_space", "alloc_space"].map(|field| under(sites, "allocate_all()", field));
    assert_eq!(
        ours, own,
        "{program:?} with {preload:?}: {}",
        profile["notes"]
    );
    assert_eq!(
        ["inuse_objects", "alloc_objects"].map(|field| under(sites, "allocate_all()", field)),
        [1700.0, 2700.0]
    );
    assert_eq!(
        (
            under(sites, "map_some()", "mmap_space"),
            under(sites, "map_some()", "alloc_space")
        ),
        (9.0 * 4096.0, 0.0)
    );
    assert!(
        list(sites)
            .iter()
            .all(|site| functions(site).last() == Some(&"_start")),
        "{sites}"
    );
    assert!(
        profile["heap"]["misuses"]
            .as_array()
            .is_none_or(Vec::is_empty),
        "{}",
        profile["heap"]["misuses"]
    );
    assert_eq!(
        heap::hooked_words(target.pid()) + heap::changed_code(target.pid()),
        0
    );
    target.ask();
}

#[test]
fn exact_tracking_matches_the_programs_own_count_however_it_is_linked() {
    let ways = [
        "",
        "-Wl,-z,norelro",
        "-Wl,-z,relro,-z,now",
        "-fno-plt",
        "-fno-pie -no-pie -DTAKES_ADDRESS",
        "-static-libstdc++",
        "-fuse-ld=lld",
    ];
    ways.into_iter().for_each(|flags| {
        assert_exact(&fixture_with("heap/counted.cpp", flags), "", "--heap-check")
    });
}

#[test]
fn exact_tracking_matches_over_other_allocators() {
    let strict = fixture_with(
        "heap/strict_allocator.c",
        "-shared -fPIC -fno-builtin -fsemantic-interposition",
    );
    for allocator in [
        "libjemalloc.so.2",
        "libtcmalloc_minimal.so.4",
        strict.to_str().unwrap(),
    ] {
        let is_loadable = allocator.starts_with('/') || system::can_load_host_libraries();
        if !possible(is_loadable, &format!("a glibc that can load {allocator}")) {
            continue;
        }

        let program = fixture("heap/counted.cpp");
        assert_eq!(
            run(command(&program).arg("once").env("LD_PRELOAD", allocator))
                .stderr
                .matches("preloaded")
                .count(),
            0
        );
        [EXACT, "--heap-check"]
            .into_iter()
            .for_each(|flags| assert_exact(&program, allocator, flags));
    }
}

#[test]
fn a_command_is_tracked_from_its_libraries_constructors_on() {
    let program = built_by(
        "gcc -O2 -g -shared -fPIC -DKEEPS=4321 $F/heap/plugin.c -o libkeeps.so
         g++ -std=c++17 -O2 -g $F/heap/counted.cpp -o fixture -Wl,--no-as-needed -L. -lkeeps -Wl,-rpath,$PWD",
    );
    let profile = rtop(&format!(
        "{} {EXACT} --export json=- -- {} once",
        heap::flag(),
        program.display()
    ))
    .exits(7)
    .json();
    let sites = &profile["heap"]["sites"];
    assert_eq!(
        (
            under(sites, "plugin_starts", "inuse_space"),
            under(sites, "allocate_all()", "inuse_objects")
        ),
        (4321.0, 1700.0)
    );
    assert_eq!(profile["heap"]["from_start"], true);
}

#[test]
fn a_forgotten_map_is_first_in_use_and_a_churned_queue_is_only_allocated() {
    let (directory, target) = (scratch(), start(fixture("heap/forgetful.cpp"), ""));
    let recording = directory.path().join("run");
    let report = rtop(&format!(
        "{target} {} -d 2 --heap-interval 64k --save {}",
        heap::flag(),
        recording.display()
    ))
    .ok()
    .stdout;
    let [leak, churn] = ["the leak", "the churn"]
        .map(|comment| format!("forgetful.cpp:{}", line_of("heap/forgetful.cpp", comment)));
    assert_has(
        report
            .lines()
            .skip_while(|line| !line.contains("GROWTH"))
            .nth(1)
            .unwrap(),
        &format!("remember at {leak}"),
    );
    assert_has(&report, &format!("process at {churn}"));
    assert_has(&report, "blocks from before the attach are not seen");
    let open = |metric| folded(format!("--open {} --metric {metric}", recording.display()));
    let (live, allocated) = (open("inuse_space"), open("alloc-space"));
    assert!(
        live.under("remember(long)") > 0.9 * live.total()
            && allocated.under("process()") > 0.9 * allocated.total(),
        "{live:?}"
    );
    // The standard library's inlined calls are frames.
    assert!(
        live.0
            .iter()
            .any(|(stack, _)| stack.iter().any(|name| name.contains("::allocate"))),
        "{live:?}"
    );
    let later = folded(format!(
        "--open {} --metric inuse-space --from 1",
        recording.display()
    ));
    assert!(later.total() > 0.0 && later.total() < live.total());
}

#[test]
fn the_estimate_of_500_mb_is_within_15_percent() {
    let sites = &scene("500mb", "")["heap"]["sites"];
    assert_near(
        "the bytes",
        under(sites, "keep_500_mb", "inuse_space"),
        500e6,
        75e6,
    );
    let exact = under(
        &scene("500mb", EXACT)["heap"]["sites"],
        "keep_500_mb",
        "inuse_objects",
    );
    let finer = under(
        &scene("500mb", "--heap-interval 16k")["heap"]["sites"],
        "keep_500_mb",
        "inuse_objects",
    );
    assert_near("the blocks", finer, exact, 0.1 * exact);
}

#[test]
fn threads_that_reuse_each_others_addresses_leak_exactly_their_blocks() {
    for flags in [EXACT, "--heap-check", "--heap-interval 2"] {
        let heap = &scene("trade", flags)["heap"];
        // Sampling does not wait for room, so it may drop allocations, but no free.
        let kept = under(&heap["sites"], "keep_one", "inuse_objects");
        assert!(
            kept == 1000.0 || (flags.ends_with('2') && number(&heap["dropped_allocations"]) > 0.0),
            "{kept} with {flags}"
        );
        assert!(
            under(&heap["sites"], "trade", "inuse_objects") == kept
                || number(&heap["dropped_frees"]) > 0.0
        );
        assert!(
            heap["misuses"].as_array().is_none_or(Vec::is_empty),
            "{}",
            heap["misuses"]
        );
    }
}

#[test]
fn stacks_are_whole_on_coroutines_and_in_deep_recursion() {
    assert_eq!(
        under(
            &scene("coroutines", EXACT)["heap"]["sites"],
            "in_coroutine",
            "inuse_space"
        ),
        12_340.0
    );
    let mut target = start(fixture("heap/scenes.c"), "deep");
    let tool = heap::track(
        &target,
        &format!("{EXACT} --metric inuse-space --export folded=-"),
    );
    play(&mut target);
    let stacks = Folded::parse(&heap::end(tool).stdout);
    let (stack, _) = stacks.0.iter().find(|(_, bytes)| *bytes == 1234.0).unwrap();
    assert_eq!(
        (
            stack[0].as_str(),
            stack.iter().filter(|name| *name == "descend").count()
        ),
        ("_start", 2001)
    );
}

#[test]
fn libraries_that_come_later_are_hooked_from_their_first_call() {
    let host = built_by(
        "mkdir beside; gcc -O2 -g -shared -fPIC -DKEEPS=1000 $F/heap/plugin.c -o plugin.so -Wl,-Bsymbolic
         for n in $(seq 0 29); do cp plugin.so beside/plugin$n.so; done
         gcc -O2 -g -shared -fPIC $F/heap/plugin.c -o libopener.so -Wl,--enable-new-dtags,-rpath,$PWD/beside
         gcc -O2 -g $F/heap/plugin_host.c -o fixture -L. -lopener -Wl,--enable-new-dtags,-rpath,$PWD",
    );
    let mut target = start(host, "");
    let profile = tracked(&mut target, EXACT, play);
    let own = list(&profile["heap"]["sites"])
        .iter()
        .filter(|site| functions(site)[0].starts_with("plugin_allocates"));
    assert_eq!(
        own.map(|site| number(&site["inuse_space"])).sum::<f64>(),
        30_000.0
    );
    assert_eq!(heap::hooked_words(target.pid()), 0);
}

#[test]
fn rusts_default_allocator_is_tracked() {
    let program = built_by("rustc -O -g $F/heap/hoard.rs -o fixture");
    let mut target = spawn(&mut servers::attachable(program)).ready();
    assert_eq!(
        under(
            &tracked(&mut target, EXACT, play)["heap"]["sites"],
            "hoard::hoard",
            "inuse_space"
        ),
        54_321.0
    );
}

#[test]
fn tracking_begins_again_after_exec() {
    let mut target = start(fixture("heap/scenes.c"), "exec");
    let profile = tracked(&mut target, EXACT, |target| {
        play(target);
        until("the new program is hooked", || {
            heap::hooked_words(target.pid()) > 0
        });
        // The hooks are switched on before the borrowed thread goes back to its read.
        settle(target.pid(), 0);
        play(target);
    });
    assert_eq!(
        under(&profile["heap"]["sites"], "keep_one", "inuse_space"),
        1234.0
    );
    assert_has(&profile["notes"].to_string(), "called exec");
}

#[test]
fn the_heap_reaches_every_export_and_massif_has_the_peak() {
    let (directory, mut target) = (scratch(), start(fixture("heap/scenes.c"), "spike"));
    let recording = directory.path().join("run");
    let live = tracked(
        &mut target,
        &format!("{EXACT} --save {}", recording.display()),
        play,
    );
    let open = |flags: &str| {
        rtop(&format!("--open {} {flags}", recording.display()))
            .ok()
            .stdout
    };
    assert_eq!(
        serde_json::from_str::<Value>(&open("--export json=-")).unwrap(),
        live
    );
    assert_eq!(live["heap"]["peak_space"], 64 << 20);

    let graph = open("--metric alloc-space --export flamegraph=-");
    assert!(
        graph.contains("spike") && !graph.contains("off CPU"),
        "{graph}"
    );
    let annotated = rtop(&format!(
        "--open {} --metric alloc-space --annotate spike",
        recording.display()
    ));
    assert_has(&annotated.ok().stderr, "heap: ");

    open(&format!(
        "--export massif={0}/massif --export pprof={0}/pprof --export callgrind={0}/callgrind",
        directory.path().display()
    ));
    let printed = shell(directory.path(), "ms_print massif");
    [
        "(peak)",
        "(67,108,864B)",
        "spike (scenes.c:",
        "keep_one (scenes.c:",
    ]
    .into_iter()
    .for_each(|part| assert_has(&printed, part));
    assert_has(
        &shell(
            directory.path(),
            "callgrind_annotate --show=alloc-space --sort=alloc-space callgrind",
        ),
        "67,108,864",
    );
    for (metric, value) in [
        ("inuse-space", 1234),
        ("inuse-objects", 1),
        ("alloc-space", 1234),
        ("alloc-objects", 1),
    ] {
        let top = shell(
            directory.path(),
            &format!("go tool pprof -top -nodefraction=0 -unit=B -sample_index={metric} pprof"),
        );
        assert!(
            top.lines()
                .any(|line| line.ends_with("keep_one")
                    && line.trim().starts_with(&value.to_string())),
            "{top}"
        );
        assert_eq!(
            Folded::parse(&open(&format!("--metric {metric} --export folded=-"))).under("keep_one"),
            f64::from(value)
        );
        for format in ["flamegraph", "firefox", "text"] {
            assert_has(
                &open(&format!("--metric {metric} --export {format}=-")),
                "spike",
            );
        }
    }
}
