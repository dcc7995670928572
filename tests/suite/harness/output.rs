//! Reading what rstack and rtop print.

use super::{Output, rstack, rtop};
use serde_json::Value;
use std::fmt::Display;

impl Output {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}:\n{}\n{}", self.stdout, self.stderr))
    }

    #[track_caller]
    pub fn process(&self) -> Value {
        self.json()["processes"][0].take()
    }
}

/// One process in rstack's JSON.
#[track_caller]
pub fn dump(arguments: impl Display) -> Value {
    rstack(&format!("--json {arguments}")).ok().process()
}

/// rtop's JSON.
#[track_caller]
pub fn summary(arguments: impl Display) -> Value {
    rtop(&format!("--export json=- {arguments}")).ok().json()
}

#[track_caller]
pub fn folded(arguments: impl Display) -> Folded {
    Folded::parse(&rtop(&format!("--export folded=- {arguments}")).ok().stdout)
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value
        .as_array()
        .unwrap_or_else(|| panic!("not a list: {value}"))
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("not a number: {value}"))
}

/// The entry with this name in a list of threads, functions or locks.
#[track_caller]
pub fn named<'a>(entries: &'a Value, name: &str) -> &'a Value {
    list(entries)
        .iter()
        .find(|entry| entry["name"] == name)
        .unwrap_or_else(|| panic!("none is named {name}: {entries}"))
}

/// Innermost first. "?" stands for a frame without a name.
pub fn functions(thread: &Value) -> Vec<&str> {
    list(&thread["frames"])
        .iter()
        .map(|frame| frame["function"].as_str().unwrap_or("?"))
        .collect()
}

/// Checks that the thread's stack has these functions one after the other, and reaches its root.
#[track_caller]
pub fn assert_chain(thread: &Value, chain: &[&str]) {
    let found = functions(thread);
    let shown = &found[..found.len().min(40)];
    assert!(
        found.windows(chain.len()).any(|window| window == chain),
        "{chain:?} is not in {shown:?}, which ends in {}",
        thread["end"]
    );
    assert_eq!(thread["end"], "root", "{shown:?}");
}

/// Stacks, outermost function first, with their values.
#[derive(Clone, Debug)]
pub struct Folded(pub Vec<(Vec<String>, f64)>);

impl Folded {
    pub fn parse(text: &str) -> Folded {
        let line = |line: &str| {
            let (stack, value) = line.rsplit_once(' ').unwrap();
            (
                stack.split(';').map(str::to_owned).collect(),
                value.parse::<u64>().unwrap() as f64,
            )
        };
        Folded(text.lines().map(line).collect())
    }

    pub fn total(&self) -> f64 {
        self.0.iter().map(|(_, value)| value).sum()
    }

    /// The value of the stacks that have this function.
    pub fn under(&self, function: &str) -> f64 {
        self.0
            .iter()
            .filter(|(stack, _)| stack.iter().any(|name| name == function))
            .map(|(_, value)| value)
            .sum()
    }

    pub fn percent(&self, function: &str, of: &str) -> f64 {
        100.0 * self.under(function) / self.under(of)
    }
}
