//! The fields of a process that are about its tasks.

use super::frames::{FrameJson, FramesJson};
use super::hex;
use crate::dump::data::Dump;
use crate::dump::tasks::{DumpedTask, Group, TaskPlace, Tasks, with_reason};
use crate::dump::text::{Grouping, Look};
use crate::model::task::Runtime;
use crate::model::wait::Kind;
use crate::runtime::TaskWait;
use crate::sys::Tid;
use crate::text;
use serde::Serialize;
use serde_json::value::RawValue;
use std::rc::Rc;

/// The text of a stack with more frames than this is not kept.
const MAX_KEPT_FRAMES: usize = 64;

#[derive(Serialize)]
pub struct TasksJson<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    goroutines: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    task_groups: Option<Vec<GroupJson>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tasks: Option<Vec<TaskJson<'a>>>,
}

impl<'a> TasksJson<'a> {
    pub fn new(tasks: &'a Tasks, dump: &'a Dump, look: &Look) -> TasksJson<'a> {
        let list = || {
            let places =
                Vec::from_iter(tasks.places.iter().map(|it| PlaceJson::new(it, dump, look)));
            let task_json = |task: &'a DumpedTask| TaskJson::new(task, places[task.place].clone());
            tasks.all.iter().map(task_json).collect()
        };
        let has_history = tasks.groups.iter().any(|group| !group.history.is_empty());
        let has_groups = tasks.are_wanted && (look.grouping != Grouping::None || has_history);
        let group_json = |group| GroupJson::new(group, tasks);

        TasksJson {
            goroutines: tasks.goroutines,
            task_groups: has_groups.then(|| tasks.groups.iter().map(group_json).collect()),
            tasks: tasks.are_wanted.then(list),
        }
    }
}

#[derive(Serialize)]
struct GroupJson {
    count: usize,
    ids: Vec<u64>,
    /// These two are only there under `--repeat`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    counts: Vec<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    grows: Option<bool>,
}

impl GroupJson {
    fn new(group: &Group, tasks: &Tasks) -> GroupJson {
        GroupJson {
            count: group.members.len(),
            ids: group
                .members
                .iter()
                .map(|&it| tasks.all[it].task.id)
                .collect(),
            counts: group.history.clone(),
            grows: (group.history.len() > 1).then(|| group.grows()),
        }
    }
}

/// Many tasks have the same frames, so those are written once.
#[derive(Clone)]
struct PlaceJson<'a> {
    end: &'static str,
    created_by: Rc<RawValue>,
    frames: PlaceFrames<'a>,
}

#[derive(Clone, Serialize)]
#[serde(untagged)]
enum PlaceFrames<'a> {
    Written(Rc<RawValue>),
    Deep(FramesJson<'a>),
}

impl<'a> PlaceJson<'a> {
    fn new(place: &'a TaskPlace, dump: &'a Dump, look: &Look) -> PlaceJson<'a> {
        let frames = FramesJson::native(Some(&place.stack), dump, look);
        let frames = if place.stack.frames.len() > MAX_KEPT_FRAMES {
            PlaceFrames::Deep(frames)
        } else {
            PlaceFrames::Written(written(&frames))
        };

        let creator = place.creator.as_ref().and_then(|it| it.lines().next());
        PlaceJson {
            end: place.stack.end.code(),
            created_by: written(&creator.map(|line| FrameJson::new(line, false))),
            frames,
        }
    }
}

fn written(value: &impl Serialize) -> Rc<RawValue> {
    let raw = RawValue::from_string(text::json(value));
    raw.expect("what we have written is JSON").into()
}

#[derive(Serialize)]
struct TaskJson<'a> {
    runtime: Runtime,
    id: u64,
    name: Option<&'a str>,
    state: &'static str,
    tid: Option<Tid>,
    system: bool,
    wait: Option<WaitJson<'a>>,
    end: &'static str,
    created_by: Rc<RawValue>,
    frames: PlaceFrames<'a>,
}

impl<'a> TaskJson<'a> {
    fn new(DumpedTask { task, tid, .. }: &'a DumpedTask, place: PlaceJson<'a>) -> TaskJson<'a> {
        TaskJson {
            runtime: task.runtime,
            id: task.id,
            name: task.name.as_deref(),
            state: task.state.code(),
            tid: *tid,
            system: task.stack.is_system,
            wait: task.wait().map(WaitJson::new),
            end: place.end,
            created_by: place.created_by,
            frames: place.frames,
        }
    }
}

#[derive(Serialize)]
struct WaitJson<'a> {
    kind: Kind,
    address: Option<String>,
    name: Option<&'a str>,
    reason: Option<&'a str>,
    task: Option<u64>,
    description: String,
}

impl WaitJson<'_> {
    fn new(wait: &TaskWait) -> WaitJson<'_> {
        WaitJson {
            kind: wait.object.kind,
            address: wait.object.address.map(hex),
            name: wait.object.name.as_deref(),
            reason: wait.reason.as_deref(),
            task: wait.task,
            description: with_reason(wait.object.phrase(), wait),
        }
    }
}
