//! The last line, with its keys, messages and prompts, and the boxes that open over a view.

use super::canvas::Canvas;
use super::{hints, parts};
use crate::ui::keys::{EXPORTS, HELP};
use crate::ui::state::{Overlay, Prompt, PromptKind, State};
use ratatui::layout::{Constraint, Margin, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Block, Clear};
use rstack_tools::text;
use std::path::Path;
use unicode_width::UnicodeWidthStr;

/// The room between a box's edge and its text, the border included.
const BOX_MARGIN: Margin = Margin::new(2, 1);
/// A box's text counts as no wider and no higher than this, so that its size fits a `u16`.
const MAX_TEXT_SIZE: usize = 1000;
/// The width of a box with a paragraph of prose.
const PROSE_BOX_WIDTH: u16 = 74;
/// The width of the keys in the help.
const HELP_KEYS_WIDTH: usize = 17;
/// This goes before the continuation of a line that had to be broken.
const HANGING_INDENT: &str = "    ";
/// The columns that a prompt keeps free: for the colon and its space, the cursor and one to spare.
const PROMPT_MARGIN: usize = 4;

const START_HEAP: &str = "rtop borrows one thread for a few milliseconds, and puts hooks into the \
    allocator. Each allocation then takes a little longer. Blocks from before now are not seen. \
    Detach takes the hooks out.";
const STOP_HEAP: &str = "The hooks are taken out. The figures stay as they are now.";

/// A box over the middle of the screen.
struct Dialog<'a> {
    title: &'a str,
    /// The keys that close it, for its lower border.
    keys: &'static str,
    lines: Vec<Line<'static>>,
}

pub fn draw(canvas: &mut Canvas, footer: Rect) {
    let state = canvas.state;
    if let Some(Overlay::Prompt(open)) = &state.overlay {
        canvas.lines(footer, [prompt_line(open, state, footer.width)]);
    } else if let Some(message) = &state.message {
        canvas.lines(footer, [message.clone().bold().into()]);
    } else {
        hints::draw(canvas, footer);
    }

    if let Some(dialog) = dialog(state, footer.width) {
        draw_dialog(canvas, dialog);
    }
}

fn prompt_line(open: &Prompt, state: &State, width: u16) -> Line<'static> {
    let title = match open.kind {
        PromptKind::Search => "Search",
        PromptKind::ThreadFilter => "Threads (name or id)",
        PromptKind::ExportPath(_) => "Write to",
    };
    let remark = match open.kind {
        PromptKind::Search if state.message.is_some() => "no match here",
        PromptKind::Search | PromptKind::ThreadFilter => "Enter keep  Esc cancel",
        PromptKind::ExportPath(_) if Path::new(&open.typed).exists() => {
            "Enter REPLACES that file  Esc cancel"
        }
        PromptKind::ExportPath(_) => "Enter write  Esc cancel",
    };
    prompt(title, &open.typed, remark, width)
}

/// A line that is being typed. If it is too long, its end stays in sight.
pub fn prompt(title: &str, typed: &str, remark: &str, width: u16) -> Line<'static> {
    let room = usize::from(width).saturating_sub(title.len() + PROMPT_MARGIN);
    let mut tails = typed.char_indices().map(|(start, _)| &typed[start..]);
    let visible = tails.find(|tail| tail.width() <= room).unwrap_or_default();

    Line::from(vec![
        format!("{title}: ").bold(),
        text::printable(visible).into_owned().into(),
        " ".reversed(),
        format!("   {remark}").dim(),
    ])
}

fn dialog(state: &State, screen_width: u16) -> Option<Dialog<'_>> {
    let text_width = |box_width: u16| box_width.saturating_sub(2 * BOX_MARGIN.horizontal);
    let dialog = match state.overlay.as_ref()? {
        Overlay::Prompt(_) => return None,
        Overlay::Help => Dialog {
            title: "Keys",
            keys: "Esc close",
            lines: help_lines(),
        },
        Overlay::Export(selected) => Dialog {
            title: "Export what is shown, as",
            keys: "Enter choose  Esc cancel",
            lines: export_lines(*selected),
        },
        Overlay::ConfirmHeap if state.is_tracking_heap => Dialog {
            title: "Stop tracking the heap?",
            keys: "y yes  n no",
            lines: vec![STOP_HEAP.into()],
        },
        Overlay::ConfirmHeap => Dialog {
            title: "Track the heap?",
            keys: "y yes  n no",
            lines: parts::wrapped(START_HEAP, text_width(PROSE_BOX_WIDTH.min(screen_width))),
        },
        Overlay::Text(title, lines) => Dialog {
            title,
            keys: "Esc close",
            lines: with_hanging_indent(lines, text_width(screen_width)),
        },
    };
    Some(dialog)
}

fn help_lines() -> Vec<Line<'static>> {
    let line = |(keys, meaning): (&str, &'static str)| {
        let keys = format!("{keys:<HELP_KEYS_WIDTH$}");
        Line::from(vec![keys.bold(), meaning.into()])
    };
    HELP.into_iter().map(line).collect()
}

fn export_lines(selected: usize) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for (index, (_, description)) in EXPORTS.iter().enumerate() {
        if index == selected {
            lines.push(format!("> {description}").reversed().into());
        } else {
            lines.push(format!("  {description}").into());
        }
    }
    lines
}

/// Breaks each line to fit the width, and indents its continuations.
fn with_hanging_indent(lines: &[String], width: u16) -> Vec<Line<'static>> {
    let width = width.saturating_sub(HANGING_INDENT.len() as u16);
    let mut all = Vec::new();
    for line in lines {
        let mut pieces = parts::wrapped(line, width);
        for continuation in pieces.iter_mut().skip(1) {
            continuation.spans.insert(0, HANGING_INDENT.into());
        }
        all.append(&mut pieces);
    }
    all
}

fn draw_dialog(canvas: &mut Canvas, Dialog { title, keys, lines }: Dialog) {
    let longest_line = lines.iter().map(Line::width).max().unwrap_or(0);
    let text_width = longest_line.max(title.width()).max(keys.width());
    let width = text_width.min(MAX_TEXT_SIZE) as u16 + 2 * BOX_MARGIN.horizontal;
    let height = lines.len().min(MAX_TEXT_SIZE) as u16 + 2 * BOX_MARGIN.vertical;
    let screen = canvas.frame.area();
    let area = screen.centered(Constraint::Length(width), Constraint::Length(height));

    // The keys scroll without a limit, because only the drawing knows how many lines there are.
    let room = usize::from(area.height.saturating_sub(2 * BOX_MARGIN.vertical));
    let hidden = lines.len().saturating_sub(room);
    let top = canvas.state.overlay_top.get().min(hidden);
    canvas.state.overlay_top.set(top);

    let scroll_keys = if hidden > 0 { "Up Down scroll  " } else { "" };
    let border = Block::bordered()
        .title(format!(" {} ", text::printable(title)).bold())
        .title_bottom(format!(" {scroll_keys}{keys} "));
    canvas.frame.render_widget(Clear, area);
    canvas.frame.render_widget(border, area);
    canvas.lines(area.inner(BOX_MARGIN), lines.into_iter().skip(top));
}
