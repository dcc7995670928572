//! From the threads that wait for locks, through holders that wait themselves, to the thread that
//! keeps them all.

use super::data::{Dump, Thread};
use crate::inspect::wait::{Holder, Kind, Object, Wait};
use crate::symbol::ownership::Ownership;
use crate::sys::Tid;
use crate::text;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// A chain is followed through at most so many holders, and so many of its locks are named.
const MAX_LINKS: usize = 256;
const MAX_NAMED_LINKS: usize = 3;

/// A wait, and the thread that can end it.
#[derive(Clone, Copy)]
struct Link<'a> {
    waiter: &'a Thread,
    wait: &'a Wait,
    holder: Option<&'a Thread>,
}

/// What a chain ends at.
#[derive(PartialEq, Eq, Hash)]
enum End<'a> {
    Thread(Tid),
    /// Its holder is not known.
    Lock(&'a Object),
}

/// Threads whose chains have the same end.
pub struct Jam<'a> {
    pub threads: usize,
    /// The longest of the chains, from its waiter on. It has a link at least.
    chain: Vec<Link<'a>>,
    ends_in_deadlock: bool,
}

impl<'a> Jam<'a> {
    /// Each of the `waiters` waits for a lock.
    pub fn largest(dump: &'a Dump, waiters: impl Iterator<Item = &'a Thread>) -> Option<Jam<'a>> {
        let mut waiters = waiters.peekable();
        waiters.peek()?;
        let by_tid: FxHashMap<Tid, &Thread> = dump.threads().map(|it| (it.tid, it)).collect();

        let mut jams: FxHashMap<End, Jam> = FxHashMap::default();
        for waiter in waiters {
            let chain = chain_from(waiter, dump, &by_tid);
            let last = chain.last()?;
            let end = match last.holder {
                Some(holder) => End::Thread(holder.tid),
                None => End::Lock(&last.wait.object),
            };
            let jam = jams.entry(end).or_insert(Jam {
                threads: 0,
                chain: Vec::new(),
                ends_in_deadlock: last.holder.is_some_and(|it| dump.is_deadlocked(it.tid)),
            });

            jam.threads += 1;
            if chain.len() > jam.chain.len() {
                jam.chain = chain;
            }
        }
        let size = |jam: &Jam| (jam.threads, Reverse(jam.chain[0].waiter.tid));
        jams.into_values().max_by_key(size)
    }

    /// The last thread of the chain.
    pub fn culprit(&self) -> &'a Thread {
        let last = self.chain[self.chain.len() - 1];
        last.holder.unwrap_or(last.waiter)
    }

    /// It is not yet safe to print.
    pub fn describe(&self, ownership: &Ownership) -> String {
        let threads = self.threads;
        let culprit = self.culprit().label_in_place(ownership);
        let last = self.chain[self.chain.len() - 1];
        let doing = match &self.culprit().wait {
            _ if self.ends_in_deadlock => "deadlocked".into(),
            _ if last.holder.is_some_and(|it| is_at_own_gil(it, last.wait)) => {
                "taking or releasing it".into()
            }
            Some(wait) => wait.object.short_phrase(),
            None => "running".into(),
        };

        let is_likely = self.chain.iter().any(|link| link.wait.likely.is_some());
        let likely = if is_likely { "likely " } else { "" };
        let (first, lock) = (self.chain[0], self.chain[0].wait.object.name_or_title());
        match (self.chain.len(), first.holder) {
            (1, None) => format!("{threads} threads wait for {lock}, such as {culprit}"),
            (1, Some(_)) => {
                let held = held(first.wait);
                format!("{threads} threads wait for {lock}, {held} {culprit}, which is {doing}")
            }
            _ => format!(
                "{threads} threads are {likely}held up by {culprit}, which is {doing}: {}",
                self.describe_links()
            ),
        }
    }

    /// `A is held by LWP 4 "one", which waits for B, held by LWP 5 "other"`.
    fn describe_links(&self) -> String {
        let mut parts = Vec::new();
        for (index, link) in self.chain.iter().enumerate().take(MAX_NAMED_LINKS) {
            let Some(holder) = link.holder else { break };
            let (lock, held, holder) = (
                link.wait.object.name_or_title(),
                held(link.wait),
                holder.label(),
            );
            parts.push(match (index, link.wait.object.kind) {
                (0, _) => format!("{lock} is {held} {holder}"),
                (_, Kind::Join | Kind::Child) => format!("which waits for {holder} to end"),
                _ => format!("which waits for {lock}, {held} {holder}"),
            });
        }

        if let more @ 1.. = self.chain.len().saturating_sub(MAX_NAMED_LINKS) {
            parts.push(format!(
                "and so on through {}",
                text::count(more, "more wait")
            ));
        }
        parts.join(", ")
    }
}

fn chain_from<'a>(
    start: &'a Thread,
    dump: &Dump,
    by_tid: &FxHashMap<Tid, &'a Thread>,
) -> Vec<Link<'a>> {
    let mut chain: Vec<Link> = Vec::new();
    let mut waiter = start;
    while chain.len() < MAX_LINKS
        && let Some(wait) = &waiter.wait
    {
        // Threads are read at different instants, so waits can seem to go round.
        let is_new = |it: &&Thread| {
            it.tid != waiter.tid && chain.iter().all(|link| link.waiter.tid != it.tid)
        };
        let holder = awaited(wait, dump, by_tid).filter(is_new);
        if holder.is_none() && !wait.object.kind.is_lock() {
            break;
        }
        chain.push(Link {
            waiter,
            wait,
            holder,
        });

        match holder {
            Some(holder) if !dump.is_deadlocked(holder.tid) && !is_at_own_gil(holder, wait) => {
                waiter = holder
            }
            _ => break,
        }
    }
    chain
}

/// Whether the holder of a GIL seems to wait for it too. It does as the GIL changes hands, since
/// that takes a mutex and a condition variable within the GIL.
fn is_at_own_gil(holder: &Thread, wait: &Wait) -> bool {
    let own = holder.wait.as_ref();
    wait.object.kind == Kind::Gil && own.is_some_and(|own| own.object == wait.object)
}

/// The thread that can end a wait. A process counts as one only if it has no other.
fn awaited<'a>(
    wait: &Wait,
    dump: &Dump,
    by_tid: &FxHashMap<Tid, &'a Thread>,
) -> Option<&'a Thread> {
    let has_one_thread = |pid| {
        let mut processes = dump.processes.iter().map(|dumped| &dumped.process);
        processes.any(|process| process.pid() == pid && process.thread_count() == 1)
    };
    let tid = match wait.holder {
        Holder::Thread(tid) | Holder::Foreign { tid, pid: Some(_) } => tid,
        Holder::Process(pid) if has_one_thread(pid) => pid,
        _ => wait.likely_owners().next()?,
    };
    by_tid.get(&tid).copied()
}

fn held(wait: &Wait) -> &'static str {
    match wait.likely {
        Some(_) => "likely held by",
        None => "held by",
    }
}
