//! What the UI shows and what the user has chosen. A selection follows its thread, function or lock, not its row.

use rstack_tools::export::Choices;
use rstack_tools::profile::flat::Flat;
use rstack_tools::profile::locks::{self, Lock};
use rstack_tools::profile::names::Names;
use rstack_tools::profile::tree::{Shape, Tree};
use rstack_tools::profile::{CPU, Cell, Id, LOCK_WAIT, Profile, RUN_QUEUE, WALL, counters, select};
use std::cmp::Reverse;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Overview,
    Threads,
    Functions,
    Locks,
    Counters,
}

impl View {
    pub const ALL: [View; 5] = [View::Overview, View::Threads, View::Functions, View::Locks, View::Counters];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    Attached,
    Detached,
    Exited,
    Recording,
}

/// The place in one list.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    pub chosen: Option<Id>,
    /// The first row on the screen.
    pub top: usize,
}

pub struct ThreadRow {
    pub id: Id,
    /// By metric.
    pub values: Vec<u64>,
    /// Where it was last seen.
    pub place: Option<Cell>,
}

/// The profile, summed up. It stays as it is while the UI is paused.
pub struct Data {
    pub threads: Vec<ThreadRow>,
    pub flat: Flat,
    pub locks: Vec<Lock>,
    pub names: Names,
    /// How many of the profile's deadlocks `names` covers.
    pub deadlocks: usize,
    /// The value, name and meaning of each counter.
    pub counters: Vec<(String, String, String)>,
    pub seconds: f64,
    pub achieved_hz: f64,
    /// The profile will not change any more.
    pub is_final: bool,
}

pub struct State {
    pub view: View,
    pub connection: Connection,
    pub choices: Choices,
    pub metric: Id,
    /// Functions and locks are those of this thread only.
    pub only_thread: Option<Id>,
    pub by_total: bool,
    pub is_paused: bool,
    pub shows_help: bool,
    pub colour: bool,
    pub download: Option<String>,
    pub threads: Cursor,
    pub functions: Cursor,
    pub locks: Cursor,
    /// How many rows the list had room for when last drawn.
    pub page: usize,
    pub data: Data,
}

impl State {
    pub fn new(profile: &Profile, choices: Choices, colour: bool) -> State {
        let flat = Flat::new(&Tree::new(profile, &[], &[WALL], Shape::default()));
        let names = Names::new(profile, false);
        State {
            view: View::Overview,
            connection: Connection::Attached,
            metric: profile.metric_named(&choices.metric).unwrap_or(WALL),
            choices,
            only_thread: None,
            by_total: false,
            is_paused: false,
            shows_help: false,
            colour,
            download: None,
            threads: Cursor::default(),
            functions: Cursor::default(),
            locks: Cursor::default(),
            page: 1,
            data: Data {
                threads: Vec::new(),
                flat,
                locks: Vec::new(),
                counters: Vec::new(),
                deadlocks: 0,
                names,
                seconds: 0.0,
                achieved_hz: 0.0,
                is_final: false,
            },
        }
    }

    pub fn refresh(&mut self, profile: &mut Profile) {
        profile.settle();
        let mut cells = self.choices.filter.cells(profile);
        let admitted = self.choices.filter.threads(profile);
        let rows = (0..).zip(select::by_thread(profile, &cells)).filter(|&(id, _)| admitted[id as usize]);
        let mut threads: Vec<ThreadRow> = rows
            .map(|(id, values)| ThreadRow {
                id,
                values,
                place: profile.threads[id as usize].last.map(|cell| profile.cells[cell]),
            })
            .collect();
        // Idle threads sink to the bottom, and exited ones below them.
        let activity = |row: &ThreadRow| {
            [CPU, RUN_QUEUE, LOCK_WAIT].iter().map(|&metric| row.values[metric as usize]).sum::<u64>()
        };
        threads.sort_by_key(|row| (profile.threads[row.id as usize].has_exited, Reverse(activity(row))));
        cells.retain(|&cell| self.only_thread.is_none_or(|thread| profile.cells[cell].thread == thread));
        let mut flat = Flat::new(&Tree::new(profile, &cells, &[self.metric], Shape::default()));
        if self.by_total {
            flat.rows.sort_by_key(|row| Reverse(row.total));
        }
        let (locks, names) = (locks::locks(profile, &cells), Names::new(profile, self.choices.full_names));
        self.data = Data {
            threads,
            flat,
            locks,
            names,
            counters: counters::rows(profile, &admitted),
            deadlocks: profile.deadlocks.len(),
            seconds: profile.seconds(),
            achieved_hz: profile.achieved_hz(),
            is_final: profile.is_complete,
        };
    }

    /// The ids in the list that the keys move in, and its cursor.
    pub fn list(&mut self) -> (Vec<Id>, &mut Cursor) {
        match self.view {
            View::Overview | View::Threads | View::Counters => {
                (self.data.threads.iter().map(|row| row.id).collect(), &mut self.threads)
            }
            View::Functions => (self.data.flat.rows.iter().map(|row| row.label).collect(), &mut self.functions),
            View::Locks => (self.data.locks.iter().map(|lock| lock.object).collect(), &mut self.locks),
        }
    }
}

impl Cursor {
    /// The row of the chosen id, or the first.
    pub fn row(&self, mut ids: impl Iterator<Item = Id>) -> usize {
        ids.position(|id| Some(id) == self.chosen).unwrap_or(0)
    }
}
