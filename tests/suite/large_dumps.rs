//! Dumps whose output is larger than what they hold in memory.

use crate::harness::*;

/// The peak of rstack's resident memory, and how many bytes it has written.
fn cost(arguments: &str) -> (f64, f64) {
    let script = format!(
        "python3 -c 'import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=open(\"out\", \"w\"), check=True)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)' {RSTACK} {arguments}"
    );
    let directory = scratch();
    let peak = shell(directory.path(), &script).trim().parse().unwrap();
    let written = directory.path().join("out").metadata().unwrap().len();
    (peak, written as f64)
}

#[test]
fn json_takes_no_more_memory_than_text() {
    let target = start(fixture("sizes/deep_threads.c"), "").settled(0);
    let (as_text, _) = cost(&target.to_string());
    let (as_json, written) = cost(&format!("--json {target}"));

    assert!(written > 80e6, "{written}");
    assert!(as_json < as_text + written / 4.0, "{as_json} {as_text}");
}
