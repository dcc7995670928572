//! What each key and each click does.

use super::data::Subject;
use super::state::{Connection, Overlay, Prompt, State, Target, View};
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use rstack_tools::analysis::findings::FindingKind;
use rstack_tools::export::Format;
use rstack_tools::model::metric::WALL;
use rstack_tools::model::{Id, MetricId};
use rstack_tools::sys::Tid;
use std::path::PathBuf;

/// What a key asks for beyond a change of the state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Quit,
    Suspend,
    Redraw,
    Detach,
    StartHeap,
    StopHeap,
    Export(Format, PathBuf),
    /// Of a thread of a process.
    Arguments(Tid, Tid),
}

pub const HELP: [(&str, &str); 21] = [
    ("Tab, 1-8", "change the view"),
    ("Up Down, j k", "move; also PgUp PgDn, g G"),
    (
        "Left Right, h l",
        "other pane; fold the tree; next box of the flame",
    ),
    (
        "Enter",
        "drill: to the stacks, then the source; zoom the flame",
    ),
    ("Esc", "go back; lift the search, then the filters"),
    ("!", "go to the next finding"),
    ("/, n, N", "search; next and previous match"),
    ("m, M", "next and previous metric"),
    ("t", "time window: all, last 5 s, 15 s, 60 s"),
    ("f", "filter threads by name or id"),
    ("i", "hide or show idle threads"),
    ("s, S", "sort by the next or previous column"),
    ("b", "turn the tree bottom-up or top-down"),
    ("w", "whole or short names"),
    ("a", "the selected thread's stack now, with arguments"),
    ("H", "start or stop tracking the heap"),
    ("e", "export what is shown"),
    ("Space", "pause the display; sampling goes on"),
    ("d", "detach, and keep looking at the data"),
    ("q", "detach, write the exports and quit"),
    (
        "mouse",
        "click to select, again to drill; Shift selects text",
    ),
];

/// The Firefox format needs the whole run moment by moment, which only the recording has.
pub const EXPORTS: [(Format, &str); 7] = [
    (Format::Flamegraph, "flamegraph  SVG, for a browser"),
    (Format::Callgrind, "callgrind   for KCachegrind"),
    (Format::Pprof, "pprof       for go tool pprof"),
    (Format::Folded, "folded      one line for each stack"),
    (Format::Text, "text        a report"),
    (Format::Json, "json        a summary"),
    (
        Format::Massif,
        "massif      the heap over time, for ms_print",
    ),
];
const WINDOWS: [Option<u64>; 4] = [None, Some(5), Some(15), Some(60)];
const MAX_TYPED: usize = 1000;

fn cycle(index: usize, step: isize, count: usize) -> usize {
    (index as isize + step).rem_euclid(count.max(1) as isize) as usize
}

/// How far a key moves in a list that shows `page` rows.
pub fn distance(key: KeyEvent, page: usize) -> Option<isize> {
    let page = page as isize;
    Some(
        match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            (KeyCode::Down | KeyCode::Char('j'), false) | (KeyCode::Char('n'), true) => 1,
            (KeyCode::Up | KeyCode::Char('k'), false) | (KeyCode::Char('p'), true) => -1,
            (KeyCode::PageDown, _) | (KeyCode::Char('f' | 'd'), true) => page,
            (KeyCode::PageUp, _) | (KeyCode::Char('b' | 'u'), true) => -page,
            (KeyCode::End | KeyCode::Char('G'), false) => isize::MAX,
            (KeyCode::Home | KeyCode::Char('g'), false) => isize::MIN,
            _ => return None,
        },
    )
}

/// The keys that mean the same everywhere.
pub fn global(key: KeyEvent) -> Option<Action> {
    match key.code {
        _ if !key.modifiers.contains(KeyModifiers::CONTROL) => None,
        KeyCode::Char('c') => Some(Action::Quit),
        KeyCode::Char('z') => Some(Action::Suspend),
        KeyCode::Char('l') => Some(Action::Redraw),
        _ => None,
    }
}

/// Returns whether the key was one for editing a line.
pub fn edit(key: KeyEvent, text: &mut String) -> bool {
    match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
        (KeyCode::Backspace, _) | (KeyCode::Char('h'), true) => _ = text.pop(),
        (KeyCode::Char('u' | 'w'), true) => text.clear(),
        (KeyCode::Char(letter), false) if text.len() < MAX_TYPED => text.push(letter),
        _ => return false,
    }
    true
}

pub fn press(key: KeyEvent, state: &mut State) -> Option<Action> {
    state.message = None;
    if let Some(action) = global(key) {
        return Some(action);
    } else if let Some(overlay) = state.overlay.take() {
        return in_overlay(key, overlay, state);
    } else if let Some(rows) = distance(key, state.page.get()) {
        state.move_by(state.place.pane, rows);
        return None;
    } else if key.modifiers.contains(KeyModifiers::CONTROL) {
        return None;
    }
    state.overlay_top.set(0);
    let tab = View::TABS
        .iter()
        .position(|&view| view == state.place.view)
        .unwrap_or(0);
    let step = if matches!(key.code, KeyCode::Char(letter) if letter.is_uppercase()) {
        -1
    } else {
        1
    };
    match key.code {
        KeyCode::Char('q') | KeyCode::F(10) => return Some(Action::Quit),
        KeyCode::Char('?') | KeyCode::F(1) => state.overlay = Some(Overlay::Help),
        KeyCode::Tab => state.switch_to(View::TABS[cycle(tab, 1, View::TABS.len())]),
        KeyCode::BackTab => state.switch_to(View::TABS[cycle(tab, -1, View::TABS.len())]),
        KeyCode::Char(digit @ '1'..='8') => {
            state.switch_to(View::TABS[digit as usize - '1' as usize])
        }
        KeyCode::Right | KeyCode::Char('l') => state.move_across(1),
        KeyCode::Left | KeyCode::Char('h') => state.move_across(-1),
        KeyCode::Enter => state.drill(),
        KeyCode::Esc | KeyCode::Backspace => state.back(),
        KeyCode::Char('!') => follow(state, state.next_finding),
        KeyCode::Char('/') | KeyCode::F(3) => {
            state.overlay = Some(Overlay::Prompt(
                Prompt::Search,
                String::new(),
                state.search.clone(),
            ))
        }
        KeyCode::Char('n' | 'N') => find(state, step),
        KeyCode::Char('f') | KeyCode::F(4) => {
            state.overlay = Some(Overlay::Prompt(
                Prompt::Threads,
                state.scope.pattern.clone(),
                state.scope.pattern.clone(),
            ));
        }
        KeyCode::Char('m' | 'M') => {
            let profile = &state.data.summary.profile;
            let now = profile.metrics.named(&state.scope.metric).unwrap_or(WALL);
            let next = MetricId::from_index(cycle(now.index(), step, profile.metrics.len()));
            state.scope.metric.clone_from(&profile.metrics[next].name);
        }
        KeyCode::Char('t' | 'T') => {
            let now = WINDOWS
                .iter()
                .position(|&window| window == state.scope.window)
                .unwrap_or(0);
            state.scope.window = WINDOWS[cycle(now, step, WINDOWS.len())];
        }
        KeyCode::Char('s' | 'S') | KeyCode::F(6) => {
            sort_by(state, cycle(state.sort(), step, state.sort_names().len()))
        }
        KeyCode::Char('i') => state.scope.hides_idle ^= true,
        KeyCode::Char('w') => state.scope.whole_names ^= true,
        KeyCode::Char('b') => {
            state.scope.bottom_up ^= true;
            state.folds.clear();
            state.switch_to(View::Tree);
            state.choose(0, None);
        }
        KeyCode::Char(' ') => state.is_paused ^= true,
        KeyCode::Char('e') => state.overlay = Some(Overlay::Export(0)),
        KeyCode::Char('d' | 'H' | 'a') if state.connection != Connection::Attached => {
            state.message = Some("That needs a process that rtop is attached to".into());
        }
        KeyCode::Char('d') => return Some(Action::Detach),
        KeyCode::Char('H') => state.overlay = Some(Overlay::ConfirmHeap),
        KeyCode::Char('a') => return arguments(state),
        _ => {}
    }
    None
}

fn sort_by(state: &mut State, column: usize) {
    state.sorts[state.place.view as usize] = column;
    if !state.sort_names().is_empty() {
        state.choose(0, None);
    }
}

fn find(state: &mut State, step: isize) {
    if state.search.is_empty() {
        state.message = Some("Press / to search".into());
    } else if !state.find(step) {
        state.message = Some(format!("Nothing here matches {}", state.search));
    }
}

fn follow(state: &mut State, index: usize) {
    let findings = &state.data.summary.findings;
    state.next_finding = cycle(index, 1, findings.len());
    match findings
        .get(index)
        .or(findings.first())
        .map(|finding| (finding.kind, finding.subject))
    {
        None => state.message = Some("There is no finding".into()),
        Some((FindingKind::Deadlock, _)) => state.switch_to(View::Locks),
        Some((FindingKind::Starved, _)) => state.switch_to(View::Threads),
        Some((_, Some(subject))) => state.open(subject),
        Some(_) => state.switch_to(View::Heap),
    }
}

fn arguments(state: &mut State) -> Option<Action> {
    let thread = match (state.place.view, state.place.stacks_of) {
        (View::Threads | View::Counters, _) => state.list(0).row().map(|row| row.thread()),
        (View::Stacks, Some(Subject::Thread(thread))) => Some(thread),
        _ => state.scope.thread,
    };
    let action = thread
        .map(|id| &state.summary().profile.threads[id])
        .map(|thread| Action::Arguments(thread.pid, thread.tid));
    state.message = Some(
        if action.is_some() {
            "Reading the thread's arguments…"
        } else {
            "Select a thread in the Threads view first"
        }
        .into(),
    );
    action
}

fn in_overlay(key: KeyEvent, overlay: Overlay, state: &mut State) -> Option<Action> {
    let distance = distance(key, state.page.get());
    match overlay {
        Overlay::Prompt(prompt, mut text, before) => {
            let is_over =
                !edit(key, &mut text) && matches!(key.code, KeyCode::Enter | KeyCode::Esc);
            let in_force = if key.code == KeyCode::Esc {
                &before
            } else {
                &text
            };
            match prompt {
                Prompt::Search => {
                    state.search_for(in_force.clone());
                    if !in_force.is_empty() && key.code != KeyCode::Esc {
                        find(state, 0);
                    }
                }
                Prompt::Threads => {
                    (state.scope.pattern, state.scope.thread) = (in_force.clone(), None)
                }
                Prompt::Path(format) if key.code == KeyCode::Enter && !text.is_empty() => {
                    return Some(Action::Export(format, text.into()));
                }
                Prompt::Path(_) => {}
            }
            state.overlay = (!is_over).then_some(Overlay::Prompt(prompt, text, before));
        }
        Overlay::Export(index) if key.code == KeyCode::Enter => {
            let (format, _) = EXPORTS[index];
            let path = rstack_tools::text::from_path(
                &format.default_path(state.summary().profile.run.pid),
            );
            state.overlay = Some(Overlay::Prompt(Prompt::Path(format), path, String::new()));
        }
        Overlay::Export(index) => {
            state.overlay = distance.map(|rows| {
                Overlay::Export(index.saturating_add_signed(rows).min(EXPORTS.len() - 1))
            });
        }
        Overlay::ConfirmHeap if matches!(key.code, KeyCode::Char('y' | 'Y')) => {
            state.switch_to(View::Heap);
            return Some(if state.is_tracking_heap {
                Action::StopHeap
            } else {
                Action::StartHeap
            });
        }
        Overlay::ConfirmHeap => {}
        Overlay::Help | Overlay::Text(..) => {
            state
                .overlay_top
                .set(state.overlay_top.get().saturating_add_signed(distance?));
            state.overlay = Some(overlay);
        }
    }
    None
}

pub fn click(mouse: MouseEvent, state: &mut State) -> Option<Action> {
    let under = |(area, target): &(ratatui::layout::Rect, Target)| {
        area.contains((mouse.column, mouse.row).into())
            .then_some(*target)
    };
    let target = state.targets.borrow().iter().rev().find_map(under);
    let wheel = [
        (MouseEventKind::ScrollDown, KeyCode::Down, 3),
        (MouseEventKind::ScrollUp, KeyCode::Up, -3),
    ];
    if let Some((_, key, rows)) = wheel.into_iter().find(|(kind, ..)| *kind == mouse.kind) {
        match target {
            _ if state.overlay.is_some() => return press(key.into(), state),
            Some(Target::Pane(pane) | Target::Row(pane, _)) => state.move_by(pane, rows),
            _ => state.move_by(state.place.pane, rows),
        }
        return None;
    }
    match (mouse.kind, target) {
        (MouseEventKind::Down(_), _) if state.overlay.is_some() => {
            return press(KeyCode::Esc.into(), state);
        }
        (MouseEventKind::Down(MouseButton::Right), _) => state.back(),
        (MouseEventKind::Down(MouseButton::Left), Some(target)) => match target {
            Target::Tab(view) => state.switch_to(view),
            Target::Pane(pane) => state.place.pane = pane,
            Target::Row(pane, id)
                if (state.place.pane, state.cursor(pane).chosen) == (pane, Some(id)) =>
            {
                state.drill()
            }
            Target::Row(pane, id) => {
                state.place.pane = pane;
                state.choose(pane, Some(id));
            }
            Target::Sort(column) => sort_by(state, column),
            Target::Finding(index) => follow(state, index),
            Target::Key(code) => return press(code.into(), state),
        },
        _ => {}
    }
    None
}
