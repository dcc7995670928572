//! A summary as JSON. Fields are only ever added.

use super::Report;
use crate::profile::counters::Counter;
use crate::profile::diff::{self, Side};
use crate::profile::flat::Flat;
use crate::profile::{Id, Profile, WALL, locks, select};
use serde_json::{Map, Value, json};
use std::io::{Result, Write};

/// How many stacks are listed for each lock's waiters and holders, and how deep.
const STACKS: usize = 10;
const DEPTH: usize = 64;

/// `{"wall_us": 1, "off_cpu_us": 1, ...}`.
fn by_metric(profile: &Profile, values: impl IntoIterator<Item = u64>) -> Map<String, Value> {
    let key = |metric: &crate::profile::Metric| {
        metric.name.replace('-', "_") + if metric.is_time() { "_us" } else { "" }
    };
    profile
        .metrics
        .iter()
        .map(key)
        .zip(values.into_iter().map(Value::from))
        .collect()
}

pub fn write(report: &Report, base: Option<&Report>, out: &mut dyn Write) -> Result<()> {
    let (profile, cells, names) = (report.profile, &report.cells, report.whole_names());
    let admitted = report.choices.filter.threads(profile);
    let counters = |value: &dyn Fn(&Counter) -> Option<u64>| {
        profile
            .counters
            .iter()
            .map(|counter| (counter.name.clone(), value(counter).into()))
            .collect::<Map<_, _>>()
    };
    let threads = (0..)
        .zip(&profile.threads)
        .zip(select::by_thread(profile, cells))
        .filter(|((id, _), _)| admitted[*id as usize]);
    let threads = threads.map(|((id, thread), values)| {
        let mut object =
            json!({"tid": thread.tid, "pid": thread.pid, "name": thread.name, "stopped_us": thread.stopped_us});
        object.as_object_mut().into_iter().for_each(|object| object.extend(by_metric(profile, values.iter().copied())));
        object["counters"] = counters(&|counter| counter.of_thread(id)).into();
        object
    });
    let tree = report.tree(&[report.metric], false);
    let flat = Flat::new(&tree);
    let functions = flat.rows.iter().map(|row| {
        let function = profile.functions.get(row.label as usize);
        json!({
            "name": names.of(row.label),
            "module": function.and_then(|function| profile.module_path(function.module)),
            "file": function.and_then(|function| profile.file(function.file)),
            "line": function.and_then(|function| function.line),
            "self": row.own,
            "total": row.total,
            "guessed": row.guessed,
        })
    });
    let frame = |line: &crate::profile::Line| json!({"function": names.of(line.function), "file": profile.file(line.file), "line": line.line});
    let frames = |stack: Id| {
        profile
            .lines_of(stack)
            .take(DEPTH)
            .map(frame)
            .collect::<Value>()
    };
    let stacks = |stacks: &[(Id, u64)]| {
        stacks
            .iter()
            .take(STACKS)
            .map(|&(stack, time)| json!({"us": time, "frames": frames(stack)}))
            .collect::<Value>()
    };
    let locks = locks::locks(profile, cells).into_iter().map(|lock| {
        let object = &profile.objects[lock.object as usize];
        json!({
            "kind": object.kind,
            "address": object.address.map(|address| format!("{address:#x}")),
            "name": object.name,
            "wait_us": lock.wait_us,
            "mean_waiters": lock.mean_waiters,
            "peak_waiters": lock.peak_waiters,
            "waiters": stacks(&lock.waiters),
            "holders": stacks(&lock.holders),
        })
    });
    let kind_of = |cell: usize| Some(profile.object_of(profile.cells[cell].state)?.kind.code());
    let waits = select::ranked(
        cells
            .iter()
            .filter_map(|&cell| Some((kind_of(cell)?, profile.value(WALL, cell)))),
    );
    let as_object = |pairs: Vec<(&str, u64)>| {
        pairs
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value.into()))
            .collect::<Map<_, _>>()
    };
    let tids = |cycle: &Vec<crate::model::record::Stuck>| {
        cycle
            .iter()
            .map(|stuck| profile.threads[stuck.thread as usize].tid)
            .collect::<Value>()
    };
    let event = |metric: Id| {
        json!({
            "name": profile.metrics[metric as usize].name,
            "total": profile.sum(metric, cells),
            "in_kernel": select::in_kernel(profile, cells, metric),
            "lost_samples": profile.lost_by_metric.get(&metric).unwrap_or(&0),
            "stack_ends": as_object(select::by_end(profile, cells, metric)),
        })
    };
    let mut document = json!({
        "version": 1,
        "pid": profile.run.pid,
        "command": profile.run.command,
        "duration_s": profile.seconds(),
        "rate_hz": if profile.run.rate_hz.fract() == 0.0 { json!(profile.run.rate_hz as u64) } else { json!(profile.run.rate_hz) },
        "achieved_hz": (profile.achieved_hz() * 10.0).round() / 10.0,
        "lost_samples": profile.lost_samples,
        "capture": profile.capture,
        "cut_calls": profile.cut_calls,
        "complete": profile.is_complete,
        "notes": profile.notes,
        "totals": by_metric(profile, (0..profile.metrics.len() as Id).map(|metric| profile.sum(metric, cells))),
        "waits_us": as_object(waits),
        "stack_ends_us": as_object(select::by_end(profile, cells, WALL)),
        "counters": counters(&|counter| counter.total(&admitted)),
        "scaled_counters": profile.counters.iter().filter(|counter| counter.is_scaled).map(|counter| counter.name.as_str()).collect::<Value>(),
        "events": profile.events().map(event).collect::<Value>(),
        "threads": threads.collect::<Value>(),
        "metric": profile.metrics[report.metric as usize],
        "functions": functions.collect::<Value>(),
        "locks": locks.collect::<Value>(),
        "deadlocks": profile.deadlocks.iter().map(tids).collect::<Value>(),
        "heap": super::heap::json(report, frames),
        "modules": profile.modules,
    });
    if let Some(base) = base {
        let changes = diff::changes(
            &Side {
                profile: base.profile,
                tree: &base.tree(&[base.metric], false),
            },
            &Side {
                profile,
                tree: &tree,
            },
            true,
        );
        document["diff"] = changes
            .iter()
            .map(|change| json!({"name": change.name, "self_per_s": change.own, "total_per_s": change.total}))
            .collect();
    }
    writeln!(out, "{}", crate::text::json(&document))
}
