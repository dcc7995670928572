//! System calls and C interfaces behind safe functions. With the heap agent, this is the only code
//! that may use `unsafe`.
//!
//! A call goes through rustix if rustix covers it. Where a module calls libc instead, it says why.
#![allow(unsafe_code)]

pub mod bpf;
pub mod clock;
pub mod descriptor;
pub mod exit;
pub mod fs;
pub mod inflate;
pub mod kernel;
pub mod mapped;
pub mod memory;
pub mod own;
pub mod pagemap;
pub mod perf;
pub mod ptrace;
pub mod shared;
pub mod signal;
pub mod spare_memory;
pub mod stable;
pub mod tracefs;
pub mod wait;

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

/// A thread id as our pid namespace sees it. A process id is the id of its first thread.
pub type Tid = i32;

/// The size of a page of memory on this machine.
pub fn page_size() -> u64 {
    // Before Linux 6.4, rustix reads this from `/proc/self/auxv` and panics if it cannot. That file
    // is closed to a program that runs with file capabilities.
    static SIZE: LazyLock<u64> = LazyLock::new(|| sysconf(libc::_SC_PAGESIZE) as u64);
    *SIZE
}

fn sysconf(name: libc::c_int) -> libc::c_long {
    // SAFETY: it takes a plain number.
    unsafe { libc::sysconf(name) }
}

/// A timeout in the form that rustix takes.
fn timespec(duration: Duration) -> rustix::event::Timespec {
    rustix::event::Timespec {
        tv_sec: duration.as_secs() as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}

/// Turns the C convention of "-1 and errno" into a result.
fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// Whether an error says that we, or the machine, have no descriptor left.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Whether an error says that the process or thread no longer exists.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT))
}

/// An error in words, without the "(os error 2)" that the standard library appends.
pub fn reason(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or(&text).to_owned()
}
