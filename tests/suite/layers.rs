//! The library's imports go downward only.

use regex::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. A module may use only those before it.
const LAYERS: [&str; 35] = [
    "sys",
    "text",
    "logging",
    "model",
    "budget",
    "error",
    "http",
    "arch",
    "elf",
    "target",
    "module",
    "unwind",
    "symbol",
    "stop",
    "perf",
    "runtime",
    "capture",
    "value",
    "inject",
    "inspect",
    "counters",
    "trace",
    "heap",
    "profile",
    "analysis",
    "memory",
    "stdout",
    "recording",
    "export",
    "push",
    "session",
    "dump",
    "manual",
    "cli",
    "flight",
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let listing = fs::read_dir(directory).unwrap();
    listing.map(|entry| entry.unwrap().path()).collect()
}

fn name_of(module: &Path) -> String {
    module.file_stem().unwrap().to_string_lossy().into_owned()
}

/// The code of a file without its comments and its unit tests.
fn code_of(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    lines.collect::<Vec<_>>().join("\n")
}

/// The Rust files of a module, which is a file or a directory.
fn files_of(module: &Path) -> Vec<PathBuf> {
    if module.is_dir() {
        return entries(module)
            .iter()
            .flat_map(|entry| files_of(entry))
            .collect();
    }

    let is_rust = module
        .extension()
        .is_some_and(|extension| extension == "rs");
    if is_rust && name_of(module) != "tests" {
        vec![module.into()]
    } else {
        Vec::new()
    }
}

/// The first segment of each path that follows `prefix`, as in `prefix::a` and `prefix::{b::c, d}`.
fn names_after(prefix: &str, code: &str) -> BTreeSet<String> {
    let paths = Regex::new(&format!(r"(?:^|[^:\w]){prefix}::(?:(\w+)|\{{([^;]*)\}};)")).unwrap();
    let inner_group = Regex::new(r"\{[^{}]*\}").unwrap();

    let mut names = BTreeSet::new();
    for found in paths.captures_iter(code) {
        let list = found.get(1).or(found.get(2)).unwrap().as_str();
        for path in inner_group.replace_all(list, "").split(',') {
            names.insert(path.split("::").next().unwrap().trim().to_owned());
        }
    }
    names
}

#[test]
fn paths_are_read_in_every_form() {
    let code = "use crate::{Error, sys::{self, Tid}, text};\nlet x = crate::heap::f(super::y);";

    assert_eq!(
        Vec::from_iter(names_after("crate", code)),
        ["Error", "heap", "sys", "text"]
    );
}

#[test]
fn no_layer_uses_one_above_it() {
    let level = |name: &str| LAYERS.iter().position(|&layer| layer == name);

    let mut upward = Vec::new();
    for module in entries(&root().join("src")) {
        let name = name_of(&module);
        if ["lib", "main"].contains(&name.as_str()) {
            continue;
        }
        let own = level(&name).unwrap_or_else(|| panic!("{name} has no place in LAYERS"));

        for file in files_of(&module) {
            for used in names_after("crate", &code_of(&file)) {
                // The library's root passes these on.
                let is_error = ["Error", "Refusal", "Result"].contains(&used.as_str());
                if level(if is_error { "error" } else { &used }) > Some(own) {
                    upward.push(format!("{} uses {used}", file.display()));
                }
            }
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

/// Adds the modules of each directory that are part of an import cycle among siblings.
fn find_cycles(directory: &Path, cycles: &mut Vec<String>) {
    let mut uses: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for module in entries(directory) {
        if module.is_dir() {
            find_cycles(&module, cycles);
        }

        let used = uses.entry(name_of(&module)).or_default();
        for file in files_of(&module) {
            // A file in a subdirectory reaches these siblings through more than one `super`.
            let depth = file.strip_prefix(directory).unwrap().components().count();
            let supers = vec!["super"; depth - usize::from(name_of(&file) == "mod" && depth > 1)];
            used.extend(names_after(&supers.join("::"), &code_of(&file)));
        }
        used.remove(&name_of(&module));
    }

    // Whatever uses none of the remaining modules is in no cycle.
    while let Some(leaf) = uses
        .keys()
        .find(|name| uses[*name].iter().all(|used| !uses.contains_key(used)))
    {
        uses.remove(&leaf.clone());
    }
    if !uses.is_empty() {
        cycles.push(format!("{}: {:?}", directory.display(), uses.keys()));
    }
}

#[test]
fn no_sibling_modules_use_each_other_in_a_cycle() {
    let mut cycles = Vec::new();
    for directory in ["src", "tui"] {
        find_cycles(&root().join(directory), &mut cycles);
    }
    assert!(cycles.is_empty(), "{cycles:#?}");
}
