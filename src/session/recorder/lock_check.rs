//! Records for what the check of locks reports.

use super::emitter::Emitter;
use super::threads::Threads;
use crate::heap::{LockEdge, LockName, LockReport};
use crate::model::heap::ThreadStack;
use crate::model::lock::Edge;
use crate::model::record::Record;
use crate::model::wait::{Kind, Object};
use crate::model::{ObjectId, StackId};
use crate::sys::Tid;

/// `stacks` has the profile's id of each stack that the process's tracker has reported.
pub fn add(
    pid: Tid,
    report: LockReport,
    stacks: &[StackId],
    threads: &mut Threads,
    emitter: &mut Emitter,
) {
    let record = match report {
        LockReport::Gap(why) => Record::LockGap(why),
        LockReport::Counts(counts) => {
            let with_id = |(lock, counts)| (object_id(pid, lock, emitter), counts);
            Record::LockCounts(counts.into_iter().map(with_id).collect())
        }
        LockReport::Order(edges) => {
            let with_ids = |edge: LockEdge| Edge {
                held: object_id(pid, edge.held, emitter),
                taken: object_id(pid, edge.taken, emitter),
                tid: edge.tid,
                site: ThreadStack {
                    thread: threads.row_for(pid, edge.site.tid, emitter),
                    stack: stacks[edge.site.stack as usize],
                },
            };
            Record::LockOrder(edges.into_iter().map(with_ids).collect())
        }
    };
    emitter.push(record);
}

/// The object is the same as that of a thread which waits for the lock.
fn object_id(pid: Tid, lock: LockName, emitter: &mut Emitter) -> ObjectId {
    let symbols = emitter.inspector.symbolizer();
    let name = lock
        .placed
        .and_then(|it| symbols.variable(&it.module, it.svma(lock.address)));
    let object = Object {
        address: Some(lock.address),
        name,
        ..Object::of_kind(if lock.is_rwlock {
            Kind::Rwlock
        } else {
            Kind::Mutex
        })
    };
    emitter.object_id(pid, &object)
}
