//! Targets in Python, in Go and on tokio. Each runs one scene of a fixture in `fixtures/runtimes`.

use super::servers::{PYTHON, attachable};
use super::{Running, built_by, source, spawn};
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
