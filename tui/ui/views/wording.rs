//! Phrases that several views use.

use crate::ui::data::summary::Summary;
use crate::ui::data::window::Window;
use crate::ui::state::State;
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::diff::Rates;
use rstack_tools::analysis::names::Label;
use rstack_tools::text;

pub fn metric_name(summary: &Summary) -> &str {
    &summary.profile.metrics[summary.metric].name
}

/// Says why a view has nothing to show, and which key may help.
pub fn no_samples(state: &State) -> String {
    let summary = state.summary();
    if summary.profile.cells.is_empty() {
        return "No samples yet.".into();
    }

    let scope = &state.scope;
    let advice = if scope.thread.is_some() || !scope.pattern.is_empty() {
        "Esc brings back all threads"
    } else if scope.hides_idle {
        "i shows the idle threads"
    } else if scope.window != Window::Whole {
        "t widens the time window"
    } else {
        "m changes the metric"
    };
    format!("No samples of {} here. {advice}.", metric_name(summary))
}

/// Says what a view's percentages refer to, such as "% of all 14.49 s of wall".
pub fn percent_of_all(summary: &Summary) -> String {
    let total = summary.amount(summary.flat.total);
    format!("% of all {total} of {}", metric_name(summary))
}

/// A function's name, with a mark if the unwinder only guessed its frames. It fits the width.
pub fn function_name(summary: &Summary, label: Label, is_guessed: bool, width: usize) -> String {
    let mark = if is_guessed { " [guessed]" } else { "" };
    let name = text::fit_name(summary.names.of(label), width.saturating_sub(mark.len()));
    format!("{name}{mark}")
}

/// A change since the base, with its sign and a colour to match.
pub fn change(summary: &Summary, rates: Rates) -> Line<'static> {
    let text = summary.change(rates);
    if rates.now > rates.base {
        text.red().into()
    } else {
        text.light_blue().into()
    }
}
