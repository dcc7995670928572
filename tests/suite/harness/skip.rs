//! Leaving out a test, or a part of one, that the machine cannot run.

use std::io::Write;

/// What a test may lack in CI, with the reason. Any other skip there fails, since it would
/// otherwise go unnoticed for ever.
const EXCUSED_IN_CI: [(&str, &str); 14] = [
    ("a native compiler", "only a cross build lacks one"),
    ("hardware counters", "most virtual machines have none"),
    ("an older kernel", "the machine has one kernel only"),
    ("Linux 6.", "the machine has one kernel only"),
    (
        "a machine that 64 threads overload",
        "it may have more CPUs",
    ),
    (
        "the machine's own pid namespace",
        "CI may run in a container",
    ),
    ("a glibc ", "an old glibc lacks some features"),
    ("a Python before ", "later ones abort the fixture"),
    ("transparent huge pages", "the machine may have them off"),
    ("a perf_event_paranoid of", "it is the machine's setting"),
    ("a disk of our own", "the machine may have little space"),
    ("gVisor", "make test-platforms runs it"),
    ("root in a guest", "make test-platforms runs it"),
    ("the static programs", "make test-platforms runs it"),
];

/// Returns `is_possible`, and says aloud if it is not.
#[track_caller]
pub fn possible(is_possible: bool, needs: &str) -> bool {
    if is_possible {
        return true;
    }

    let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    let excuse = EXCUSED_IN_CI
        .iter()
        .find(|(start, _)| needs.starts_with(start));
    assert!(
        !is_ci || !super::is_root() || excuse.is_some(),
        "in CI this test must not be skipped, but it needs {needs}"
    );

    // The test runner would swallow `eprintln!`.
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let reason = excuse.map_or(String::new(), |(_, reason)| format!(" ({reason})"));
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {test}: it needs {needs}{reason}"
    );
    false
}
