//! Records for what the heap tracker reports, and the thread that runs it.

use super::observation::Event;
use crate::heap::{self, HeapReport, Hooks, Site};
use crate::model::heap::{Leak, ThreadStack};
use crate::model::record::Record;
use crate::model::{StackId, ThreadId};
use crate::sys::Tid;
use crate::{Result, unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::thread::JoinHandle;
use std::time::Instant;

/// The most sites in one record, which has to fit in a chunk of the recording.
const SITES_PER_RECORD: usize = 20_000;

pub struct Tracking {
    should_stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Tracking {
    /// `install` runs on the new thread, since it may have to wait for a harmless moment.
    pub(super) fn start(
        install: impl FnOnce() -> Result<Hooks> + Send + 'static,
        start: Instant,
        events: Sender<Vec<Event>>,
    ) -> Result<Tracking> {
        let should_stop = Arc::new(AtomicBool::new(false));
        let theirs = Arc::clone(&should_stop);
        let send = move |reports: Vec<HeapReport>| {
            _ = events.send(reports.into_iter().map(Event::Heap).collect())
        };
        let thread = super::spawn("heap", move || match install() {
            Ok(hooks) => heap::track(hooks, start, &theirs, send),
            Err(error) => send(vec![HeapReport::Note(error.to_string())]),
        })?;
        Ok(Tracking {
            should_stop,
            thread,
        })
    }

    pub fn is_over(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn stop(&self) {
        self.should_stop.store(true, Ordering::SeqCst);
    }

    /// Returns once the hooks are out.
    pub fn finish(self) {
        self.stop();
        super::join(self.thread);
    }
}

/// What a report needs from the rest of the recorder.
pub trait Numbering {
    fn thread(&mut self, tid: Tid) -> ThreadId;
    fn stack(&mut self, stack: &unwind::Stack) -> StackId;
}

#[derive(Default)]
pub struct HeapRecords {
    /// The profile's id of each stack that the tracker has reported.
    stacks: Vec<StackId>,
    /// The hooks were in place before the program began.
    is_from_start: bool,
}

impl HeapRecords {
    pub fn new(is_from_start: bool) -> HeapRecords {
        HeapRecords {
            stacks: Vec::new(),
            is_from_start,
        }
    }

    pub fn of(&mut self, report: HeapReport, numbering: &mut impl Numbering) -> Vec<Record> {
        let mut place = |site: Site| ThreadStack {
            thread: numbering.thread(site.tid),
            stack: self.stacks[site.stack as usize],
        };
        match report {
            HeapReport::Started(options) => {
                self.stacks.clear();
                let from_start = std::mem::take(&mut self.is_from_start);
                vec![Record::Heap {
                    interval: options.interval,
                    from_start,
                    checked: options.check,
                }]
            }
            HeapReport::Stack(stack) => {
                self.stacks.push(numbering.stack(&stack));
                Vec::new()
            }
            HeapReport::Changes(at, changes) => {
                let changes: Vec<_> = changes
                    .into_iter()
                    .map(|(site, change)| (place(site), change))
                    .collect();
                in_parts(changes, |changes| Record::Blocks { at, changes })
            }
            HeapReport::Leaks(leaks) => {
                let leaks = leaks.into_iter().map(|found| Leak {
                    site: place(found.site),
                    head: found.head.map(&mut place),
                    bytes: found.bytes,
                    objects: found.objects,
                    doubt: found.doubt,
                });
                in_parts(leaks.collect(), Record::Leaks)
            }
            HeapReport::Misuse(misuse) => vec![Record::Misuse(misuse.map(place))],
            HeapReport::Dropped { allocations, frees } => {
                vec![Record::Dropped { allocations, frees }]
            }
            HeapReport::Note(note) => vec![Record::Note(note)],
            HeapReport::Stopped => vec![Record::HeapEnd],
        }
    }
}

/// At least one record, since an empty one says something too.
fn in_parts<T: Clone>(items: Vec<T>, record: impl Fn(Vec<T>) -> Record) -> Vec<Record> {
    match items.len() {
        ..=SITES_PER_RECORD => vec![record(items)],
        _ => items
            .chunks(SITES_PER_RECORD)
            .map(|part| record(part.to_vec()))
            .collect(),
    }
}
