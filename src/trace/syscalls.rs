//! Counting and timing system calls.

use super::ledger::{Ledger, Reader};
use super::unclosed::{Ended, Unclosed};
use crate::arch::KEEPS_FIRST_ARGUMENT;
use crate::perf::Hit;
use crate::perf::traps::SystemCalls;
use syscalls::{Errno, Sysno};

/// A result in this range is an errno, with a minus.
const ERRORS: std::ops::Range<i64> = -4095..0;

#[derive(Default)]
pub struct Syscalls {
    unclosed: Unclosed,
}

impl Reader for Syscalls {
    fn read(&mut self, hit: Hit, ledger: &mut Ledger) {
        let (start, number) = SystemCalls::start_and_number(&hit.sample);
        let name = match Sysno::new(number as usize).map_or("unknown", |it| it.name()) {
            // This is the crate's name on aarch64. The kernel and strace use that of x86-64.
            "fstatat" => "newfstatat",
            name => name,
        };
        let (key, _) = ledger.count(&hit, name);
        let tally = ledger.tally(key);
        tally.add_time(hit.sample.at.saturating_sub(start));

        let Some(registers) = &hit.sample.registers else {
            return;
        };
        let (call, result) = registers.ended_syscall(number);
        if ERRORS.contains(&result) {
            let errno = Errno::new(-result as i32);
            let name = errno
                .name()
                .map_or_else(|| (-result).to_string(), String::from);
            *tally.errors.entry(name).or_default() += 1;
        }

        // Without its argument, a `close` would leave its descriptor looking open.
        if !KEEPS_FIRST_ARGUMENT {
            return;
        }

        let sample = &hit.sample;
        let ended = Ended {
            call,
            result,
            start,
            key,
            sample,
        };
        self.unclosed.add(&ended, ledger.space.process());
    }

    fn note_hole(&mut self) {
        self.unclosed.note_hole();
    }

    fn report(&mut self, ledger: &mut Ledger, is_last: bool) {
        let report = self.unclosed.report(ledger.space.process(), is_last);
        ledger.reports.extend(report);
    }
}
