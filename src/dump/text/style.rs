//! Colours on a terminal. Without them, the text is the same but for the escape sequences.

use std::fmt::{self, Display};

/// The parameters of an ANSI "select graphic rendition" sequence.
#[derive(Clone, Copy)]
pub struct Style(&'static str);

pub const BOLD: Style = Style("1");
pub const DIM: Style = Style("2");
pub const RED: Style = Style("1;31");
pub const GREEN: Style = Style("32");
pub const YELLOW: Style = Style("33");
pub const CYAN: Style = Style("36");

/// Text that is displayed in a style, if it has one.
pub struct Painted<T> {
    pub style: Option<Style>,
    pub text: T,
}

impl<T: Display> Display for Painted<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.style {
            Some(Style(code)) => write!(formatter, "\x1b[{code}m{}\x1b[0m", self.text),
            None => self.text.fmt(formatter),
        }
    }
}
