//! The processes and the containers of a run of many processes.

use crate::analysis::programs::{self, Group, Share};
use crate::export::Selection;
use serde_json::{Value, json};

pub fn add(document: &mut Value, selection: &Selection) {
    let processes = programs::processes(selection.unfolded, &selection.cells);
    let containers = programs::containers(&processes);
    document["processes"] = processes.iter().map(describe).collect();
    document["containers"] = containers.iter().map(describe).collect();
}

fn describe(share: &Share) -> Value {
    let mut object = match &share.group {
        Group::Process(pid, program) => {
            json!({"pid": pid, "name": program.name, "ended": share.has_ended})
        }
        _ => json!({"name": share.name(), "processes": share.count}),
    };
    object["cgroup"] = share.group.cgroup().into();
    object["cpu_us"] = share.cpu.into();
    object["kernel_us"] = share.in_kernel.into();
    object
}
