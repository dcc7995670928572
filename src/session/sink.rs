//! Where the records of a run go. Every sink gets every record, in the order in which they were
//! made.

use super::Finished;
use crate::model::Nanos;
use crate::model::record::Record;
use crate::profile::Profile;
use crate::recording::Writer;
use std::sync::{Arc, Mutex};

/// A receiver of records. It runs on the recorder's thread, so a slow one delays the others.
pub trait Sink: Send {
    /// A run begins at this moment, with ids of its own. Only an endless sink gets more than one.
    fn begin(&mut self, _at: Nanos) {}

    /// Adds records that a later sink needs too.
    fn add(&mut self, records: &[Record]);

    /// Adds records that no other sink needs, and empties the list. A sink that keeps records
    /// overrides this, to take them without a copy.
    fn add_owned(&mut self, records: &mut Vec<Record>) {
        self.add(records);
        records.clear();
    }

    /// Passes on what has been added, so that it is not lost if rtop is killed.
    fn flush(&mut self) {}

    /// Ends the sink after the last record. It leaves in `finished` what the session's owner needs.
    fn finish(self: Box<Self>, finished: &mut Finished);
}

/// What becomes of the records of a run.
pub enum Destination {
    /// The profile gets them all, and so does the recording if there is one.
    Whole(Option<Writer>),
    /// This sink gets them, and keeps what it needs. The profile stays empty.
    Endless(Box<dyn Sink>),
}

impl Destination {
    pub fn is_endless(&self) -> bool {
        matches!(self, Destination::Endless(_))
    }
}

/// Whether the sinks are flushed after a batch of records.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flush {
    Now,
    Later,
}

/// The sinks of a run. Each is done with a batch before the next one gets it.
pub struct Sinks(Vec<Box<dyn Sink>>);

impl Sinks {
    /// The profile is the last, because it keeps the records and only the last sink can own them.
    pub fn new(destination: Destination, profile: &Arc<Mutex<Profile>>) -> Sinks {
        let profile = Box::new(LiveProfile(Arc::clone(profile)));
        Sinks(match destination {
            Destination::Whole(Some(recording)) => vec![Box::new(recording), profile],
            Destination::Whole(None) => vec![profile],
            Destination::Endless(sink) => vec![sink],
        })
    }

    pub fn begin(&mut self, at: Nanos) {
        self.0.iter_mut().for_each(|sink| sink.begin(at));
    }

    /// Gives the records to each sink, and leaves the list empty.
    pub fn deliver(&mut self, records: &mut Vec<Record>, flush: Flush) {
        let count = self.0.len();
        for (index, sink) in self.0.iter_mut().enumerate() {
            if index + 1 < count {
                sink.add(records);
            } else {
                sink.add_owned(records);
            }
            if flush == Flush::Now {
                sink.flush();
            }
        }
    }

    pub fn finish(self) -> Finished {
        let mut finished = Finished::default();
        for sink in self.0 {
            sink.finish(&mut finished);
        }
        finished
    }
}

impl Sink for Writer {
    fn add(&mut self, records: &[Record]) {
        for record in records {
            Writer::add(self, record);
        }
    }

    fn flush(&mut self) {
        Writer::flush(self);
    }

    fn finish(self: Box<Self>, finished: &mut Finished) {
        finished.recording = Some(*self);
    }
}

/// The profile that other threads read while the run goes on.
struct LiveProfile(Arc<Mutex<Profile>>);

impl Sink for LiveProfile {
    fn add(&mut self, records: &[Record]) {
        self.add_owned(&mut records.to_vec());
    }

    fn add_owned(&mut self, records: &mut Vec<Record>) {
        let mut profile = crate::lock(&self.0);
        for record in records.drain(..) {
            let applied = profile.apply(record);
            applied.expect("we refer only to what we have introduced");
        }
    }

    fn finish(self: Box<Self>, _: &mut Finished) {
        crate::lock(&self.0).settle();
    }
}
