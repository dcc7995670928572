//! What the functions of well-known programs and runtimes tell of a wait, beyond its system call.

use crate::symbol::Call;

/// What it means if a thread is blocked below a certain function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Clue {
    /// It waits for a lock that the kernel knows only as a latch or a condition variable.
    Lock(ForeignLock),
    /// Python builds its locks, its queues and its joins on this one wait.
    PythonLock,
    /// It blocks a thread that other async tasks need.
    InTask,
    /// The task has handed the others to another thread, and may block.
    OutOfTask,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ForeignLock {
    PostgresRow,
    PostgresHeavyweight,
    PostgresLightweight,
    JavaMonitor,
}

impl ForeignLock {
    /// The words that follow "waiting for".
    pub fn title(self) -> &'static str {
        match self {
            ForeignLock::PostgresRow => "a row lock",
            ForeignLock::PostgresHeavyweight => "a database lock",
            ForeignLock::PostgresLightweight => "an LWLock",
            ForeignLock::JavaMonitor => "a Java monitor",
        }
    }

    /// What we cannot tell of such a lock, and how to learn it.
    pub fn what_is_unknown(self, pid: i32) -> String {
        let next_step = match self {
            ForeignLock::JavaMonitor => format!("`jcmd {pid} Thread.print` tells both"),
            ForeignLock::PostgresLightweight => "pg_stat_activity.wait_event names the lock".into(),
            _ => "ask `SELECT pid, pg_blocking_pids(pid) FROM pg_stat_activity`".into(),
        };
        let title = self.title();
        format!("could not tell who holds {title}, or whether that is a deadlock; {next_step}")
    }
}

impl Clue {
    pub fn of_call(call: &Call) -> Option<Clue> {
        let file = call.declared.file.as_ref();
        Clue::of_function(call.function.as_deref()?, file.map(|file| &*file.path))
    }

    /// `file` is where the function is declared.
    pub fn of_function(name: &str, file: Option<&str>) -> Option<Clue> {
        let lock = |which| Some(Clue::Lock(which));
        let is_in_event_loop = file.is_some_and(|file| file.ends_with("/asyncio/events.py"));
        match name {
            "Handle._run" | "_run" if is_in_event_loop => Some(Clue::InTask),
            "XactLockTableWait" | "MultiXactIdWait" | "LockTuple" => lock(ForeignLock::PostgresRow),
            "ProcSleep" => lock(ForeignLock::PostgresHeavyweight),
            "LWLockAcquire" | "LWLockAcquireOrWait" => lock(ForeignLock::PostgresLightweight),
            "_PyParkingLot_Park" => Some(Clue::PythonLock),
            _ if name.starts_with("PyThread_acquire_lock") => Some(Clue::PythonLock),
            _ if name.starts_with("ObjectMonitor::enter") => lock(ForeignLock::JavaMonitor),
            _ if !name.trim_start_matches('<').starts_with("tokio::") => None,
            _ if name.contains("::run_task") => Some(Clue::InTask),
            _ if name.contains("::block_in_place") => Some(Clue::OutOfTask),
            _ => None,
        }
    }

    /// Whether the clue of a function that is called from here tells more than this one. A lock is
    /// best described by the function that asks for it.
    pub fn yields_to(self, inner: Clue) -> bool {
        !matches!((self, inner), (Clue::Lock(_), Clue::Lock(_)))
    }
}
