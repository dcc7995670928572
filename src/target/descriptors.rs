//! The descriptors that a live process has open.

use super::Process;
use crate::{sys, text};
use std::fs;
use std::io;

/// How many there are.
pub fn count(process: &Process) -> io::Result<u64> {
    // Since Linux 6.2 the directory's size is that number, which is far cheaper than a listing.
    match fs::metadata(process.path("fd"))?.len() {
        0 => Ok(list(process)?.len() as u64),
        count => Ok(count),
    }
}

/// Their numbers, in rising order.
pub fn list(process: &Process) -> io::Result<Vec<i32>> {
    let entries = fs::read_dir(process.path("fd"))?;
    let number = |entry: io::Result<fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok();
    Ok(entries.filter_map(number).collect())
}

/// What a descriptor is open on, as `ls -l` shows it. `None` if it is closed.
pub fn link(process: &Process, fd: i32) -> Option<String> {
    let link = fs::read_link(process.path(&format!("fd/{fd}"))).ok()?;
    Some(text::from_path(&link))
}

/// What a descriptor with this [`link`] has in common with others: "pipes", "TCP sockets", or
/// "files in /var/log/".
pub fn kind(process: &Process, fd: i32, link: &str) -> String {
    match link.split_once(':') {
        Some(("pipe", _)) => "pipes".into(),
        Some(("socket", _)) => {
            let path = text::from_path(&process.path(&format!("fd/{fd}")));
            match sys::descriptor::socket_protocol(&path) {
                Ok(protocol) => format!("{protocol} sockets"),
                Err(_) => "sockets".into(),
            }
        }
        Some(("anon_inode", name)) => format!("{} descriptors", name.trim_matches(['[', ']'])),
        _ => match link.rsplit_once('/') {
            Some((directory, _)) => format!("files in {directory}/"),
            None => link.into(),
        },
    }
}
