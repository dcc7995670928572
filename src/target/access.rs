//! Whether we may inspect a process and, if not, the real reason. The kernel says `EPERM` for all
//! of them.

use super::{Process, Status};
use crate::sys::{self, Tid};
use crate::{Error, Refusal, Result, arch, text};
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

const CAP_SYS_PTRACE: u32 = 19;

/// For a process whose memory we may read, but not its `syscall` files.
pub const UNREADABLE_CALLS: &str = "some stacks are missing: to read another user's sleeping threads without waking \
                                    them takes CAP_DAC_READ_SEARCH as well as CAP_SYS_PTRACE";

/// For a kernel that has no `syscall` files.
pub const NO_POSITIONS: &str = "sleeping threads have no stack, and their waits are unknown: this kernel (gVisor?) has \
                                no /proc/PID/task/TID/syscall, and waking them blindly could cut their calls short";

/// What the kernel's access check looks at.
#[derive(Clone, Default)]
struct Facts {
    our_uid: u32,
    our_gid: u32,
    our_capabilities: u64,
    /// Real, effective and saved ids.
    uids: Vec<u32>,
    gids: Vec<u32>,
    capabilities: u64,
    dumpable: bool,
    yama_scope: u8,
    in_user_namespace: bool,
    under_seccomp: bool,
    /// The check that reading `/proc` needs has passed, and so the kernel itself is not what
    /// objects.
    passes_read_check: bool,
}

impl Facts {
    fn gather(process: &Process) -> Option<Facts> {
        let ours = Status::read("/proc/self/status").ok()?;
        let theirs = process.status(process.live_thread())?;
        let ids = |key| {
            theirs
                .words(key)
                .take(3)
                .filter_map(|id| id.parse().ok())
                .collect::<Vec<u32>>()
        };
        let mask = |status: &Status, key| u64::from_str_radix(status.words(key).next()?, 16).ok();
        let setting = |path| fs::read_to_string(path).unwrap_or_default();
        let uids = ids("Uid");
        Some(Facts {
            our_uid: sys::own::uid(),
            our_gid: sys::own::gid(),
            our_capabilities: mask(&ours, "CapEff")?,
            // The files of a process that is not dumpable belong to root.
            dumpable: Some(&fs::metadata(process.path("mem")).ok()?.uid()) == uids.get(1),
            uids,
            gids: ids("Gid"),
            capabilities: mask(&theirs, "CapPrm")?,
            yama_scope: setting("/proc/sys/kernel/yama/ptrace_scope")
                .trim()
                .parse()
                .unwrap_or(0),
            in_user_namespace: setting("/proc/self/uid_map")
                .split_whitespace()
                .nth(2)
                .is_some_and(|n| n != "4294967295"),
            under_seccomp: ours.number("Seccomp") == Some(2),
            passes_read_check: fs::read_link(process.path("exe")).is_ok(),
        })
    }

    fn refusal(&self) -> Refusal {
        let capable = self.our_capabilities >> CAP_SYS_PTRACE & 1 == 1;
        let yama_objects = !capable && self.yama_scope > 0;
        if self.yama_scope == 3 {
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

pub fn user_name(uid: u32) -> Option<String> {
    let users = fs::read_to_string("/etc/passwd").ok()?;
    let entry = users
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid.to_string()))?;
    entry.split(':').next().map(str::to_owned)
}

fn user_title(uid: u32) -> String {
    user_name(uid).map_or(format!("uid {uid}"), |name| format!("{name}, uid {uid}"))
}

impl Process {
    /// Checks that the process's stacks can be read. It does not touch the process.
    pub fn check_access(&self) -> Result<()> {
        let shortage = super::Shortage::watch();
        self.check_readable()
            .or_else(|error| shortage.check().and(Err(error)))
    }

    fn check_readable(&self) -> Result<()> {
        if self.core().is_some() {
            return Ok(());
        }
        let pid = self.pid();
        let refused = |refusal| Err(Error::Refused { pid, refusal });
        let us = std::process::id();
        if fs::read_link("/proc/self").ok() != Some(us.to_string().into()) {
            return refused(Refusal::ForeignProc);
        }
        if pid == us as Tid {
            return refused(Refusal::Ourselves);
        }
        if self.stat(pid).ok_or(Error::Exited(pid))?.is_kernel_thread() {
            return refused(Refusal::KernelThread);
        }
        if !self.await_live_thread() {
            let parent = self
                .status(pid)
                .and_then(|status| status.number("PPid"))
                .ok_or(Error::Exited(pid))?;
            let is_unlisted = self.counts_several_threads() && self.threads().is_empty();
            return refused(if is_unlisted {
                Refusal::UnlistedThreads
            } else {
                Refusal::Zombie { parent }
            });
        }
        // The kernel checks permission before it looks at the address.
        let probe = sys::memory::read(self.live_thread(), 0, &mut [0]);
        if probe.is_err_and(|error| {
            matches!(
                error.raw_os_error(),
                Some(libc::EPERM | libc::EACCES | libc::ENOSYS)
            )
        }) {
            return refused(Facts::gather(self).ok_or(Error::Exited(pid))?.refusal());
        }
        if self.is_foreign_program() {
            refused(Refusal::Not64Bit)
        } else {
            Ok(())
        }
    }

    fn is_foreign_program(&self) -> bool {
        let mut header = [0; 20];
        let read =
            fs::File::open(self.path("exe")).and_then(|file| file.read_exact_at(&mut header, 0));
        let is_native = header[4] == 2 && header[18..] == arch::ELF_MACHINE.0.to_le_bytes();
        read.is_ok() && header.starts_with(b"\x7fELF") && !is_native
    }
}

/// Why the kernel refused to let us seize a thread. `None` means that the thread is exiting or the
/// cause has passed.
pub fn why_not_stoppable(process: &Process, tid: Tid) -> Option<Refusal> {
    if process.stat(tid)?.is_exiting() {
        return None;
    }
    match process.status(tid)?.number::<Tid>("TracerPid")? {
        0 => Some(Facts::gather(process)?.refusal()),
        thread => {
            let tracer = Process::open(thread)
                .ok()
                .filter(|tracer| tracer.pid() != std::process::id() as Tid)?;
            Some(Refusal::Traced {
                pid: tracer.pid(),
                name: text::printable(&tracer.command()).into_owned(),
            })
        }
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
        assert_eq!(
            Facts {
                yama_scope: 3,
                our_capabilities: !0,
                ..facts
            }
            .refusal(),
            Refusal::YamaLocked
        );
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
