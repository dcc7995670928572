//! The largest groups of tasks in the text report.

use super::parts::write_omitted;
use crate::analysis::places::Place;
use crate::analysis::tasks;
use crate::profile::Profile;
use crate::text::{printable, thousands};
use std::io::{Result, Write};

const GROUPS: usize = 10;

pub fn write(profile: &Profile, out: &mut dyn Write) -> Result<()> {
    let mut rows = tasks::rows(profile);
    rows.retain(|row| !row.group.is_system);
    if rows.is_empty() {
        return Ok(());
    }

    let count = thousands(profile.tasks.count());
    writeln!(out, "\nTasks: {count} at the last listing")?;
    for row in rows.iter().take(GROUPS) {
        let count = thousands(row.group.count.into());
        let place = Place::of(&profile.code, row.group.stack).without_entry();
        let (place, activity) = (place.describe(profile), row.activity(profile));
        writeln!(
            out,
            "{count:>9} {:>10}  {place}, {}",
            row.growth(),
            printable(&activity)
        )?;
    }
    write_omitted(rows.len(), GROUPS, "group", out)
}
