//! The records that are no samples: switches, births, exits, names, mappings and losses.

use super::{Change, Header, Record, read_ids};
use crate::model::Nanos;
use crate::sys::Tid;
use crate::sys::perf::Fields;
use crate::sys::perf::bindings as perf;
use crate::target::maps::{self, FileId, Mapping};
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The thread, the time and the CPU, with which every record but a sample ends.
const TRAILER_BYTES: usize = 24;

/// The process, the thread and the time of a record that is no sample.
fn read_trailer(fields: &Fields) -> Option<(Tid, Tid, Nanos)> {
    let mut trailer = fields.clone();
    trailer.skip(fields.left().checked_sub(TRAILER_BYTES)?)?;
    let (pid, tid) = read_ids(&mut trailer)?;
    Some((pid, tid, trailer.word()?))
}

/// `None` for a record of no interest.
pub(super) fn parse(header: Header, mut fields: Fields) -> Option<Record> {
    let (pid, tid, at) = read_trailer(&fields)?;

    let change = match header.kind {
        perf::PERF_RECORD_SWITCH | perf::PERF_RECORD_SWITCH_CPU_WIDE => parse_switch(header),
        perf::PERF_RECORD_FORK => return parse_birth(fields, at),
        perf::PERF_RECORD_EXIT => Change::Exited,
        perf::PERF_RECORD_COMM if header.has(perf::PERF_RECORD_MISC_COMM_EXEC) => Change::Executed,
        perf::PERF_RECORD_MMAP => parse_mapping(fields)?,
        perf::PERF_RECORD_MMAP2 => parse_mapping_of_file(fields)?,
        perf::PERF_RECORD_LOST => {
            let _event_id = fields.word()?;
            Change::Lost(fields.word()?)
        }
        perf::PERF_RECORD_THROTTLE => Change::Throttled,
        _ => return None,
    };
    Some(Record {
        at,
        pid,
        tid,
        change,
    })
}

/// Parses a record of a new name.
pub(super) fn parse_name(header: Header, mut body: Fields) -> Option<Record> {
    let (_, _, at) = read_trailer(&body)?;
    let (pid, tid) = read_ids(&mut body)?;
    let change = Change::Named {
        name: crate::text::from_bytes(&read_string(body)?),
        by_exec: header.has(perf::PERF_RECORD_MISC_COMM_EXEC),
    };
    Some(Record {
        at,
        pid,
        tid,
        change,
    })
}

fn parse_switch(header: Header) -> Change {
    if !header.has(perf::PERF_RECORD_MISC_SWITCH_OUT) {
        Change::SwitchedIn
    } else if header.has(perf::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT) {
        Change::Preempted
    } else {
        Change::Slept
    }
}

/// The trailer of a birth names the parent, so the new thread's ids come from the body.
fn parse_birth(mut fields: Fields, at: Nanos) -> Option<Record> {
    let (pid, parent_pid) = read_ids(&mut fields)?;
    let (tid, parent_tid) = read_ids(&mut fields)?;

    let change = Change::Born {
        parent_pid,
        parent_tid,
    };
    Some(Record {
        at,
        pid,
        tid,
        change,
    })
}

fn parse_mapping(mut fields: Fields) -> Option<Change> {
    let _ids = fields.word()?;
    let start = fields.word()?;
    let length = fields.word()?;
    let _file_offset = fields.word()?;

    let addresses = start..start.saturating_add(length);
    Some(Change::Mapped(addresses, read_path(fields)))
}

fn parse_mapping_of_file(mut fields: Fields) -> Option<Change> {
    let _ids = fields.word()?;
    let start = fields.word()?;
    let length = fields.word()?;
    let offset = fields.word()?;
    let (major, minor) = read_ids(&mut fields)?;
    let inode = fields.word()?;
    let _generation = fields.word()?;
    let _protection_and_flags = fields.word()?;

    let name = PathBuf::from(OsStr::from_bytes(&read_string(fields)?));
    let path = maps::without_deleted_suffix(&name);
    let device = libc::makedev(major as u32, minor as u32);
    Some(Change::Loaded(Box::new(Mapping {
        range: start..start.saturating_add(length),
        readable: true,
        writable: false,
        executable: true,
        offset,
        file: (inode != 0).then_some(FileId { device, inode }),
        deleted: path != name,
        path: path.into(),
    })))
}

/// The file of a mapping, if it has one. The kernel calls memory without a file `//anon`, `[heap]`
/// and the like.
fn read_path(fields: Fields) -> Option<PathBuf> {
    let path = &read_string(fields)?[..];
    let is_file = path.starts_with(b"/") && !path.starts_with(b"//");
    is_file.then(|| OsStr::from_bytes(path).into())
}

/// The string with which the body of a record ends.
fn read_string(mut fields: Fields) -> Option<Vec<u8>> {
    let mut bytes = vec![0; fields.left().checked_sub(TRAILER_BYTES)?];
    fields.read(&mut bytes)?;
    Some(CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes().into())
}
