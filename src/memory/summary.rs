//! From a reading of glibc's heap to the rows of a report.

use super::glibc::Cached;
use super::holders::{Holdings, Tracer, Unheld};
use super::progress::Progress;
use super::reading::Reading;
use super::report::{Amount, Heap, Holder, Lost, RootKind, SizeRow, Step, TypeRow, marked};
use super::roots::{self, Root};
use super::shapes::Shapes;
use super::trails::TrailId;
use crate::module::Placed;
use crate::target::Process;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// The registers of a sleeping thread that `/proc` does not show, and that outlive a call.
const HIDDEN_REGISTERS: u64 = 6;
/// A few pointers can move from a place that we have yet to read to one that we have read.
const MOVED_POINTERS: u64 = 16;
const MANY_CROSSINGS: u64 = 100;

pub struct Summarizer<'a, 'b> {
    pub process: &'a Process,
    /// The program comes first.
    pub modules: &'a [Placed],
    pub reading: &'a Reading,
    pub shapes: &'a mut Shapes<'b>,
    /// Whether the process has run while it was read.
    pub has_run: bool,
    /// What the reading before this one has left. It is replaced by what this one leaves.
    pub unheld: &'a mut Option<Unheld>,
}

impl Summarizer<'_, '_> {
    pub fn heap(mut self, progress: &Progress) -> Heap {
        let reading = self.reading;
        let blocks = &reading.seen.blocks;
        if !blocks.overflow.is_empty() {
            let holdings = Tracer::new(blocks, self.shapes, progress).count_only();
            return Heap {
                cached: None,
                ..self.totals(&holdings)
            };
        }

        let roots = roots::list(reading, self.process, self.modules, self.shapes);
        let outside = roots.iter().flat_map(Root::pointers);
        let cached = Cached::find(blocks, &reading.fast_chunks, outside.map(|it| it.value));
        let holdings = Tracer::new(blocks, self.shapes, progress).trace(
            &roots,
            &cached,
            self.has_run,
            self.unheld.as_ref(),
        );

        let heap = Heap {
            unreachable_bytes: holdings.lost.map(|it| holdings.trails.total(it).bytes),
            holders: self.holders(&roots, &holdings),
            unreachable: self.lost(&holdings),
            ..self.totals(&holdings)
        };
        *self.unheld = Some(holdings.unheld);
        heap
    }

    fn totals(&mut self, holdings: &Holdings) -> Heap {
        let mut used = Amount::default();
        let mut sizes = Vec::new();
        for (&size, &amount) in &holdings.by_size {
            used += amount;
            sizes.push(SizeRow { size, amount });
        }
        sizes.sort_by_key(|row| (Reverse(row.amount.weight()), row.size));

        let mut types = Vec::new();
        for (&label, amount) in &holdings.by_label {
            let label = self.shapes.label(label);
            types.push(TypeRow {
                name: label.name.clone(),
                guessed: label.is_guess,
                blocks: amount.blocks,
                bytes: Some(amount.bytes),
                resident_bytes: Some(amount.resident_bytes),
            });
        }
        sort_types(&mut types);

        let walk = &self.reading.walk;
        Heap {
            allocator: "glibc",
            arenas: self.reading.arena_count,
            used_bytes: Some(used.bytes),
            used_blocks: Some(used.blocks),
            free_bytes: Some(walk.stranded.bytes + holdings.cached.bytes + walk.top.bytes),
            stranded: Some(walk.stranded),
            cached: Some(holdings.cached),
            top: Some(walk.top),
            inconsistent_bytes: Some(walk.inconsistent + holdings.moved.bytes),
            types,
            sizes,
            ..Heap::default()
        }
    }

    fn steps(&self, way: &[TrailId], holdings: &Holdings) -> Vec<Step> {
        let steps = way.iter().map(|&it| holdings.trails.step(it, self.shapes));
        steps.flatten().collect()
    }

    fn holders(&self, roots: &[Root], holdings: &Holdings) -> Vec<Holder> {
        let trails = &holdings.trails;
        let with_trails = || holdings.root_trails.iter().copied().zip(roots);
        let by_trail: FxHashMap<TrailId, &Root> = with_trails().collect();

        // A few pointers from blocks or from a stack are more likely stale than not.
        let mut visitors: FxHashMap<TrailId, Vec<&str>> = FxHashMap::default();
        for (&(trail, other), crossings) in &holdings.crossings {
            let Some(other) = by_trail.get(&other) else {
                continue;
            };
            let are_many = crossings.count >= MANY_CROSSINGS.max(trails.own(trail).blocks / 2);
            if are_many || (crossings.is_direct && other.kind == RootKind::Global) {
                visitors.entry(trail).or_default().push(&other.name);
            }
        }

        let mut holders = Vec::new();
        for (trail, root) in with_trails().filter(|&(it, _)| trails.total(it).blocks > 0) {
            let way = trails.heavy_way(trail);
            let start = match way.first().and_then(|&it| trails.member(it)) {
                Some(member) => format!("{}.{member}", root.name),
                None => root.name.clone(),
            };

            let others = way.iter().filter_map(|it| visitors.get(it)).flatten();
            let mut others: Vec<String> = others.map(|&name| name.to_owned()).collect();
            others.sort_unstable();
            others.dedup();

            let steps = self.steps(&way, holdings);
            holders.push(Holder {
                root: root.name.clone(),
                kind: root.kind,
                tid: root.tid,
                amount: trails.total(trail),
                path: format!("{start} -> {}", path_of(&steps)),
                steps,
                also_reached_from: others,
            });
        }
        holders.sort_by_key(|holder| Reverse(holder.amount.weight()));
        holders
    }

    fn lost(&self, holdings: &Holdings) -> Vec<Lost> {
        let trails = &holdings.trails;
        let groups = holdings.lost.into_iter().flat_map(|it| trails.branches(it));

        let mut rows = Vec::new();
        for trail in groups {
            let steps = self.steps(&trails.heavy_way(trail), holdings);
            rows.push(Lost {
                amount: trails.total(trail),
                path: path_of(&steps),
                steps,
                doubt: self.doubt(trail, holdings),
            });
        }
        rows.sort_by_key(|row| Reverse(row.amount.weight()));
        rows
    }

    /// Why we may have missed pointers to a group of lost blocks.
    fn doubt(&self, group: TrailId, holdings: &Holdings) -> Option<&'static str> {
        let entries = holdings.entries.get(&group).copied().unwrap_or(0);
        let is_confirmed =
            self.unheld.is_some() && holdings.trails.total(group).bytes > holdings.moved.bytes;

        let reading = self.reading;
        if reading.is_incomplete || reading.seen.swapped > 0 {
            Some("unread")
        } else if self.has_run && (entries <= MOVED_POINTERS || !is_confirmed) {
            Some("changed")
        } else if entries <= HIDDEN_REGISTERS * reading.unknown_registers as u64 {
            Some("registers")
        } else {
            None
        }
    }
}

/// Of a run of steps that are known only by their sizes, the last is enough.
fn path_of(steps: &[Step]) -> String {
    let is_plain = |step: &Step| step.name.ends_with("-byte block");
    let mut names = Vec::new();
    for run in steps.chunk_by(|one, next| is_plain(one) && is_plain(next)) {
        let skipped = if run.len() > 2 { run.len() - 1 } else { 0 };
        names.extend((skipped > 0).then(|| format!("{skipped} more steps")));
        names.extend(run[skipped..].iter().map(|it| marked(&it.name, it.guessed)));
    }
    names.join(" -> ")
}

fn sort_types(types: &mut [TypeRow]) {
    types.sort_by_cached_key(|row| {
        (
            Reverse((row.resident_bytes, row.bytes, row.blocks)),
            row.name.clone(),
        )
    });
}
