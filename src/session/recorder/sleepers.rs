//! The guards of the threads that are asleep, or have not run since we stopped them. They are looked for only while some thread of the
//! process waits for a lock that records no holder.

use crate::inspect::Inspector;
use crate::inspect::likely::Claims;
use crate::inspect::wait::{Guard, Wait};
use crate::model::StackId;
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};

/// How many threads that were asleep already are read again in one tick.
const MAX_READS: usize = 64;

/// A thread that has guards, and its stack.
pub struct Holding {
    pub pid: Tid,
    pub stack: StackId,
    pub guards: Vec<Guard>,
}

#[derive(Default)]
pub struct Sleepers {
    holding: FxHashMap<Tid, Holding>,
    /// By pid and thread, the sleeps whose guards have not been looked for.
    unread: FxHashMap<Tid, FxHashMap<Tid, (StackId, Wait)>>,
    /// No frame of these stacks releases any lock.
    guardless: FxHashSet<StackId>,
}

impl Sleepers {
    /// `guards` is `None` if they have not been looked for.
    pub fn begin_wait(
        &mut self,
        pid: Tid,
        tid: Tid,
        stack: StackId,
        wait: &Wait,
        guards: Option<Vec<Guard>>,
    ) {
        match guards {
            Some(guards) => self.add_guards(pid, tid, stack, guards),
            None if self.guardless.contains(&stack) => {}
            None => {
                _ = self
                    .unread
                    .entry(pid)
                    .or_default()
                    .insert(tid, (stack, wait.clone()))
            }
        }
    }

    pub fn add_guards(&mut self, pid: Tid, tid: Tid, stack: StackId, guards: Vec<Guard>) {
        if guards.is_empty() {
            self.holding.remove(&tid);
        } else {
            self.holding.insert(tid, Holding { pid, stack, guards });
        }
    }

    pub fn end_wait(&mut self, pid: Tid, tid: Tid) {
        self.holding.remove(&tid);
        if let Some(unread) = self.unread.get_mut(&pid) {
            unread.remove(&tid);
        }
    }

    pub fn forget_process(&mut self, pid: Tid) {
        self.unread.remove(&pid);
    }

    pub fn forget_waits(&mut self) {
        self.holding.clear();
        self.unread.clear();
    }

    /// Looks for the guards of some of a process's sleepers that have not been read.
    pub fn read_more(&mut self, pid: Tid, inspector: &mut Inspector) {
        let Some(mut unread) = self.unread.remove(&pid) else {
            return;
        };

        unread.retain(|_, (stack, _)| !self.guardless.contains(stack));
        for (tid, (stack, wait)) in unread.extract_if(|_, _| true).take(MAX_READS) {
            match inspector.find_guards_in_wait(pid, tid, &wait) {
                Some(guards) if guards.can_hold => self.add_guards(pid, tid, stack, guards.held),
                Some(_) => _ = self.guardless.insert(stack),
                None => {}
            }
        }
        self.unread.insert(pid, unread);
    }

    pub fn get(&self, tid: Tid) -> Option<&Holding> {
        self.holding.get(&tid)
    }

    pub fn claims(&self, pid: Tid) -> Claims {
        let mut claims = Claims::default();
        for (&tid, holding) in self.holding.iter().filter(|(_, it)| it.pid == pid) {
            claims.add(tid, &holding.guards);
        }
        claims
    }
}
