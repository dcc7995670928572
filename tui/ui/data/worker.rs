//! The thread that answers queries, and takes a new snapshot of a live profile now and then.

use super::detail::Detail;
use super::summary::{Scope, Summary};
use super::{Figures, Query};
use rstack_tools::export::Choices;
use rstack_tools::lock;
use rstack_tools::module::Catalog;
use rstack_tools::profile::Profile;
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How often a new snapshot is taken.
const REFRESH: Duration = Duration::from_millis(500);
/// The same while the profile is still empty.
const FIRST_REFRESH: Duration = Duration::from_millis(100);
/// A huge profile is summed up less often, so that this takes one part in so many of a CPU.
const CPU_SHARE_DIVISOR: u32 = 10;

/// What the UI shows.
#[derive(Clone)]
pub struct Source {
    /// In a live run, the session keeps adding to this.
    pub profile: Arc<Mutex<Profile>>,
    /// The profile of `--diff`.
    pub base: Option<Arc<Profile>>,
    pub choices: Choices,
    pub catalog: Arc<Catalog>,
}

/// The UI's handle on the thread, which ends once this is dropped.
pub struct Worker {
    queries: Sender<Query>,
    answers: Receiver<Figures>,
    last_asked: Query,
}

impl Worker {
    /// Starts the thread, and waits for its answer to the first query.
    pub fn start(source: Source, query: Query) -> io::Result<(Worker, Figures)> {
        let (queries, query_receiver) = mpsc::channel();
        let (answer_sender, answers) = mpsc::channel();
        let first_query = query.clone();
        std::thread::Builder::new()
            .name("summary".into())
            .spawn(move || serve(&source, first_query, &query_receiver, &answer_sender))?;

        let data = answers.recv().map_err(io::Error::other)?;
        let worker = Worker {
            queries,
            answers,
            last_asked: query,
        };
        Ok((worker, data))
    }

    /// Sends the query, unless it is the same as the last.
    pub fn ask(&mut self, query: Query) {
        if query != self.last_asked {
            // This fails only if the thread has panicked, which `answer` reports.
            let _ = self.queries.send(query.clone());
            self.last_asked = query;
        }
    }

    /// The latest answer, if there is a new one within `timeout`. It fails if the thread has
    /// panicked.
    pub fn answer(&self, timeout: Duration) -> io::Result<Option<Figures>> {
        match self.answers.recv_timeout(timeout) {
            Ok(first) => Ok(Some(self.answers.try_iter().last().unwrap_or(first))),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(error) => Err(io::Error::other(error)),
        }
    }
}

/// Answers each new query, and the same one again for each new snapshot, until the UI has gone.
fn serve(source: &Source, mut query: Query, queries: &Receiver<Query>, answers: &Sender<Figures>) {
    let mut summarizer = Summarizer::new(source);
    let mut refresh_at: Option<Instant> = None;

    loop {
        let began = Instant::now();
        if !query.is_paused && refresh_at.is_some_and(|due| began >= due) {
            summarizer.refresh();
            refresh_at = None;
        }

        if answers.send(summarizer.answer(&query)).is_err() {
            return;
        }
        summarizer.free_unused();

        let profile = &summarizer.snapshot;
        if refresh_at.is_none() && !profile.quality.is_complete {
            refresh_at = Some(began + refresh_interval(profile, began.elapsed()));
        }

        let next = match refresh_at {
            Some(due) if !query.is_paused => {
                queries.recv_timeout(due.saturating_duration_since(Instant::now()))
            }
            _ => queries.recv().map_err(RecvTimeoutError::from),
        };
        match next {
            Ok(next) => query = queries.try_iter().last().unwrap_or(next),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// `cost` is how long it took to answer a query about the profile.
fn refresh_interval(profile: &Profile, cost: Duration) -> Duration {
    if profile.cells.is_empty() {
        FIRST_REFRESH
    } else {
        REFRESH.max(CPU_SHARE_DIVISOR * cost)
    }
}

/// A snapshot of the profile, and what has been worked out from it.
struct Summarizer<'a> {
    source: &'a Source,
    snapshot: Arc<Profile>,
    /// The last answer from this snapshot. Its summary serves again for the same scope.
    last: Option<Figures>,
    /// Every summary that the UI may still hold. Freeing a large one takes long enough to be felt,
    /// so its last reference is dropped on this thread.
    handed_out: Vec<Arc<Summary>>,
}

impl Summarizer<'_> {
    fn new(source: &Source) -> Summarizer<'_> {
        Summarizer {
            source,
            snapshot: take_snapshot(source),
            last: None,
            handed_out: Vec::new(),
        }
    }

    fn refresh(&mut self) {
        self.snapshot = take_snapshot(self.source);
        self.last = None;
    }

    fn answer(&mut self, query: &Query) -> Figures {
        let summary = self.summary(&query.scope);
        let detail = match query.subject {
            Some(subject) => Detail::new(&summary, subject, &self.source.catalog),
            None => Detail::default(),
        };

        let data = Figures {
            query: query.clone(),
            summary,
            detail: Arc::new(detail),
        };
        self.last = Some(data.clone());
        data
    }

    fn summary(&mut self, scope: &Scope) -> Arc<Summary> {
        if let Some(last) = self.last.take()
            && last.query.scope == *scope
        {
            return last.summary;
        }

        let base = self.source.base.as_deref();
        let summary = Summary::new(&self.snapshot, base, &self.source.choices, scope);
        let summary = Arc::new(summary);
        self.handed_out.push(Arc::clone(&summary));
        summary
    }

    fn free_unused(&mut self) {
        self.handed_out
            .retain(|summary| Arc::strong_count(summary) > 1);
    }
}

/// The live profile stays locked only for the time of this call.
fn take_snapshot(source: &Source) -> Arc<Profile> {
    Arc::new(lock(&source.profile).snapshot())
}
