//! The first screen of a run of many processes: a table of the containers and their processes.
//!
//! From there the user goes to the usual views of their CPU time, or attaches to a process, which adds
//! its blocked time.

mod draw;
mod rows;

use super::Source;
use super::keys::{self, Action};
use super::picker::{self, POLL};
use super::terminal::{Input, Screen};
use crossterm::event::{Event, KeyCode, KeyEvent};
use ratatui::layout::Rect;
use rows::{Figures, Row};
use rstack_tools::Result;
use rstack_tools::analysis::programs::Group;
use rstack_tools::model::metric::{LOCK_WAIT, OFF_CPU, RUN_QUEUE, WALL};
use rstack_tools::profile::Profile;
use rstack_tools::sys::{Tid, signal};
use rstack_tools::text::percent;
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::io;
use std::sync::mpsc::Receiver;

/// What only a live run can do.
pub struct Attaching<'a> {
    pub has_ended: &'a dyn Fn() -> bool,
    /// Shows a process until the user leaves it, and returns its profile.
    pub attach: &'a dyn Fn(Tid) -> Result<Profile>,
}

/// Where the user wants to go.
enum Exit {
    Quit,
    Attach(Tid),
    /// The views of the CPU time of a group, or of all.
    Views(Option<Group>),
}

/// What attaching has shown of a process, in percent of its threads' time.
struct Waiting {
    blocked: f64,
    on_locks: f64,
}

impl Waiting {
    fn of(profile: &Profile) -> Waiting {
        let cells = Vec::from_iter(profile.cells.ids());
        let sum = |metric| profile.sum(metric, &cells);
        Waiting {
            blocked: percent(sum(OFF_CPU).saturating_sub(sum(RUN_QUEUE)), sum(WALL)),
            on_locks: percent(sum(LOCK_WAIT), sum(WALL)),
        }
    }
}

#[derive(Default)]
struct Overview {
    figures: Figures,
    is_live: bool,
    waiting: FxHashMap<Tid, Waiting>,
    /// It follows its row when the order changes. `None` selects the busiest process.
    selected: Option<Group>,
    search: String,
    is_typing: bool,
    message: Option<String>,
    /// The index of the first row on the screen.
    top: Cell<usize>,
    /// Where each row was last drawn, and its index.
    drawn_rows: RefCell<Vec<(Rect, usize)>>,
}

/// Shows the overview until the user quits, or the run's duration is over.
pub fn show(source: Source, live: Option<Attaching>) -> Result<()> {
    let watched = rows::watch(source.clone());
    let figures = watched.map_err(rstack_tools::Error::io("cannot start a thread"))?;
    let mut overview = Overview {
        is_live: live.is_some(),
        ..Overview::default()
    };
    let has_ended = || live.as_ref().is_some_and(|live| (live.has_ended)());

    loop {
        let exit = Screen::with(|screen| overview.run(screen, &figures, &has_ended))?;
        match (exit, &live) {
            (Some(Exit::Attach(pid)), Some(live)) => match (live.attach)(pid) {
                Ok(profile) => _ = overview.waiting.insert(pid, Waiting::of(&profile)),
                Err(error) => overview.message = Some(error.to_string()),
            },
            (Some(Exit::Views(group)), _) => {
                let mut source = source.clone();
                source.choices.filter.group = group;
                super::show(source, None)?;
            }
            _ => return Ok(()),
        }

        // Such a signal has closed the other screen, and is meant for this one too.
        if super::terminal::has_been_told_to_end() {
            return Ok(());
        }
    }
}

impl Overview {
    fn run(
        &mut self,
        screen: &mut Screen,
        figures: &Receiver<Figures>,
        has_ended: &dyn Fn() -> bool,
    ) -> io::Result<Exit> {
        let mut needs_drawing = true;
        while !has_ended() {
            if let Ok(latest) = figures.try_recv() {
                self.figures = latest;
                needs_drawing = true;
            }
            if std::mem::take(&mut needs_drawing) {
                screen.draw(|frame| draw::overview(frame, self))?;
            }

            let Some(input) = screen.input(POLL)? else {
                continue;
            };
            needs_drawing = true;
            match picker::global_action(&input) {
                Some(Action::Suspend) => screen.while_released(signal::suspend_self)?,
                Some(Action::Redraw) => screen.reset()?,
                Some(_) => break,
                None => {
                    if let Some(exit) = self.apply(input) {
                        return Ok(exit);
                    }
                }
            }
        }
        Ok(Exit::Quit)
    }

    /// The rows that match the search by their name, their container or their pid.
    fn rows(&self) -> Vec<&Row> {
        let mut rows = Vec::from_iter(&self.figures.rows);
        if let Some(matcher) = super::data::summary::matcher(&self.search) {
            rows.retain(|Row { share, .. }| {
                matcher.is_match(&share.name())
                    || share
                        .group
                        .cgroup()
                        .is_some_and(|path| matcher.is_match(path))
                    || share
                        .pid()
                        .is_some_and(|pid| pid.to_string().starts_with(&self.search))
            });
        }
        rows
    }

    fn selected_index(&self, rows: &[&Row]) -> usize {
        let position =
            |is_it: &dyn Fn(&Group) -> bool| rows.iter().position(|row| is_it(&row.share.group));
        let chosen = position(&|group| Some(group) == self.selected.as_ref());
        let first_process = || position(&|group| !matches!(group, Group::Container(_)));
        chosen.or_else(first_process).unwrap_or(0)
    }

    fn can_attach_to(&self, row: &Row) -> Option<Tid> {
        row.share
            .pid()
            .filter(|_| self.is_live && !row.share.has_ended)
    }

    fn apply(&mut self, input: Input) -> Option<Exit> {
        let key = match input {
            Input::Event(Event::Key(key)) => key,
            Input::Event(Event::Mouse(mouse)) => {
                let drawn = self.drawn_rows.borrow().clone();
                let select = |index: usize| {
                    let group = self.rows().get(index).map(|row| row.share.group.clone());
                    std::mem::replace(&mut self.selected, group) == self.selected
                };
                picker::key_for_mouse(mouse, &drawn, select)?.into()
            }
            _ => return None,
        };
        self.message = None;
        self.press(key)
    }

    fn press(&mut self, key: KeyEvent) -> Option<Exit> {
        if self.is_typing && keys::edit(key, &mut self.search) {
            self.selected = None;
            return None;
        }

        let rows = self.rows();
        let selected = self.selected_index(&rows);
        if let Some(distance) = keys::distance(key, self.drawn_rows.borrow().len().max(1)) {
            let row = rows
                .get(selected.saturating_add_signed(distance))
                .or(rows.last());
            self.selected = row.map(|row| row.share.group.clone());
            return None;
        }

        let share = rows.get(selected).map(|row| &row.share);
        let attachable = rows.get(selected).and_then(|row| self.can_attach_to(row));
        match (key.code, attachable) {
            (KeyCode::Enter, _) if self.is_typing => self.is_typing = false,
            (KeyCode::Enter, Some(pid)) => return Some(Exit::Attach(pid)),
            (KeyCode::Enter | KeyCode::Char('c'), _) => {
                return Some(Exit::Views(Some(share?.group.clone())));
            }
            (KeyCode::Char('a'), _) => return Some(Exit::Views(None)),
            (KeyCode::Esc, _) => {
                self.is_typing = false;
                self.search.clear();
            }
            (KeyCode::Char('q') | KeyCode::F(10), _) => return Some(Exit::Quit),
            (KeyCode::Char('/') | KeyCode::F(3 | 4), _) => self.is_typing = true,
            _ => {}
        }
        None
    }
}
