//! What each process was at the moment of the latest record: its name, its cgroup and its code.
//!
//! A process that is born during the run is known from the records alone. An older one is read from
//! `/proc` when it is first sampled or first forks, so processes that sleep cost nothing.

use super::cgroups::Cgroups;
use crate::model::record::Program;
use crate::model::{Nanos, SECOND};
use crate::module::RecordedSpace;
use crate::perf::{Change, RawSample, Record};
use crate::sys::{Tid, clock};
use crate::target::maps;
use crate::target::thread::Stat;
use rustc_hash::FxHashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

/// A process runs on in the kernel for a while after the record of its exit.
const AFTER_EXIT: Nanos = SECOND / 4;
/// No record tells that code is unmapped, so a process's mappings are read anew after this long.
const SPACE_LIFE: Nanos = 300 * SECOND;
/// The same once records have left it in more pieces than a process may have mappings.
const MAX_PIECES: usize = 100_000;
const MAX_ANCESTORS: usize = 8;
/// A process that has had more names than this counts as having ended under the oldest.
const MAX_FORMER: usize = 16;
/// The name of a process that has ended, or become another program, before we could ask.
const UNKNOWN: &str = "[unknown]";

/// A process for as long as it has one name.
pub struct Identity {
    pub pid: Tid,
    pub program: Program,
}

#[derive(Default)]
struct Entry {
    /// 0 if it is not known.
    parent: Tid,
    name: Option<String>,
    /// That of its identity.
    cgroup_id: Option<u64>,
    is_kernels: bool,
    /// With the time from which it has been kept.
    space: Option<(RecordedSpace, Nanos)>,
    /// `None` until it is sampled.
    identity: Option<Arc<Identity>>,
    /// Those that it had under other names or in other cgroups. They end when this one does.
    former: Vec<Arc<Identity>>,
    /// When its main thread exited.
    exited_at: Option<Nanos>,
    last_heard: Nanos,
}

impl Entry {
    /// Its next sample will give it another identity.
    fn retire_identity(&mut self, ended: &mut Vec<Arc<Identity>>) {
        let Some(identity) = self.identity.take() else {
            return;
        };
        self.former.retain(|it| it.program != identity.program);
        self.former.push(identity);
        if self.former.len() > MAX_FORMER {
            ended.push(self.former.remove(0));
        }
    }

    fn end(&mut self, ended: &mut Vec<Arc<Identity>>) {
        ended.extend(self.former.drain(..).chain(self.identity.take()));
    }
}

pub struct Processes {
    cgroups: Cgroups,
    entries: FxHashMap<Tid, Entry>,
    /// The sampled identities that have ended, until they are taken.
    pub ended: Vec<Arc<Identity>>,
}

impl Processes {
    pub fn new(cgroups: Cgroups) -> Processes {
        Processes {
            cgroups,
            entries: FxHashMap::default(),
            ended: Vec::new(),
        }
    }

    /// Whether [`Processes::read`] has to come before this record. It gives the process to read.
    pub fn unknown_in(&self, record: &Record) -> Option<Tid> {
        let pid = match record.change {
            Change::Sample(_) => record.pid,
            Change::Born { parent_pid, .. } if record.tid == record.pid && parent_pid > 0 => {
                parent_pid
            }
            _ => return None,
        };
        let is_known = |entry: &Entry| entry.space.is_some() && entry.name.is_some();
        (!self.entries.get(&pid).is_some_and(is_known)).then_some(pid)
    }

    /// Reads a process as it is now. [`Processes::take_back`] has to follow.
    pub fn read(&mut self, pid: Tid) {
        let entry = self.entries.entry(pid).or_default();
        let stat = fs::read(format!("/proc/{pid}/stat")).ok();
        if let Some(stat) = stat.as_deref().and_then(Stat::parse) {
            entry.is_kernels = stat.is_kernel_thread();
            entry.name.get_or_insert(stat.name);
        }
        entry.name.get_or_insert_with(|| UNKNOWN.into());

        let now = clock::now();
        let mut space = RecordedSpace::default();
        for mapping in read_mappings(pid).into_iter().filter(|it| it.executable) {
            space.add(mapping, now);
        }
        entry.space = Some((space, now));
        entry.last_heard = now;
    }

    /// Removes from what has just been read all that these records, which are yet to come, have changed.
    pub fn take_back<'a>(&mut self, pid: Tid, later: impl Iterator<Item = &'a Record>) {
        let Some(entry) = self.entries.get_mut(&pid) else {
            return;
        };
        for record in later.filter(|record| record.pid == pid) {
            match (&record.change, &mut entry.space) {
                (Change::Loaded(mapping), Some((space, _))) => space.remove(mapping.range.clone()),
                (Change::Named { by_exec: true, .. }, Some((space, _))) => {
                    *space = RecordedSpace::default();
                    entry.name = Some(UNKNOWN.into());
                }
                _ => {}
            }
        }
    }

    /// Takes in a record that is no sample.
    pub fn apply(&mut self, record: Record) {
        let Record { at, pid, tid, .. } = record;

        match record.change {
            Change::Born { parent_pid, .. } if tid == pid => self.add_child(pid, parent_pid, at),
            Change::Named { name, by_exec } if tid == pid => {
                let entry = self.entries.entry(pid).or_default();
                if by_exec {
                    entry.space = Some((RecordedSpace::default(), at));
                    entry.exited_at = None;
                    entry.end(&mut self.ended);
                } else if entry.name.as_ref() != Some(&name) {
                    entry.retire_identity(&mut self.ended);
                }

                entry.name = Some(name);
                entry.last_heard = at;
            }
            Change::Loaded(mapping) => {
                if let Some((space, _)) =
                    self.entries.get_mut(&pid).and_then(|it| it.space.as_mut())
                {
                    space.add(*mapping, at);
                }
            }
            Change::Exited if tid == pid => {
                if let Some(entry) = self.entries.get_mut(&pid) {
                    entry.exited_at = Some(at);
                }
            }
            _ => {}
        }
    }

    fn add_child(&mut self, pid: Tid, parent_pid: Tid, at: Nanos) {
        let mut child = Entry {
            parent: parent_pid,
            last_heard: at,
            ..Entry::default()
        };
        if let Some(parent) = self.entries.get_mut(&parent_pid) {
            parent.last_heard = at;
            child.name = parent.name.clone().filter(|_| !parent.is_kernels);
            child.space = parent.space.clone();
        }
        if let Some(mut earlier) = self.entries.insert(pid, child) {
            earlier.end(&mut self.ended);
        }
    }

    /// Who a process is that has been sampled, and its code.
    pub fn sampled(
        &mut self,
        pid: Tid,
        sample: &RawSample,
    ) -> Option<(Arc<Identity>, RecordedSpace)> {
        let entry = self.entries.get_mut(&pid)?;
        entry.last_heard = sample.at;
        let space = entry.space.clone()?.0;

        let has_moved = entry.cgroup_id != sample.cgroup && entry.exited_at.is_none();
        if entry.identity.is_none() || has_moved {
            self.identify(pid, sample.cgroup);
        }
        Some((self.entries.get(&pid)?.identity.clone()?, space))
    }

    fn identify(&mut self, pid: Tid, cgroup_id: Option<u64>) {
        let cgroup = self.cgroups.path(cgroup_id, pid, self.ancestors(pid));
        let Some(entry) = self.entries.get_mut(&pid) else {
            return;
        };
        entry.cgroup_id = cgroup_id;
        entry.retire_identity(&mut self.ended);

        // The kernel's threads are named as in `kworker/3:1-events`.
        let name = entry.name.as_deref().unwrap_or_default();
        let name = match name.split_once('/') {
            Some((kind, _)) if entry.is_kernels => kind,
            _ => name,
        };
        let identity = Arc::new(Identity {
            pid,
            program: Program {
                name: name.into(),
                cgroup,
            },
        });
        entry.identity = Some(identity);
    }

    /// The nearest comes first.
    pub fn ancestors(&self, pid: Tid) -> Vec<Tid> {
        let parent_of = |pid: &Tid| Some(self.entries.get(pid)?.parent).filter(|&it| it > 0);
        let ancestors = std::iter::successors(parent_of(&pid), parent_of);
        ancestors.take(MAX_ANCESTORS).collect()
    }

    /// After a loss of records, every process is read anew.
    pub fn distrust(&mut self) {
        for entry in self.entries.values_mut() {
            entry.space = None;
            entry.name = None;
        }
    }

    /// Forgets the processes that have ended, and the mappings that are old. One whose main thread has
    /// exited lives on for as long as it has others.
    pub fn sweep(&mut self, now: Nanos) {
        self.entries.retain(|pid, entry| {
            let is_stale = |(space, since): &mut (RecordedSpace, Nanos)| {
                now > *since + SPACE_LIFE || space.piece_count() > MAX_PIECES
            };
            entry.space.take_if(is_stale);

            // Without a record of its exit, that may have been lost, or it has left the cgroup.
            let is_suspect = match entry.exited_at {
                Some(exited_at) => now > entry.last_heard.max(exited_at) + AFTER_EXIT,
                None => now > entry.last_heard + SPACE_LIFE,
            };
            if !is_suspect {
                return true;
            }

            entry.last_heard = clock::now();
            let threads = fs::metadata(format!("/proc/{pid}/task"))
                .map_or(0, |it| it.nlink().saturating_sub(2));
            let is_alive = threads > entry.exited_at.is_some().into();
            if !is_alive {
                entry.end(&mut self.ended);
            }
            is_alive
        });
    }
}

/// A main thread that has exited has no mappings, so another is asked.
fn read_mappings(pid: Tid) -> Vec<maps::Mapping> {
    match fs::read(format!("/proc/{pid}/maps")) {
        Ok(text) if !text.is_empty() => maps::parse(&text),
        Ok(_) => {
            let process = crate::target::Process::open(pid).ok();
            process
                .and_then(|it| it.mappings().ok())
                .unwrap_or_default()
        }
        Err(error) => {
            log::trace!("cannot read the mappings of process {pid}: {error}");
            Vec::new()
        }
    }
}
