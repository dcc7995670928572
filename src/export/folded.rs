//! Folded stacks: one `outer;...;inner VALUE` line for each stack.

use super::Report;
use crate::profile::tree::Step;
use std::io::{Result, Write};

pub fn write(report: &Report, out: &mut dyn Write) -> Result<()> {
    let (names, mut tree) = (report.whole_names(), report.tree(&[report.metric], false));
    tree.sort_by_key(|node| names.of(node.label));
    let (mut path, mut lengths) = (String::new(), Vec::new());
    for step in tree.walk() {
        let Step::Enter(node) = step else {
            path.truncate(lengths.pop().unwrap_or(0));
            continue;
        };
        lengths.push(path.len());
        if lengths.len() > 1 {
            path.push(';');
        }
        // Rust's `[u8; 2]` must not read as two frames.
        path.push_str(&names.of(tree.nodes[node].label).replace(';', ","));
        if let &[value @ (1..)] = tree.own(node) {
            writeln!(out, "{path} {value}")?;
        }
    }
    Ok(())
}
