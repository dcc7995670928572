//! The kinds of waits, the things that are waited for, and their names.

use super::ObjectId;
use serde::{Deserialize, Serialize};

/// Defines [`Kind`] from a table. A row has the variant, its code, the wait in words, and the words
/// that go before the name of what is waited for.
macro_rules! kinds {
    ($($kind:ident $code:literal $alone:literal $before_identity:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Kind {
            $(#[serde(rename = $code)] $kind,)*
        }

        impl Kind {
            /// The name in JSON and in recordings.
            pub fn code(self) -> &'static str {
                match self { $(Kind::$kind => $code,)* }
            }

            /// The wait in words: by itself, and before the name of what is waited for.
            fn phrases(self) -> (&'static str, &'static str) {
                match self { $(Kind::$kind => ($alone, $before_identity),)* }
            }
        }
    };
}

kinds! {
    Mutex "mutex" "waiting for a mutex" "waiting for mutex",
    Rwlock "rwlock" "waiting for an rwlock" "waiting for rwlock",
    Gil "gil" "waiting for the GIL" "waiting for the GIL",
    Once "once" "waiting for a one-time initialiser" "waiting for the one-time initialiser of",
    FileLock "file-lock" "waiting for a file lock" "waiting for a file lock on",
    Lock "lock" "waiting for a lock" "waiting for",
    Spin "spin" "spinning for a lock" "spinning for",
    Yield "yield" "yielding its CPU for a lock" "yielding its CPU for",
    Condvar "condvar" "waiting on a condition variable" "waiting on condition variable",
    Semaphore "semaphore" "waiting on a semaphore" "waiting on semaphore",
    Barrier "barrier" "waiting at a barrier" "waiting at barrier",
    Future "future" "waiting for a future" "waiting for future",
    Channel "channel" "waiting on a channel" "waiting on channel",
    Select "select" "waiting in a select" "waiting in a select on",
    WaitGroup "wait-group" "waiting for a WaitGroup" "waiting for WaitGroup",
    Task "task" "waiting for other tasks" "waiting for task",
    Park "park" "parked until it is woken" "parked on",
    Futex "futex" "waiting on a futex" "waiting on futex",
    Join "join" "waiting to join a thread" "waiting to join",
    Sleep "sleep" "sleeping" "sleeping in",
    Signal "signal" "waiting for a signal" "waiting for a signal in",
    Child "child" "waiting for a child process" "waiting for a child process after",
    Read "read" "waiting to read" "waiting to read from",
    Write "write" "waiting to write" "waiting to write to",
    Io "io" "waiting for I/O" "waiting for I/O on",
    Accept "accept" "waiting for a connection" "waiting for a connection on",
    Connect "connect" "connecting" "connecting",
    Poll "poll" "waiting in poll or select" "waiting in poll on",
    Epoll "epoll" "waiting for events in epoll" "waiting for events in",
    Disk "disk" "waiting for the disk or the kernel" "waiting for the disk or the kernel in",
    PageFault "page-fault" "waiting in a page fault" "waiting in a page fault on",
    Stopped "stopped" "stopped" "stopped by",
    Syscall "syscall" "blocked in the kernel" "blocked in",
}

impl Kind {
    /// "waiting for a mutex".
    pub fn phrase(self) -> &'static str {
        self.phrases().0
    }

    /// Whether waiting for it is contention. A pool that idles on a condition variable is not.
    pub fn is_lock(self) -> bool {
        matches!(
            self,
            Kind::Mutex | Kind::Rwlock | Kind::Gil | Kind::Once | Kind::FileLock | Kind::Lock
        ) || self.is_spinning()
    }

    /// Whether the thread keeps trying a lock, and is not blocked.
    pub fn is_spinning(self) -> bool {
        matches!(self, Kind::Spin | Kind::Yield)
    }

    pub fn is_io(self) -> bool {
        matches!(
            self,
            Kind::Read | Kind::Write | Kind::Connect | Kind::Disk | Kind::PageFault
        )
    }

    /// Whether it is I/O that ought to end soon. A read is not, since it may be a server's wait
    /// for work.
    pub fn is_io_in_progress(self) -> bool {
        self.is_io() && self != Kind::Read
    }
}

/// The way in which a thread wants to take an rwlock or a file lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
}

/// The thing that is waited for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Object {
    #[serde(rename = "kind")]
    pub kind: Kind,
    #[serde(rename = "address", default, skip_serializing_if = "Option::is_none")]
    pub address: Option<u64>,
    /// A variable, a path, a socket's addresses or a system call.
    #[serde(rename = "name", default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// For spinning, the object of the threads that are blocked on the same lock.
    #[serde(rename = "lock", default, skip_serializing_if = "Option::is_none")]
    pub lock: Option<ObjectId>,
}

impl Object {
    pub fn of_kind(kind: Kind) -> Object {
        Object {
            kind,
            address: None,
            name: None,
            lock: None,
        }
    }

    /// "accounts_lock (0x55d0c2a04040)", or as much of it as is known.
    pub fn identity(&self) -> Option<String> {
        match (&self.name, self.address) {
            (Some(name), Some(address)) => Some(format!("{name} ({address:#x})")),
            (None, Some(address)) => Some(format!("{address:#x}")),
            (name, None) => name.clone(),
        }
    }

    /// "accounts_lock", or the title of one that has no name.
    pub fn name_or_title(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.title())
    }

    /// "mutex accounts_lock (0x55d0c2a04040)".
    pub fn title(&self) -> String {
        let kind = self.kind.code();
        match (self.kind, self.identity()) {
            (Kind::Lock, Some(identity)) => identity,
            (Kind::Gil, _) => "the GIL".into(),
            (Kind::Spin, None) => "locks that threads spin for".into(),
            (Kind::Yield, None) => "locks that threads yield their CPU for".into(),
            (_, Some(identity)) => format!("{kind} {identity}"),
            (_, None) => kind.to_owned(),
        }
    }

    /// "waiting for mutex accounts_lock (0x55d0c2a04040)".
    pub fn phrase(&self) -> String {
        self.phrase_with(self.identity())
    }

    /// As [`Object::phrase`], without the address.
    pub fn short_phrase(&self) -> String {
        self.phrase_with(self.name.clone())
    }

    fn phrase_with(&self, identity: Option<String>) -> String {
        let (alone, before_identity) = self.kind.phrases();
        match identity.filter(|_| self.kind != Kind::Gil) {
            Some(identity) => format!("{before_identity} {identity}"),
            None => alone.to_owned(),
        }
    }
}
