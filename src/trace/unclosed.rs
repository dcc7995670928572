//! The descriptors that system calls have opened and not closed.
//!
//! A closing can go unseen: in a pause, at an `exec` or through io_uring. So what a descriptor is open on
//! is read from `/proc`, and after a hole only those stay that are still open on the same.

use super::ledger::{Key, Report};
use crate::arch::Memory;
use crate::arch::syscall::{OPENING_CALLS, Syscall, legacy};
use crate::budget::{Budget, CpuTimer};
use crate::model::{MILLISECOND, Nanos};
use crate::perf::RawSample;
use crate::sys::clock;
use crate::target::{Process, descriptors};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;

const REPORT_INTERVAL: Nanos = 1000 * MILLISECOND;
/// Reading `/proc` may take one part in so many of a CPU, and so many links at a time.
const SHARE: u64 = 20;
const MAX_READ: usize = 10_000;
const MAX_STACKS: usize = 100;
/// An address that is at most so far above the stack pointer is taken to be in the stack.
const STACK_REACH: u64 = 8 << 20;

/// A system call that is over.
pub struct Ended<'a> {
    pub call: Syscall,
    pub result: i64,
    pub start: Nanos,
    pub key: Key,
    pub sample: &'a RawSample,
}

struct Opening {
    key: Key,
    at: Nanos,
    link: Option<String>,
    /// The number of holes when the link was read, or the descriptor opened.
    holes: u64,
}

#[derive(Default)]
pub struct Unclosed {
    open: BTreeMap<i32, Opening>,
    holes: u64,
    next_report: Nanos,
    budget: Budget,
}

impl Unclosed {
    pub fn add(&mut self, ended: &Ended, process: &Process) {
        let Ended { call, result, .. } = *ended;
        let duplicates = [libc::F_DUPFD, libc::F_DUPFD_CLOEXEC].contains(&call.int(1));
        match call.number {
            // The descriptor is closed even if this fails.
            libc::SYS_close => self.close(call.int(0), call.int(0), ended.start),
            _ if result < 0 => {}
            libc::SYS_close_range if call.args[2] & u64::from(libc::CLOSE_RANGE_CLOEXEC) == 0 => {
                let last = (call.args[1] as u32).min(i32::MAX as u32) as i32;
                self.close(call.int(0), last, ended.start);
            }
            libc::SYS_execve | libc::SYS_execveat => self.note_hole(),
            legacy::PIPE | libc::SYS_pipe2 => self.open_pair(call.args[0], ended, process),
            libc::SYS_socketpair => self.open_pair(call.args[3], ended, process),
            libc::SYS_fcntl if duplicates => self.open(result as i32, ended),
            legacy::DUP2 | libc::SYS_dup3 => self.open(result as i32, ended),
            number if OPENING_CALLS.contains(&number) => self.open(result as i32, ended),
            _ => {}
        }
    }

    fn open(&mut self, descriptor: i32, ended: &Ended) {
        let opening = Opening {
            key: ended.key,
            at: ended.sample.at,
            link: None,
            holes: self.holes,
        };
        self.open.insert(descriptor, opening);
    }

    /// The stack has changed since the call, so it can be read only in the sample.
    fn open_pair(&mut self, address: u64, ended: &Ended, process: &Process) {
        let is_in_stack = address.wrapping_sub(ended.sample.copied().start) < STACK_REACH;
        let pair = match is_in_stack {
            true => ended.sample.word(address),
            false => process.read_word(address),
        };
        for descriptor in pair
            .into_iter()
            .flat_map(|it| [it as i32, (it >> 32) as i32])
        {
            self.open(descriptor, ended);
        }
    }

    /// Another thread can get the same number before the closing call has returned.
    fn close(&mut self, first: i32, last: i32, start: Nanos) {
        if first <= last {
            let closed = self.open.extract_if(first..=last, |_, it| it.at <= start);
            closed.for_each(drop);
        }
    }

    pub fn note_hole(&mut self) {
        self.holes += 1;
    }

    pub fn report(&mut self, process: &Process, is_last: bool) -> Option<Report> {
        let now = clock::now();
        if !is_last && (now < self.next_report || !self.budget.allows(now)) {
            return None;
        }
        self.next_report = now + REPORT_INTERVAL;
        let timer = CpuTimer::start();
        self.check(process, is_last);

        let mut groups = FxHashMap::<Key, (u32, Option<&String>)>::default();
        for opening in self.open.values() {
            let (count, example) = groups.entry(opening.key).or_default();
            *count += 1;
            *example = opening.link.as_ref().or(*example);
        }
        let groups = groups.into_iter();
        let mut groups = Vec::from_iter(groups.map(|(key, (count, it))| (key, count, it.cloned())));
        groups.sort_by_key(|&(_, count, _)| Reverse(count));
        groups.truncate(MAX_STACKS);

        self.budget.charge(timer, SHARE);
        Some(Report::Unclosed(groups))
    }

    /// Drops those that are not open any more. Of a process that has exited, all stay that no hole has
    /// put in doubt.
    fn check(&mut self, process: &Process, checks_all: bool) {
        let holes = self.holes;
        let is_due = |it: &Opening| checks_all || it.link.is_none() || it.holes != holes;
        let due = self.open.iter().filter(|(_, it)| is_due(it)).take(MAX_READ);
        let links = Vec::from_iter(due.map(|(&it, _)| (it, descriptors::link(process, it))));
        if !process.find_live_thread() {
            return self.open.retain(|_, it| it.holes == holes);
        }

        for (descriptor, link) in links {
            let Some(opening) = self.open.get_mut(&descriptor) else {
                continue;
            };
            if link.is_some() && (opening.holes == holes || opening.link == link) {
                (opening.link, opening.holes) = (link, holes);
            } else {
                self.open.remove(&descriptor);
            }
        }
    }
}
