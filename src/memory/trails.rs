//! The ways from roots to blocks, as a tree in which all blocks with the same way are one *trail*.

use super::report::{Amount, Step};
use super::shapes::{LabelId, Shapes};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// Beyond these, a block is counted in the trail of the block that leads to it.
const MAX_DEPTH: usize = 24;
const MAX_TRAILS: usize = 200_000;
/// A path goes on only to a trail that has at least one part in so many of its root's bytes.
const LEAST_SHARE: u64 = 5;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TrailId(pub u32);

struct Trail {
    /// The trail before it, and what its own blocks are. That of a root has neither.
    from: Option<(TrailId, LabelId)>,
    /// The member of a global in which it starts.
    member: Option<Rc<str>>,
    root: TrailId,
    own: Amount,
    /// With all the trails that go on from it. [`Trails::sum_up`] works out this and the next.
    total: Amount,
    heaviest: Option<TrailId>,
}

#[derive(Default)]
pub struct Trails {
    all: Vec<Trail>,
    next: FxHashMap<(TrailId, LabelId), TrailId>,
    members: FxHashMap<(TrailId, Rc<str>, LabelId), TrailId>,
}

impl Trails {
    fn get(&self, id: TrailId) -> &Trail {
        &self.all[id.0 as usize]
    }

    fn add(&mut self, from: Option<(TrailId, LabelId)>) -> TrailId {
        let id = TrailId(self.all.len() as u32);
        self.all.push(Trail {
            from,
            member: None,
            root: from.map_or(id, |(parent, _)| self.root_of(parent)),
            own: Amount::default(),
            total: Amount::default(),
            heaviest: None,
        });
        id
    }

    pub fn new_root(&mut self) -> TrailId {
        self.add(None)
    }

    pub fn root_of(&self, id: TrailId) -> TrailId {
        self.get(id).root
    }

    /// A trail and those before it, without the root's.
    fn way_back(&self, id: TrailId) -> impl Iterator<Item = (TrailId, LabelId)> {
        let step = |id| Some((id, self.get(id).from?.1));
        std::iter::successors(step(id), move |&(id, _)| step(self.get(id).from?.0))
    }

    /// The trail that starts in one member of a global.
    pub fn through_member(&mut self, root: TrailId, member: &Rc<str>, label: LabelId) -> TrailId {
        let key = (root, Rc::clone(member), label);
        if let Some(&known) = self.members.get(&key) {
            return known;
        }

        let id = self.add(Some((root, label)));
        self.all[id.0 as usize].member = Some(Rc::clone(member));
        self.members.insert(key, id);
        id
    }

    /// The trail of a block to which a block of `parent` leads. Coming back to a label of the way so
    /// far is no new step, so that a list or a tree of any length is one.
    pub fn onward(&mut self, parent: TrailId, label: LabelId) -> TrailId {
        if let Some(&known) = self.next.get(&(parent, label)) {
            return known;
        }
        let is_root = self.get(parent).from.is_none();
        if self.next.len() >= MAX_TRAILS && !is_root {
            return parent;
        }

        let earlier = self.way_back(parent).find(|&(_, it)| it == label);
        let id = match earlier {
            Some((earlier, _)) => earlier,
            None if self.way_back(parent).count() >= MAX_DEPTH => parent,
            None => self.add(Some((parent, label))),
        };
        self.next.insert((parent, label), id);
        id
    }

    pub fn count(&mut self, id: TrailId, amount: Amount) {
        self.all[id.0 as usize].own += amount;
    }

    /// Call it once, after the last block.
    pub fn sum_up(&mut self) {
        for index in (0..self.all.len()).rev() {
            let trail = &mut self.all[index];
            trail.total += trail.own;
            let (total, Some((parent, _))) = (trail.total, trail.from) else {
                continue;
            };

            let heaviest = self.get(parent).heaviest;
            let is_heaviest = heaviest.is_none_or(|it| self.total(it).weight() <= total.weight());
            let parent = &mut self.all[parent.0 as usize];
            parent.total += total;
            if is_heaviest {
                parent.heaviest = Some(TrailId(index as u32));
            }
        }
    }

    pub fn own(&self, id: TrailId) -> Amount {
        self.get(id).own
    }

    pub fn total(&self, id: TrailId) -> Amount {
        self.get(id).total
    }

    /// The trails that go on from one.
    pub fn branches(&self, id: TrailId) -> impl Iterator<Item = TrailId> {
        let all = (0..self.all.len() as u32).map(TrailId);
        all.filter(move |&it| self.get(it).from.is_some_and(|(parent, _)| parent == id))
    }

    /// The way from a trail on to most of its bytes. It starts with that trail, unless that is a root's.
    pub fn heavy_way(&self, id: TrailId) -> Vec<TrailId> {
        let least = self.total(id).resident_bytes / LEAST_SHARE;
        let onward = |&it: &TrailId| {
            let is_first = self.get(it).from.is_none();
            let next = self.get(it).heaviest;
            next.filter(|&next| is_first || self.total(next).resident_bytes >= least)
        };
        let way = std::iter::successors(Some(id), onward);
        way.filter(|&it| self.get(it).from.is_some()).collect()
    }

    pub fn member(&self, id: TrailId) -> Option<&str> {
        self.get(id).member.as_deref()
    }

    pub fn step(&self, id: TrailId, shapes: &Shapes) -> Option<Step> {
        let trail = self.get(id);
        let label = shapes.label(trail.from?.1);
        Some(Step {
            name: label.step.clone(),
            guessed: label.is_guess,
            amount: trail.own,
        })
    }
}
