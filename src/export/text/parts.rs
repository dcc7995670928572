//! Phrases that several sections of the text report share.

use crate::analysis::names::Names;
use crate::model::StackId;
use crate::profile::{Profile, Thread};
use crate::text::{self, printable};
use std::io::{Result, Write};

/// `LWP 4312 "worker"`, safe to print.
pub fn thread_title(thread: &Thread) -> String {
    format!("LWP {} \"{}\"", thread.tid, printable(&thread.name))
}

/// Ends a table that shows at most `shown` of `count` things, by saying how many it has left out.
pub fn write_omitted(count: usize, shown: usize, noun: &str, out: &mut dyn Write) -> Result<()> {
    if count <= shown {
        return Ok(());
    }
    let omitted = text::count(count - shown, &format!("more {noun}"));
    writeln!(out, "  and {omitted} (--export json has all)")
}

/// Writes the innermost calls of a stack, one on each line.
pub fn write_stack(
    profile: &Profile,
    names: &Names,
    stack: StackId,
    out: &mut dyn Write,
) -> Result<()> {
    const DEPTH: usize = 12;

    for (number, line) in profile.code.lines_of(stack).take(DEPTH).enumerate() {
        writeln!(out, "      #{number:<2} {}", names.line(profile, line))?;
    }
    Ok(())
}
