//! The groups of tasks in the JSON.

use super::stacks::Stacks;
use crate::analysis::growth::Rise;
use crate::analysis::tasks::{self, TaskRow};
use crate::model::record::State;
use serde_json::{Value, json};

pub fn groups(stacks: &Stacks) -> Value {
    let profile = stacks.profile;
    let group_json = |row: &TaskRow| {
        let group = &row.group;
        let state = match profile.waits.object_of(group.state) {
            Some(object) => object.kind.code(),
            None if group.state == State::RUNNING => "running",
            None => "runnable",
        };
        json!({
            "pid": row.pid,
            "runtime": group.runtime,
            "count": group.count,
            "growth_per_s": row.rise.map(Rise::per_second),
            "state": state,
            "description": row.activity(profile),
            "system": group.is_system,
            "frames": stacks.frames(group.stack),
            "created_by": group.creator.map(|stack| stacks.frames(stack)[0].take()),
        })
    };
    tasks::rows(profile).iter().map(group_json).collect()
}
