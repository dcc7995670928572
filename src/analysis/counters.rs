//! The counters in words, with the ratios that `perf stat` gives.

use crate::model::{Table, ThreadId};
use crate::profile::{Counter, Profile};
use crate::text::{self, printable};

/// The one counter that is a time. It counts nanoseconds.
const TASK_CLOCK: &str = "task-clock";

/// A counter's line in a table. All its parts are safe to print.
pub struct CounterRow {
    pub is_counted: bool,
    pub value: String,
    pub name: String,
    /// What the value means, or why it is missing.
    pub meaning: String,
}

/// Formats a value of a counter.
pub fn amount(counter: &Counter, value: Option<u64>) -> String {
    match value {
        None => "not counted".into(),
        Some(nanoseconds) if counter.name == TASK_CLOCK => text::time(nanoseconds as f64 / 1e3),
        Some(count) => text::thousands(count),
    }
}

/// A row for each of the profile's counters, summed over the admitted threads.
pub fn rows(profile: &Profile, admitted: &Table<ThreadId, bool>) -> Vec<CounterRow> {
    let value_of = |name: &str| {
        let counter = profile
            .counters
            .iter()
            .find(|counter| counter.name == name)?;
        counter.total(admitted)
    };

    let mut rows = Vec::new();
    let mut last_reason = None;
    for counter in profile.counters.iter() {
        // Neighbours that are missing for the same reason give it once.
        let reason = counter.missing.as_deref();
        let mut meaning = match remark(&counter.name, profile.seconds(), value_of) {
            Some(remark) => remark,
            None if reason == last_reason => String::new(),
            None => reason.unwrap_or_default().to_owned(),
        };
        last_reason = reason;
        if counter.is_scaled {
            meaning += " (scaled: it shared a counter)";
        }

        rows.push(CounterRow {
            is_counted: counter.total(admitted).is_some(),
            value: amount(counter, counter.total(admitted)),
            name: printable(&counter.name).into_owned(),
            meaning: printable(&meaning).into_owned(),
        });
    }
    rows
}

/// What a counter's value means beside the others. `value_of` gives their values by name.
fn remark(name: &str, seconds: f64, value_of: impl Fn(&str) -> Option<u64>) -> Option<String> {
    let value = value_of(name)? as f64;
    let per = |other| match value_of(other)? {
        0 => None,
        other => Some(value / other as f64),
    };

    Some(match name {
        TASK_CLOCK if seconds > 0.0 => format!("{:.2} CPUs used", value / 1e9 / seconds),
        "cycles" => format!("{:.2} GHz", per(TASK_CLOCK)?),
        "instructions" => format!("{:.2} per cycle (IPC)", per("cycles")?),
        "cache-misses" => format!(
            "{:.1}% of cache references",
            100.0 * per("cache-references")?
        ),
        "branch-misses" => format!("{:.1}% of branches", 100.0 * per("branches")?),
        _ if seconds > 0.0 => format!("{} per second", text::thousands((value / seconds) as u64)),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_need_both_counts() {
        let value_of = |name: &str| match name {
            "instructions" => Some(300),
            "cycles" => Some(200),
            "cache-misses" => Some(5),
            _ => None,
        };
        assert_eq!(
            remark("instructions", 1.0, value_of).as_deref(),
            Some("1.50 per cycle (IPC)")
        );
        assert_eq!(remark("cache-misses", 1.0, value_of), None);
    }
}
