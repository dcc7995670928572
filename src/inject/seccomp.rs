//! Whether a thread's seccomp filters let our system calls through, asked before any of them is
//! made.

use super::bpf;
use crate::arch::call::AUDIT_ARCH;
use crate::sys::{self, Tid, ptrace};
use crate::target::{Process, Status};
use libc::*;
use std::io;
use std::mem::offset_of;

const CAP_SYS_ADMIN: u32 = 21;
/// The kernel's own limit on a thread's instructions allows no more filters than this.
const MAX_FILTERS: usize = 8192;

/// A system call that a borrowed thread will make.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub name: &'static str,
    pub number: i64,
    /// `None` for one that is not known beforehand, such as an address.
    pub arguments: [Option<u64>; 6],
    /// An error from it does not matter.
    pub may_fail: bool,
}

impl Call {
    /// The arguments after these are zero.
    pub fn new(name: &'static str, number: i64, given: &[Option<u64>]) -> Call {
        let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(Some(0)));
        Call {
            name,
            number,
            arguments,
            may_fail: false,
        }
    }

    /// The same call, for which a filter may return an error.
    pub fn optional(self) -> Call {
        Call {
            may_fail: true,
            ..self
        }
    }

    /// The call as a filter sees it. The instruction pointer is left unknown.
    fn input(&self) -> bpf::Input {
        const WORD: usize = size_of::<u32>();

        let mut input = bpf::Input::default();
        input[offset_of!(seccomp_data, nr) / WORD] = Some(self.number as u32);
        input[offset_of!(seccomp_data, arch) / WORD] = Some(AUDIT_ARCH);

        for (index, argument) in self.arguments.into_iter().enumerate() {
            let low_half = offset_of!(seccomp_data, args) / WORD + 2 * index;
            input[low_half] = argument.map(|value| value as u32);
            input[low_half + 1] = argument.map(|value| (value >> 32) as u32);
        }
        input
    }

    fn makes_memory_executable(&self) -> bool {
        self.number == SYS_mprotect
            && self.arguments[2].is_some_and(|rights| rights & PROT_EXEC as u64 != 0)
    }
}

/// A known argument.
pub fn exactly(value: impl TryInto<i64>) -> Option<u64> {
    value.try_into().ok().map(|value: i64| value as u64)
}

/// An argument that is not known beforehand.
pub const ANY: Option<u64> = None;

/// Whether filters let calls through.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Passes,
    /// The text says why it cannot be told. `--force` goes ahead.
    Unknown(String),
    /// The text names the call and its fate. Not even `--force` goes ahead.
    Forbidden(String),
}

/// The seccomp filters of one thread. A call must pass all of them.
pub enum Filters {
    /// Empty for a thread that has none.
    Read(Vec<Vec<sock_filter>>),
    /// The text says why the kernel withholds them.
    Unreadable(String),
}

impl Filters {
    /// The thread must be stopped by us.
    pub fn of(process: &Process, tid: Tid) -> Filters {
        let status = process.status(tid);
        if status.is_some_and(|status| mode(&status) == SECCOMP_MODE_DISABLED) {
            return Filters::Read(Vec::new());
        }

        let mut filters = Vec::new();
        for index in 0..MAX_FILTERS {
            match ptrace::seccomp_filter(tid, index) {
                Ok(filter) => filters.push(filter),
                Err(error) if error.raw_os_error() == Some(ENOENT) && index > 0 => break,
                Err(error) => return Filters::Unreadable(why_unreadable(&error)),
            }
        }
        Filters::Read(filters)
    }

    /// A call that is forbidden is named before one that is in doubt.
    pub fn judge(&self, calls: &[Call]) -> Verdict {
        let filters = match self {
            Filters::Read(filters) => filters,
            Filters::Unreadable(why) => return Verdict::Unknown(unreadable_message(why)),
        };

        let mut worst = Verdict::Passes;
        for call in calls {
            for filter in filters {
                match judge_call(filter, call) {
                    Verdict::Passes => {}
                    doubt @ Verdict::Unknown(_) => worst = doubt,
                    forbidden => return forbidden,
                }
            }
        }
        worst
    }
}

fn judge_call(filter: &[sock_filter], call: &Call) -> Verdict {
    let name = call.name;
    let Some(results) = bpf::results(filter, &call.input()) else {
        return doubt(&format!("is too involved to tell whether it allows {name}"));
    };

    let Some(&refusal) = results.iter().find(|&&result| !passes(result, call)) else {
        return Verdict::Passes;
    };
    if results.iter().any(|&result| passes(result, call)) {
        return doubt(&format!(
            "allows {name} only with some addresses or arguments, and ours are not known yet"
        ));
    }

    match refusal & SECCOMP_RET_ACTION_FULL {
        SECCOMP_RET_USER_NOTIF => doubt(&format!(
            "leaves {name} to a supervisor, whose answer is not known"
        )),
        action => Verdict::Forbidden(forbidden_message(call, action)),
    }
}

/// Whether we can live with this result of a filter for the call.
fn passes(result: u32, call: &Call) -> bool {
    match result & SECCOMP_RET_ACTION_FULL {
        SECCOMP_RET_ALLOW | SECCOMP_RET_LOG => true,
        SECCOMP_RET_ERRNO | SECCOMP_RET_TRACE => call.may_fail,
        _ => false,
    }
}

fn doubt(why: &str) -> Verdict {
    Verdict::Unknown(format!("its seccomp filter {why} (--force goes ahead)"))
}

fn forbidden_message(call: &Call, action: u32) -> String {
    let name = call.name;
    let effect = match action {
        SECCOMP_RET_ERRNO | SECCOMP_RET_TRACE => "make the call fail",
        SECCOMP_RET_TRAP => "raise SIGSYS",
        SECCOMP_RET_KILL_THREAD => "kill the thread",
        _ => "kill the process",
    };
    let detail = if call.makes_memory_executable() && action == SECCOMP_RET_ERRNO {
        " with PROT_EXEC, as systemd's MemoryDenyWriteExecute does"
    } else {
        ""
    };

    format!("its seccomp filter forbids {name}{detail}, and would {effect}")
}

/// Refuses, without a stop, a process that has no thread which could pass. `force` accepts a filter
/// that we cannot read.
pub(super) fn check_modes(threads: &[Status], force: bool) -> Result<(), String> {
    let modes: Vec<u32> = threads.iter().map(mode).collect();
    if modes.contains(&SECCOMP_MODE_STRICT) {
        return Err("it runs in seccomp's strict mode, which would kill it".into());
    }

    let all_have_filters = !modes.is_empty() && !modes.contains(&SECCOMP_MODE_DISABLED);
    if all_have_filters
        && !force
        && let Some(why) = why_we_may_read_none()
    {
        return Err(unreadable_message(why));
    }
    Ok(())
}

fn mode(status: &Status) -> u32 {
    status.number("Seccomp").unwrap_or(SECCOMP_MODE_DISABLED)
}

/// What about ourselves makes the kernel withhold every filter.
fn why_we_may_read_none() -> Option<&'static str> {
    let status = Status::read("/proc/self/status")
        .inspect_err(|error| log::debug!("cannot read our own status: {error}"))
        .ok()?;
    let capabilities = u64::from_str_radix(status.words("CapEff").next()?, 16).ok()?;

    if mode(&status) != SECCOMP_MODE_DISABLED {
        Some("rtop is under one too, as inside a container")
    } else if capabilities & (1 << CAP_SYS_ADMIN) == 0 {
        Some("that needs CAP_SYS_ADMIN")
    } else {
        None
    }
}

fn why_unreadable(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(EACCES) => why_we_may_read_none()
            .unwrap_or("that needs CAP_SYS_ADMIN outside any user namespace")
            .into(),
        Some(EINVAL | EIO) => "this kernel does not give filters out".into(),
        _ => sys::reason(error),
    }
}

fn unreadable_message(why: &str) -> String {
    format!(
        "its seccomp filter cannot be read ({why}), \
         and may kill it for the agent's system calls \
         (--force goes ahead; docs/injection.md lists the calls)"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives `result` to an `mmap` whose argument has this low half, and allows all else.
    fn filter(argument: usize, value: u32, result: u32) -> Vec<sock_filter> {
        let instruction = |code: u32, k, jf| sock_filter {
            code: code as u16,
            jt: 0,
            jf,
            k,
        };
        vec![
            instruction(BPF_LD | BPF_ABS, 0, 0),
            instruction(BPF_JMP | BPF_JEQ, SYS_mmap as u32, 3),
            instruction(
                BPF_LD | BPF_ABS,
                (offset_of!(seccomp_data, args) + 8 * argument) as u32,
                0,
            ),
            instruction(BPF_JMP | BPF_JEQ, value, 1),
            instruction(BPF_RET, result, 0),
            instruction(BPF_RET, SECCOMP_RET_ALLOW, 0),
        ]
    }

    fn mmap() -> Call {
        Call::new("mmap", SYS_mmap, &[ANY, exactly(4096)])
    }

    #[test]
    fn known_arguments_decide_and_unknown_ones_leave_doubt() {
        let judge = |argument, value| {
            judge_call(&filter(argument, value, SECCOMP_RET_KILL_PROCESS), &mmap())
        };

        assert_eq!(judge(1, 8192), Verdict::Passes);
        assert!(matches!(
            judge(1, 4096),
            Verdict::Forbidden(why) if why.contains("mmap, and would kill the process")
        ));
        assert!(matches!(judge(0, 4096), Verdict::Unknown(why) if why.contains("mmap")));
    }

    #[test]
    fn only_an_optional_call_may_fail_and_none_may_trap() {
        let failing = filter(1, 4096, SECCOMP_RET_ERRNO | EPERM as u32);
        let trapping = filter(1, 4096, SECCOMP_RET_TRAP);

        assert_eq!(judge_call(&failing, &mmap().optional()), Verdict::Passes);
        assert!(matches!(
            judge_call(&failing, &mmap()),
            Verdict::Forbidden(_)
        ));
        assert!(matches!(
            judge_call(&trapping, &mmap().optional()),
            Verdict::Forbidden(_)
        ));
    }

    #[test]
    fn the_strictest_of_several_filters_holds() {
        let results = [
            SECCOMP_RET_LOG,
            SECCOMP_RET_USER_NOTIF,
            SECCOMP_RET_KILL_THREAD,
            SECCOMP_RET_ALLOW,
        ];
        let judge = |count: usize| {
            let filters = results[..count]
                .iter()
                .map(|&result| filter(1, 4096, result))
                .collect();
            Filters::Read(filters).judge(&[mmap()])
        };

        assert_eq!(judge(1), Verdict::Passes);
        assert!(matches!(judge(2), Verdict::Unknown(_)));
        assert!(matches!(judge(4), Verdict::Forbidden(why) if why.contains("kill the thread")));
    }
}
