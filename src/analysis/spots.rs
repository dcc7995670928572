//! Where the time went: cells summed up by what their threads did, and by their [`Place`].

use super::activity::{Activities, Activity};
use super::places::{Place, PlaceKey};
use super::sums::ranked;
use crate::model::metric::WALL;
use crate::model::wait::Kind;
use crate::model::{CellId, Micros, StackId};
use crate::profile::{Cell, Profile};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

pub struct Spot {
    pub activity: Activity,
    pub time: Micros,
    /// It has the lines that most time went to. It has an entry only if the threads were running,
    /// and mostly in that.
    pub place: Place,
    /// The heaviest cell in that place.
    pub cell: Cell,
}

/// A cell, with what is needed of it.
struct Part {
    cell: Cell,
    place: Place,
    time: Micros,
}

/// The heaviest spot comes first.
pub fn spots(profile: &Profile, cells: &[CellId], activities: &Activities) -> Vec<Spot> {
    let mut places: FxHashMap<StackId, Place> = FxHashMap::default();
    let mut groups: FxHashMap<(Activity, bool, PlaceKey), Vec<Part>> = FxHashMap::default();
    for &id in cells {
        let time = profile.value(WALL, id);
        if time == 0 {
            continue;
        }

        let cell = profile.cells[id];
        let stack = activities.telling_part(cell.stack);
        let place = *places
            .entry(stack)
            .or_insert_with(|| Place::of(&profile.code, stack));

        // Any line of Python can wait for the GIL, also one that waits for another lock.
        let is_on_gil = profile
            .waits
            .object_of(cell.state)
            .is_some_and(|it| it.kind == Kind::Gil);
        let key = (activities.of(profile, cell), is_on_gil, place.key());
        groups
            .entry(key)
            .or_default()
            .push(Part { cell, place, time });
    }

    let summed = |((activity, _, _), parts): (_, Vec<Part>)| Spot::of(activity, &parts);
    let mut spots: Vec<Spot> = groups.into_iter().filter_map(summed).collect();
    spots.sort_unstable_by_key(|spot| (Reverse(spot.time), spot.activity, spot.place));
    spots
}

impl Spot {
    fn of(activity: Activity, parts: &[Part]) -> Option<Spot> {
        let time: Micros = parts.iter().map(|part| part.time).sum();
        let heaviest = |shown: fn(Place) -> Place| {
            let sums = ranked(parts.iter().map(|part| (shown(part.place), part.time)));
            sums.first().copied()
        };

        let place = match heaviest(|place| place)? {
            (place, its_time) if activity == Activity::Running && its_time > time / 2 => place,
            _ => heaviest(Place::without_entry)?.0,
        };
        let is_there = |part: &&Part| part.place.without_entry() == place.without_entry();
        let part = parts.iter().filter(is_there).max_by_key(|part| part.time)?;
        Some(Spot {
            activity,
            time,
            place,
            cell: part.cell,
        })
    }
}
