//! What a blocked thread waits for, and who holds it.
//!
//! No code runs in the target for this. A [`Holder`] is one that the lock itself records. Any other
//! is only [`Likely`].

mod call;
pub(super) mod clues;
mod explain;
pub(super) mod file;
mod futex;
mod glibc;
mod guard;
mod musl;
mod primitive;
mod rust;
mod socket;
mod thread_ids;

pub use crate::model::wait::{Access, Kind, Object};
pub(super) use explain::Explainer;
pub use guard::{Guard, Likely, Route, Sign};

use crate::arch::Registers;
use crate::arch::syscall::Syscall;
use crate::capture::Evidence;
use crate::sys::Tid;
use crate::text;

/// Linux gives no thread a higher id, and so no process has more threads.
const PID_MAX_LIMIT: u32 = 1 << 22;
/// Caches of things that a process can make without end are emptied at this size.
const MAX_CACHED: usize = 1 << 16;

const MAX_NAMED_READERS: usize = 4;

/// Who can end a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// It is not the kind of wait that has a holder.
    Nobody,
    Unknown,
    /// The lock was between two holders.
    Changing,
    Readers,
    Thread(Tid),
    /// The lock names a thread, by the id that the process knows, which the process does not have.
    Gone(Tid),
    /// A thread of another process holds a shared lock. The id is the one written in the lock.
    Foreign {
        tid: Tid,
        pid: Option<Tid>,
    },
    Process(Tid),
    /// The kernel refused a priority-inheriting mutex because of a deadlock, and glibc then sleeps
    /// for ever.
    Refused,
}

/// The address at which a lock keeps the id of its holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnerField(pub u64);

impl OwnerField {
    /// The id in the field's value. The upper bits are flags where the field is also the futex.
    pub fn owner(value: u32) -> Option<Tid> {
        let id = value & libc::FUTEX_TID_MASK;
        (1..=PID_MAX_LIMIT).contains(&id).then_some(id as Tid)
    }
}

/// A lock that a thread spins for.
#[derive(Clone)]
pub struct SpunLock {
    pub object: Object,
    /// It is no lock of the C library's, which may record its holder.
    pub needs_guards: bool,
}

/// One thread's wait, as far as it can be explained.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    pub object: Object,
    /// Whether an rwlock is wanted for reading or for writing.
    pub access: Option<Access>,
    pub holder: Holder,
    pub likely: Option<Likely>,
    pub owner_field: Option<OwnerField>,
    /// The value of the owner field, if that is a runtime's token for a thread and not its id.
    pub owner_token: Option<u32>,
    /// An interpreter has explained it, so no machine code has a guard for its lock.
    pub is_in_script: bool,
    pub fd: Option<i32>,
    /// The wait ends by itself in time, so it is no part of a deadlock.
    pub timed: bool,
    /// The call and the stack pointer, by which the same wait is recognised later.
    pub call: Option<Syscall>,
    pub sp: u64,
    /// All the thread's registers, if it has been stopped for them.
    pub registers: Option<Box<Registers>>,
}

impl Wait {
    /// A wait of which nothing is known but that it is in the kernel.
    fn unexplained(evidence: &Evidence) -> Wait {
        Wait {
            object: Object::of_kind(Kind::Syscall),
            access: None,
            holder: Holder::Nobody,
            likely: None,
            owner_field: None,
            owner_token: None,
            is_in_script: false,
            fd: None,
            timed: true,
            call: evidence.call,
            sp: evidence.sp,
            registers: None,
        }
    }

    /// The wait in plain words. `name_of` gives the names of threads and processes.
    pub fn describe(&self, name_of: impl Fn(Tid) -> Option<String>) -> String {
        let named = |word, id| match name_of(id) {
            Some(name) => format!("{word} {id} \"{name}\""),
            None => format!("{word} {id}"),
        };

        let text = self.describe_object();
        if let Some(likely) = &self.likely {
            let holders = likely.holders.iter().map(|&(tid, _)| named("LWP", tid));
            let holders = text::some_of(holders.collect(), MAX_NAMED_READERS);
            let purpose = if likely.are_readers {
                " for reading"
            } else {
                ""
            };
            return format!("{text}, likely held{purpose} by {holders}");
        }

        match (self.object.kind, self.holder) {
            (Kind::Join, Holder::Thread(tid)) => format!("waiting to join {}", named("LWP", tid)),
            (Kind::Child, Holder::Process(pid)) => {
                format!("waiting for child {}", named("process", pid))
            }
            (Kind::Join, Holder::Unknown) => text + " (which one is unknown)",
            (Kind::Join, _) | (_, Holder::Nobody) => text,
            (_, Holder::Unknown) => text + ", holder unknown",
            (_, Holder::Changing) => text + ", which is changing hands",
            (_, Holder::Readers) => text + ", held by readers (it does not record which)",
            (_, Holder::Thread(tid)) => format!("{text}, held by {}", named("LWP", tid)),
            (_, Holder::Gone(tid)) => format!(
                "{text}, held by LWP {tid}, which has exited (or was left behind by a fork)"
            ),
            (_, Holder::Foreign { tid, pid }) => match pid {
                Some(pid) => format!("{text}, held by LWP {tid} of {}", named("process", pid)),
                None => format!("{text}, held by LWP {tid} of another process"),
            },
            (_, Holder::Process(pid)) => format!("{text}, held by {}", named("process", pid)),
            (_, Holder::Refused) => format!(
                "{text} for ever: the kernel refused it, for a deadlock or a holder that has exited"
            ),
        }
    }

    /// "waiting for rwlock table_lock (0x55d0c2a04040) to read".
    fn describe_object(&self) -> String {
        let mut text = self.object.phrase();
        if let Some(fd) = self.fd {
            text += &format!(" (fd {fd})");
        }
        match self.access {
            Some(Access::Read) => text += " to read",
            Some(Access::Write) => text += " to write",
            None => {}
        }
        text
    }

    /// The address of the lock, if it is one whose holders only their guards can tell.
    pub fn unowned_lock(&self) -> Option<u64> {
        let has_guards = matches!(self.object.kind, Kind::Mutex | Kind::Rwlock);
        let is_untold = matches!(self.holder, Holder::Unknown | Holder::Readers);
        self.object.address.filter(|_| has_guards && is_untold)
    }

    /// The address of the lock, if that is all that tells it from others.
    pub fn nameless_lock(&self) -> Option<u64> {
        let is_nameless =
            matches!(self.object.kind, Kind::Mutex | Kind::Rwlock) && self.object.name.is_none();
        self.object.address.filter(|_| is_nameless)
    }

    /// Whether it is on a socket that is connected to this machine's own address.
    pub fn is_on_loopback(&self) -> bool {
        self.fd.is_some()
            && self
                .object
                .name
                .as_deref()
                .is_some_and(socket::is_to_loopback)
    }

    /// The threads that are likely to hold the lock.
    pub fn likely_owners(&self) -> impl Iterator<Item = Tid> {
        let holders = self.likely.iter().flat_map(|likely| &likely.holders);
        holders.map(|&(tid, _)| tid)
    }

    /// The thread that holds the lock, or is being joined.
    pub fn owner(&self) -> Option<Tid> {
        match self.holder {
            Holder::Thread(tid) | Holder::Gone(tid) | Holder::Foreign { tid, .. } => Some(tid),
            Holder::Process(pid) => Some(pid),
            _ => None,
        }
    }
}
