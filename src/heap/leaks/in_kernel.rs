//! The pointers that a process has handed to the kernel, and will get back with an event.

use crate::model::heap::Doubt;
use crate::target::Process;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

/// The descriptors that can hold such pointers. Listing them takes long, so that is done before the
/// pause.
#[derive(Default)]
pub struct KernelObjects {
    /// The numbers of the epoll descriptors.
    epolls: Vec<OsString>,
    /// Set if the kernel may hold pointers that we cannot see, such as the `user_data` of an
    /// io_uring's requests.
    pub doubt: Option<Doubt>,
}

impl KernelObjects {
    pub fn list(process: &Process) -> KernelObjects {
        let mut objects = KernelObjects::default();
        let directory = process.path("fd");
        let descriptors = match fs::read_dir(&directory) {
            Ok(descriptors) => descriptors,
            Err(error) => {
                log::debug!("cannot list {}: {error}", directory.display());
                objects.doubt = Some(Doubt::Unread);
                return objects;
            }
        };

        for descriptor in descriptors.flatten() {
            // A descriptor may have been closed since it was listed.
            let Ok(target) = fs::read_link(descriptor.path()) else {
                continue;
            };
            match target.to_str() {
                Some("anon_inode:[eventpoll]") => objects.epolls.push(descriptor.file_name()),
                Some("anon_inode:[io_uring]") => objects.doubt = Some(Doubt::IoUring),
                _ => {}
            }
        }
        objects
    }

    /// The `data` of every entry in an epoll set, and the `sigev_value` of every timer.
    pub fn values(&self, process: &Process) -> Vec<u64> {
        let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
        let mut values = Vec::new();

        // tfd:        5 events:       19 data:     55d0c2a04040  pos:0 ino:3f1 sdev:8
        let epoll_data = |rest: &str| hex(rest.split_whitespace().next()?);
        for name in &self.epolls {
            let path = process.path("fdinfo").join(name);
            let entries = read_or_empty(&path);
            values.extend(entries.split("data:").skip(1).filter_map(epoll_data));
        }

        // signal: 34/000055d0c2a04040
        let timer_value = |line: &str| hex(line.strip_prefix("signal:")?.split_once('/')?.1);
        let timers = read_or_empty(&process.path("timers"));
        values.extend(timers.lines().filter_map(timer_value));
        values
    }
}

fn read_or_empty(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| {
        log::debug!("cannot read {} for pointers: {error}", path.display());
        String::new()
    })
}
