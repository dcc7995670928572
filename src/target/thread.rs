//! The small files under `/proc/PID/task/TID`, parsed.

use crate::arch::syscall::Syscall;
use crate::sys::kernel;
use crate::text;

/// The times in `stat` are in clock ticks, of which the ABI has this many in a second (`USER_HZ`).
pub(super) const TICKS_PER_SECOND: u64 = 100;
const NS_PER_TICK: u64 = 1_000_000_000 / TICKS_PER_SECOND;

/// The fields of `stat`, by the names and numbers that proc_pid_stat(5) gives them.
mod field {
    pub const STATE: usize = 3;
    pub const FLAGS: usize = 9;
    pub const MINFLT: usize = 10;
    pub const MAJFLT: usize = 12;
    pub const STIME: usize = 15;
    pub const CUTIME: usize = 16;
    pub const CSTIME: usize = 17;
    pub const STARTTIME: usize = 22;
    pub const PROCESSOR: usize = 39;
}

/// `schedstat`: the scheduler's account of a thread. While it stays the same, the thread has not
/// been given a CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    pub running_ns: u64,
    pub queued_ns: u64,
    /// How often the thread has been given a CPU.
    pub runs: u64,
}

impl Schedule {
    /// `None` also for the zeros that a kernel without scheduler accounting prints.
    pub fn parse(text: &[u8]) -> Option<Schedule> {
        let mut words = str::from_utf8(text).ok()?.split_ascii_whitespace();
        let mut next_number = || words.next()?.parse().ok();

        let schedule = Schedule {
            running_ns: next_number()?,
            queued_ns: next_number()?,
            runs: next_number()?,
        };
        (schedule.runs != 0).then_some(schedule)
    }
}

/// `syscall`: where a thread is, if it is not runnable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Runnable,
    /// `call` is `None` for a thread that is held outside any system call, as in a page fault.
    Blocked {
        call: Option<Syscall>,
        sp: u64,
        pc: u64,
    },
}

impl Position {
    /// The file has the call's number, its six arguments, sp and pc. Outside a call, the number is
    /// -1 and there are no arguments.
    pub fn parse(text: &[u8]) -> Option<Position> {
        let mut words = str::from_utf8(text).ok()?.split_ascii_whitespace();
        let number: i64 = match words.next()? {
            "running" => return Some(Position::Runnable),
            number => number.parse().ok()?,
        };

        let mut hex = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        let call = match number {
            ..0 => None,
            _ => Some(Syscall {
                number,
                args: [hex()?, hex()?, hex()?, hex()?, hex()?, hex()?],
            }),
        };
        Some(Position::Blocked {
            call,
            sp: hex()?,
            pc: hex()?,
        })
    }
}

/// The parts of `stat` that we use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub name: String,
    /// As `ps` shows it: R, S, D, T, t, Z and so on.
    pub state: char,
    /// The kernel's `PF_*` bits.
    pub flags: u64,
    /// Minor and major page faults together.
    pub faults: u64,
    /// The CPU time spent in the kernel, which it counts in hundredths of a second.
    pub system_ns: u64,
    /// The CPU time of the children that the process has waited for, and of theirs.
    pub children_ns: u64,
    /// When the thread started, in hundredths of a second since the machine did.
    pub started: u64,
    /// The CPU that the thread last ran on.
    pub cpu: u32,
}

impl Stat {
    pub fn parse(text: &[u8]) -> Option<Stat> {
        // The name is not escaped and may hold anything, so it ends at the *last* parenthesis.
        let open = text.iter().position(|&byte| byte == b'(')?;
        let close = text.iter().rposition(|&byte| byte == b')')?;
        let after_name = str::from_utf8(&text[close + 1..]).ok()?;
        let fields: Vec<&str> = after_name
            .split_ascii_whitespace()
            .take(field::PROCESSOR - field::STATE + 1)
            .collect();

        let number = |which: usize| fields.get(which - field::STATE)?.parse::<u64>().ok();
        let or_zero = |which: usize| number(which).unwrap_or(0);
        let children_ticks = or_zero(field::CUTIME).saturating_add(or_zero(field::CSTIME));

        Some(Stat {
            name: text::from_bytes(text.get(open + 1..close)?),
            state: fields.first()?.chars().next()?,
            flags: number(field::FLAGS)?,
            faults: or_zero(field::MINFLT).saturating_add(or_zero(field::MAJFLT)),
            system_ns: or_zero(field::STIME).saturating_mul(NS_PER_TICK),
            children_ns: children_ticks.saturating_mul(NS_PER_TICK),
            started: or_zero(field::STARTTIME),
            cpu: or_zero(field::PROCESSOR) as u32,
        })
    }

    pub fn is_exiting(&self) -> bool {
        matches!(self.state, 'Z' | 'X') || self.flags & libc::PF_EXITING as u64 != 0
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.flags & libc::PF_KTHREAD as u64 != 0
    }

    /// Whether the kernel runs this thread on the process's behalf, as it does for io_uring. It has
    /// no user stack.
    pub fn is_kernel_worker(&self) -> bool {
        self.is_kernel_worker_on(kernel::version())
    }

    /// The kernel reuses its flags. Before 5.10 the bit of `PF_IO_WORKER` was `PF_VCPU`, which
    /// marks an ordinary thread while it runs a KVM guest, and the bit of `PF_USER_WORKER` has had
    /// another use too.
    fn is_kernel_worker_on(&self, version: Option<kernel::Version>) -> bool {
        const PF_IO_WORKER: u64 = 0x10;
        const PF_USER_WORKER: u64 = 0x4000;
        /// Before this release, io_uring's workers were no threads of the process.
        const FIRST_WITH_IO_THREADS: kernel::Version = (5, 12);

        let may_be_io_worker =
            version >= Some(FIRST_WITH_IO_THREADS) || self.name.starts_with("iou-");
        let is_io_worker = self.flags & PF_IO_WORKER != 0 && may_be_io_worker;
        is_io_worker || (self.flags & PF_USER_WORKER != 0 && self.name.starts_with("vhost-"))
    }
}

/// `sched`: the value of a `key : value` line. A time there is in milliseconds with six decimals,
/// and is returned in nanoseconds. The search goes backwards, because the first line has the
/// thread's name, which may be anything.
pub fn sched_value(text: &[u8], key: &str) -> Option<u64> {
    let text = String::from_utf8_lossy(text);
    text.lines().rev().find_map(|line| {
        let value = line.strip_prefix(key)?.trim_start().strip_prefix(':')?;
        value.trim().replace('.', "").parse().ok()
    })
}

/// `stack`: the kernel functions that a blocked thread is in, innermost first.
pub fn parse_kernel_stack(text: &[u8]) -> Vec<String> {
    // A line is `[<0>] function+0x12/0x80`.
    let function = |line: &str| Some(line.split_once("] ")?.1.split('+').next()?.to_owned());
    String::from_utf8_lossy(text)
        .lines()
        .filter_map(function)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_imitate_the_fields_after_it() {
        let stat = Stat::parse(b"7 (a) Z 1\n(b) S 1 7 7 0 -1 4194560 0 0").unwrap();
        assert_eq!(
            (stat.name.as_str(), stat.state, stat.flags),
            ("a) Z 1\n(b", 'S', 4194560)
        );
    }

    #[test]
    fn a_thread_that_runs_a_kvm_guest_is_no_kernel_worker() {
        let flagged = |name: &str| {
            Stat::parse(format!("7 ({name}) R 1 7 7 0 -1 4194384 0 0").as_bytes()).unwrap()
        };

        for version in [Some((4, 18)), Some((5, 4)), None] {
            assert!(!flagged("CPU 0/KVM").is_kernel_worker_on(version));
            assert!(flagged("iou-wrk-7").is_kernel_worker_on(version));
        }
        // A new worker has its parent's name for a moment.
        assert!(flagged("server").is_kernel_worker_on(Some((6, 1))));
    }

    #[test]
    fn positions() {
        assert_eq!(Position::parse(b"running\n"), Some(Position::Runnable));
        assert_eq!(
            Position::parse(b"-1 0x10 0x20\n"),
            Some(Position::Blocked {
                call: None,
                sp: 16,
                pc: 32
            })
        );
        let call = Some(Syscall {
            number: 7,
            args: [1, 2, 3, 4, 5, 6],
        });
        let line = b"7 0x1 0x2 0x3 0x4 0x5 0x6 0x10 0x20\n";
        assert_eq!(
            Position::parse(line),
            Some(Position::Blocked {
                call,
                sp: 16,
                pc: 32
            })
        );
        assert_eq!(Schedule::parse(b"0 0 0\n"), None);
    }
}
