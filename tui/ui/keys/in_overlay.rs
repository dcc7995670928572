//! The keys of prompts, menus and boxes of text.

use super::common::{Action, distance, edit};
use super::in_view::go_to_match;
use crate::ui::moves::Seek;
use crate::ui::state::{Overlay, Prompt, PromptKind, State, View};
use crossterm::event::{KeyCode, KeyEvent};
use rstack_tools::export::Format;
use rstack_tools::text;

/// The menu of export formats.
pub const EXPORTS: [(Format, &str); 10] = [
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
    (Format::Firefox, "firefox     timelines and stalls"),
    (Format::Speedscope, "speedscope  for its viewer"),
    (Format::Dot, "dot         a call graph, for Graphviz"),
];

/// The caller has taken the overlay out of the state, so it closes unless it is put back.
pub fn press(key: KeyEvent, overlay: Overlay, state: &mut State) -> Option<Action> {
    match overlay {
        Overlay::Prompt(prompt) => in_prompt(key, prompt, state),
        Overlay::ConfirmHeap => confirm_heap(key, state),
        Overlay::Export(selected) => {
            state.overlay = in_export_menu(key, selected, state);
            None
        }
        Overlay::Help | Overlay::Text(..) => {
            if let Some(rows) = distance(key, state.geometry.page_rows.get()) {
                let top = state.overlay_top.get().saturating_add_signed(rows);
                state.overlay_top.set(top);
                state.overlay = Some(overlay);
            }
            None
        }
    }
}

fn in_prompt(key: KeyEvent, mut prompt: Prompt, state: &mut State) -> Option<Action> {
    edit(key, &mut prompt.typed);
    let is_accepted = key.code == KeyCode::Enter;
    let is_cancelled = key.code == KeyCode::Esc;
    let in_force = if is_cancelled {
        &prompt.previous
    } else {
        &prompt.typed
    };

    match prompt.kind {
        PromptKind::Search => {
            state.search_for(in_force.clone());
            if !in_force.is_empty() && !is_cancelled {
                go_to_match(state, Seek::FromHere);
            }
        }
        PromptKind::ThreadFilter => {
            state.scope.pattern = in_force.clone();
            state.scope.thread = None;
        }
        PromptKind::ExportPath(format) => {
            if is_accepted && !prompt.typed.is_empty() {
                return Some(Action::Export(format, prompt.typed.into()));
            }
        }
    }

    if !is_accepted && !is_cancelled {
        state.overlay = Some(Overlay::Prompt(prompt));
    }
    None
}

/// Returns the overlay that is open after the key.
fn in_export_menu(key: KeyEvent, selected: usize, state: &State) -> Option<Overlay> {
    if key.code == KeyCode::Enter {
        let (format, _) = EXPORTS[selected];
        let path = format.default_path(state.summary().profile.run.pid);
        return Some(Overlay::Prompt(Prompt {
            kind: PromptKind::ExportPath(format),
            typed: text::from_path(&path),
            previous: String::new(),
        }));
    }

    let rows = distance(key, state.geometry.page_rows.get())?;
    let selected = selected.saturating_add_signed(rows).min(EXPORTS.len() - 1);
    Some(Overlay::Export(selected))
}

/// Any key but `y` is a no.
fn confirm_heap(key: KeyEvent, state: &mut State) -> Option<Action> {
    if !matches!(key.code, KeyCode::Char('y' | 'Y')) {
        return None;
    }

    state.switch_to(View::Heap);
    if state.is_tracking_heap {
        Some(Action::StopHeap)
    } else {
        Some(Action::StartHeap)
    }
}
