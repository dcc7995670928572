//! The requests that wait to be sent. When there are too many, the oldest are dropped.

use crate::lock;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

const MAX_BYTES: usize = 16 << 20;
/// Pyroscope refuses a profile that is over an hour old.
const MAX_AGE: Duration = Duration::from_secs(45 * 60);

pub struct Request {
    pub body: Vec<u8>,
    made_at: Instant,
}

#[derive(Default)]
struct State {
    /// The oldest comes first.
    waiting: VecDeque<Request>,
    /// How many have been added, and of those how many have been delivered or given up.
    added: usize,
    delivered: usize,
    lost: usize,
    is_closing: bool,
    /// A request has failed since the closing began, so the others would too.
    has_given_up: bool,
}

impl State {
    fn drop_surplus(&mut self) {
        let mut bytes: usize = self.waiting.iter().map(|it| it.body.len()).sum();
        while let Some(dropped) = self
            .waiting
            .pop_front_if(|oldest| bytes > MAX_BYTES || oldest.made_at.elapsed() > MAX_AGE)
        {
            log::debug!("a profile is dropped, since it has waited too long or the queue is full");
            bytes -= dropped.body.len();
            self.lost += 1;
        }
    }
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

impl Queue {
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        state.drop_surplus();
        self.changed.notify_all();
    }

    pub fn add(&self, body: Vec<u8>) {
        let made_at = Instant::now();
        self.change(|state| {
            state.waiting.push_back(Request { body, made_at });
            state.added += 1;
        });
    }

    /// Waits for a request, and until `not_before` unless the queue is closing. The caller has to
    /// count the request or to put it back. `None` once nothing more is to be sent.
    pub fn take(&self, not_before: Instant) -> Option<Request> {
        let delay = not_before.saturating_duration_since(Instant::now());
        let waited =
            (self.changed).wait_timeout_while(lock(&self.state), delay, |it| !it.is_closing);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.drop_surplus();

        let is_idle = |state: &mut State| state.waiting.is_empty() && !state.is_closing;
        let waited = self.changed.wait_while(state, is_idle);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        if state.has_given_up {
            return None;
        }
        state.waiting.pop_front()
    }

    pub fn put_back(&self, request: Request) {
        self.change(|state| {
            state.waiting.push_front(request);
            state.has_given_up = state.is_closing;
        });
    }

    pub fn count_as_delivered(&self) {
        self.change(|state| state.delivered += 1);
    }

    pub fn count_as_lost(&self) {
        self.change(|state| state.lost += 1);
    }

    /// Waits at most so long for the rest to be sent. Returns how many requests have been delivered,
    /// and how many have not.
    pub fn close(&self, patience: Duration) -> (usize, usize) {
        self.change(|state| state.is_closing = true);

        let is_busy = |it: &mut State| it.delivered + it.lost < it.added && !it.has_given_up;
        let waited = (self.changed).wait_timeout_while(lock(&self.state), patience, is_busy);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        (state.delivered, state.added - state.delivered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_keeps_the_newest_in_order() {
        let queue = Queue::default();
        for number in 0..40 {
            queue.add(vec![number; MAX_BYTES / 4]);
        }

        let first = queue.take(Instant::now()).unwrap();
        queue.put_back(first);
        for number in 36..40 {
            assert_eq!(queue.take(Instant::now()).unwrap().body[0], number);
            queue.count_as_delivered();
        }
        assert_eq!(queue.close(Duration::ZERO), (4, 36));
        assert!(queue.take(Instant::now()).is_none());
    }
}
