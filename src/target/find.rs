//! From what the user typed, a pid or a name, to one process.

use super::Process;
use super::thread::Stat;
use crate::sys::Tid;
use crate::{Error, Result, text};
use std::fs;

/// How many matches an ambiguous name lists.
const LISTED: usize = 20;

/// A number is a process or thread id. Anything else is a process's name, or the name or path of
/// its executable.
pub fn find_process(target: &str) -> Result<Process> {
    if !target.is_empty() && target.bytes().all(|byte| byte.is_ascii_digit()) {
        return Process::open(
            target
                .parse()
                .map_err(|_| Error::NoSuchPid(target.to_owned()))?,
        );
    }
    let entries = fs::read_dir("/proc").map_err(Error::io("cannot list /proc"))?;
    let mut matches: Vec<Process> = entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(|&pid: &Tid| pid != std::process::id() as Tid && has_name(pid, target))
        .filter_map(|pid| Process::open(pid).ok())
        .collect();
    // A zombie of the same name does not make a running process ambiguous.
    if matches.iter().any(Process::find_live_thread) {
        matches.retain(Process::find_live_thread);
    }
    if matches.len() <= 1 {
        return matches
            .pop()
            .ok_or_else(|| Error::NoSuchName(target.to_owned()));
    }
    let describe = |process: &Process| {
        format!(
            "{} ({})",
            process.pid(),
            text::fit(&process.command_line(), 60)
        )
    };
    let more = (matches.len() > LISTED).then(|| "...".to_owned());
    let listed: Vec<String> = matches
        .iter()
        .take(LISTED)
        .map(describe)
        .chain(more)
        .collect();
    Err(Error::Ambiguous {
        name: target.to_owned(),
        count: matches.len(),
        matches: listed.join(", "),
    })
}

/// `cmdline` is left alone: reading it blocks on any process of the machine whose memory lock is
/// stuck.
fn has_name(pid: Tid, wanted: &str) -> bool {
    /// The kernel keeps this many bytes of a name.
    const NAME_LENGTH: usize = 15;
    let Some(stat) = fs::read(format!("/proc/{pid}/stat"))
        .ok()
        .and_then(|text| Stat::parse(&text))
    else {
        return false;
    };
    let executable = fs::read_link(format!("/proc/{pid}/exe")).map(|path| text::from_path(&path));
    let executable = executable
        .as_deref()
        .map(|path| path.strip_suffix(" (deleted)").unwrap_or(path));
    let cut_to_this_name = stat.name.len() == NAME_LENGTH && wanted.starts_with(&stat.name);
    stat.name == wanted
        || executable.map_or(cut_to_this_name, |path| {
            path == wanted || text::file_name(path) == wanted
        })
}
