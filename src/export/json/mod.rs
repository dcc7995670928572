//! A summary as JSON. Fields are only ever added, and docs/formats.md describes them.

mod answer;
mod heap;
mod probes;
mod programs;
mod stacks;
mod tasks;

use super::Selection;
use crate::analysis::flat::Flat;
use crate::analysis::names::{NameStyle, Names};
use crate::analysis::tree::Tree;
use crate::analysis::{locks, sums, threads};
use crate::model::lock::Edge;
use crate::model::metric::WALL;
use crate::model::record::Stuck;
use crate::model::{MetricId, Micros, StackId, Table, ThreadId};
use crate::profile::{Counter, Profile};
use serde_json::{Map, Value, json};
use stacks::Stacks;
use std::io::{Result, Write};

/// How many stacks are listed for each lock's waiters, and for its holders.
const LOCK_STACKS: usize = 10;

pub fn write(selection: &Selection, base: Option<&Selection>, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    let cells = &selection.cells;
    let quality = &profile.quality;
    let metric = &profile.metrics[selection.metric];
    let admitted = selection.shown_threads();
    let names = selection.whole_names();
    let stacks = Stacks {
        profile,
        names: &names,
    };
    let tree = selection.tree();
    let diagnosis = selection.diagnosis();

    let mut document = json!({
        "version": 1,
        "pid": profile.run.pid,
        "command": profile.run.command,
        "duration_s": profile.seconds(),
        "rate_hz": without_zero_fraction(profile.run.rate_hz),
        "achieved_hz": (profile.achieved_hz() * 10.0).round() / 10.0,
        "lost_samples": quality.lost_samples,
        "capture": quality.capture,
        "cut_calls": quality.cut_calls,
        "complete": quality.is_complete,
        "notes": quality.notes,
        "totals": by_metric(profile, |metric| selection.sum(metric)),
        "waits_us": by_key(sums::by_kind_of_wait(profile, cells)),
        "stack_ends_us": by_key(sums::by_end(profile, cells, WALL)),
        "counters": by_counter(profile, |counter| counter.total(&admitted)),
        "scaled_counters": scaled_counters(profile),
        "events": events(selection),
        "threads": threads(selection, &admitted),
        "metric": {"name": metric.name, "unit": metric.unit},
        "functions": functions(profile, &tree, &names),
        "locks": locks(selection, &stacks),
        "deadlocks": deadlocks(profile, false),
        "likely_deadlocks": deadlocks(profile, true),
        "heap": heap::heap(selection, &stacks),
        "modules": profile.code.modules.iter().collect::<Vec<_>>(),
    });
    document["findings"] = answer::findings(&diagnosis, &stacks);
    document["lock_order"] = lock_order(&stacks);
    document["stalls"] = answer::stalls(&diagnosis, &stacks);
    document["tasks"] = tasks::groups(&stacks);
    document["ending"] = answer::ending(profile);
    document["rss_bytes"] = profile.resident.latest().into();
    document["descriptors"] = json!(profile.processes.descriptors);
    probes::add(&mut document, cells, &stacks);
    if profile.run.is_of_many {
        programs::add(&mut document, selection);
    }
    if let Some(base) = base {
        document["diff"] = diff(selection, &tree, base);
    }
    writeln!(out, "{}", crate::text::json(&document))
}

/// `99`, and not `99.0`.
fn without_zero_fraction(number: f64) -> Value {
    if number.fract() == 0.0 {
        json!(number as u64)
    } else {
        json!(number)
    }
}

/// `{"wall_us": 1, "off_cpu_us": 1, ...}`.
fn by_metric(profile: &Profile, value_of: impl Fn(MetricId) -> u64) -> Map<String, Value> {
    let mut object = Map::new();
    for (id, metric) in profile.metrics.entries() {
        let suffix = if metric.is_time() { "_us" } else { "" };
        let value = profile.measures(id).then(|| value_of(id));
        object.insert(metric.name.replace('-', "_") + suffix, value.into());
    }
    object
}

fn by_counter(profile: &Profile, value_of: impl Fn(&Counter) -> Option<u64>) -> Value {
    let counters = profile.counters.iter();
    counters
        .map(|counter| (counter.name.as_str(), value_of(counter)))
        .collect()
}

fn by_key(pairs: Vec<(&str, u64)>) -> Value {
    pairs.into_iter().collect()
}

fn scaled_counters(profile: &Profile) -> Value {
    let scaled = profile.counters.iter().filter(|counter| counter.is_scaled);
    scaled.map(|counter| counter.name.as_str()).collect()
}

fn events(selection: &Selection) -> Value {
    let Selection { profile, cells, .. } = selection;
    let events = profile.metrics.events().map(|metric| {
        json!({
            "name": profile.metrics[metric].name,
            "total": selection.sum(metric),
            "in_kernel": sums::in_kernel(profile, cells, metric),
            "lost_samples": profile.quality.lost_samples_of(metric),
            "stack_ends": by_key(sums::by_end(profile, cells, metric)),
        })
    });
    events.collect()
}

fn threads(selection: &Selection, admitted: &Table<ThreadId, bool>) -> Vec<Value> {
    let profile = selection.profile;
    let totals = threads::totals(profile, &selection.cells);

    let mut threads = Vec::new();
    for (id, thread) in profile.threads.entries().filter(|&(id, _)| admitted[id]) {
        let mut object = json!({
            "tid": thread.tid,
            "pid": thread.pid,
            "name": thread.name,
            "title": profile.processes.titles.get(&thread.pid),
            "stopped_us": thread.stopped_us,
        });
        for (key, value) in by_metric(profile, |metric| totals[id].values[metric]) {
            object[key] = value;
        }
        object["counters"] = by_counter(profile, |counter| counter.of_thread(id));
        threads.push(object);
    }
    threads
}

fn functions(profile: &Profile, tree: &Tree, names: &Names) -> Value {
    let code = &profile.code;
    let rows = Flat::new(tree).rows.into_iter().map(|row| {
        let function = row.label.function(profile);
        json!({
            "name": names.of(row.label),
            "module": function.and_then(|function| code.module_path(function.module)),
            "file": function.and_then(|function| code.file(function.file)),
            "line": function.and_then(|function| function.line),
            "self": row.own,
            "total": row.total,
            "guessed": row.guessed,
        })
    });
    rows.collect()
}

fn locks(selection: &Selection, stacks: &Stacks) -> Value {
    let profile = selection.profile;
    let longest = |times: &[(StackId, Micros)], is_likely: bool| -> Value {
        let times = times.iter();
        times
            .filter(|&&(stack, _)| profile.code.is_of_likely_holder(stack) == is_likely)
            .take(LOCK_STACKS)
            .map(|&(stack, time)| json!({"us": time, "frames": stacks.frames(stack)}))
            .collect()
    };

    let locks = locks::locks(profile, &selection.cells)
        .into_iter()
        .map(|lock| {
            let object = &profile.waits.objects[lock.object];
            let (held, longest_hold) = lock.counts.and_then(|it| it.hold_times()).unzip();
            json!({
                "kind": object.kind,
                "address": object.address.map(|address| format!("{address:#x}")),
                "name": object.name,
                "wait_us": lock.wait_us,
                "spin_us": lock.spin_us,
                "mean_waiters": lock.mean_waiters,
                "peak_waiters": lock.peak_waiters,
                "waiters": longest(&lock.waiters, false),
                "holders": longest(&lock.holders, false),
                "likely_holders": longest(&lock.holders, true),
                "acquisitions": lock.counts.map(|it| it.acquisitions),
                "timed_holds": lock.counts.map(|it| it.timed),
                "held_ns": held,
                "longest_hold_ns": longest_hold,
            })
        });
    locks.collect()
}

/// Returns `null` if the locks were not checked.
fn lock_order(stacks: &Stacks) -> Value {
    let profile = stacks.profile;
    let Some(check) = &profile.lock_check else {
        return Value::Null;
    };

    let name = |lock| locks::name(profile, lock);
    let edge = |edge: &Edge| {
        json!({
            "tid": edge.tid,
            "held": name(edge.held),
            "taken": name(edge.taken),
            "frames": stacks.frames(edge.site.stack),
        })
    };
    let cycles = check.cycles.iter().map(|cycle| {
        json!({
            "locks": Vec::from_iter(cycle.iter().map(|edge| name(edge.held))),
            "edges": Vec::from_iter(cycle.iter().map(edge)),
        })
    });
    cycles.collect()
}

fn deadlocks(profile: &Profile, is_likely: bool) -> Value {
    let tid = |stuck: &Stuck| profile.threads[stuck.thread].tid;
    let deadlocks = profile.waits.deadlocks.iter();
    deadlocks
        .filter(|deadlock| deadlock.is_likely == is_likely)
        .map(|deadlock| deadlock.cycle.iter().map(tid).collect::<Value>())
        .collect()
}

fn diff(selection: &Selection, tree: &Tree, base: &Selection) -> Value {
    let changes = selection.changes(tree, base, NameStyle::Whole);
    let changes = changes.iter().map(|change| {
        json!({
            "name": change.name,
            "self_per_s": [change.own.base, change.own.now],
            "total_per_s": [change.total.base, change.total.now],
        })
    });
    changes.collect()
}
