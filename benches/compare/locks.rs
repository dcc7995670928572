//! How much of the blame for Rust's locks and channels lands on its cause, and what a dump with
//! likely holders takes beside gdb's.

use crate::dumps::time;
use crate::harness::servers::rust_scene;
use crate::harness::*;

const SECONDS: u32 = 5;

/// The flags of rustc, the scene, rtop's options, the cause, and the least percentage it must get.
#[rustfmt::skip]
const CASES: [(&str, &str, &str, &str, f64); 8] = [
    ("-O -g", "convoy", "--metric lock-blame", "slow_section", 80.0),
    ("-O -g --cfg lot", "convoy", "--metric lock-blame", "slow_section", 80.0),
    ("-O -g", "convoy", "--metric lock-blame --capture ptrace", "slow_section", 80.0),
    ("-O -g --cfg lot", "convoy", "--metric lock-blame --capture ptrace", "slow_section", 80.0),
    ("-O -C strip=debuginfo", "convoy", "--metric lock-blame", "slow_section", 60.0),
    ("-O -C strip=debuginfo --cfg lot", "convoy", "--metric lock-blame", "slow_section", 60.0),
    ("-O -C strip=debuginfo", "convoy-unseen", "--metric lock-blame", "hidden_slow_section", 60.0),
    ("-O -g", "pipeline", "--metric wake-blame", "produce_slowly", 80.0),
];

pub fn run() {
    for (flags, scene, options, cause, least) in CASES {
        let target = rust_scene(flags, scene);
        let blamed = folded(format!("{target} -d {SECONDS} {options}"));
        let share = 100.0 * blamed.under(&format!("guards::{cause}")) / blamed.total();
        println!("{scene} ({flags}), {options}: {share:.0}% on {cause}");
        assert!(share > least, "that is not over {least}%");
    }

    let target = rust_scene("-O -g", "three").settled(0);
    let gdb = format!("gdb -nx -batch -p {target} -ex thread~apply~all~bt");
    let [ours, theirs] = time([(&format!("{RSTACK} {target}"), 21), (&gdb, 3)]);
    println!(
        "a deadlock of three threads: rstack {:.0} ms, gdb {:.0} ms",
        ours.milliseconds, theirs.milliseconds
    );
}
