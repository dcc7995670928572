//! Reading more threads, or some of them again, for the holders of the locks that others wait for.

use super::Dumper;
use crate::Result;
use crate::capture::{Choice, Settings};
use crate::dump::data::Thread;
use crate::dump::details::RawStack;
use crate::dump::gather::{self, Method};
use crate::dump::holders;
use crate::sys::Tid;
use crate::target::Process;
use log::debug;
use rustc_hash::FxHashSet;
use std::sync::Arc;

const MAX_STOPS_FOR_GUARDS: usize = 32;

impl Dumper {
    /// Adds the threads that `threads` wait for, and those that they wait for in turn. A deadlock
    /// that a selected thread is part of runs through threads that were not selected. Any thread
    /// may hold a lock that records no holder.
    pub(super) fn add_hidden_holders(
        &mut self,
        process: &Arc<Process>,
        threads: &mut Vec<Thread>,
        raw_stacks: &mut Vec<RawStack>,
        mut tried: FxHashSet<Tid>,
    ) -> Result<()> {
        // A holder that runs is in no deadlock, so none is sampled or stopped.
        let method = Method {
            settings: Settings {
                no_stop: true,
                ..self.options.capture_settings()
            },
            choice: Choice::Ptrace,
            consistent: false,
        };

        loop {
            let mut holders: Vec<Tid> = threads.iter().flat_map(holders::awaited_threads).collect();
            if holders::is_any_untold(threads) {
                holders = process.threads();
            }
            holders.retain(|&tid| tried.insert(tid));
            if holders.is_empty() {
                return Ok(());
            }

            for capture in gather::gather(process, holders, method, &self.catalog)?.captures {
                let (mut thread, raw_stack) = self.describe(process, 0, capture);
                thread.is_hidden = true;
                threads.push(thread);
                raw_stacks.push(raw_stack);
            }
        }
    }

    /// Sleepers are stopped for this only if a lock stays untold, and they have a guard whose
    /// address is in a register that `/proc` does not show.
    pub(super) fn add_likely_holders(
        &mut self,
        process: &Arc<Process>,
        threads: &mut [Thread],
        raw_stacks: &mut [RawStack],
    ) -> Result<()> {
        let mut unclear = holders::add_likely(&mut self.inspector, process, threads, raw_stacks);
        let settings = self.options.capture_settings();
        let may_stop = !settings.no_stop && !settings.all_registers && !self.options.consistent;
        if unclear.is_empty() || !may_stop || !holders::needs_machine_guards(threads) {
            return Ok(());
        }

        unclear.truncate(MAX_STOPS_FOR_GUARDS);
        debug!("threads {unclear:?} are read again, for the registers of their guards");
        let method = Method {
            settings: Settings {
                all_registers: true,
                ..settings
            },
            choice: self.options.capture,
            consistent: false,
        };
        for capture in gather::gather(process, unclear, method, &self.catalog)?.captures {
            let Some(index) = threads.iter().position(|it| it.tid == capture.tid) else {
                continue;
            };
            let thread = &mut threads[index];
            thread.stopped += capture.stopped;

            // What has been said of a thread that has moved since must stay as it is.
            let addresses = capture.stack.native().iter().map(|frame| frame.address);
            let is_unmoved = addresses.eq(raw_stacks[index].frames.iter().map(|it| it.address))
                && capture
                    .blocked
                    .is_some_and(|now| Some(now.call) == thread.wait.as_ref().map(|it| it.call));
            if is_unmoved {
                raw_stacks[index].snapshot = capture.snapshot;
            }
        }
        holders::add_likely(&mut self.inspector, process, threads, raw_stacks);
        Ok(())
    }
}
