//! Putting the hooks into a process and taking them out, by sending borrowed threads into the
//! agent.

use super::built_in::{self, Layout};
use super::channel::{Calls, Channel, Survey};
use super::check_tables::quarantine;
use super::plan::Plan;
use super::protocol::{SWITCH, Switch, TABLE};
use super::region::{Command, IN_USE, Outcome, Region};
use super::sharing::{self, Sharing};
use super::{Options, at_rest, refusal, syscalls, table};
use crate::inject::{self, BorrowedThread, Error, Gadgets, Requirements};
use crate::module::{AddressSpace, Catalog};
use crate::sys::{self, Tid};
use crate::target::Process;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A command is tried again for up to `PATIENCE`, with a pause of `REST` between two attempts. The
/// pause lets another thread get out of the way: one that needs a CPU to leave the loader or a
/// hook, or one that still waits in the agent for an rtop that was killed.
const PATIENCE: Duration = Duration::from_secs(5);
const REST: Duration = Duration::from_millis(5);

/// Hooks that are in place.
pub struct Hooks {
    pub options: Options,
    pub(super) channel: Channel,
    pub(super) plan: Plan,
    /// The process's address space, with every module that was loaded at the attach already opened,
    /// so that their frames have names even once the process is gone.
    pub(super) space: AddressSpace,
    pub(super) catalog: Arc<Catalog>,
    region: Region,
    /// What the thread that takes the hooks out must be like.
    requirements: Requirements,
    /// The ticket of the command that installed them.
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

/// Refuses a process that is short of address space. What we map counts against the program's
/// limit, and must not be what makes its own allocations fail.
fn check_address_space(process: &Process, size: usize) -> Result<(), String> {
    match process.spare_address_space() {
        Some(spare) if spare < 10 * size as u64 => Err(format!(
            "its limit on address space (RLIMIT_AS) leaves it {} MiB, of which tracking would \
             take {} (--force goes ahead)",
            spare >> 20,
            size >> 20
        )),
        _ => Ok(()),
    }
}

/// Yields once for each attempt, and rests between them.
fn attempts() -> impl Iterator<Item = ()> {
    let start = Instant::now();
    let again = move || (start.elapsed() < PATIENCE).then(|| std::thread::sleep(REST));
    std::iter::once(()).chain(std::iter::from_fn(again))
}

impl Hooks {
    /// Hooks a process that is running. This may wait seconds for a harmless moment.
    pub fn install(
        process: &Arc<Process>,
        catalog: &Arc<Catalog>,
        options: Options,
    ) -> crate::Result<Hooks> {
        Hooks::install_with(process, catalog, options, None)
            .map_err(|why| refusal(process.pid(), options, why))
    }

    /// `newborn` is a main thread that the caller has stopped before the program's first code. It
    /// is let go here.
    pub(super) fn install_with(
        process: &Arc<Process>,
        catalog: &Arc<Catalog>,
        options: Options,
        mut newborn: Option<Tid>,
    ) -> Result<Hooks, Error> {
        let mut space = AddressSpace::new(Arc::clone(process), Arc::clone(catalog));
        let plan = Plan::new(&mut space, options)?;
        if !options.force {
            check_address_space(process, options.shared_size())?;
        }
        inject::check_process(process, options.force)?;

        let sharing = Sharing::choose(process, options.force)?;
        let requirements = Requirements {
            gadgets: Gadgets::find(&plan.libc, process)
                .ok_or("its libc lacks the code that a borrowed thread returns through")?,
            loader: plan.loader.clone(),
            avoided: Vec::from_iter(plan.dl_iterate_phdr.clone()),
            calls: Vec::new(),
            force: options.force,
        };
        let installer = Installer {
            process,
            catalog,
            options,
            plan,
            sharing,
            requirements,
        };

        for () in attempts() {
            let ticket = new_ticket();
            if let Some((region, channel)) = installer.attempt(ticket, newborn.take())? {
                return Ok(installer.finish(region, channel, ticket));
            }
            log::debug!("the agent asks for another attempt at installing the hooks");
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
    pub(super) fn shared_memory(&self) -> Range<u64> {
        self.region.shared_addresses()
    }

    /// The allocations and frees that went unseen so far, because their threads' stacks were nearly
    /// full.
    pub(super) fn skipped(&self) -> Option<Calls> {
        let address = self.region.start + SWITCH as u64;
        let switch: [u8; size_of::<Switch>()] = self.process().read_array(address)?;
        let word = |offset: usize| Some(u64::from_ne_bytes(*switch[offset..].first_chunk()?));

        Some(Calls {
            allocations: word(offset_of!(Switch, skipped_allocations))?,
            frees: word(offset_of!(Switch, skipped_frees))?,
        })
    }

    /// Whether a call of a lock has gone unseen for the same reason.
    pub(super) fn has_skipped_locks(&self) -> bool {
        let offset = SWITCH + offset_of!(Switch, skipped_locks);
        self.are_in_place() && self.region.word(offset).is_some_and(|count| count != 0)
    }

    /// Whether the agent's latest installation is still ours. This is false once the process has
    /// exited or called `exec`, or another rtop has taken over. [`Hooks::remove`] does not change
    /// it.
    pub(super) fn are_in_place(&self) -> bool {
        self.region.session() == Some(self.ticket)
    }

    /// Has the agent unmap the shared memory, and restore every GOT entry, symbol and instruction that leads to
    /// a hook. Returns what the user should know, if that did not go well. With `drains`, it frees the
    /// quarantine too if that is safe.
    pub(super) fn remove(&mut self, drains: bool) -> Option<String> {
        self.channel.stop_listening();

        let mut result = Ok(Outcome::TryAgain);
        for () in attempts() {
            result = self.try_to_remove(drains);
            if !matches!(result, Ok(Outcome::TryAgain | Outcome::StillMapped)) {
                break;
            }
        }

        let stay = "the heap hooks stay in place, and pass every call straight through";
        match result {
            Err(Error::ThreadLost(why)) => Some(format!(
                "as the heap hooks were taken out of the process, {why}"
            )),
            Ok(Outcome::Done) => None,
            _ if !self.are_in_place() => None,
            Ok(Outcome::StillMapped) => Some(format!(
                "the heap hooks are out, but {} MiB of address space stay mapped, since a thread \
                 is still inside one",
                self.options.shared_size() >> 20
            )),
            Ok(Outcome::TryAgain) => {
                Some(format!("{stay}: it was loading libraries at every attempt"))
            }
            Err(why) => Some(format!("{stay}: {why}")),
        }
    }

    fn try_to_remove(&self, drains: bool) -> Result<Outcome, Error> {
        let ticket = new_ticket();
        let session = self.ticket;
        let region = self.region.clone();
        let glibc =
            (drains && self.plan.allocator_library.is_none()).then(|| self.plan.libc.clone());
        let mut space = AddressSpace::new(Arc::clone(self.process()), Arc::clone(&self.catalog));

        // The program may have called `exec` since we came. Its filters are looked at anew, too.
        let work = move |thread: &BorrowedThread| {
            if region.session() != Some(session) {
                return Err(Error::Gone);
            }
            let drains =
                (glibc.as_ref()).is_some_and(|it| at_rest::may_free(thread, it, &mut space));
            region.send(thread, Command::Remove { drains }, ticket)?;
            Ok(thread.tid())
        };
        let requirements = self.requirements.clone();
        let tid = inject::borrow(self.process(), &self.catalog, requirements, work)?;

        let outcome = self.region.await_outcome(tid, ticket, |_| Ok(()))?;
        inject::await_return(self.process(), tid)?;
        Ok(outcome)
    }
}

impl Installer<'_> {
    /// `None` asks for another attempt.
    fn attempt(
        &self,
        ticket: u64,
        newborn: Option<Tid>,
    ) -> Result<Option<(Region, Channel)>, Error> {
        let process = self.process;
        let earlier = Region::find(process, self.plan.built_in.as_ref());
        if earlier.as_ref().is_some_and(Region::is_in_use) {
            return Err(IN_USE.into());
        }

        let (survey, size) = (Survey::of(process), self.options.shared_size());
        let new_channel = |shared| Channel::new(process, shared, self.options, &survey, ticket);

        // We make a System V segment ourselves, before the agent runs. The agent makes the other
        // kinds of shared memory and *offers* them: it announces the memory in its table, and waits
        // until we have mapped it and written our settings there.
        let mut channel = None;
        let mut segment = 0;
        if self.sharing == Sharing::Segment {
            let (shared, id) = sharing::new_segment(process, size)?;
            channel = Some(new_channel(shared)?);
            segment = id as u64;
        }

        let command = Command::Install {
            is_at_birth: newborn.is_some(),
            sharing: self.sharing,
            segment,
        };
        let (tid, region) = self.send(earlier, command, ticket, newborn)?;

        let outcome = region.await_outcome(tid, ticket, |descriptor| {
            let shared = match self.sharing {
                Sharing::Memfd => sharing::take_memfd(process, descriptor, size)?,
                _ => sharing::take_anonymous(process, &region.shared_addresses(), size, ticket)?,
            };
            channel = Some(new_channel(shared)?);
            Ok(())
        })?;

        // A newborn thread waits in the agent until the tracker first looks at the ring, which is
        // after this function has returned. So its return cannot be awaited here.
        if newborn.is_none() {
            inject::await_return(process, tid)?;
        }
        match channel {
            Some(channel) if outcome == Outcome::Done => Ok(Some((region, channel))),
            _ => Ok(None),
        }
    }

    /// Sends a thread into the agent, which is mapped first unless there is an `earlier` one.
    fn send(
        &self,
        earlier: Option<Region>,
        command: Command,
        ticket: u64,
        newborn: Option<Tid>,
    ) -> Result<(Tid, Region), Error> {
        let layout = self.lay_out(earlier.as_ref())?;
        let table = table::build(
            &self.plan,
            self.options,
            self.process,
            earlier.as_ref(),
            layout.as_ref(),
        )?;
        let mut requirements = self.requirements.clone();
        let place = layout.as_ref().map(|it| it.start);
        requirements.calls = syscalls::of_install(&self.plan, self.options, self.sharing, place);
        if let Some(region) = &earlier {
            requirements.avoided.push(region.addresses());
        }

        let process = Arc::clone(self.process);
        let work = move |thread: &BorrowedThread| {
            let region = match &earlier {
                Some(region) => region.clone(),
                None => Region::map(&process, thread, layout.as_ref())?,
            };
            region.write(TABLE, &table)?;
            region.send(thread, command, ticket)?;
            Ok((thread.tid(), region))
        };

        let Some(tid) = newborn else {
            return inject::borrow(self.process, self.catalog, requirements, work);
        };
        let sent = work(&BorrowedThread::new(self.process, tid, &requirements)?)?;
        sys::ptrace::detach(tid, 0)?;
        Ok(sent)
    }

    /// The detours of a built-in allocator, for the agent that is there or for a new one.
    fn lay_out(&self, earlier: Option<&Region>) -> Result<Option<Layout>, String> {
        let Some(built_in) = &self.plan.built_in else {
            return Ok(None);
        };
        let mappings = || super::mappings_or_none(self.process, "place the agent");
        let start = earlier.map(|region| region.start);
        let start = start.or_else(|| built_in::free_place_near(&built_in.placed, &mappings()));
        let start = start.ok_or("there is no room for the agent below the program")?;
        built_in.lay_out(start).map(Some)
    }

    fn finish(self, region: Region, channel: Channel, ticket: u64) -> Hooks {
        let Installer {
            process,
            catalog,
            options,
            plan,
            mut requirements,
            ..
        } = self;
        channel.note_guards();
        channel.allocate_memory();
        if plan.strays.checks.after_free {
            channel.words().set_quarantine(quarantine::OPEN);
        }

        requirements.avoided.push(region.addresses());
        requirements.calls = syscalls::of_remove(&plan);

        // The mappings are read anew: the agent is a module now, and the pages that it changed may
        // have become mappings of their own. Asking for an address opens the module there.
        let mut space = AddressSpace::new(Arc::clone(process), Arc::clone(catalog));
        space.site(region.start);
        for placed in &plan.modules {
            for segment in &placed.module.elf.segments {
                if segment.is_load() && segment.executable {
                    space.site(placed.bias.wrapping_add(segment.address));
                }
            }
        }

        Hooks {
            options,
            channel,
            plan,
            space,
            catalog: Arc::clone(catalog),
            region,
            requirements,
            ticket,
        }
    }
}
