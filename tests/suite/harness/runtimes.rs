//! Targets in Python, in Go and on tokio. Each runs one scene of a fixture in `fixtures/runtimes`.

use super::answers::Saved;
use super::servers::{PYTHON, attachable};
use super::{Running, built_by, folded, number, source, spawn};
use std::path::PathBuf;

/// `scripts/test-on` names another than Debian's.
pub fn python_program() -> String {
    std::env::var("RSTACK_TEST_PYTHON").unwrap_or(PYTHON.into())
}

pub fn python(fixture: &str, arguments: &str) -> Running {
    let script = source(&format!("runtimes/{fixture}"));
    let mut command = attachable(python_program());
    spawn(command.arg(script).args(arguments.split_whitespace())).ready()
}

/// Which function calls which in `busy.py`, as far as no stack may differ from it.
pub fn is_possible(stack: &[&str]) -> bool {
    const CALLERS: [(&str, &str); 8] = [
        ("add", "double"),
        ("double", "calls"),
        ("negate", "calls"),
        ("calls", "shares"),
        ("generates", "shares"),
        ("compresses", "shares"),
        ("digests", "shares"),
        ("<genexpr>", "generates"),
    ];
    CALLERS.iter().all(|(function, caller)| {
        let position = stack
            .iter()
            .position(|name| name.ends_with(function) && !name.contains('_'));
        position.is_none_or(|index| stack.get(index + 1) == Some(caller))
    })
}

/// A profile of the scene `shares` of `busy.py`, beside the program's own clock. All are percentages of
/// CPU time.
pub struct Shares {
    pub functions: Vec<Share>,
    /// About how many samples there were.
    pub samples: f64,
    /// The stacks that are marked as torn, or that the program cannot have had.
    pub torn: f64,
    pub without_stack: f64,
    /// Of the time in `compresses`, the part that has zlib's frames.
    pub in_library: f64,
}

#[derive(Debug)]
pub struct Share {
    pub name: &'static str,
    pub found: f64,
    pub expected: f64,
}

impl Shares {
    /// `options` are rtop's.
    pub fn measure(options: &str) -> Shares {
        const FUNCTIONS: [&str; 4] = ["calls", "generates", "compresses", "digests"];

        let mut target = python("busy.py", "shares");
        let before = target.ask_all();
        let saved = Saved::of(format!("{target} {options}"));
        let after = target.ask_all();
        let own = Vec::from_iter((0..FUNCTIONS.len()).map(|it| after[it] - before[it]));

        let stacks = folded(format!("{} --metric cpu", saved.opened()));
        let in_functions: f64 = FUNCTIONS.iter().map(|name| stacks.under(name)).sum();
        let share = |(name, time): (&'static str, &f64)| Share {
            name,
            found: 100.0 * stacks.under(name) / in_functions,
            expected: 100.0 * time / own.iter().sum::<f64>(),
        };

        let torn = stacks.0.iter().filter(|(stack, _)| is_torn(stack));
        Shares {
            functions: FUNCTIONS.into_iter().zip(&own).map(share).collect(),
            samples: in_functions / 1e6 * number(&saved.summary()["achieved_hz"]),
            torn: 100.0 * torn.fold(0.0, |sum, (_, time)| sum + time) / stacks.total(),
            without_stack: 100.0 - 100.0 * stacks.under("shares") / stacks.total(),
            in_library: stacks.percent("deflate", "compresses"),
        }
    }
}

/// `stack` is outermost first, and has machine frames too.
fn is_torn(stack: &[String]) -> bool {
    let has = |name: &str| stack.iter().any(|it| it == name);
    let names = stack.iter().rev().map(String::as_str);
    let of_python = Vec::from_iter(names.filter(|name| !name.contains(['_', '+'])));
    has("[stack cut: torn]") || (has("deflate") && !has("compresses")) || !is_possible(&of_python)
}

/// `flags` are those of `go build`.
pub fn go_program(flags: &str) -> PathBuf {
    built_by(&format!(
        "go build {flags} -o fixture $F/runtimes/go/scenes.go"
    ))
}

pub fn go(flags: &str, arguments: &str) -> Running {
    spawn(attachable(go_program(flags)).args(arguments.split(' '))).ready()
}

/// The release of tokio that we depend on, and one that is a year older.
pub const TOKIOS: [&str; 2] = ["1", "=1.48.0"];

/// It is optimised, and has full debug information.
pub fn tokio_program(version: &str) -> PathBuf {
    built_by(&format!(
        "printf '[workspace]\\n[package]\\nname = \"tasks\"\\nedition = \"2024\"\\n' >Cargo.toml
        printf '[[bin]]\\nname = \"tasks\"\\npath = \"%s\"\\n' $F/runtimes/tasks.rs >>Cargo.toml
        echo '[dependencies]' >>Cargo.toml
        grep ^tokio $F/../Cargo.toml | sed 's/version = \"[^\"]*\"/version = \"{version}\"/' >>Cargo.toml
        cp $F/../Cargo.lock .
        CARGO_PROFILE_RELEASE_DEBUG=true cargo build -q --release --target-dir built
        mv built/release/tasks fixture && rm -r built"
    ))
}

pub fn tokio(version: &str, arguments: &str) -> Running {
    spawn(attachable(tokio_program(version)).args(arguments.split(' '))).ready()
}
