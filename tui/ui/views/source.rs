//! One function's source lines and instructions, with what each has cost.

use super::table::Column;
use super::{Canvas, WIDE, no_samples, parts};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::text::{self, percent};

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let (state, summary) = (canvas.state, canvas.state.summary());
    let found = state
        .detail()
        .and_then(|detail| Some((&detail.title, detail.annotation.as_ref()?)));
    let Some((name, annotation)) = found.filter(|(_, annotation)| annotation.whole > 0) else {
        let area = canvas.titled(area, found.map_or("Source", |(name, _)| name));
        return canvas.say(
            area,
            &if state.is_waiting() {
                "…".into()
            } else {
                no_samples(state)
            },
        );
    };
    let facts = format!(
        " {} of {}, {:.1}% of all, in ",
        summary.amount(annotation.whole),
        summary.profile.metrics[summary.metric].name,
        percent(annotation.whole, summary.flat.total)
    );
    canvas.lines(area, [Line::from(vec![facts.into(), name.clone().bold()])]);
    // The pane in focus gets most of the room, unless it has nothing to show.
    let is_large = |pane: usize| {
        !state.listing(pane).is_empty()
            && (state.place.pane == pane || state.listing(1 - pane).is_empty())
    };
    let shares = [0, 1].map(|pane| Constraint::Fill(if is_large(pane) { 2 } else { 1 }));
    let layout = if area.width >= WIDE {
        Layout::horizontal([Constraint::Fill(1); 2]).spacing(1)
    } else {
        Layout::vertical(shares)
    };
    let files: Vec<&str> = annotation
        .sources
        .iter()
        .map(|source| {
            if annotation.sources.len() > 1 || area.width < 100 {
                text::file_name(&source.title)
            } else {
                &source.title
            }
        })
        .collect();
    let panes = [
        (
            format!("Source {}", files.join(", then ")),
            "There are no line numbers: the code has no debug information.",
        ),
        (
            format!(
                "Instructions in {}",
                annotation
                    .instructions
                    .as_ref()
                    .map_or("", |listing| text::file_name(&listing.title))
            ),
            "This is not code in a file.",
        ),
    ];
    for (pane, (area, (title, empty))) in layout
        .areas::<2>(parts::below(area, 1))
        .into_iter()
        .zip(panes)
        .enumerate()
    {
        let (lines, columns) = (
            state.listing(pane),
            [
                Column::number("SELF%", 5),
                Column::number("TOTAL%", 6),
                Column::rest("", 1),
            ],
        );
        canvas.list((pane, area), &title, empty, &columns, |row, _| {
            let line = lines[row.index];
            let [own, total] = [line.cost.own, line.cost.total].map(|value| match value {
                0 => Line::default(),
                _ if value >= annotation.whole / 10 => {
                    parts::share(value, annotation.whole).red().bold()
                }
                _ => parts::share(value, annotation.whole),
            });
            (
                vec![
                    own,
                    total,
                    if line.cost.total > 0 {
                        line.text.clone().bold().into()
                    } else {
                        line.text.clone().into()
                    },
                ],
                state.matches_text(&line.text),
            )
        });
    }
}
