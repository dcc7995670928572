//! The time that all views show, and zooming and panning it.

use rstack_tools::model::{MICROS_PER_SECOND, Micros};
use rstack_tools::profile::Profile;
use std::ops::Range;

/// Zooming in ends at this length.
const SHORTEST: Micros = 10_000;
/// A step of panning is one part in so many of the span.
const PAN_STEPS: u64 = 4;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Window {
    #[default]
    Whole,
    /// The last so many seconds.
    Last(u64),
    Span {
        start: Micros,
        end: Micros,
    },
}

impl Window {
    /// The time within what is known moment by moment. `None` for the whole run.
    pub fn time(self, whole: &Profile) -> Option<Range<Micros>> {
        match self {
            Window::Whole => None,
            Window::Last(seconds) => Some(whole.latest(seconds * MICROS_PER_SECOND)),
            Window::Span { start, end } => {
                let known = whole.latest(Micros::MAX);
                let within = |moment: Micros| moment.clamp(known.start, known.end);
                Some(within(start)..within(end))
            }
        }
    }

    /// A span around a moment, which is moved to lie within `known`. One that would cover all of
    /// that is the whole run.
    pub fn around(centre: Micros, length: Micros, known: &Range<Micros>) -> Window {
        let length = length.max(SHORTEST);
        if length >= known.end - known.start {
            return Window::Whole;
        }

        let start = centre.saturating_sub(length / 2);
        let start = start.clamp(known.start, known.end - length);
        Window::Span {
            start,
            end: start + length,
        }
    }

    /// The span of the same length one step later, or earlier if `step` is negative.
    pub fn panned(shown: &Range<Micros>, step: isize, known: &Range<Micros>) -> Window {
        let length = shown.end - shown.start;
        let distance = (length / PAN_STEPS) as i64 * step as i64;
        let centre = shown
            .start
            .midpoint(shown.end)
            .saturating_add_signed(distance);
        Window::around(centre, length, known)
    }

    pub fn title(self) -> String {
        match self {
            Window::Whole => "whole run".into(),
            Window::Last(seconds) => format!("last {seconds} s"),
            Window::Span { start, end } => {
                format!("{:.2}-{:.2} s", start as f64 / 1e6, end as f64 / 1e6)
            }
        }
    }
}
