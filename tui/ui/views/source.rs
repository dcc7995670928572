//! One function's source lines and instructions, with what each has cost.

use super::canvas::{Canvas, ListPane};
use super::table::{Column, PERCENT_WIDTH, TableRow};
use super::{layout, parts, wording};
use crate::ui::state::{State, pane};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::annotate::{self, Annotation};
use rstack_tools::text::{self, percent};

/// The width of the screen from which a file is named by its whole path.
const WHOLE_PATH_FROM: u16 = 100;
/// A line is hot if it has one part in this many of the function's cost.
const HOT_FROM: u64 = 10;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let summary = state.summary();
    let Some(detail) = state.detail() else {
        return draw_empty(canvas, area, "Source");
    };
    let Some(annotation) = &detail.annotation else {
        return draw_empty(canvas, area, "Source");
    };
    if annotation.whole == 0 && annotation.sources.is_empty() {
        return draw_empty(canvas, area, &detail.title);
    }

    let facts = format!(
        " {} of {}, {:.1}% of all, in ",
        summary.amount(annotation.whole),
        wording::metric_name(summary),
        percent(annotation.whole, summary.flat.total)
    );
    let heading = Line::from(vec![facts.into(), detail.title.clone().bold()]);
    canvas.lines(area, [heading]);

    draw_listings(canvas, parts::below(area, 1), annotation);
}

fn draw_empty(canvas: &mut Canvas, area: Rect, title: &str) {
    let area = canvas.titled(area, title);
    if canvas.state.is_waiting() {
        canvas.paragraphs(area, "…");
    } else {
        canvas.paragraphs(area, &wording::no_samples(canvas.state));
    }
}

fn draw_listings(canvas: &mut Canvas, area: Rect, annotation: &Annotation) {
    let state = canvas.state;
    let instructions = annotation.instructions.as_ref();
    let title = instructions.map_or("Instructions".into(), |listing| {
        format!("Instructions in {}", text::file_name(&listing.title))
    });
    let why_no_instructions = match annotation.whole {
        0 => "No sample has fallen in this function.",
        _ => "This is not code in a file.",
    };

    let columns = &[
        Column::number("SELF%", "SELF%".len()),
        Column::number("TOTAL%", PERCENT_WIDTH),
        Column::rest("", 1),
    ];
    let source = ListPane {
        pane: pane::MAIN,
        title: &source_title(annotation, area.width),
        if_empty: "There are no line numbers: the code has no debug information.",
        columns,
    };
    let instructions = ListPane {
        pane: pane::INSTRUCTIONS,
        title: &title,
        if_empty: why_no_instructions,
        columns,
    };

    let [first, second] = pane_areas(state, area);
    for (area, look) in [(first, source), (second, instructions)] {
        let lines = state.listing(look.pane);
        canvas.list(area, look, |row, _| {
            line_row(state, lines[row.index], annotation.whole)
        });
    }
}

/// On a narrow screen the pane in focus gets most of the room, unless it has nothing to show.
fn pane_areas(state: &State, area: Rect) -> [Rect; 2] {
    if area.width >= layout::WIDE {
        return layout::side_by_side(area);
    }

    let is_empty = |pane: usize| state.listing(pane).is_empty();
    let height = |pane: usize, other: usize| {
        let is_large = !is_empty(pane) && (state.position.pane == pane || is_empty(other));
        Constraint::Fill(if is_large { 2 } else { 1 })
    };
    let heights = [
        height(pane::MAIN, pane::INSTRUCTIONS),
        height(pane::INSTRUCTIONS, pane::MAIN),
    ];
    Layout::vertical(heights).areas(area)
}

fn source_title(annotation: &Annotation, width: u16) -> String {
    let files: Vec<&str> = match annotation.sources.as_slice() {
        [only] if width >= WHOLE_PATH_FROM => vec![&only.title],
        all => all
            .iter()
            .map(|file| text::file_name(&file.title))
            .collect(),
    };
    format!("Source {}", files.join(", then "))
}

/// `whole` is the cost of the whole function.
fn line_row(state: &State, line: &annotate::Row, whole: u64) -> TableRow {
    let share = |cost: u64| match cost {
        0 => Line::default(),
        _ if cost >= whole / HOT_FROM => parts::share(cost, whole).red().bold(),
        _ => parts::share(cost, whole),
    };
    let text = if line.cost.total > 0 {
        line.text.clone().bold().into()
    } else {
        line.text.clone().into()
    };

    TableRow {
        cells: vec![share(line.cost.own), share(line.cost.total), text],
        is_match: state.search.matches_text(&line.text),
    }
}
