//! The keys of the views, while no overlay is open.

use super::common::{Action, distance, has_control};
use crate::ui::data::Subject;
use crate::ui::data::window::Window;
use crate::ui::moves::Seek;
use crate::ui::state::{Overlay, Prompt, PromptKind, State, View, pane};
use crossterm::event::{KeyCode, KeyEvent};
use rstack_tools::analysis::findings::FindingKind;
use rstack_tools::model::metric::WALL;
use rstack_tools::model::probe::ProbeKind;
use rstack_tools::model::{Id, MetricId};
use rstack_tools::profile::KERNEL;

/// The keys and their meanings, as `?` lists them.
pub const HELP: [(&str, &str); 22] = [
    ("Tab, 0-9", "change the view"),
    ("Up Down, j k", "move; also PgUp PgDn, g G"),
    (
        "Left Right, h l",
        "other pane; fold the tree; next box; pan the time",
    ),
    (
        "Enter",
        "drill: to the stacks, then the source; zoom the flame",
    ),
    ("Esc", "go back; lift the search, then the filters"),
    ("!", "go to the next finding"),
    ("/, n, N", "search; next and previous match"),
    ("m, M", "next and previous metric"),
    (
        "t, +, -",
        "time window: all, last 5 s, 15 s, 60 s; zoom in, out",
    ),
    ("f", "filter threads by name or id"),
    ("i", "hide or show idle threads"),
    ("s, S", "sort by the next or previous column"),
    ("b", "turn the tree bottom-up or top-down"),
    ("w, z", "whole or short names; fold or unfold libraries"),
    ("a", "the selected thread's stack now, with arguments"),
    ("H, o", "track the heap, or stop; explain its old blocks"),
    (
        "x, c",
        "trace the selected function, or stop; show its calls",
    ),
    ("e", "export what is shown"),
    ("Space", "pause the display; sampling goes on"),
    ("d", "detach, and keep looking at the data"),
    ("q", "detach, write the exports and quit"),
    (
        "mouse",
        "click to select, again to drill; Shift selects text",
    ),
];

/// The time windows that `t` steps through.
const WINDOWS: [Window; 4] = [
    Window::Whole,
    Window::Last(5),
    Window::Last(15),
    Window::Last(60),
];

pub fn press(key: KeyEvent, state: &mut State) -> Option<Action> {
    if let Some(rows) = distance(key, state.geometry.page_rows.get()) {
        state.move_by(state.position.pane, rows);
        return None;
    }
    if has_control(key) {
        return None;
    }

    // An overlay that this key opens starts at its first line.
    state.overlay_top.set(0);
    match key.code {
        KeyCode::Char('q') | KeyCode::F(10) => return Some(Action::Quit),
        KeyCode::Char('?') | KeyCode::F(1) => state.overlay = Some(Overlay::Help),
        KeyCode::Char('e') => state.overlay = Some(Overlay::Export(0)),

        KeyCode::Tab => step_tab(state, 1),
        KeyCode::BackTab => step_tab(state, -1),
        KeyCode::Char(digit @ '1'..='9') => {
            state.switch_to(View::TABS[digit as usize - '1' as usize])
        }
        KeyCode::Char('0') if state.tabs().contains(&View::Tasks) => state.switch_to(View::Tasks),
        KeyCode::Char('0') => {
            state.message = Some("No goroutine or async task has been seen".into())
        }
        KeyCode::Char('c') => state.switch_to(View::Calls),
        KeyCode::Right | KeyCode::Char('l') => state.move_across(1),
        KeyCode::Left | KeyCode::Char('h') => state.move_across(-1),
        KeyCode::Enter => state.drill(),
        KeyCode::Esc | KeyCode::Backspace => state.back(),
        KeyCode::Char('!') => go_to_finding(state, state.next_finding),

        KeyCode::Char('/') | KeyCode::F(3) => prompt_for_search(state),
        KeyCode::Char('n') => go_to_match(state, Seek::Next),
        KeyCode::Char('N') => go_to_match(state, Seek::Previous),

        KeyCode::Char('f') | KeyCode::F(4) => prompt_for_threads(state),
        KeyCode::Char('m') => step_metric(state, 1),
        KeyCode::Char('M') => step_metric(state, -1),
        KeyCode::Char('t') => step_window(state, 1),
        KeyCode::Char('T') => step_window(state, -1),
        KeyCode::Char('+' | '=') => state.zoom_in(None),
        KeyCode::Char('-') => state.zoom_out(),
        KeyCode::Char('z') => state.scope.is_brief = !state.scope.is_brief,
        KeyCode::Char('s') | KeyCode::F(6) => step_sort(state, 1),
        KeyCode::Char('S') => step_sort(state, -1),
        KeyCode::Char('i') => state.scope.hides_idle = !state.scope.hides_idle,
        KeyCode::Char('w') => state.scope.whole_names = !state.scope.whole_names,
        KeyCode::Char('b') => invert_tree(state),
        KeyCode::Char(' ') => state.is_paused = !state.is_paused,

        KeyCode::Char('d' | 'H' | 'a' | 'o' | 'x') if !state.is_attached() => {
            state.message = Some("That needs a process that rtop is attached to".into());
        }
        KeyCode::Char('d') => return Some(Action::Detach),
        KeyCode::Char('H') => state.overlay = Some(Overlay::ConfirmHeap),
        KeyCode::Char('a') => return ask_for_arguments(state),
        KeyCode::Char('x') => return ask_for_trace(state),
        KeyCode::Char('o') => return ask_for_memory(state),
        _ => {}
    }
    None
}

/// Steps from `index` among `count` choices, and wraps around at both ends.
fn cycle(index: usize, step: isize, count: usize) -> usize {
    (index as isize + step).rem_euclid(count.max(1) as isize) as usize
}

/// Steps from `current` among the choices, or from the first if it is none of them.
fn cycle_among<T: Copy + PartialEq>(choices: &[T], current: T, step: isize) -> T {
    let index = choices.iter().position(|&choice| choice == current);
    choices[cycle(index.unwrap_or(0), step, choices.len())]
}

fn step_tab(state: &mut State, step: isize) {
    state.switch_to(cycle_among(&state.tabs(), state.position.view, step));
}

fn step_window(state: &mut State, step: isize) {
    state.scope.window = cycle_among(&WINDOWS, state.scope.window, step);
}

fn step_metric(state: &mut State, step: isize) {
    let profile = &state.data.summary.profile;
    let metrics = &profile.metrics;
    let current = metrics.named(&state.scope.metric).unwrap_or(WALL);
    let measured = metrics.ids().filter(|&id| profile.measures(id)).count();
    let next = MetricId::from_index(cycle(current.index(), step, measured));
    state.scope.metric.clone_from(&metrics[next].name);
}

fn step_sort(state: &mut State, step: isize) {
    let index = cycle(state.sort_index(), step, state.sort_keys().len());
    sort_by(state, index);
}

/// Sorts the main pane by one of the view's sort keys, and selects its first row.
pub fn sort_by(state: &mut State, index: usize) {
    state.sort_indices[state.position.view as usize] = index;
    if !state.sort_keys().is_empty() {
        state.choose(pane::MAIN, None);
    }
}

fn invert_tree(state: &mut State) {
    state.scope.bottom_up = !state.scope.bottom_up;
    state.folds.clear();
    state.switch_to(View::Tree);
    state.choose(pane::MAIN, None);
}

fn prompt_for_search(state: &mut State) {
    state.overlay = Some(Overlay::Prompt(Prompt {
        kind: PromptKind::Search,
        typed: String::new(),
        previous: state.search.text.clone(),
    }));
}

fn prompt_for_threads(state: &mut State) {
    state.overlay = Some(Overlay::Prompt(Prompt {
        kind: PromptKind::ThreadFilter,
        typed: state.scope.pattern.clone(),
        previous: state.scope.pattern.clone(),
    }));
}

/// Selects a match of the search, or leaves a message that says why it cannot.
pub fn go_to_match(state: &mut State, seek: Seek) {
    if state.search.text.is_empty() {
        state.message = Some("Press / to search".into());
    } else if !state.select_match(seek) {
        state.message = Some(format!("Nothing here matches {}", state.search.text));
    }
}

/// Goes to the view that explains a finding. If that finding has gone, the first one stands in.
pub fn go_to_finding(state: &mut State, index: usize) {
    let findings = &state.data.summary.diagnosis.findings;
    state.next_finding = cycle(index, 1, findings.len());

    let Some(finding) = findings.get(index).or(findings.first()) else {
        state.message = Some("There is no finding".into());
        return;
    };
    match (
        finding.kind,
        finding.subject.or(finding.stack.map(Subject::Stack)),
    ) {
        (FindingKind::Deadlock | FindingKind::LockOrder, _) => state.switch_to(View::Locks),
        (FindingKind::Stall, _) => state.switch_to(View::Time),
        (FindingKind::Tail | FindingKind::Writers, _) => state.switch_to(View::Calls),
        (FindingKind::Starved, _) => state.switch_to(View::Threads),
        (FindingKind::Misuse, _) | (FindingKind::Growing, None) => state.switch_to(View::Heap),
        (_, Some(subject)) => state.open_stacks(subject),
        // The header may have room for only a part of the sentence.
        (kind, None) => {
            state.overlay = Some(Overlay::Text(kind.label(), vec![finding.text.clone()]))
        }
    }
}

fn ask_for_arguments(state: &mut State) -> Option<Action> {
    let selected = match (state.position.view, state.position.stacks_of) {
        (View::Threads | View::Counters, _) => state.main_row().map(|row| row.thread()),
        (View::Stacks, Some(Subject::Thread(thread))) => Some(thread),
        _ => state.scope.thread,
    };
    let Some(selected) = selected else {
        state.message = Some("Select a thread in the Threads view first".into());
        return None;
    };

    state.message = Some("Reading the thread's arguments…".into());
    let thread = &state.summary().profile.threads[selected];
    Some(Action::Arguments(thread.pid, thread.tid))
}

/// The process is that of the thread which is singled out, or else the first.
fn ask_for_memory(state: &mut State) -> Option<Action> {
    let threads = &state.summary().profile.threads;
    let chosen = state.scope.thread.map(|thread| &threads[thread]);
    let pid = chosen.or(threads.iter().next())?.pid;

    state.message = Some("Reading the memory…".into());
    Some(Action::Memory(pid))
}

fn ask_for_trace(state: &mut State) -> Option<Action> {
    let action = trace_of_selection(state);
    if action.is_none() {
        state.message = Some("Select a function of machine code that has a name first".into());
    }
    action
}

fn trace_of_selection(state: &State) -> Option<Action> {
    let profile = &state.summary().profile;
    let (name, file) = if state.position.view == View::Calls {
        let about = &profile.probes.all[state.selected_probe()?.probe].about;
        let module = about
            .place
            .as_deref()
            .filter(|_| about.kind == ProbeKind::Function)?;
        (&about.name, module)
    } else {
        let in_source = state
            .position
            .source
            .filter(|_| state.position.view == View::Source);
        let function = &profile.code.functions[state.source_under_cursor().or(in_source)?.function];
        let module = profile.code.module_path(function.module);
        let module =
            module.filter(|&it| it != KERNEL && function.is_named && function.script.is_none())?;
        (
            &function.name,
            profile.code.file(function.file).unwrap_or(module),
        )
    };
    Some(Action::Trace(name.clone(), format!("'{file}'::{name}")))
}
