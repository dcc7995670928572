//! The probes in the JSON.

use super::stacks::Stacks;
use crate::analysis::probes::{self, HitSite, ProbeRow};
use crate::model::probe::{Doing, ProbeKind, SlowCall};
use crate::model::{CellId, Nanos, ProbeId};
use serde_json::{Value, json};

/// So many stacks are listed for each function, system call and variable.
const MAX_STACKS: usize = 1000;

pub fn add(document: &mut Value, cells: &[CellId], stacks: &Stacks) {
    let profile = stacks.profile;
    let rows = probes::rows(profile, cells);
    let list = |kind, describe: fn(&ProbeRow, &Stacks) -> Value| -> Value {
        let rows = rows.iter().filter(|it| it.kind == kind);
        rows.map(|row| describe(row, stacks)).collect()
    };
    document["traces"] = list(ProbeKind::Function, trace);
    document["syscalls"] = list(ProbeKind::Syscalls, syscall);
    document["watches"] = list(ProbeKind::Writes, watch);

    let unclosed = probes::unclosed(profile, cells).into_iter();
    document["unclosed"] = unclosed
        .map(|it| json!({"count": it.count, "example": it.example, "frames": stacks.frames(it.stack)}))
        .collect();
    document["probes"] = profile
        .probes
        .all
        .ids()
        .map(|id| quality(id, &rows, stacks))
        .collect();
}

fn micros(length: Nanos) -> f64 {
    length as f64 / 1e3
}

fn quality(id: ProbeId, rows: &[ProbeRow], stacks: &Stacks) -> Value {
    let probe = &stacks.profile.probes.all[id];
    let rows = Vec::from_iter(rows.iter().filter(|it| it.probe == id));
    json!({
        "kind": probe.about.kind,
        "name": probe.about.name,
        "place": probe.about.place,
        "method": probe.about.method,
        "cost_us": micros(probe.about.cost),
        "armed_us": probe.coverage.armed,
        "paused_us": probe.coverage.paused,
        "lost": probe.coverage.lost,
        "notes": probes::caveats(probe, &rows),
    })
}

fn is_exact(row: &ProbeRow, stacks: &Stacks) -> bool {
    stacks.profile.probes.all[row.probe].coverage.is_exact()
}

fn sites(row: &ProbeRow, describe: impl Fn(&HitSite) -> Value) -> Value {
    row.sites.iter().take(MAX_STACKS).map(describe).collect()
}

fn trace(row: &ProbeRow, stacks: &Stacks) -> Value {
    let total = &row.total;
    let quantile = |share| total.quantile(share).map(micros);
    let if_timed = |length| (!total.latencies.is_empty()).then(|| micros(length));
    let buckets = total.latencies.buckets().map(|(lengths, count)| {
        json!({"from_us": micros(lengths.start), "to_us": micros(lengths.end), "calls": count})
    });

    json!({
        "function": row.name,
        "calls": total.count,
        "exact": is_exact(row, stacks),
        "untimed": row.untimed(),
        "p50_us": quantile(0.5),
        "p90_us": quantile(0.9),
        "p99_us": quantile(0.99),
        "max_us": if_timed(total.longest),
        "total_us": if_timed(total.time),
        "histogram": Value::from_iter(buckets),
        "stacks": sites(row, |it| json!({"calls": it.tally.count, "frames": stacks.frames(it.stack)})),
        "slowest": Value::from_iter(row.slowest.iter().map(|it| slow_call(it, stacks))),
    })
}

fn slow_call(call: &SlowCall, stacks: &Stacks) -> Value {
    let profile = stacks.profile;
    let doing = |doing: &Doing| {
        json!({
            "us": doing.length,
            "state": profile.waits.code_of(doing.state),
            "description": profile.waits.describe(doing.state),
            "frames": stacks.frames(doing.stack),
        })
    };

    json!({
        "duration_us": micros(call.length),
        "start_s": call.start as f64 / 1e6,
        "tid": profile.threads[call.thread].tid,
        "frames": stacks.frames(call.stack),
        "meanwhile": Value::from_iter(call.meanwhile.iter().map(doing)),
    })
}

fn syscall(row: &ProbeRow, stacks: &Stacks) -> Value {
    let site = |site: &HitSite| {
        json!({
            "calls": site.tally.count,
            "errors": site.tally.error_count(),
            "total_us": micros(site.tally.time),
            "frames": stacks.frames(site.stack),
        })
    };

    json!({
        "name": row.name,
        "calls": row.total.count,
        "exact": is_exact(row, stacks),
        "errors": row.total.error_count(),
        "errnos": row.total.errors,
        "total_us": micros(row.total.time),
        "max_us": micros(row.total.longest),
        "stacks": sites(row, site),
    })
}

fn watch(row: &ProbeRow, stacks: &Stacks) -> Value {
    let site = |site: &HitSite| {
        json!({
            "writes": site.tally.count,
            "tid": site.thread.map(|it| stacks.profile.threads[it].tid),
            "store": Some(&site.label).filter(|it| !it.is_empty()),
            "frames": stacks.frames(site.stack),
        })
    };

    json!({
        "expression": row.name,
        "writes": row.total.count,
        "exact": is_exact(row, stacks),
        "stacks": sites(row, site),
    })
}
