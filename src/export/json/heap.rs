//! The heap's part of the JSON.

use super::stacks::Stacks;
use crate::analysis::growth::{self, Site};
use crate::analysis::leaks::{self, LeakSite};
use crate::export::Selection;
use crate::model::heap::ThreadStack;
use crate::model::misuse::{Misuse, MisuseKind};
use crate::text;
use serde_json::{Value, json};

/// How many allocation sites are listed.
const SITES: usize = 1000;

/// Returns `null` if the heap was not tracked.
pub fn heap(selection: &Selection, stacks: &Stacks) -> Value {
    let profile = selection.profile;
    let Some(heap) = &profile.heap else {
        return Value::Null;
    };

    let sites = growth::sites(profile, &selection.cells);
    let sites: Value = sites
        .iter()
        .take(SITES)
        .map(|each| site(each, stacks))
        .collect();
    let leaks = leaks::leaks(profile, &selection.cells);
    let misuses = heap.misuses.iter().map(|each| misuse(each, stacks));

    json!({
        "interval": heap.interval,
        "from_start": heap.is_from_start,
        "dropped_allocations": heap.dropped_allocations,
        "dropped_frees": heap.dropped_frees,
        "peak_space": selection.live_bytes(&heap.peak()),
        "sites": sites,
        "leaks": leaks.as_ref().map(|leaks| leak_sites(&leaks.certain, stacks)),
        "possible_leaks": leaks.as_ref().map(|leaks| leak_sites(&leaks.possible, stacks)),
        "suppressed_space": heap.suppressed_bytes,
        "misuses": heap.is_checked.then(|| misuses.collect::<Value>()),
        "checks_writes_after_free": heap.strays.after_free,
        "checks_overflows": heap.strays.overflow,
    })
}

fn site(site: &Site, stacks: &Stacks) -> Value {
    json!({
        "growth_per_s": site.trend.rate.round(),
        "inuse_space": site.live.bytes,
        "inuse_objects": site.live.objects,
        "alloc_space": site.allocated.bytes,
        "alloc_objects": site.allocated.objects,
        "mmap_space": site.mapped,
        "mmap_growth_per_s": site.mapped_trend.rate.round(),
        "frames": stacks.frames(site.stack),
    })
}

fn leak_sites(sites: &[LeakSite], stacks: &Stacks) -> Vec<Value> {
    let mut objects = Vec::new();
    for site in sites {
        let mut object = json!({
            "bytes": site.blocks.bytes,
            "objects": site.blocks.objects,
            "indirect": site.is_indirect,
            "frames": stacks.frames(site.stack),
        });
        if let Some(doubt) = site.doubt {
            object["reason"] = json!(doubt);
        }
        objects.push(object);
    }
    objects
}

fn misuse(misuse: &Misuse, stacks: &Stacks) -> Value {
    let call = |site: ThreadStack| {
        let tid = stacks.profile.threads[site.thread].tid;
        json!({"tid": tid, "frames": stacks.frames(site.stack)})
    };
    let functions = match &misuse.kind {
        MisuseKind::Mismatch {
            allocated_with,
            freed_with,
        } => Some((allocated_with, freed_with)),
        _ => None,
    };
    let change = misuse.kind.change();
    let (allocated_with, freed_with) = functions.unzip();

    json!({
        "kind": misuse.kind.code(),
        "address": format!("{:#x}", misuse.address),
        "size": misuse.size,
        "allocated_with": allocated_with,
        "freed_with": freed_with,
        "allocated": misuse.allocated.map(call),
        "first_free": misuse.first_free.map(call),
        "free": misuse.free.map(call),
        "offset": change.map(|change| change.offset),
        "bytes": change.map(|change| text::hex(&change.bytes)),
        "writer": misuse.writer.map(call),
    })
}
