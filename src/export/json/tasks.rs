//! The groups of tasks in the JSON.

use super::stacks::Stacks;
use crate::analysis::growth::Rise;
use crate::analysis::tasks::{self, TaskRow};
use serde_json::{Value, json};

pub fn groups(stacks: &Stacks) -> Value {
    let profile = stacks.profile;
    let group_json = |row: &TaskRow| {
        let group = &row.group;
        json!({
            "pid": row.pid,
            "runtime": group.runtime,
            "count": group.count,
            "growth_per_s": row.rise.map(Rise::per_second),
            "state": profile.waits.code_of(group.state),
            "description": row.activity(profile),
            "system": group.is_system,
            "frames": stacks.frames(group.stack),
            "created_by": group.creator.map(|stack| stacks.frames(stack)[0].take()),
        })
    };
    tasks::rows(profile).iter().map(group_json).collect()
}
