//! `rstack --memory`: what the memory of a process is, and who holds it.

mod glibc;
mod harm;
mod types;

use crate::harness::*;
use serde_json::Value;
use std::fmt::Display;

fn grown(flags: &str, scene: &str) -> Running {
    start(fixture_with("memory/grown.cpp", flags), scene)
}

#[track_caller]
fn explain(arguments: impl Display) -> Value {
    dump(format!("--memory {arguments}"))
}

/// The row of a list that has this value under this key.
#[track_caller]
fn row<'a>(rows: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = list(rows).iter().find(|row| row[key] == value);
    found.unwrap_or_else(|| panic!("no {key} is {value} in {rows}"))
}

/// The texts of the findings of one kind, as one.
fn findings(process: &Value, kind: &str) -> String {
    let of_kind = list(&process["findings"])
        .iter()
        .filter(|it| it["kind"] == kind);
    of_kind
        .map(|it| format!("{}\n", it["text"].as_str().unwrap()))
        .collect()
}
