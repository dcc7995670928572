//! The last line, with its keys, messages and prompts, and the boxes that open over a view.

use super::super::keys::{EXPORTS, HELP};
use super::super::state::{Connection, Overlay, Prompt, State, Target, View};
use super::{Canvas, parts};
use crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Block, Clear};
use rstack_tools::text;
use unicode_width::UnicodeWidthStr;

const BOX_WIDTH: u16 = 74;
const START_HEAP: &str = "rtop borrows one thread for a few milliseconds, and puts hooks into the allocator. Each allocation \
                          then takes a little longer. Blocks from before now are not seen. Detach takes the hooks out.";

pub fn draw(canvas: &mut Canvas, footer: Rect) {
    let state = canvas.state;
    match (&state.overlay, &state.message) {
        (Some(Overlay::Prompt(kind, typed, _)), message) => {
            let (title, remark) = match kind {
                Prompt::Search => (
                    "Search",
                    if message.is_some() {
                        "no match here"
                    } else {
                        "Enter keep  Esc cancel"
                    },
                ),
                Prompt::Threads => ("Threads (name or id)", "Enter keep  Esc cancel"),
                Prompt::Path(_) if std::path::Path::new(typed).exists() => {
                    ("Write to", "Enter REPLACES that file  Esc cancel")
                }
                Prompt::Path(_) => ("Write to", "Enter write  Esc cancel"),
            };
            canvas.lines(footer, [prompt(title, typed, remark, footer.width)]);
        }
        (_, Some(message)) => canvas.lines(footer, [message.clone().bold().into()]),
        _ => keys(canvas, footer),
    }
    let (title, closing, lines): (&str, _, Vec<Line>) = match &state.overlay {
        Some(Overlay::Help) => {
            let line = |(keys, meaning): &(&str, &str)| {
                Line::from(vec![
                    format!("{keys:<17}").bold(),
                    meaning.to_string().into(),
                ])
            };
            ("Keys", "Esc close", HELP.iter().map(line).collect())
        }
        Some(Overlay::Export(chosen)) => {
            let line = |(index, (_, text)): (usize, &(_, &str))| {
                if index == *chosen {
                    format!("> {text}").reversed().into()
                } else {
                    format!("  {text}").into()
                }
            };
            (
                "Export what is shown, as",
                "Enter choose  Esc cancel",
                EXPORTS.iter().enumerate().map(line).collect(),
            )
        }
        Some(Overlay::ConfirmHeap) if state.is_tracking_heap => (
            "Stop tracking the heap?",
            "y yes  n no",
            vec!["The hooks are taken out. The figures stay as they are now.".into()],
        ),
        Some(Overlay::ConfirmHeap) => (
            "Track the heap?",
            "y yes  n no",
            parts::wrapped(START_HEAP, BOX_WIDTH.min(footer.width).saturating_sub(4)),
        ),
        Some(Overlay::Text(title, lines)) => {
            let hanging = |line: &String| {
                let mut parts = parts::wrapped(line, footer.width.saturating_sub(8));
                parts
                    .iter_mut()
                    .skip(1)
                    .for_each(|part| part.spans.insert(0, "    ".into()));
                parts
            };
            (title, "Esc close", lines.iter().flat_map(hanging).collect())
        }
        _ => return,
    };
    let width = lines
        .iter()
        .map(Line::width)
        .chain([title.width(), closing.width()])
        .max()
        .unwrap_or(0)
        .min(1000) as u16
        + 4;
    let area = canvas.frame.area().centered(
        Constraint::Length(width),
        Constraint::Length(lines.len().min(1000) as u16 + 2),
    );
    let room = usize::from(area.height).saturating_sub(2);
    state.overlay_top.set(
        state
            .overlay_top
            .get()
            .min(lines.len().saturating_sub(room)),
    );
    let more = if lines.len() > room {
        "Up Down scroll  "
    } else {
        ""
    };
    let block = Block::bordered()
        .title(format!(" {} ", text::printable(title)).bold())
        .title_bottom(format!(" {more}{closing} "));
    canvas.frame.render_widget(Clear, area);
    canvas.frame.render_widget(block, area);
    canvas.lines(
        area.inner(ratatui::layout::Margin::new(2, 1)),
        lines.into_iter().skip(state.overlay_top.get()),
    );
}

/// A line that is being typed. Its end stays in sight.
pub fn prompt(title: &str, typed: &str, remark: &str, width: u16) -> Line<'static> {
    let room = usize::from(width).saturating_sub(title.len() + 4);
    let end = typed
        .char_indices()
        .map(|(at, _)| &typed[at..])
        .find(|end| end.width() <= room)
        .unwrap_or_default();
    Line::from(vec![
        format!("{title}: ").bold(),
        text::printable(end).into_owned().into(),
        " ".reversed(),
        format!("   {remark}").dim(),
    ])
}

/// As many as fit, the most useful here first. Help and quit are always among them.
fn keys(canvas: &mut Canvas, area: Rect) {
    let mut hints = hints(canvas.state);
    let width = |hint: &(&str, &str)| parts::hints(&[*hint]).width();
    while hints.len() > 2 && hints.iter().map(width).sum::<usize>() > usize::from(area.width) + 2 {
        hints.remove(hints.len() - 3);
    }
    let mut x = area.x;
    for hint in &hints {
        let key = match hint.0 {
            "Enter" => KeyCode::Enter,
            "Esc" => KeyCode::Esc,
            "Space" => KeyCode::Char(' '),
            "←→" => KeyCode::Right,
            letter => letter.chars().next().map_or(KeyCode::Null, KeyCode::Char),
        };
        canvas.target(
            Rect {
                x,
                width: width(hint) as u16,
                ..area
            },
            Target::Key(key),
        );
        x += width(hint) as u16;
    }
    canvas.frame.render_widget(parts::hints(&hints), area);
}

fn hints(state: &State) -> Vec<(&'static str, &'static str)> {
    let (view, pane, is_attached) = (
        state.place.view,
        state.place.pane,
        state.connection == Connection::Attached,
    );
    let enter = match (view, pane) {
        (View::Threads | View::Locks | View::Counters, 0) => "stacks",
        (View::Heap, 0) => "stack",
        (View::Functions, 1..) => "go to it",
        (View::Flame, _) if state.flame().selected != 0 => "zoom",
        (View::Stacks, 0) => "frames",
        _ => "source",
    };
    let across = match view {
        View::Tree => "fold",
        View::Flame => "move",
        _ => "pane",
    };
    let offered = [
        (
            !state.summary().findings.is_empty() && state.history.is_empty(),
            "!",
            "finding",
        ),
        (
            view != View::Source && (view != View::Heap || !state.summary().sites.is_empty()),
            "Enter",
            enter,
        ),
        (!state.history.is_empty(), "Esc", "back"),
        (
            view == View::Heap && is_attached,
            "H",
            if state.is_tracking_heap {
                "stop"
            } else {
                "track"
            },
        ),
        (
            view == View::Tree,
            "b",
            if state.scope.bottom_up {
                "top-down"
            } else {
                "bottom-up"
            },
        ),
        (view != View::Counters, "←→", across),
        (!state.search.is_empty(), "n", "next"),
        (true, "/", "search"),
        (!state.sort_names().is_empty(), "s", "sort"),
        (view == View::Threads && is_attached, "a", "arguments"),
        (
            is_attached,
            "Space",
            if state.is_paused { "resume" } else { "pause" },
        ),
        (true, "e", "export"),
        (is_attached, "d", "detach"),
        (true, "?", "help"),
        (true, "q", "quit"),
    ];
    offered
        .into_iter()
        .filter(|(is_offered, ..)| *is_offered)
        .map(|(_, key, meaning)| (key, meaning))
        .collect()
}
