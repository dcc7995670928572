//! Explaining the memory changes nothing of it, and no contents of it are a danger to us.

use super::*;
use std::os::unix::fs::FileExt;

/// A line of `smaps_rollup`, in KiB.
fn rollup(pid: i32, key: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let mut words = text.split_whitespace().skip_while(|&word| word != key);
    words.nth(1).unwrap().parse().unwrap()
}

#[test]
fn no_page_is_brought_in_and_no_thread_is_woken() {
    let target = grown("", "untouched").settled(0);
    let state = || {
        let keys = ["VmPTE", "voluntary_ctxt_switches"];
        (
            rollup(target.pid(), "Rss:"),
            keys.map(|key| status_of(target.pid(), key)),
        )
    };
    let before = state();
    assert_eq!(explain(&target)["memory"]["paused_us"], 0);
    assert_eq!(state(), before);
}

#[test]
fn a_page_that_the_kernel_is_moving_is_not_taken_for_one_in_swap() {
    let mut target = start(fixture("memory/moving.c"), "");
    let output = rstack(&format!("--memory --repeat 60 --interval 0 {target}")).ok();

    let moves = target.ask_all()[0];
    if possible(moves > 0.0, "transparent huge pages") {
        assert!(!output.stdout.contains("is in swap"), "{}", output.stdout);
    }
}

#[test]
fn pages_that_are_shared_with_a_child_stay_shared() {
    let target = grown("", "forked 50000").settled(0);
    // A page that is no longer shared adds half its size here. `Private_Dirty` would not do: it also
    // has the pages of a newly written library, as soon as no other process maps them.
    let own_share = || rollup(target.pid(), "Pss_Anon:");
    let before = own_share();
    assert_eq!(
        explain(&target)["memory"]["heap"]["types"][0]["blocks"],
        50_000
    );
    let after = own_share();
    assert!(after < before + 250, "from {before} KiB to {after} KiB");
}

#[test]
fn a_heap_and_an_arena_that_are_overwritten_at_random_are_explained_without_a_crash() {
    let mut random = fastrand::Rng::with_seed(21);
    for round in 0..12 {
        let target = grown("", "containers 300").settled(0);
        let process = rstack_tools::target::Process::open(target.pid()).unwrap();
        let mut mappings = process.mappings().unwrap();
        let heap = mappings
            .iter()
            .find(|it| it.path.as_os_str() == "[heap]")
            .unwrap()
            .range
            .clone();
        let is_libc = |path: &std::path::Path| path.to_string_lossy().contains("libc.so");
        mappings
            .retain(|it| it.range == heap || (round % 2 == 1 && it.writable && is_libc(&it.path)));

        let memory = std::fs::File::options()
            .write(true)
            .open(process.path("mem"))
            .unwrap();
        for _ in 0..20 << (round / 2) {
            let range = random.choice(&mappings).unwrap().range.clone();
            let values = [
                0,
                u64::MAX - random.u64(..64),
                random.u64(..),
                random.u64(..9000),
                random.u64(heap.clone()) & !7,
            ];
            let value = random.choice(values).unwrap().to_ne_bytes();
            memory.write_all_at(&value, random.u64(range) & !7).unwrap();
        }

        let process = explain(&target);
        assert!(number(&process["memory"]["rss_bytes"]) > 0.0);
        if round == 10 {
            assert_has(&findings(&process, "misuse"), "the heap is corrupt");
        }
    }
}
