//! The agent's private region in a process, and the commands that a borrowed thread runs there.

use super::built_in::{BuiltIn, Layout};
use super::image::{AGENT, IMAGE};
use super::mappings_or_none;
use super::protocol::{
    self, CODE_SIZE, Control, REGION_SIZE, SWITCH, Switch, TABLE, Table, command,
};
use super::sharing::Sharing;
use crate::inject::{self, BorrowedThread, Error};
use crate::sys::{self, Tid};
use crate::target::Process;
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

const COMMAND_PATIENCE: Duration = Duration::from_secs(10);
/// The sleeps between two looks at a command's outcome grow from the one to the other.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);

pub const IN_USE: &str = "another rtop is tracking it";

/// The agent's code and tables in a process. Once mapped, they stay.
#[derive(Clone)]
pub struct Region {
    pub process: Arc<Process>,
    pub start: u64,
}

/// What a borrowed thread is sent into the agent to do.
#[derive(Clone, Copy)]
pub enum Command {
    Install {
        /// The process has not begun to run.
        is_at_birth: bool,
        sharing: Sharing,
        /// The id of the segment, with [`Sharing::Segment`].
        segment: u64,
    },
    Remove {
        /// The thread frees what is left in the quarantine.
        drains: bool,
    },
}

impl Command {
    /// The arguments of the agent's entry point.
    fn arguments(self, ticket: u64) -> [u64; 4] {
        match self {
            Command::Install {
                is_at_birth,
                sharing,
                segment,
            } => {
                let number = if is_at_birth {
                    command::INSTALL_AT_BIRTH
                } else {
                    command::INSTALL
                };
                [number, ticket, sharing as u64, segment]
            }
            Command::Remove { drains: false } => [command::REMOVE, ticket, 0, 0],
            Command::Remove { drains: true } => [command::REMOVE_AND_DRAIN, ticket, 0, 0],
        }
    }
}

/// How a command has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// The agent met a library in the middle of loading, found another command running, or gave up
    /// waiting for us to take the shared memory.
    TryAgain,
    /// The hooks are out, but one of them still uses the shared memory.
    StillMapped,
}

impl Region {
    /// The region that an earlier attach left, to this process or to the one that it was forked
    /// from.
    pub fn find(process: &Arc<Process>, built_in: Option<&BuiltIn>) -> Option<Region> {
        let has_agent = |start: u64| {
            let layout = built_in.map(|it| it.lay_out(start)).transpose();
            layout.is_ok_and(|layout| {
                let expected = code_for(layout.as_ref());
                let mut code = vec![0; expected.len()];
                process.read(start, &mut code) == code.len() && code == expected
            })
        };

        let mappings = mappings_or_none(process, "find an earlier agent");
        let found = mappings.into_iter().find(|mapping| {
            mapping.executable
                && mapping.range.end - mapping.range.start == CODE_SIZE as u64
                && mapping.file.is_none()
                && has_agent(mapping.range.start)
        });
        Some(Region {
            process: Arc::clone(process),
            start: found?.range.start,
        })
    }

    pub fn map(
        process: &Arc<Process>,
        thread: &BorrowedThread,
        layout: Option<&Layout>,
    ) -> Result<Region, Error> {
        let place = layout.map(|it| it.start);
        let start = inject::map_code(thread, place, code_for(layout), CODE_SIZE, REGION_SIZE)?;
        Ok(Region {
            process: Arc::clone(process),
            start,
        })
    }

    pub fn addresses(&self) -> Range<u64> {
        self.start..self.start + REGION_SIZE as u64
    }

    /// Empty if the shared memory is not mapped.
    pub fn shared_addresses(&self) -> Range<u64> {
        let size = self.word(SWITCH + offset_of!(Switch, shared_size));
        match self.word(SWITCH + offset_of!(Switch, shared)) {
            Some(0) | None => 0..0,
            Some(start) => start..start.saturating_add(size.unwrap_or(0)),
        }
    }

    pub fn word(&self, offset: usize) -> Option<u64> {
        self.process.read_word(self.start + offset as u64)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let tid = self.process.live_thread();
        sys::memory::write(tid, self.start + offset as u64, bytes)
    }

    /// The ticket of the command that installed the hooks.
    pub fn session(&self) -> Option<u64> {
        self.word(TABLE + offset_of!(Table, session))
    }

    /// Whether the hooks are on, and the rtop that installed them is still listening.
    pub fn is_in_use(&self) -> bool {
        let control = self.shared_addresses().start;
        let owner_address = control.wrapping_add(offset_of!(Control, owner) as u64);
        let owner = self.process.read_word(owner_address).unwrap_or(0);

        let is_on = self.word(SWITCH + offset_of!(Switch, is_on)).unwrap_or(0);
        is_on != 0 && owner & protocol::OWNER_MASK != 0
    }

    /// Sets a thread up to run a command once it is let go.
    pub fn send(&self, thread: &BorrowedThread, command: Command, ticket: u64) -> io::Result<()> {
        thread.call(self.start + IMAGE.entry, command.arguments(ticket))
    }

    /// Waits for the end of the thread's command. If the agent offers shared memory meanwhile,
    /// `accept` is called once to map and fill it. Its argument is the memfd's descriptor in the
    /// target, or 0 for anonymous memory.
    pub fn await_outcome(
        &self,
        tid: Tid,
        ticket: u64,
        mut accept: impl FnMut(i32) -> io::Result<()>,
    ) -> Result<Outcome, Error> {
        let start = Instant::now();
        let mut accepted: Option<io::Result<()>> = None;

        while start.elapsed() < COMMAND_PATIENCE {
            // A thread that has ended by now may have finished the command first.
            let liveness = inject::check_alive(&self.process, tid);
            if let Some(errno) = self.outcome_of(ticket) {
                return interpret(errno, accepted.and_then(Result::err));
            }
            liveness?;
            if self.session().is_none() {
                return inject::check_alive(&self.process, tid).and(Err(Error::Gone));
            }

            if accepted.is_none()
                && let Some(descriptor) = self.field_for(ticket, offset_of!(Table, offer))
            {
                let answer =
                    || self.write(TABLE + offset_of!(Table, answer), &ticket.to_ne_bytes());
                accepted = Some(accept(descriptor).and_then(|()| answer()));
            }

            std::thread::sleep((start.elapsed() / 20).clamp(SHORTEST_NAP, LONGEST_NAP));
        }

        Err(Error::ThreadLost(format!(
            "its borrowed thread {tid} has not come back in {} s: the process is stopped, or its \
             loader's lock is stuck",
            COMMAND_PATIENCE.as_secs()
        )))
    }

    /// The errno of the command with this ticket, once it has ended.
    fn outcome_of(&self, ticket: u64) -> Option<i32> {
        let offsets = (offset_of!(Table, outcomes)..).step_by(size_of::<u64>());
        offsets
            .take(super::protocol::OUTCOME_COUNT)
            .find_map(|offset| self.field_for(ticket, offset))
    }

    /// The lower half of a word of the table, if the upper half is this ticket.
    fn field_for(&self, ticket: u64, offset: usize) -> Option<i32> {
        self.word(TABLE + offset)
            .filter(|word| word >> 32 == ticket)
            .map(|word| word as i32)
    }
}

fn code_for(layout: Option<&Layout>) -> &[u8] {
    layout.map_or(AGENT, |it| &it.code)
}

/// `sharing_error` is why we could not take the memory that the agent offered.
fn interpret(errno: i32, sharing_error: Option<io::Error>) -> Result<Outcome, Error> {
    // If the agent has given up on us and withdrawn its offer, that is no reason not to try again.
    let lasting = sharing_error
        .filter(|error| !sys::is_gone(error) && error.raw_os_error() != Some(libc::EBADF));

    match (errno, lasting) {
        (0, _) => Ok(Outcome::Done),
        (_, Some(error)) => {
            Err(format!("memory cannot be shared with it: {}", sys::reason(&error)).into())
        }
        (libc::EAGAIN, _) => Ok(Outcome::TryAgain),
        (libc::ETIMEDOUT, _) => Ok(Outcome::StillMapped),
        (libc::EEXIST, _) => {
            Err("something else has changed its allocator's code meanwhile".into())
        }
        (libc::EBUSY, _) => Err(IN_USE.into()),
        _ => {
            let reason = sys::reason(&io::Error::from_raw_os_error(errno));
            Err(format!("the agent failed: {reason}").into())
        }
    }
}
