//! Giving each block its holder and its shape, by following pointers from the roots.
//!
//! Any word may look like a pointer, and many are stale. So the surest pointers are followed first,
//! and a block stays with the first root that reaches it.

use super::blocks::{BlockId, Blocks, Target};
use super::glibc::{self, Cached};
use super::pointers::Pointer;
use super::progress::{Progress, Stage};
use super::report::Amount;
use super::roots::Root;
use super::shapes::{Arrival, LabelId, ShapeId, Shapes};
use super::trails::{TrailId, Trails};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// In place of a block's trail.
const UNHELD: TrailId = TrailId(u32::MAX);
const CACHED: TrailId = TrailId(u32::MAX - 1);
/// A pointer past a header of this size still counts as one to the block's start.
const MAX_HEADER: u64 = 32;
const MAX_CROSSINGS: usize = 100_000;
const BLOCKS_PER_REPORT: u32 = 1 << 16;

/// Which pointers are followed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// Those of containers and smart pointers. This is asked only of a root's own pointers.
    Owning,
    /// Those whose type fits their target.
    Typed,
    /// Also any word that leads to the start of a block.
    Starts,
    /// Also any word that leads into one.
    Interiors,
}

/// Who holds what.
#[derive(Default)]
pub struct Holdings {
    pub trails: Trails,
    /// One for each root.
    pub root_trails: Vec<TrailId>,
    /// The root of the blocks that nothing points to.
    pub lost: Option<TrailId>,
    /// For each trail from that root, how many of its blocks no other block points to.
    pub entries: FxHashMap<TrailId, u64>,
    /// By a trail and another root: how often that root's pointers have led to the trail's blocks.
    pub crossings: FxHashMap<(TrailId, TrailId), Crossings>,
    pub by_label: FxHashMap<LabelId, Amount>,
    pub by_size: FxHashMap<u64, Amount>,
    pub cached: Amount,
    /// The blocks that nothing has pointed to in this reading alone. They are not under `lost`.
    pub moved: Amount,
    /// These and the lost ones, if the process has run.
    pub unheld: Unheld,
}

/// The blocks that nothing has pointed to in one reading, each as a number, in order.
#[derive(Default)]
pub struct Unheld(Vec<u64>);

#[derive(Clone, Copy, Default)]
pub struct Crossings {
    pub count: u64,
    /// One of the pointers is in the root itself.
    pub is_direct: bool,
}

pub struct Tracer<'a, 'b> {
    blocks: &'a Blocks,
    shapes: &'a mut Shapes<'b>,
    progress: &'a Progress,
    holdings: Holdings,
    trail_of: Vec<TrailId>,
    shape_of: Vec<ShapeId>,
    claimed: u32,
    /// The blocks whose typed pointers are yet to be followed.
    fresh: VecDeque<BlockId>,
    /// The blocks that have pointers left to follow: in this round, and in the next.
    open: VecDeque<BlockId>,
    later: VecDeque<BlockId>,
}

/// A block or a root whose pointers are being followed.
#[derive(Clone, Copy)]
struct Source {
    trail: TrailId,
    shape: Option<ShapeId>,
}

impl<'a, 'b> Tracer<'a, 'b> {
    pub fn new(
        blocks: &'a Blocks,
        shapes: &'a mut Shapes<'b>,
        progress: &'a Progress,
    ) -> Tracer<'a, 'b> {
        let count = blocks.count() as usize;
        Tracer {
            blocks,
            shapes,
            progress,
            holdings: Holdings::default(),
            trail_of: vec![UNHELD; count],
            shape_of: vec![ShapeId(0); count],
            claimed: 0,
            fresh: VecDeque::new(),
            open: VecDeque::new(),
            later: VecDeque::new(),
        }
    }

    /// `has_run` says that the process has run while it was read. A block is then lost only if the
    /// `earlier` reading agrees, if there was one.
    pub fn trace(
        mut self,
        roots: &[Root],
        cached: &Cached,
        has_run: bool,
        earlier: Option<&Unheld>,
    ) -> Holdings {
        self.set_aside(|block| cached.contains(block));
        let new_root = |_| self.holdings.trails.new_root();
        let trails: Vec<TrailId> = roots.iter().map(new_root).collect();

        for reach in [Reach::Owning, Reach::Typed, Reach::Starts, Reach::Interiors] {
            self.open.append(&mut self.later);
            self.spread(reach);
            for (root, &trail) in roots.iter().zip(&trails) {
                let shape = root.shape;
                if shape.is_some() || matches!(reach, Reach::Starts | Reach::Interiors) {
                    self.follow_all(Source { trail, shape }, root.pointers(), reach);
                    self.spread(reach);
                }
            }
        }

        if has_run {
            let blocks = self.blocks;
            self.set_aside(|block| cached.may_contain(blocks, block));
            self.compare_unheld(earlier);
        }
        self.gather_lost();
        self.holdings.root_trails = trails;
        self.holdings.trails.sum_up();
        self.holdings
    }

    /// Counts the blocks by their own contents alone, for a heap that is too large to be traced.
    pub fn count_only(mut self) -> Holdings {
        let blocks = self.blocks;
        let kept =
            (0..blocks.count()).map(|it| ((blocks.look(it), blocks.size(it)), blocks.amount(it)));
        let others = blocks.overflow.iter().map(|(&key, &amount)| (key, amount));

        for ((look, size), amount) in kept.chain(others) {
            let shape = self.shapes.by_look(look, size);
            self.tally(shape, size, amount);
        }
        self.holdings
    }

    fn tally(&mut self, shape: ShapeId, size: u64, amount: Amount) {
        let label = self.shapes.label_of(shape);
        *self.holdings.by_label.entry(label).or_default() += amount;
        *self.holdings.by_size.entry(size).or_default() += amount;
    }

    fn is_unheld(&self, block: BlockId) -> bool {
        self.trail_of[block as usize] == UNHELD
    }

    fn set_aside(&mut self, is_cached: impl Fn(BlockId) -> bool) {
        for block in 0..self.blocks.count() {
            if self.is_unheld(block) && is_cached(block) {
                self.trail_of[block as usize] = CACHED;
                self.holdings.cached += self.blocks.amount(block);
            }
        }
    }

    /// Follows pointers from the blocks that are held, until none leads to a new one.
    fn spread(&mut self, reach: Reach) {
        let follows_untyped = matches!(reach, Reach::Starts | Reach::Interiors);
        loop {
            if let Some(block) = self.fresh.pop_front() {
                if !self.visit(block, Reach::Typed) {
                    self.open.push_back(block);
                }
            } else if follows_untyped && let Some(block) = self.open.pop_front() {
                if !self.visit(block, reach) {
                    self.later.push_back(block);
                }
            } else {
                break;
            }
        }
    }

    /// Returns whether all that the block points to is held.
    fn visit(&mut self, block: BlockId, reach: Reach) -> bool {
        let shape = Some(self.shape_of[block as usize]).filter(|&it| self.shapes.has_links(it));
        let mut pointers = self.blocks.pointers(block);
        if shape.is_none() && reach == Reach::Typed {
            return pointers.next().is_none();
        }

        let trail = self.trail_of[block as usize];
        self.follow_all(Source { trail, shape }, pointers, reach)
    }

    fn follow_all(
        &mut self,
        source: Source,
        pointers: impl Iterator<Item = Pointer>,
        reach: Reach,
    ) -> bool {
        let mut are_all_held = true;
        for pointer in pointers {
            if let Some(target) = self.target_of(pointer) {
                are_all_held &= self.follow(source, pointer.offset, target, reach);
            }
        }
        are_all_held
    }

    fn target_of(&self, pointer: Pointer) -> Option<Target> {
        let target = self.blocks.find(pointer.value)?;
        let is_allocators = glibc::is_next_chunk(target.offset, self.blocks.size(target.block));
        (!is_allocators).then_some(target)
    }

    /// Returns whether the target is held afterwards.
    fn follow(&mut self, source: Source, offset: u64, target: Target, reach: Reach) -> bool {
        let block = target.block;
        if !self.is_unheld(block) {
            self.note_crossing(source.trail, target);
            return true;
        }

        let arrival = Arrival {
            offset: target.offset,
            size: self.blocks.size(block),
            look: self.blocks.look(block),
        };
        if let Some(from) = source.shape {
            let links = self.shapes.links_at(from, offset);
            if let Some((shape, link)) = self.shapes.fit(from, &links, arrival)
                && (link.is_owning || reach != Reach::Owning)
            {
                let label = self.shapes.label_in_path(shape);
                let trails = &mut self.holdings.trails;
                let trail = match &link.member {
                    Some(member) if trails.root_of(source.trail) == source.trail => {
                        trails.through_member(source.trail, member, label)
                    }
                    _ => trails.onward(source.trail, label),
                };
                self.claim(block, shape, trail);
                return true;
            }
        }

        let is_followed =
            reach == Reach::Interiors || (reach == Reach::Starts && target.offset <= MAX_HEADER);
        if is_followed {
            self.claim_untyped(block, source.trail);
        }
        is_followed
    }

    fn note_crossing(&mut self, from: TrailId, target: Target) {
        let Holdings {
            trails, crossings, ..
        } = &mut self.holdings;
        let trail = self.trail_of[target.block as usize];
        if trail != CACHED
            && target.offset == 0
            && trails.root_of(trail) != trails.root_of(from)
            && crossings.len() < MAX_CROSSINGS
        {
            let crossings = crossings.entry((trail, trails.root_of(from))).or_default();
            crossings.count += 1;
            crossings.is_direct |= trails.root_of(from) == from;
        }
    }

    fn claim_untyped(&mut self, block: BlockId, from: TrailId) -> TrailId {
        let shape = (self.shapes).by_look(self.blocks.look(block), self.blocks.size(block));
        let trail = (self.holdings.trails).onward(from, self.shapes.label_of(shape));
        self.claim(block, shape, trail);
        trail
    }

    fn claim(&mut self, block: BlockId, shape: ShapeId, trail: TrailId) {
        self.trail_of[block as usize] = trail;
        self.shape_of[block as usize] = shape;
        self.fresh.push_back(block);

        let amount = self.blocks.amount(block);
        self.holdings.trails.count(trail, amount);
        self.tally(shape, self.blocks.size(block), amount);

        self.claimed += 1;
        if self.claimed.is_multiple_of(BLOCKS_PER_REPORT) {
            let (done, all) = (self.claimed.into(), self.blocks.count().into());
            self.progress.report(Stage::Tracing, done, all);
        }
    }

    /// A block that is allocated or handed on while we read looks lost, but hardly twice.
    fn compare_unheld(&mut self, earlier: Option<&Unheld>) {
        let moved = self.holdings.trails.new_root();
        let mut marks = Vec::new();
        for block in 0..self.blocks.count() {
            if !self.is_unheld(block) {
                continue;
            }
            let mark = self.blocks.start(block) ^ self.blocks.size(block).rotate_right(16);
            marks.push(mark);
            if earlier.is_some_and(|Unheld(marks)| marks.binary_search(&mark).is_err()) {
                self.holdings.moved += self.blocks.amount(block);
                self.claim_untyped(block, moved);
                self.fresh.clear();
            }
        }
        marks.sort_unstable();
        self.holdings.unheld = Unheld(marks);
    }

    /// Groups the blocks that are left under those that none of them points to. What is left then is
    /// in cycles, or held by one.
    fn gather_lost(&mut self) {
        let all = 0..self.blocks.count();
        let mut is_pointed_to = vec![false; all.len()];
        for block in all.clone().filter(|&it| self.is_unheld(it)) {
            let targets = self
                .blocks
                .pointers(block)
                .filter_map(|it| self.target_of(it));
            for target in targets.filter(|it| it.block != block) {
                is_pointed_to[target.block as usize] = true;
            }
        }

        let lost = self.holdings.trails.new_root();
        self.holdings.lost = Some(lost);
        let entries = all.clone().filter(|&it| !is_pointed_to[it as usize]);
        for block in entries.chain(all.clone()) {
            if self.is_unheld(block) {
                let trail = self.claim_untyped(block, lost);
                *self.holdings.entries.entry(trail).or_default() += 1;
                self.spread(Reach::Interiors);
            }
        }
    }
}
