//! The conclusions in the JSON: findings, stalls, and how the process has ended.

use super::stacks::Stacks;
use crate::analysis::findings::{Diagnosis, Finding};
use crate::analysis::stalls::Stall;
use crate::model::StackId;
use crate::model::ending::signal_name;
use crate::profile::Profile;
use serde_json::{Value, json};

pub fn findings(diagnosis: &Diagnosis, stacks: &Stacks) -> Value {
    let threads = &stacks.profile.threads;
    let finding = |finding: &Finding| {
        json!({
            "kind": finding.kind.code(),
            "text": finding.text,
            "tid": finding.thread.map(|thread| threads[thread].tid),
            "frames": finding.stack.map_or(json!([]), |stack| stacks.frames(stack)),
        })
    };
    diagnosis.findings.iter().map(finding).collect()
}

pub fn stalls(diagnosis: &Diagnosis, stacks: &Stacks) -> Value {
    let profile = stacks.profile;
    let holder = |(thread, stack)| json!({"tid": profile.threads[thread].tid, "frames": stacks.frames(stack)});
    let is_likely = |&(_, stack): &(_, StackId)| profile.code.is_of_likely_holder(stack);
    let stall = |stall: &Stall| {
        let object = profile.waits.object_of(stall.cell.state);
        json!({
            "tid": profile.threads[stall.cell.thread].tid,
            "start_s": stall.time.start as f64 / 1e6,
            "duration_us": stall.length(),
            "ongoing": stall.is_ongoing,
            "state": object.map_or("running", |object| object.kind.code()),
            "description": diagnosis.activities.describe(profile, stall.cell),
            "frames": stacks.frames(stall.cell.stack),
            "holder": stall.holder.filter(|it| !is_likely(it)).map(holder),
            "likely_holder": stall.holder.filter(is_likely).map(holder),
        })
    };
    diagnosis.stalls.iter().map(stall).collect()
}

/// It is `null` if the process has outlived the run.
pub fn ending(profile: &Profile) -> Value {
    let Some(ending) = profile.ending() else {
        return Value::Null;
    };
    json!({"status": ending.code(), "signal": ending.signal().map(signal_name)})
}
