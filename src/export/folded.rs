//! Folded stacks: one `outer;...;inner VALUE` line for each stack.

use super::Selection;
use crate::analysis::tree::Step;
use std::io::{Result, Write};

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let names = selection.whole_names();
    let mut tree = selection.tree();
    tree.sort_by_key(|node| names.of(node.label));

    let mut path = String::new();
    // The length that `path` had before each of its frames was added.
    let mut lengths = Vec::new();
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

        let value = tree.own(node)[0];
        if value > 0 {
            writeln!(out, "{path} {value}")?;
        }
    }
    Ok(())
}
