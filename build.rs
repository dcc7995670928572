//! Compiles the heap agent, which rtop embeds. It has no dependencies, so plain `rustc` builds it.

use std::env::{var, var_os};
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/heap/agent");
    println!("cargo::rerun-if-changed=src/heap/protocol.rs");
    // Under `cargo clippy` the wrapper is clippy's driver, which then lints the agent too.
    let wrapper = var_os("RUSTC_WORKSPACE_WRAPPER").filter(|wrapper| !wrapper.is_empty());
    let mut words = wrapper.into_iter().chain(var_os("RUSTC"));
    let mut rustc = Command::new(words.next().expect("cargo names the compiler"));
    rustc.args(words).args([
        "src/heap/agent/main.rs",
        "--edition=2024",
        "--crate-type=cdylib",
        "--crate-name=rtop_agent",
    ]);
    rustc.args(["--target", &var("TARGET").expect("cargo names the target")]);
    rustc.args([
        "-Copt-level=3",
        "-Cpanic=abort",
        "-Clto=fat",
        "-Cforce-unwind-tables",
        "-Ctarget-feature=-crt-static",
    ]);
    let linking = [
        "-nostdlib",
        "-nostartfiles",
        "-Wl,-T,src/heap/agent/layout.ld",
        "-Wl,-z,defs",
        "-Wl,--build-id",
    ];
    rustc
        .args(linking.map(|argument| format!("-Clink-arg={argument}")))
        .args(["-Cstrip=debuginfo", "-Crelro-level=off"]);
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc
        .arg("-o")
        .arg(var("OUT_DIR").expect("cargo names a directory") + "/agent");
    assert!(
        rustc.status().expect("cannot run rustc").success(),
        "the heap agent does not compile"
    );
}
