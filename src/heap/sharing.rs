//! The ways of getting memory that both we and the target have mapped.
//!
//! The obvious one, a memfd, is the last resort. A new descriptor always gets the lowest free
//! number, which another thread may be counting on, as one does that has closed its standard input
//! in order to open another.

use super::mappings_or_none;
use super::protocol::{Control, PAGE, sharing};
use crate::sys::fs::open_handle;
use crate::sys::shared::Shared;
use crate::target::Process;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// The names that the kernel gives the files behind the agent's two offers.
const ANONYMOUS_NAME: &str = "/dev/zero (deleted)";
const MEMFD_NAME: &str = "/memfd:rtop-heap (deleted)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Sharing {
    /// We open the target's mapping in `/proc/PID/map_files`, which needs `CAP_SYS_ADMIN` or
    /// `CAP_CHECKPOINT_RESTORE`.
    Anonymous = sharing::ANONYMOUS,
    /// A System V segment, which needs a common IPC namespace.
    Segment = sharing::SEGMENT,
    /// A memfd, which takes one of the target's descriptors for a moment.
    Memfd = sharing::MEMFD,
}

impl Sharing {
    /// Chooses the first way that our permissions and the process allow, in the order of the
    /// variants.
    pub fn choose(process: &Process, force: bool) -> Result<Sharing, String> {
        match check_map_files(process) {
            Ok(()) => return Ok(Sharing::Anonymous),
            Err(error) => log::debug!("cannot share memory through map_files: {error}"),
        }
        match check_segments(process) {
            Ok(()) => return Ok(Sharing::Segment),
            Err(error) => log::debug!("cannot share a System V segment: {error}"),
        }

        // The borrowed thread has its signals blocked, so if it is the only one, nothing can
        // notice.
        if force || process.thread_count() == 1 {
            return Ok(Sharing::Memfd);
        }
        Err(
            "without CAP_SYS_ADMIN or a System V segment in a common IPC namespace, the agent \
             would have to take its lowest free descriptor for a moment (--force accepts that)"
                .into(),
        )
    }
}

fn check_map_files(process: &Process) -> io::Result<()> {
    let mappings = mappings_or_none(process, "try its map_files");
    let Some(mapping) = mappings.iter().find(|mapping| mapping.file.is_some()) else {
        return Err(io::Error::other("no mapped file is known"));
    };
    fs::metadata(mapped_file(process, &mapping.range)).map(drop)
}

fn check_segments(process: &Process) -> io::Result<()> {
    if fs::read_link("/proc/self/ns/ipc")? != fs::read_link(process.path("ns/ipc"))? {
        return Err(io::Error::other("the process is in another IPC namespace"));
    }
    new_segment(process, PAGE).map(drop)
}

/// A segment that the process may attach, and its id.
pub fn new_segment(process: &Process, size: usize) -> io::Result<(Shared, i32)> {
    let status = process.status(process.live_thread());
    let effective_user = status.and_then(|status| status.words("Uid").nth(1)?.parse().ok());
    let effective_user = effective_user.ok_or(io::Error::from_raw_os_error(libc::ESRCH))?;
    Shared::new_segment(size, effective_user)
}

/// Maps the anonymous memory that the agent offers. The agent may have given up by now, and the
/// program may have mapped something else there, so the name, size and ticket are checked.
pub fn take_anonymous(
    process: &Process,
    addresses: &Range<u64>,
    size: usize,
    ticket: u64,
) -> io::Result<Shared> {
    let handle = open_handle(&mapped_file(process, addresses))?;
    let file = reopen(&handle, ANONYMOUS_NAME, size as u64)?;

    let mut theirs = [0; 8];
    file.read_exact_at(&mut theirs, offset_of!(Control, ticket) as u64)?;
    if u64::from_ne_bytes(theirs) != ticket {
        return Err(not_ours());
    }
    Shared::of_file(file, size)
}

/// Maps the memfd that the agent offers. The number may by now be that of one of the program's own
/// files, so the name and size are checked.
pub fn take_memfd(process: &Process, descriptor: i32, size: usize) -> io::Result<Shared> {
    let file = match crate::sys::descriptor::copy(process.pid(), descriptor) {
        Ok(copy) => {
            check_identity(&copy, MEMFD_NAME, 0)?;
            copy
        }
        Err(error) => {
            log::debug!("cannot copy the agent's memfd, so it is opened in /proc: {error}");
            let handle = open_handle(&process.path(&format!("fd/{descriptor}")))?;
            reopen(&handle, MEMFD_NAME, 0)?
        }
    };
    Shared::of_memfd(file, size)
}

fn mapped_file(process: &Process, addresses: &Range<u64>) -> PathBuf {
    process.path(&format!(
        "map_files/{:x}-{:x}",
        addresses.start, addresses.end
    ))
}

/// Opens the file behind a handle for reading and writing, if it has this name and size.
fn reopen(handle: &File, name: &str, size: u64) -> io::Result<File> {
    let path = check_identity(handle, name, size)?;
    OpenOptions::new().read(true).write(true).open(path)
}

/// Checks a file's name and size, and returns a path that leads to this very file.
fn check_identity(file: &File, name: &str, size: u64) -> io::Result<String> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let is_ours = fs::read_link(&path)?.as_os_str() == name && file.metadata()?.len() == size;
    if is_ours { Ok(path) } else { Err(not_ours()) }
}

fn not_ours() -> io::Error {
    io::Error::from_raw_os_error(libc::EBADF)
}
