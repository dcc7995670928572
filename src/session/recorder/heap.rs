//! Records for what the heap trackers report.

use super::emitter::Emitter;
use super::lock_check;
use super::threads::Threads;
use crate::heap::{HeapReport, Site};
use crate::model::StackId;
use crate::model::heap::{Leak, ThreadStack};
use crate::model::record::Record;
use crate::sys::Tid;
use rustc_hash::FxHashMap;

/// The most sites in one record, which has to fit in a chunk of the recording.
const SITES_PER_RECORD: usize = 20_000;
const CHILDREN: &str = "a child's heap is tracked from 0.2 s after its start, without the blocks that it has inherited";

pub struct HeapRecords {
    /// For each process that is being tracked, the profile's id of each stack that has been reported.
    stacks: FxHashMap<Tid, Vec<StackId>>,
    /// The hooks were in place before the program began. That can only be so for the first tracker.
    is_from_start: bool,
    /// The trackers follow the heap, and not only locks.
    has_heap: bool,
}

impl HeapRecords {
    pub fn new(is_from_start: bool) -> HeapRecords {
        HeapRecords {
            stacks: FxHashMap::default(),
            is_from_start,
            has_heap: false,
        }
    }

    pub fn add(
        &mut self,
        pid: Tid,
        report: HeapReport,
        threads: &mut Threads,
        emitter: &mut Emitter,
    ) {
        let mut to_ids = |site: Site| ThreadStack {
            thread: threads.row_for(pid, site.tid, emitter),
            stack: self.stacks[&pid][site.stack as usize],
        };

        match report {
            HeapReport::Started(options, strays) => {
                self.stacks.insert(pid, Vec::new());
                self.has_heap = options.heap;
                if options.locks {
                    emitter.push(Record::LockCheck);
                }
                if !options.heap {
                    return;
                }
                if pid != emitter.root.pid() {
                    emitter.note(CHILDREN.into());
                }
                // The record would start the figures of the others anew too.
                if self.stacks.len() > 1 {
                    return;
                }
                emitter.push(Record::Heap {
                    interval: options.interval,
                    from_start: std::mem::take(&mut self.is_from_start),
                    checked: options.check,
                    strays,
                });
            }
            HeapReport::Stack(stack) => {
                let id = emitter.stack_id(pid, &stack.unpack());
                self.stacks.entry(pid).or_default().push(id);
            }
            HeapReport::Changes(at, changes) => {
                let changes = changes.into_iter();
                let changes = changes
                    .map(|(site, change)| (to_ids(site), change))
                    .collect();
                push_in_parts(changes, |changes| Record::Blocks { at, changes }, emitter);
            }
            HeapReport::Leaks(leaks) => {
                let leaks = leaks.into_iter().map(|found| Leak {
                    site: to_ids(found.site),
                    head: found.head.map(&mut to_ids),
                    bytes: found.bytes,
                    objects: found.objects,
                    doubt: found.doubt,
                });
                push_in_parts(leaks.collect(), Record::Leaks, emitter);
            }
            HeapReport::Misuse(misuse) => {
                let misuse = misuse.map(to_ids);
                emitter.push(Record::Misuse(misuse));
            }
            HeapReport::Locks(report) => {
                let stacks = &self.stacks[&pid];
                lock_check::add(pid, report, stacks, threads, emitter);
            }
            HeapReport::Dropped { allocations, frees } => {
                emitter.push(Record::Dropped { allocations, frees });
            }
            HeapReport::Note(note) => emitter.note(note),
            HeapReport::Stopped => {
                self.stacks.remove(&pid);
                if self.stacks.is_empty() && self.has_heap {
                    emitter.push(Record::HeapEnd);
                }
            }
        }
    }
}

/// Makes at least one record, since an empty one says something too: that a scan found no leak.
fn push_in_parts<T: Clone>(
    items: Vec<T>,
    to_record: impl Fn(Vec<T>) -> Record,
    emitter: &mut Emitter,
) {
    if items.len() <= SITES_PER_RECORD {
        emitter.push(to_record(items));
        return;
    }
    for part in items.chunks(SITES_PER_RECORD) {
        emitter.push(to_record(part.to_vec()));
    }
}
