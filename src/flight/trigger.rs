//! The conditions of `--trigger`.

use crate::analysis::stalls::LEAST_STALL;
use crate::model::Micros;
use crate::text;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    Stall(Micros),
    Deadlock,
    /// The figure reaches a limit.
    Level(Gauge, u64),
    Exit,
}

/// A figure that rises and falls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gauge {
    /// In percent of one CPU.
    Cpu,
    /// In bytes.
    Resident,
    Descriptors,
    Threads,
}

impl Gauge {
    /// The name in `--trigger`.
    pub fn code(self) -> &'static str {
        match self {
            Gauge::Cpu => "cpu",
            Gauge::Resident => "rss",
            Gauge::Descriptors => "fds",
            Gauge::Threads => "threads",
        }
    }

    pub fn amount(self, value: u64) -> String {
        match self {
            Gauge::Cpu => format!("{value}% of a CPU"),
            Gauge::Resident => format!("{} of RSS", text::size(value as f64)),
            Gauge::Descriptors => text::count(value as usize, "descriptor"),
            Gauge::Threads => text::count(value as usize, "thread"),
        }
    }
}

impl Trigger {
    /// The shortest stall that can be told from a thread's usual pauses.
    pub const LEAST_STALL: Micros = LEAST_STALL;

    /// Whether a run of many processes can tell it.
    pub fn suits_many(self) -> bool {
        matches!(self, Trigger::Level(Gauge::Cpu, _))
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Trigger::Stall(least) => write!(f, "a stall of {}", text::time(least as f64)),
            Trigger::Deadlock => f.write_str("a deadlock"),
            Trigger::Level(gauge, limit) => f.write_str(&gauge.amount(limit)),
            Trigger::Exit => f.write_str("the exit"),
        }
    }
}
