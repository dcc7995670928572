//! The events on whole CPUs, and the cgroup that they are limited to. A service's cgroup is removed and
//! made again when it restarts, and events on the old one would see nothing for ever.

use crate::perf::{WideFeed, why_refused};
use crate::text;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const REMOVED: &str = "the cgroup was removed during the run; it is sampled whenever it exists";

pub struct Scope {
    /// `None` stands for the whole machine.
    directory: Option<PathBuf>,
    /// That of the directory when the events were opened.
    inode: Option<u64>,
}

impl Scope {
    /// Opens the events. The error is a message.
    pub fn watch(directory: Option<PathBuf>, feed: &mut WideFeed) -> Result<Scope, String> {
        let error = match open_events(directory.as_deref(), feed) {
            Ok(inode) => return Ok(Scope { directory, inode }),
            Err(error) => error,
        };

        let is_about_cgroup = matches!(
            error.raw_os_error(),
            Some(libc::ENOENT | libc::EBADF | libc::EINVAL)
        );
        Err(match directory.filter(|_| is_about_cgroup) {
            Some(directory) => format!(
                "{} is in a hierarchy without the perf_event controller",
                text::from_path(&directory)
            ),
            None => why_refused(&error, true),
        })
    }

    /// Moves the events to a cgroup that has taken the place of ours. While there is none, and then
    /// once more, it returns a note for the user.
    pub fn follow(&mut self, feed: &mut WideFeed) -> Option<&'static str> {
        let directory = self.directory.as_deref()?;
        if directory.metadata().ok().map(|it| it.ino()) == self.inode {
            return None;
        }

        match open_events(Some(directory), feed) {
            Ok(inode) => self.inode = inode,
            Err(error) => log::trace!("the cgroup cannot be watched yet: {error}"),
        }
        Some(REMOVED)
    }
}

/// Returns the inode of the directory.
fn open_events(directory: Option<&Path>, feed: &mut WideFeed) -> io::Result<Option<u64>> {
    let cgroup = directory.map(File::open).transpose()?;
    feed.watch_cpus(cgroup.as_ref())?;
    cgroup.map(|it| Ok(it.metadata()?.ino())).transpose()
}
