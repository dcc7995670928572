//! Having the agent put its hooks in and take them out.

use super::channel::{Channel, Survey};
use super::functions::{self, Plan};
use super::protocol::{SHARED_SIZE, SWITCH, Switch, TABLE, command};
use super::region::{IN_USE, Outcome, Region};
use super::sharing::{self, Sharing};
use super::{Options, refusal, syscalls, table};
use crate::inject::{self, BorrowedThread, Error, Gadgets, Requirements};
use crate::module::{AddressSpace, Catalog};
use crate::sys::{self, Tid};
use crate::target::Process;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// For how long a command is tried again, and the rest between two attempts. What is in its way may be a thread that
/// needs a CPU to get out of the loader or of a hook, or one that waits in the agent for an rtop that was killed.
const PATIENCE: Duration = Duration::from_secs(5);
const REST: Duration = Duration::from_millis(5);

/// Hooks that are in place.
pub struct Hooks {
    pub(super) options: Options,
    pub(super) channel: Channel,
    pub(super) plan: Plan,
    /// It has every module that was loaded, so that their frames have names even once the process is gone.
    pub(super) space: AddressSpace,
    pub(super) catalog: Arc<Catalog>,
    region: Region,
    /// What the thread that takes the hooks out must be like.
    requirements: Requirements,
    ticket: u64,
}

/// What stays the same from one attempt at installing to the next.
struct Installer<'a> {
    process: &'a Arc<Process>,
    catalog: &'a Arc<Catalog>,
    options: Options,
    plan: Plan,
    sharing: Sharing,
    requirements: Requirements,
}

fn new_ticket() -> u64 {
    fastrand::u64(1..1 << 31)
}

/// What we map counts against the program's limit, and must not be what makes its own allocations fail.
fn check_address_space(process: &Process) -> Result<(), String> {
    const LEAST_SPARE: u64 = 10 * SHARED_SIZE as u64;

    match process.spare_address_space().filter(|&spare| spare < LEAST_SPARE) {
        Some(spare) => Err(format!(
            "its limit on address space (RLIMIT_AS) leaves it {} MiB, of which tracking would take {} (--force goes ahead)",
            spare >> 20,
            SHARED_SIZE >> 20
        )),
        None => Ok(()),
    }
}

/// Yields once for each attempt.
fn attempts() -> impl Iterator<Item = ()> {
    let start = Instant::now();
    let again = move || (start.elapsed() < PATIENCE).then(|| std::thread::sleep(REST));
    std::iter::once(()).chain(std::iter::from_fn(again))
}

impl Hooks {
    pub fn install(process: &Arc<Process>, catalog: &Arc<Catalog>, options: Options) -> crate::Result<Hooks> {
        Hooks::install_with(process, catalog, options, None).map_err(|why| refusal(process.pid(), why))
    }

    /// `newborn` is a main thread that the caller has stopped before the program's first code. It is let go here.
    pub(super) fn install_with(
        process: &Arc<Process>,
        catalog: &Arc<Catalog>,
        options: Options,
        mut newborn: Option<Tid>,
    ) -> Result<Hooks, Error> {
        let mut space = AddressSpace::new(Arc::clone(process), Arc::clone(catalog));
        let plan = functions::plan(&mut space, options.check)?;
        if !options.force {
            check_address_space(process)?;
        }
        inject::check_process(process, options.force)?;

        let sharing = Sharing::choose(process, options.force)?;
        let requirements = Requirements {
            gadgets: Gadgets::find(plan.libc)
                .ok_or("its libc lacks the code that a borrowed thread returns through")?,
            loader: plan.loader,
            avoided: vec![plan.iterate.clone()],
            calls: syscalls::of_install(&plan, sharing),
            force: options.force,
        };
        let installer = Installer { process, catalog, options, plan, sharing, requirements };

        for () in attempts() {
            let ticket = new_ticket();
            if let Some((region, channel)) = installer.attempt(ticket, newborn.take())? {
                return Ok(installer.finish(region, channel, ticket));
            }
        }
        Err("it was loading libraries at every attempt, or the machine is too busy".into())
    }

    pub(super) fn process(&self) -> &Arc<Process> {
        &self.region.process
    }

    /// Where the agent's code is.
    pub(super) fn agent(&self) -> Range<u64> {
        self.region.addresses()
    }

    /// Where the process has the shared memory. No other memory of ours holds addresses of blocks.
    pub(super) fn region(&self) -> Range<u64> {
        self.region.shared_addresses()
    }

    /// The allocations and frees that went unseen so far, because their threads' stacks were nearly full.
    pub(super) fn skipped(&self) -> Option<[u64; 2]> {
        let switch: [u8; size_of::<Switch>()] = self.process().read_array(self.region.start + SWITCH as u64)?;
        let word = |offset: usize| switch[offset..].first_chunk().copied().map(u64::from_ne_bytes);
        Some([word(offset_of!(Switch, skipped_allocations))?, word(offset_of!(Switch, skipped_frees))?])
    }

    /// False once the process has exited or called `exec`, or another rtop has taken over.
    pub(super) fn are_in_place(&self) -> bool {
        self.region.session() == Some(self.ticket)
    }

    /// Restores every slot and unmaps the shared memory. Returns what the user should know, if that did not go well.
    pub(super) fn remove(&mut self) -> Option<String> {
        self.channel.stop_listening();

        let mut result = Ok(Outcome::TryAgain);
        for () in attempts() {
            result = self.try_to_remove();
            if !matches!(result, Ok(Outcome::TryAgain | Outcome::StillMapped)) {
                break;
            }
        }

        let stay = "the heap hooks stay in place, and pass every call straight through";
        match result {
            Err(Error::ThreadLost(why)) => Some(format!("as the heap hooks were taken out of the process, {why}")),
            Ok(Outcome::Done) => None,
            _ if !self.are_in_place() => None,
            Ok(Outcome::StillMapped) => Some(format!(
                "the heap hooks are out, but {} MiB of address space stay mapped, since a thread is still inside one",
                SHARED_SIZE >> 20
            )),
            Ok(Outcome::TryAgain) => Some(format!("{stay}: it was loading libraries at every attempt")),
            Err(why) => Some(format!("{stay}: {why}")),
        }
    }

    fn try_to_remove(&self) -> Result<Outcome, Error> {
        let ticket = new_ticket();
        let session = self.ticket;
        let region = self.region.clone();

        // The program may have called `exec` since we came. Its filters are looked at anew, too.
        let tid = inject::borrow(self.process(), &self.catalog, self.requirements.clone(), move |thread| {
            if region.session() != Some(session) {
                return Err(Error::Gone);
            }
            region.send(thread, [command::REMOVE, ticket, 0, 0])?;
            Ok(thread.tid())
        })?;

        let outcome = self.region.await_outcome(tid, ticket, |_| Ok(()))?;
        inject::await_comeback(self.process(), tid).map(|()| outcome)
    }
}

impl Installer<'_> {
    /// `None` asks for another attempt.
    fn attempt(&self, ticket: u64, newborn: Option<Tid>) -> Result<Option<(Region, Channel)>, Error> {
        let process = self.process;
        let earlier = Region::find(process);
        if earlier.as_ref().is_some_and(Region::is_in_use) {
            return Err(IN_USE.into());
        }

        let survey = Survey::of(process);
        let mut channel = None;
        let mut segment = 0;
        if self.sharing == Sharing::Segment {
            let (shared, id) = sharing::new_segment(process)?;
            channel = Some(Channel::new(process, shared, self.options, &survey, ticket)?);
            segment = id as u64;
        }

        let what = if newborn.is_some() { command::INSTALL_AT_BIRTH } else { command::INSTALL };
        let (tid, region) = self.send(earlier, [what, ticket, self.sharing as u64, segment], newborn)?;

        let outcome = region.await_outcome(tid, ticket, |descriptor| {
            let shared = match self.sharing {
                Sharing::Memfd => sharing::take_memfd(process, descriptor)?,
                _ => sharing::take_anonymous(process, &region.shared_addresses(), ticket)?,
            };
            channel = Some(Channel::new(process, shared, self.options, &survey, ticket)?);
            Ok(())
        })?;

        // A newborn stays in the agent until we take its first records.
        if newborn.is_none() {
            inject::await_comeback(process, tid)?;
        }
        Ok(channel.filter(|_| outcome == Outcome::Done).map(|channel| (region, channel)))
    }

    /// Sends a thread into the agent, which is mapped first unless there is an `earlier` one.
    fn send(&self, earlier: Option<Region>, arguments: [u64; 4], newborn: Option<Tid>) -> Result<(Tid, Region), Error> {
        let table = table::build(&self.plan, self.process, earlier.as_ref())?;
        let mut requirements = self.requirements.clone();
        requirements.avoided.extend(earlier.as_ref().map(Region::addresses));

        let process = Arc::clone(self.process);
        let work = move |thread: &BorrowedThread| {
            let region = earlier.clone().map_or_else(|| Region::map(&process, thread), Ok)?;
            region.write(TABLE, &table)?;
            region.send(thread, arguments)?;
            Ok((thread.tid(), region))
        };

        let Some(tid) = newborn else { return inject::borrow(self.process, self.catalog, requirements, work) };
        let sent = work(&BorrowedThread::new(self.process, tid, &requirements)?)?;
        sys::ptrace::detach(tid, 0)?;
        Ok(sent)
    }

    fn finish(self, region: Region, channel: Channel, ticket: u64) -> Hooks {
        let Installer { process, catalog, options, plan, mut requirements, .. } = self;
        channel.note_guards();
        channel.take_memory();
        requirements.avoided.push(region.addresses());
        requirements.calls = syscalls::of_remove(&plan);

        // The agent is a module now, and the pages that it changed may have become mappings of their own.
        let mut space = AddressSpace::new(Arc::clone(process), Arc::clone(catalog));
        space.site(region.start);
        for placed in &plan.modules {
            for segment in placed.module.elf.segments.iter().filter(|segment| segment.is_load() && segment.executable) {
                space.site(placed.bias.wrapping_add(segment.address));
            }
        }

        Hooks { options, channel, plan, space, catalog: Arc::clone(catalog), region, requirements, ticket }
    }
}
