//! Telling whether a thread has lost its CPU to us, where no record of a switch does.
//!
//! A thread's `sched` has the time at which it was last charged for a CPU. That time is by the clock
//! of the CPU, which leaves out interrupts and steal time, so only our own `sched` can be set beside it.

use super::switches::WAKE_UP_DELAY;
use crate::model::Nanos;
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::thread::sched_value;

const LAST_CHARGED: &str = "se.exec_start";

/// Whether the thread was on our CPU when we `woke`, or later. It is false on a kernel that has no
/// `sched` files.
pub fn is_displaced(process: &Process, tid: Tid, woke: Nanos) -> bool {
    let since_it_ran = || {
        let theirs = sched_value(&process.read_thread_file(tid, "sched").ok()?, LAST_CHARGED)?;

        // Reading our CPU clock has us charged, so that our own time is the present.
        sys::clock::own_thread();
        let own = std::fs::read("/proc/thread-self/sched").ok()?;
        sched_value(&own, LAST_CHARGED)?.checked_sub(theirs)
    };
    since_it_ran().is_some_and(|length| length <= sys::clock::now() - woke + WAKE_UP_DELAY)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::thread::{CpuSet, sched_setaffinity};
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::sync::mpsc::channel;
    use std::time::Duration;

    #[test]
    fn the_thread_whose_cpu_we_take_is_displaced_until_it_rests() {
        if !std::path::Path::new("/proc/thread-self/sched").exists() {
            return eprintln!("SKIPPED: this kernel has no sched files");
        }
        let mut one = CpuSet::new();
        one.set(sys::own::cpu().unwrap() as usize);
        sched_setaffinity(None, &one).unwrap();

        static SPINS: AtomicBool = AtomicBool::new(true);
        let (tell, told) = channel();
        std::thread::spawn(move || {
            tell.send(sys::own::tid()).unwrap();
            while SPINS.load(Ordering::Relaxed) {
                std::hint::spin_loop();
            }
            loop {
                std::thread::park();
            }
        });

        // Another process may have the CPU in between, so it takes some tries.
        let (process, tid) = (
            Process::open(sys::own::tid()).unwrap(),
            told.recv().unwrap(),
        );
        let after_a_nap = || {
            std::thread::sleep(Duration::from_millis(2));
            is_displaced(&process, tid, sys::clock::now())
        };
        let was_displaced = (0..5000).any(|_| after_a_nap());
        SPINS.store(false, Ordering::Relaxed);
        assert!(was_displaced);

        while process.stat(tid).unwrap().state != 'S' {
            after_a_nap();
        }
        assert!(!after_a_nap());
    }
}
