//! The pointers that a process has handed to the kernel, and will get back with an event.

use crate::target::Process;
use std::ffi::OsString;

/// The descriptors that can hold such pointers. Listing them takes long, so that is done before the
/// pause.
#[derive(Default)]
pub struct Keepers {
    epolls: Vec<OsString>,
    /// Nothing shows the `user_data` of its requests.
    pub has_io_uring: bool,
}

impl Keepers {
    pub fn list(process: &Process) -> Keepers {
        let mut keepers = Keepers::default();
        for descriptor in std::fs::read_dir(process.path("fd"))
            .into_iter()
            .flatten()
            .flatten()
        {
            match std::fs::read_link(descriptor.path())
                .unwrap_or_default()
                .to_str()
            {
                Some("anon_inode:[eventpoll]") => keepers.epolls.push(descriptor.file_name()),
                Some("anon_inode:[io_uring]") => keepers.has_io_uring = true,
                _ => {}
            }
        }
        keepers
    }

    /// The `data` of every entry in an epoll set, and the `sigev_value` of every timer.
    pub fn values(&self, process: &Process) -> Vec<u64> {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
        let mut values = Vec::new();

        // tfd:        5 events:       19 data:     55d0c2a04040  pos:0 ino:3f1 sdev:8
        for name in &self.epolls {
            let entries = read(process.path("fdinfo").join(name));
            values.extend(
                entries
                    .split("data:")
                    .skip(1)
                    .filter_map(|rest| hex(rest.split_whitespace().next()?)),
            );
        }

        // signal: 34/000055d0c2a04040
        let timers = read(process.path("timers"));
        values.extend(
            timers
                .lines()
                .filter_map(|line| hex(line.strip_prefix("signal:")?.split_once('/')?.1)),
        );
        values
    }
}
