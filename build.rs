//! Compiles the heap agent, which rtop embeds. It has no dependencies, so plain `rustc` builds it.

use std::env::{var, var_os};
use std::process::Command;

const SOURCES: [&str; 4] = [
    "src/heap/agent",
    "src/heap/check_tables.rs",
    "src/heap/hookable.rs",
    "src/heap/protocol.rs",
];

/// The agent is optimised in every profile, since the hooks' speed and stack use depend on that.
const COMPILER_FLAGS: [&str; 10] = [
    "--edition=2024",
    "--crate-type=cdylib",
    "--crate-name=rtop_agent",
    "-Copt-level=3",
    "-Cpanic=abort",
    "-Clto=fat",
    "-Cforce-unwind-tables",
    "-Ctarget-feature=-crt-static",
    "-Cstrip=debuginfo",
    "-Crelro-level=off",
];

/// No loader ever sees the agent, so it must link without any library or undefined symbol.
const LINKER_FLAGS: [&str; 5] = [
    "-nostdlib",
    "-nostartfiles",
    "-Wl,-T,src/heap/agent/layout.ld",
    "-Wl,-z,defs",
    "-Wl,--build-id",
];

fn main() {
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
    let target = var("TARGET").expect("cargo names the target");
    let output = var("OUT_DIR").expect("cargo names a directory") + "/agent";

    let mut rustc = compiler();
    rustc.arg("src/heap/agent/main.rs");
    rustc.args(["--target", &target, "-o", &output]);
    rustc.args(COMPILER_FLAGS);
    // These helpers choose their instructions by a variable, and the agent can have none.
    if target.starts_with("aarch64") {
        rustc.arg("-Ctarget-feature=-outline-atomics");
    }
    rustc.args(LINKER_FLAGS.map(|flag| format!("-Clink-arg={flag}")));
    if let Ok(linker) = var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }

    let status = rustc.status().expect("cannot run rustc");
    assert!(status.success(), "the heap agent does not compile");
}

/// Under `cargo clippy` the wrapper is clippy's driver, which then lints the agent too.
fn compiler() -> Command {
    let rustc = var_os("RUSTC").expect("cargo names the compiler");
    match var_os("RUSTC_WORKSPACE_WRAPPER") {
        Some(wrapper) if !wrapper.is_empty() => {
            let mut command = Command::new(wrapper);
            command.arg(rustc);
            command
        }
        _ => Command::new(rustc),
    }
}
