//! The thread that answers queries, and looks at a live profile anew now and then.

use super::detail::Detail;
use super::summary::Summary;
use super::{Data, Query};
use rstack_tools::export::Choices;
use rstack_tools::lock;
use rstack_tools::module::Catalog;
use rstack_tools::profile::Profile;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const REFRESH: Duration = Duration::from_millis(500);
const FIRST_REFRESH: Duration = Duration::from_millis(100);
/// A huge profile is summed up less often, so that this takes one part in so many of a CPU.
const SHARE: u32 = 10;

#[derive(Clone)]
pub struct Source {
    pub profile: Arc<Mutex<Profile>>,
    pub base: Option<Arc<Profile>>,
    pub choices: Choices,
    pub catalog: Arc<Catalog>,
}

pub struct Worker {
    queries: Sender<Query>,
    answers: Receiver<Data>,
    asked: Query,
}

impl Worker {
    /// Returns once there is something to show.
    pub fn start(source: Source, query: Query) -> std::io::Result<(Worker, Data)> {
        let ((queries, asked), (answer, answers), first) =
            (mpsc::channel(), mpsc::channel(), query.clone());
        std::thread::Builder::new()
            .name("summary".into())
            .spawn(move || work(&source, first, &asked, &answer))?;
        let data = answers.recv().map_err(std::io::Error::other)?;
        Ok((
            Worker {
                queries,
                answers,
                asked: query,
            },
            data,
        ))
    }

    pub fn ask(&mut self, query: Query) {
        if query != self.asked {
            let _ = self.queries.send(query.clone());
            self.asked = query;
        }
    }

    /// The latest answer, if there is a new one within `timeout`. It fails if the thread has
    /// panicked.
    pub fn answer(&self, timeout: Duration) -> std::io::Result<Option<Data>> {
        match self.answers.recv_timeout(timeout) {
            Ok(first) => Ok(self.answers.try_iter().last().or(Some(first))),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(error) => Err(std::io::Error::other(error)),
        }
    }
}

fn work(source: &Source, mut query: Query, queries: &Receiver<Query>, answers: &Sender<Data>) {
    let look = || Arc::new(lock(&source.profile).snapshot());
    let (mut profile, mut last, mut refresh_at) = (look(), None::<Data>, None);
    // Freeing a large summary takes long enough to be felt, so the last reference is dropped here.
    let mut retired: Vec<Arc<Summary>> = Vec::new();
    loop {
        let began = Instant::now();
        if !query.is_paused && refresh_at.is_some_and(|due| began >= due) {
            (profile, last, refresh_at) = (look(), None, None);
        }
        let summary = match last.take().filter(|last| last.query.scope == query.scope) {
            Some(last) => last.summary,
            None => {
                retired.push(Arc::new(Summary::new(
                    &profile,
                    source.base.as_deref(),
                    &source.choices,
                    &query.scope,
                )));
                Arc::clone(&retired[retired.len() - 1])
            }
        };
        let detail = query
            .subject
            .map(|subject| Detail::new(&summary, subject, &source.catalog))
            .unwrap_or_default();
        let data = last.insert(Data {
            query: query.clone(),
            summary,
            detail: Arc::new(detail),
        });
        if answers.send(data.clone()).is_err() {
            return;
        }
        retired.retain(|summary| Arc::strong_count(summary) > 1);
        let pause = if profile.cells.is_empty() {
            FIRST_REFRESH
        } else {
            REFRESH.max(SHARE * began.elapsed())
        };
        refresh_at = refresh_at.or((!profile.quality.is_complete).then(|| began + pause));
        let next = match refresh_at.filter(|_| !query.is_paused) {
            Some(due) => queries.recv_timeout(due.saturating_duration_since(Instant::now())),
            None => queries.recv().map_err(RecvTimeoutError::from),
        };
        match next {
            Ok(next) => query = queries.try_iter().last().unwrap_or(next),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
