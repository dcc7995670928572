//! Stacks in the JSON.

use crate::analysis::names::Names;
use crate::model::StackId;
use crate::profile::Profile;
use serde_json::{Value, json};

/// How many calls of a stack are listed.
const DEPTH: usize = 64;

pub struct Stacks<'a> {
    pub profile: &'a Profile,
    pub names: &'a Names,
}

impl Stacks<'_> {
    /// The calls of a stack, innermost first.
    pub fn frames(&self, stack: StackId) -> Value {
        let code = &self.profile.code;
        let frames = code.lines_of(stack).take(DEPTH).map(|line| {
            json!({
                "function": self.names.of(line.function),
                "file": code.file(line.file),
                "line": line.line,
                "language": code.language(line),
            })
        });
        frames.collect()
    }
}
