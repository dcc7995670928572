//! Sending a profile of each interval to a Pyroscope server. docs/fleets.md has the protocol.
//!
//! The caller only encodes. A thread of its own sends, so no server can hold sampling up.

mod credentials;
mod labels;
mod payload;
mod queue;
mod server;

pub use credentials::{CREDENTIALS_VARIABLE, Credentials};
pub use labels::{Label, check_labels};
pub use payload::{Interval, requests};
pub use server::Server;

use crate::analysis::select::Filter;
use crate::{Result, text};
use queue::Queue;
use server::Failure;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The wait after a failure doubles from the first of these up to the second.
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const MAX_BACK_OFF: Duration = Duration::from_secs(60);
/// A server's `Retry-After` counts up to this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// How long we wait at our end for the last requests to be answered.
const LAST_WAIT: Duration = Duration::from_secs(3);

pub struct Settings {
    pub server: Server,
    pub interval: Duration,
    pub labels: Vec<Label>,
    /// What is sent of each profile.
    pub filter: Filter,
}

pub struct Pusher {
    labels: Vec<Label>,
    filter: Filter,
    queue: Arc<Queue>,
    tell: fn(&str),
}

impl Pusher {
    /// `tell` gives the user a line.
    pub fn start(settings: Settings, tell: fn(&str)) -> Result<Pusher> {
        let queue = Arc::new(Queue::default());
        let sender = Sender {
            server: settings.server,
            queue: Arc::clone(&queue),
            back_off: FIRST_BACK_OFF,
            trouble: None,
            tell,
        };
        crate::spawn("push", move || sender.run())?;

        Ok(Pusher {
            labels: settings.labels,
            filter: settings.filter,
            queue,
            tell,
        })
    }

    pub fn add(&self, interval: &Interval) {
        for request in requests(interval, &self.filter, &self.labels) {
            self.queue.add(request);
        }
    }

    /// Gives what is queued one more try, and says how much has never arrived.
    pub fn finish(self) {
        let (delivered, lost) = self.queue.close(LAST_WAIT);
        if lost > 0 {
            let all = text::count(delivered + lost, "request");
            (self.tell)(&format!(
                "{lost} of {all} to push profiles did not get through"
            ));
        }
    }
}

struct Sender {
    server: Server,
    queue: Arc<Queue>,
    back_off: Duration,
    /// What the user was last told is wrong.
    trouble: Option<String>,
    tell: fn(&str),
}

impl Sender {
    fn run(mut self) {
        let mut not_before = Instant::now();
        while let Some(request) = self.queue.take(not_before) {
            let failure = match self.server.push(&request.body) {
                Ok(()) => {
                    self.note_success();
                    self.queue.count_as_delivered();
                    continue;
                }
                Err(failure) => failure,
            };

            self.tell_if_new(&failure);
            if failure.is_passing {
                not_before = Instant::now() + self.next_wait(failure.retry_after);
                self.queue.put_back(request);
            } else {
                self.queue.count_as_lost();
            }
        }
    }

    fn note_success(&mut self) {
        self.back_off = FIRST_BACK_OFF;
        if self.trouble.take().is_some() {
            (self.tell)("profiles are being pushed again");
        }
    }

    fn tell_if_new(&mut self, failure: &Failure) {
        let Failure { cause, detail, .. } = failure;
        log::debug!("a push has failed: {cause}{detail}");
        if self.trouble.as_ref() == Some(cause) {
            return;
        }

        let outcome = match failure.is_passing {
            true => "it will be tried again",
            false => "that profile is dropped",
        };
        let server = self.server.name();
        (self.tell)(&format!(
            "cannot push to {server}: {cause}{detail}; {outcome}"
        ));
        self.trouble = Some(cause.clone());
    }

    /// The wait is partly random, so that a fleet does not come back all at once.
    fn next_wait(&mut self, retry_after: Option<Duration>) -> Duration {
        let own = self.back_off.mul_f64(1.0 + fastrand::f64() / 2.0);
        self.back_off = MAX_BACK_OFF.min(2 * self.back_off);
        own.max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER))
    }
}
