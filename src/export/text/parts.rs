//! Phrases that several sections of the text report share.

use crate::profile::Thread;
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
