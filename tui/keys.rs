//! What each key does.

use crate::state::{State, View};
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use rstack_tools::profile::{Id, Profile};

/// What a key asks for beyond a change of the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Quit,
    Suspend,
    Detach,
    Refresh,
}

pub const HELP: [(&str, &str); 11] = [
    ("Tab, 1-5, h l", "change the view"),
    ("Up Down, j k", "move; also PgUp, PgDn, g, G"),
    ("Enter", "show the functions of the selected thread"),
    ("Esc", "back to all threads"),
    ("m, M", "next and previous metric"),
    ("s", "sort functions by self or by total"),
    ("w", "whole or short names"),
    ("Space", "pause the display; sampling goes on"),
    ("d", "detach, and keep looking at the data"),
    ("q", "detach, write the exports and quit"),
    ("?", "this help"),
];

pub fn press(key: KeyEvent, state: &mut State, profile: &Profile) -> Option<Action> {
    let step = |index: usize, by: isize, count: usize| (index as isize + by).rem_euclid(count as isize) as usize;
    let page = state.page as isize;
    match key.code {
        KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Some(Action::Quit),
        KeyCode::Char('z') if key.modifiers.contains(KeyModifiers::CONTROL) => return Some(Action::Suspend),
        KeyCode::Char('q') => return Some(Action::Quit),
        _ if state.shows_help => state.shows_help = false,
        KeyCode::Char('?') | KeyCode::F(1) => state.shows_help = true,
        KeyCode::Char('d') => return Some(Action::Detach),
        KeyCode::Char(' ') => state.is_paused = !state.is_paused,
        KeyCode::Tab | KeyCode::Right | KeyCode::Char('l') => {
            state.view = View::ALL[step(state.view as usize, 1, View::ALL.len())]
        }
        KeyCode::BackTab | KeyCode::Left | KeyCode::Char('h') => {
            state.view = View::ALL[step(state.view as usize, -1, View::ALL.len())]
        }
        KeyCode::Char(digit @ '1'..='5') => state.view = View::ALL[digit as usize - '1' as usize],
        KeyCode::Down | KeyCode::Char('j') => move_by(state, 1),
        KeyCode::Up | KeyCode::Char('k') => move_by(state, -1),
        KeyCode::PageDown => move_by(state, page),
        KeyCode::PageUp => move_by(state, -page),
        KeyCode::End | KeyCode::Char('G') => move_by(state, isize::MAX),
        KeyCode::Home | KeyCode::Char('g') => move_by(state, isize::MIN),
        code => {
            match code {
                KeyCode::Char(letter @ ('m' | 'M')) => {
                    state.metric =
                        step(state.metric as usize, if letter == 'm' { 1 } else { -1 }, profile.metrics.len()) as Id;
                }
                KeyCode::Char('s') => state.by_total = !state.by_total,
                KeyCode::Char('w') => state.choices.full_names = !state.choices.full_names,
                KeyCode::Enter if matches!(state.view, View::Overview | View::Threads) => {
                    move_by(state, 0);
                    (state.only_thread, state.view) = (state.threads.chosen, View::Functions);
                }
                KeyCode::Esc if state.only_thread.is_some() => (state.only_thread, state.view) = (None, View::Overview),
                _ => return None,
            }
            return Some(Action::Refresh);
        }
    }
    None
}

fn move_by(state: &mut State, rows: isize) {
    let (ids, cursor) = state.list();
    let row = cursor.row(ids.iter().copied()).saturating_add_signed(rows);
    cursor.chosen = ids.get(row).or(ids.last()).copied();
}
