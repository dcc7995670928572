//! The keys that mean the same in the views, the overlays and the process picker.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use rstack_tools::export::Format;
use rstack_tools::sys::Tid;
use std::path::PathBuf;

/// A prompt takes no more letters once it has this many bytes.
const MAX_TYPED: usize = 1000;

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
    /// Show a thread's stack with arguments. The ids are the process's, then the thread's.
    Arguments(Tid, Tid),
    /// Show what a process's memory is, and who holds it.
    Memory(Tid),
    /// Start or stop tracing a function: its whole name, and a name for `--trace` that means only it.
    Trace(String, String),
}

pub fn has_control(key: KeyEvent) -> bool {
    key.modifiers.contains(KeyModifiers::CONTROL)
}

/// The keys that work even while a prompt is open.
pub fn global(key: KeyEvent) -> Option<Action> {
    if !has_control(key) {
        return None;
    }
    match key.code {
        KeyCode::Char('c') => Some(Action::Quit),
        KeyCode::Char('z') => Some(Action::Suspend),
        KeyCode::Char('l') => Some(Action::Redraw),
        _ => None,
    }
}

/// How many rows down a key moves in a list that shows `page` rows, if it is a key that moves.
pub fn distance(key: KeyEvent, page: usize) -> Option<isize> {
    let page = page as isize;
    match (key.code, has_control(key)) {
        (KeyCode::Down | KeyCode::Char('j'), false) | (KeyCode::Char('n'), true) => Some(1),
        (KeyCode::Up | KeyCode::Char('k'), false) | (KeyCode::Char('p'), true) => Some(-1),
        (KeyCode::PageDown, _) | (KeyCode::Char('f' | 'd'), true) => Some(page),
        (KeyCode::PageUp, _) | (KeyCode::Char('b' | 'u'), true) => Some(-page),
        (KeyCode::End | KeyCode::Char('G'), false) => Some(isize::MAX),
        (KeyCode::Home | KeyCode::Char('g'), false) => Some(isize::MIN),
        _ => None,
    }
}

/// Applies a key to a line that is being typed. Returns whether it was a key for editing.
pub fn edit(key: KeyEvent, text: &mut String) -> bool {
    match (key.code, has_control(key)) {
        (KeyCode::Backspace, _) | (KeyCode::Char('h'), true) => _ = text.pop(),
        (KeyCode::Char('u' | 'w'), true) => text.clear(),
        (KeyCode::Char(letter), false) if text.len() < MAX_TYPED => text.push(letter),
        _ => return false,
    }
    true
}
