//! From what the user typed, a pid or a name, to one process.

use super::maps::DELETED_SUFFIX;
use super::process::Process;
use super::thread::Stat;
use crate::sys::Tid;
use crate::{Error, Result, text};
use std::fs;

/// How many matches the error for an ambiguous name lists, and how wide each command line is there.
const MAX_LISTED: usize = 20;
const LISTED_WIDTH: usize = 60;
/// The kernel keeps this many bytes of a process's name.
const NAME_LENGTH: usize = 15;

/// Whether the user has given an id, and not a name.
pub fn is_pid(target: &str) -> bool {
    !target.is_empty() && target.bytes().all(|byte| byte.is_ascii_digit())
}

/// A number is a process or thread id. Anything else is a process's name, or the name or path of
/// its executable.
pub fn find_process(target: &str) -> Result<Process> {
    if is_pid(target) {
        let id = target
            .parse()
            .map_err(|_| Error::NoSuchPid(target.to_owned()))?;
        return Process::open(id);
    }

    let mut matches = processes_named(target)?;
    // A zombie of the same name does not make a running process ambiguous.
    if matches.iter().any(Process::find_live_thread) {
        matches.retain(Process::find_live_thread);
    }

    if matches.len() > 1 {
        return Err(ambiguous(target, &matches));
    }
    matches
        .pop()
        .ok_or_else(|| Error::NoSuchName(target.to_owned()))
}

fn processes_named(name: &str) -> Result<Vec<Process>> {
    let entries = fs::read_dir("/proc").map_err(Error::io("cannot list /proc"))?;
    let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<Tid>().ok());

    let mut matches = Vec::new();
    for pid in pids {
        if pid == std::process::id() as Tid || !has_name(pid, name) {
            continue;
        }
        match Process::open(pid) {
            Ok(process) => matches.push(process),
            Err(error) => log::debug!("process {pid} has the name, but is passed over: {error}"),
        }
    }
    Ok(matches)
}

/// `cmdline` is left alone: reading it blocks on any process of the machine whose memory lock is
/// stuck.
fn has_name(pid: Tid, wanted: &str) -> bool {
    let text = fs::read(format!("/proc/{pid}/stat"));
    let Some(stat) = text.ok().and_then(|text| Stat::parse(&text)) else {
        return false;
    };

    let has_executable = match fs::read_link(format!("/proc/{pid}/exe")) {
        Ok(path) => {
            let path = text::from_path(&path);
            let path = path.strip_suffix(DELETED_SUFFIX).unwrap_or(&path);
            path == wanted || text::file_name(path) == wanted
        }
        // The link of another user's process cannot be read. A name that was cut short has to do.
        Err(_) => stat.name.len() == NAME_LENGTH && wanted.starts_with(&stat.name),
    };
    stat.name == wanted || has_executable
}

fn ambiguous(name: &str, matches: &[Process]) -> Error {
    let mut listed = Vec::new();
    for process in matches.iter().take(MAX_LISTED) {
        let command_line = process.command_line();
        let shown = text::fit(&command_line, LISTED_WIDTH);
        listed.push(format!("{} ({shown})", process.pid()));
    }
    if matches.len() > MAX_LISTED {
        listed.push("...".to_owned());
    }

    Error::Ambiguous {
        name: name.to_owned(),
        count: matches.len(),
        matches: listed.join(", "),
    }
}
