//! The real reason why the kernel denies us access to a process. It says `EPERM` for all of them.

use super::source::Source;
use super::status::Status;
use crate::{Refusal, sys};
use std::fs;
use std::os::unix::fs::MetadataExt;

/// The number of that capability's bit.
const CAP_SYS_PTRACE: u32 = 19;
/// The value of `kernel.yama.ptrace_scope` that forbids attaching even to root.
const YAMA_NO_ATTACH: u8 = 3;
/// The length of the one range in the `uid_map` of the initial user namespace.
const ALL_UIDS: &str = "4294967295";

/// Call this once access has been denied. `None` means that the process has gone meanwhile.
pub fn why_denied(process: &dyn Source) -> Option<Refusal> {
    Some(Facts::gather(process)?.refusal())
}

/// What the kernel's access check looks at.
#[derive(Clone, Default)]
struct Facts {
    our_uid: u32,
    our_gid: u32,
    our_capabilities: u64,
    /// The target's real, effective and saved ids.
    uids: Vec<u32>,
    gids: Vec<u32>,
    capabilities: u64,
    dumpable: bool,
    yama_scope: u8,
    in_user_namespace: bool,
    under_seccomp: bool,
    /// The weaker check that reading `/proc` needs has passed, so ids and capabilities are not what
    /// stands in the way.
    passes_read_check: bool,
}

impl Facts {
    fn gather(process: &dyn Source) -> Option<Facts> {
        let ours = Status::read("/proc/self/status")
            .inspect_err(|error| log::debug!("cannot read /proc/self/status: {error}"))
            .ok()?;
        let theirs = process.status(process.live_thread())?;
        let uids = ids(&theirs, "Uid");

        // The files of a process that is not dumpable belong to root.
        let file_owner = fs::metadata(process.path("mem")).ok()?.uid();
        let dumpable = uids.get(1) == Some(&file_owner);

        let yama_scope = read_setting("/proc/sys/kernel/yama/ptrace_scope");
        let uid_map = read_setting("/proc/self/uid_map");
        let mapped_uids = uid_map.split_whitespace().nth(2);

        Some(Facts {
            our_uid: sys::own::uid(),
            our_gid: sys::own::gid(),
            our_capabilities: capabilities(&ours, "CapEff")?,
            uids,
            gids: ids(&theirs, "Gid"),
            capabilities: capabilities(&theirs, "CapPrm")?,
            dumpable,
            yama_scope: yama_scope.trim().parse().unwrap_or(0),
            in_user_namespace: mapped_uids.is_some_and(|count| count != ALL_UIDS),
            under_seccomp: ours.number("Seccomp") == Some(libc::SECCOMP_MODE_FILTER),
            passes_read_check: fs::read_link(process.path("exe")).is_ok(),
        })
    }

    fn refusal(&self) -> Refusal {
        let capable = self.our_capabilities >> CAP_SYS_PTRACE & 1 == 1;
        let yama_objects = !capable && self.yama_scope > 0;

        if self.yama_scope == YAMA_NO_ATTACH {
            Refusal::YamaLocked
        } else if self.passes_read_check && !yama_objects {
            if self.under_seccomp {
                Refusal::Seccomp
            } else {
                Refusal::SecurityModule
            }
        } else if capable {
            if self.in_user_namespace {
                Refusal::OutsideContainer
            } else {
                Refusal::SecurityModule
            }
        } else if self.our_uid == 0 {
            Refusal::RootWithoutCapability
        } else if let Some(&uid) = self.uids.iter().find(|&&uid| uid != self.our_uid) {
            Refusal::OtherUser {
                owner: user_title(uid),
            }
        } else if let Some(&gid) = self.gids.iter().find(|&&gid| gid != self.our_gid) {
            Refusal::OtherGroup { gid }
        } else if !self.dumpable {
            Refusal::NotDumpable
        } else if self.capabilities & !self.our_capabilities != 0 {
            Refusal::MorePrivileged
        } else if yama_objects {
            Refusal::Yama {
                scope: self.yama_scope,
            }
        } else {
            Refusal::SecurityModule
        }
    }
}

/// The real, effective and saved ids of a line such as `Uid`.
fn ids(status: &Status, key: &str) -> Vec<u32> {
    let words = status.words(key).take(3);
    words.filter_map(|id| id.parse().ok()).collect()
}

fn capabilities(status: &Status, key: &str) -> Option<u64> {
    u64::from_str_radix(status.words(key).next()?, 16).ok()
}

/// The text is empty if the kernel lacks the feature.
fn read_setting(path: &str) -> String {
    fs::read_to_string(path)
        .inspect_err(|error| log::trace!("cannot read {path}: {error}"))
        .unwrap_or_default()
}

/// The name that `/etc/passwd` gives to a user.
pub fn user_name(uid: u32) -> Option<String> {
    let users = fs::read_to_string("/etc/passwd")
        .inspect_err(|error| log::trace!("cannot read /etc/passwd: {error}"))
        .ok()?;

    let uid = uid.to_string();
    let entry = users
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid))?;
    entry.split(':').next().map(str::to_owned)
}

fn user_title(uid: u32) -> String {
    match user_name(uid) {
        Some(name) => format!("{name}, uid {uid}"),
        None => format!("uid {uid}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own_process() -> Facts {
        let ids = vec![1000; 3];
        Facts {
            our_uid: 1000,
            our_gid: 1000,
            uids: ids.clone(),
            gids: ids,
            dumpable: true,
            ..Facts::default()
        }
    }

    /// Yama is a setting of the whole machine, which a test may not change.
    #[test]
    fn yama_is_blamed_only_when_nothing_else_stands_in_the_way() {
        let facts = Facts {
            yama_scope: 1,
            passes_read_check: true,
            ..own_process()
        };
        assert_eq!(facts.refusal(), Refusal::Yama { scope: 1 });

        let other = Facts {
            uids: vec![4_000_000; 3],
            passes_read_check: false,
            ..facts.clone()
        };
        assert_eq!(
            other.refusal(),
            Refusal::OtherUser {
                owner: "uid 4000000".into()
            }
        );

        let locked = Facts {
            yama_scope: 3,
            our_capabilities: !0,
            ..facts
        };
        assert_eq!(locked.refusal(), Refusal::YamaLocked);
    }

    #[test]
    fn root_is_never_told_to_use_sudo() {
        for bits in 0..64_u8 {
            let facts = Facts {
                our_uid: 0,
                our_capabilities: if bits & 1 == 1 { !0 } else { 0 },
                in_user_namespace: bits & 2 != 0,
                under_seccomp: bits & 4 != 0,
                passes_read_check: bits & 8 != 0,
                yama_scope: bits >> 4,
                ..own_process()
            };
            assert!(
                !facts.refusal().to_string().contains("sudo"),
                "{}",
                facts.refusal()
            );
        }
    }
}
