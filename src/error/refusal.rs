//! Why a process may not be inspected.

use crate::sys::Tid;

/// Each message goes on from "cannot inspect process PID: ".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("that is this program itself")]
    Ourselves,
    #[error("it is a kernel thread, which has no user-space stack")]
    KernelThread,
    #[error(
        "it is a zombie: it has exited, and its parent (pid {parent}) has not yet collected it"
    )]
    Zombie { parent: Tid },
    #[error(
        "its main thread has exited, and this kernel (gVisor?) then lists none of its other \
         threads in /proc"
    )]
    UnlistedThreads,
    #[error("it is a 32-bit program, and only 64-bit programs are supported")]
    Not64Bit,
    #[error("it is already traced by pid {pid} ({name}); detach that tool first")]
    Traced { pid: Tid, name: String },
    #[error(
        "permission denied: it belongs to another user ({owner}); run as that user, or as root \
         (with sudo), which has CAP_SYS_PTRACE"
    )]
    OtherUser { owner: String },
    #[error(
        "permission denied: it runs with another group (gid {gid}); switch to that group, or run \
         as root (with sudo)"
    )]
    OtherGroup { gid: u32 },
    #[error(
        "permission denied: it is not dumpable (it changed its user, or called \
         prctl(PR_SET_DUMPABLE, 0)); that takes CAP_SYS_PTRACE, so run as root (with sudo)"
    )]
    NotDumpable,
    #[error(
        "permission denied: it has capabilities that we lack; that takes CAP_SYS_PTRACE, so run \
         as root (with sudo)"
    )]
    MorePrivileged,
    #[error(
        "permission denied: Yama (kernel.yama.ptrace_scope = {scope}) forbids attaching without \
         CAP_SYS_PTRACE; run as root (with sudo), or set it to 0"
    )]
    Yama { scope: u8 },
    #[error(
        "permission denied: Yama (kernel.yama.ptrace_scope = 3) forbids all attaching, and only a \
         reboot undoes that"
    )]
    YamaLocked,
    #[error(
        "permission denied: we are root but lack the capability CAP_SYS_PTRACE; grant it to this \
         service or container (docker run --cap-add SYS_PTRACE, or securityContext.capabilities \
         in Kubernetes)"
    )]
    RootWithoutCapability,
    #[error(
        "permission denied: it is outside our container (user namespace), where our capabilities \
         do not count; run this from the host"
    )]
    OutsideContainer,
    #[error(
        "permission denied: a seccomp filter on this program, usually a container's, forbids \
         ptrace and process_vm_readv; allow them (docker run --cap-add SYS_PTRACE), or run this \
         from the host"
    )]
    Seccomp,
    #[error(
        "permission denied by a security module such as SELinux, AppArmor or Landlock; its audit \
         log names the rule"
    )]
    SecurityModule,
    #[error(
        "it exists, but /proc hides it from us (hidepid); run as its user, or as root (with sudo)"
    )]
    Hidden,
    #[error(
        "/proc shows another pid namespace than ours, as in a container that did not mount its \
         own; mount one"
    )]
    ForeignProc,
}
