//! Our own signals. They are blocked and then taken at points where no thread of the target is
//! held.
//!
//! Masks and dispositions are set through libc. rustix leaves them out, because libc has to know
//! of them.

use rustix::process::{Pid, Signal};
use std::ptr;
use std::time::Duration;

/// Signals that ask us to finish.
pub const ENDING: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
/// Signals that would suspend us, and with us any thread that we hold.
pub const SUSPENDING: [i32; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// The signal that asks a flight recorder for an incident.
pub const SAVING: i32 = libc::SIGUSR1;

fn set_of(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: `sigemptyset` initialises the set before it is used.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

/// Changes the calling thread's mask as `how` says, and returns the mask that it had.
fn change_mask(how: i32, set: &libc::sigset_t) -> libc::sigset_t {
    let mut before = set_of(&[]);
    // SAFETY: both sets are valid.
    unsafe { libc::pthread_sigmask(how, set, &mut before) };
    before
}

#[repr(usize)]
enum Disposition {
    Default = libc::SIG_DFL,
    Ignore = libc::SIG_IGN,
}

fn set_disposition(signal: i32, disposition: Disposition) {
    // SAFETY: neither disposition installs any code.
    unsafe { libc::signal(signal, disposition as libc::sighandler_t) };
}

/// Whether a signal that would end us is waiting to be unblocked.
pub fn is_ending_pending() -> bool {
    let mut pending = set_of(&[]);
    // SAFETY: the calls write to that set, or read it.
    unsafe {
        libc::sigpending(&mut pending);
        (ENDING.iter()).any(|&signal| libc::sigismember(&pending, signal) == 1)
    }
}

/// Keeps signals pending, for the calling thread and the threads that it starts, until dropped.
pub struct Blocked {
    before: libc::sigset_t,
}

impl Blocked {
    /// Blocks what would end or suspend us, and `SIGCHLD`, which announces a stop.
    ///
    /// Call this before starting any thread: one that leaves `SIGCHLD` unblocked swallows the
    /// announcements.
    pub fn while_tracing() -> Blocked {
        let mut signals = [ENDING.as_slice(), &SUSPENDING].concat();
        // A blocked signal is queued even when it is ignored, which would undo `nohup`.
        signals.retain(|&signal| signal != libc::SIGHUP || !is_ignored(signal));
        signals.push(libc::SIGCHLD);

        // The kernel announces no stop under an inherited `SIG_IGN`.
        set_disposition(libc::SIGCHLD, Disposition::Default);

        let before = change_mask(libc::SIG_BLOCK, &set_of(&signals));
        Blocked { before }
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        change_mask(libc::SIG_SETMASK, &self.before);
    }
}

/// Keeps [`SAVING`] pending from now on, in the calling thread and in those that it starts.
pub fn block_saving() {
    change_mask(libc::SIG_BLOCK, &set_of(&[SAVING]));
}

/// Blocks every signal in the calling thread, for good.
pub(super) fn block_all() {
    // SAFETY: `sigfillset` initialises the set before it is used.
    let all = unsafe {
        let mut set = std::mem::zeroed();
        libc::sigfillset(&mut set);
        set
    };
    change_mask(libc::SIG_BLOCK, &all);
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: this only reads the disposition, into a zeroed and therefore valid `sigaction`.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// A signal that [`take`] has taken.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub signal: i32,
    /// The kernel sent it, as it does to every process of the job for Ctrl-C.
    pub is_from_terminal: bool,
}

/// Takes one of these blocked signals, waiting at most `timeout` for it.
pub fn take(signals: &[i32], timeout: Duration) -> Option<Received> {
    let timeout = libc::timespec {
        tv_sec: timeout.as_secs() as _,
        tv_nsec: timeout.subsec_nanos() as _,
    };

    // SAFETY: the set and the timeout are valid, and all zeros is a valid `siginfo_t` for the
    // kernel to fill.
    let (signal, info) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let signal = libc::sigtimedwait(&set_of(signals), &mut info, &timeout);
        (signal, info)
    };

    (signal > 0).then_some(Received {
        signal,
        is_from_terminal: info.si_code == libc::SI_KERNEL,
    })
}

/// Passes a signal on to a process that we started and have not yet waited for.
pub fn forward(child: &std::process::Child, signal: i32) {
    let Some(named) = Signal::from_named_raw(signal) else {
        log::debug!("signal {signal} has no name, and is not passed on");
        return;
    };

    if let Err(error) = rustix::process::kill_process(Pid::from_child(child), named) {
        log::debug!("cannot pass signal {signal} on to {}: {error}", child.id());
    }
}

/// Makes a write beyond the limit on file sizes fail, where it would otherwise end us.
pub fn survive_size_limit() {
    set_disposition(libc::SIGXFSZ, Disposition::Ignore);
}

/// Until the guard is dropped, [`suspend_self`] waits. It is for holding a thread of the target
/// outside the sampler.
pub fn defer_suspension() -> std::sync::MutexGuard<'static, ()> {
    static HOLDING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    crate::lock(&HOLDING)
}

/// Suspends this process as Ctrl-Z would have, and returns when it is continued.
pub fn suspend_self() {
    let set = set_of(&[libc::SIGTSTP]);
    let _no_thread_is_held = defer_suspension();

    // SAFETY: it takes a plain number.
    unsafe { libc::raise(libc::SIGTSTP) };

    // The raised signal is delivered as soon as it is unblocked.
    change_mask(libc::SIG_UNBLOCK, &set);
    change_mask(libc::SIG_BLOCK, &set);
}
