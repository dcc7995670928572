//! The flame graph, with callers above their callees. A bar starts each box, so that the boxes can
//! be told apart without colour.

use super::canvas::Canvas;
use super::{parts, wording};
use crate::ui::data::summary::Summary;
use crate::ui::flame::{Flame, FlameBox};
use crate::ui::state::{ClickTarget, State, pane};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use rstack_tools::analysis::tree::ROOT;
use rstack_tools::text::{self, percent};

/// Backgrounds that black text can be read on: for the program's own code, and for the runtime's.
const OWN_COLOURS: &[Color] = &[Color::LightYellow, Color::Yellow, Color::LightRed];
const RUNTIME_COLOURS: &[Color] = &[Color::Cyan, Color::LightCyan];
/// A change since the base that is smaller than this share of the box is not marked.
const MIN_CHANGE: f64 = 0.05;

/// What sets a box apart from the others.
#[derive(Clone, Copy)]
enum Mark {
    Match,
    Grown,
    Shrunk,
}

impl Mark {
    fn of(state: &State, node: usize) -> Option<Mark> {
        let paths = &state.summary().top_down;
        if node != ROOT && state.search.matches_function(paths.tree.nodes[node].label) {
            return Some(Mark::Match);
        }

        let rates = paths.rates.as_ref()?[node];
        if rates.growth() > MIN_CHANGE * rates.now {
            Some(Mark::Grown)
        } else if -rates.growth() > MIN_CHANGE * rates.now {
            Some(Mark::Shrunk)
        } else {
            None
        }
    }

    fn symbol(self) -> &'static str {
        match self {
            Mark::Match => "*",
            Mark::Grown => "+",
            Mark::Shrunk => "-",
        }
    }

    fn colour(self) -> Color {
        match self {
            Mark::Match => Color::LightMagenta,
            Mark::Grown => Color::LightRed,
            Mark::Shrunk => Color::LightCyan,
        }
    }
}

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let summary = state.summary();
    let flame = state.flame();

    canvas.on_click(area, ClickTarget::Pane(pane::MAIN));
    let area = parts::pane(canvas.frame, area, &title(state, &flame), true);
    if summary.flat.total == 0 {
        return canvas.paragraphs(area, &wording::no_samples(state));
    }

    let [graph, status] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(area);
    draw_boxes(canvas, graph, &flame);
    canvas.lines(status, [status_line(summary, flame.selected_box().node)]);
}

fn title(state: &State, flame: &Flame) -> String {
    let summary = state.summary();
    let zoomed = if flame.is_zoomed() { " (zoomed)" } else { "" };
    let mut title = format!("Flame graph{zoomed}, {}", wording::percent_of_all(summary));
    if state.search.is_active() {
        let matched = percent(state.matched_total(), summary.flat.total);
        title += &format!("; {matched:.1}% matches");
    }
    title
}

fn draw_boxes(canvas: &mut Canvas, graph: Rect, flame: &Flame) {
    let state = canvas.state;
    let selected = flame.selected_box();
    let room = usize::from(graph.height).max(1);
    state.geometry.page_rows.set(room);

    // The graph scrolls to keep the selection in sight, and a third of the rows below it.
    let cursor = state.cursor(pane::MAIN);
    let earliest = (selected.depth + 1 + room / 3).saturating_sub(room);
    let top = cursor.top.get().clamp(earliest, selected.depth);
    cursor.top.set(top);

    let depths = top..top + usize::from(graph.height);
    for flame_box in &flame.boxes {
        if !depths.contains(&flame_box.depth) {
            continue;
        }
        let y = graph.y + (flame_box.depth - top) as u16;
        let wanted = Rect {
            x: graph.x + flame_box.x,
            y,
            width: flame_box.width,
            height: 1,
        };
        let area = wanted.intersection(graph);
        let line = box_line(state, flame_box, selected.node);
        canvas.frame.render_widget(line, area);

        let pane = pane::MAIN;
        let id = state.summary().top_down.ids[flame_box.node];
        canvas.on_click(area, ClickTarget::Row { pane, id });
    }
}

fn box_line(state: &State, flame_box: &FlameBox, selected_node: usize) -> Line<'static> {
    let summary = state.summary();
    let node = flame_box.node;
    let mark = Mark::of(state, node);

    let style = if node == selected_node {
        Style::new().reversed().bold()
    } else if state.colour {
        let colour = mark.map_or_else(|| unmarked_colour(summary, node), Mark::colour);
        Style::new().black().bg(colour)
    } else {
        Style::new().underlined()
    };

    let symbol = mark.map_or("", Mark::symbol);
    if flame_box.width == 1 && mark.is_some() {
        return Line::styled(symbol, style);
    }
    let room = usize::from(flame_box.width) - 1 - symbol.len();
    let name = text::fit_name(name(summary, node), room);
    Line::styled(format!("▏{symbol}{name}"), style)
}

/// A function's colour depends on its name, so it stays the same from one drawing to the next. In a
/// diff, colour is kept for what has changed.
fn unmarked_colour(summary: &Summary, node: usize) -> Color {
    let paths = &summary.top_down;
    if node == ROOT || paths.rates.is_some() {
        return Color::Gray;
    }

    let colours = match paths.tree.nodes[node].label.function_id() {
        Some(function) if summary.profile.code.is_own(function) => OWN_COLOURS,
        _ => RUNTIME_COLOURS,
    };
    let hash = crc32fast::hash(name(summary, node).as_bytes());
    colours[hash as usize % colours.len()]
}

fn name(summary: &Summary, node: usize) -> &str {
    match node {
        ROOT => "all",
        _ => summary.names.of(summary.top_down.tree.nodes[node].label),
    }
}

/// The figures and the name of the selected box, which may be too narrow to show them.
fn status_line(summary: &Summary, node: usize) -> Line<'static> {
    let paths = &summary.top_down;
    let total = paths.total(node);
    let own = paths.tree.own(node)[0];
    let change = match &paths.rates {
        Some(rates) => format!(", {}/s against the base", summary.change(rates[node])),
        None => String::new(),
    };

    let facts = format!(
        "{:.1}% ({}), self {:.1}%{change}  ",
        percent(total, summary.flat.total),
        summary.amount(total),
        percent(own, summary.flat.total),
    );
    Line::from(vec![facts.into(), name(summary, node).to_owned().bold()])
}
