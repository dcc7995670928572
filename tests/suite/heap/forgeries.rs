//! The target can write anything to the memory that it shares with rtop.

use super::play;
use crate::harness::*;
use rstack_tools::heap::protocol::{Control, RING, RING_SIZE, WHOLE};
use std::mem::offset_of;

#[test]
fn records_of_nonsense_end_neither_the_run_nor_the_target() {
    let (head, tail) = (offset_of!(Control, head), offset_of!(Control, tail));
    let modes = [
        "",
        "--heap-interval 1 --leaks",
        "--heap-check",
        "--lock-check",
    ];

    for (seed, flags) in modes.into_iter().enumerate() {
        let layout = format!("{head} {tail} {RING} {RING_SIZE} {WHOLE} {seed}");
        let mut target = start(fixture("heap/forger.c"), &layout);
        let exports = "--export json=- --export text=/dev/null";
        let tool = heap::track(&target, &format!("{flags} {exports}"));
        play(&mut target);

        signal(tool.pid(), libc::SIGINT);
        let output = tool.finish();
        assert!(!output.stderr.contains("panic"), "{}", output.stderr);
        // The fixture allocates about ten blocks itself.
        let allocated = number(&output.json()["totals"]["alloc_objects"]);
        assert!(allocated > 50.0, "{flags}: {allocated}");
        assert!(target.is_alive() && target.is_free(), "{flags}");
    }
}
