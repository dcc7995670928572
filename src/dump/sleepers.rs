//! A head start on a process with many threads: those that can be read without a stop, on several
//! CPUs at once.

use crate::capture::{Capture, Capturer, Outcome, Settings};
use crate::module::Catalog;
use crate::stop::Watchdog;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::End;
use crate::{Result, stop};
use log::debug;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

/// A reader has the process's mappings to read first, which pays only for so many threads.
const THREADS_FOR_A_READER: usize = 128;
/// The machine has other work to do.
const MAX_READERS: usize = 4;
/// How many threads a reader takes from the queue at a time.
const BATCH: usize = 16;

enum Message {
    Captured(Vec<Capture>),
    /// The channel cannot tell this by closing: a reader that hangs in the kernel is given up, and
    /// never drops its end.
    Done(Result<()>),
}

/// Hands `take` each stack that a stop could not improve on, while the readers go on. The other
/// threads are left out.
pub fn read(
    process: &Arc<Process>,
    tids: &[Tid],
    settings: Settings,
    catalog: &Arc<Catalog>,
    mut take: impl FnMut(Capture),
) -> Result<()> {
    let wanted = (tids.len() / THREADS_FOR_A_READER).min(MAX_READERS);
    if wanted == 0 || settings.all_registers || !process.can_run() {
        return Ok(());
    }

    let (sender, messages) = mpsc::channel();
    let reader = Reader {
        process: Arc::clone(process),
        catalog: Arc::clone(catalog),
        settings: Settings {
            no_stop: true,
            // The stack of one that sleeps on can still be read if it is needed.
            keep_snapshots: false,
            ..settings
        },
        queue: Arc::new(Queue {
            tids: tids.to_vec(),
            next_batch: AtomicUsize::new(0),
        }),
        sender,
    };

    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let mut running = 0;
    for _ in 0..wanted.min(cpus) {
        match reader.clone().spawn() {
            Ok(()) => running += 1,
            Err(error) => debug!("cannot start a reader of sleeping threads: {error}"),
        }
    }
    drop(reader);

    while running > 0
        && let Ok(message) = messages.recv()
    {
        match message {
            Message::Captured(captures) => captures.into_iter().for_each(&mut take),
            Message::Done(result) => {
                result?;
                running -= 1;
            }
        }
    }
    Ok(())
}

/// The threads that the readers share out among themselves.
struct Queue {
    tids: Vec<Tid>,
    next_batch: AtomicUsize,
}

impl Queue {
    fn take_batch(&self) -> Option<&[Tid]> {
        let index = self.next_batch.fetch_add(1, Ordering::Relaxed);
        self.tids.chunks(BATCH).nth(index)
    }
}

#[derive(Clone)]
struct Reader {
    process: Arc<Process>,
    catalog: Arc<Catalog>,
    settings: Settings,
    queue: Arc<Queue>,
    sender: mpsc::Sender<Message>,
}

impl Reader {
    /// A reader stops nothing. It runs as a tracer for the sake of the watchdog, since a read of
    /// `/proc` can hang.
    fn spawn(self) -> std::io::Result<()> {
        let pid = self.process.pid();
        let sender = self.sender.clone();
        std::thread::Builder::new().spawn(move || {
            let result = stop::trace(pid, move |watchdog| self.run(watchdog));
            send(&sender, Message::Done(result));
        })?;
        Ok(())
    }

    fn run(self, watchdog: Arc<Watchdog>) {
        let mut capturer = Capturer::new(self.settings, self.catalog, watchdog);
        while let Some(batch) = self.queue.take_batch() {
            let captures = batch
                .iter()
                .filter_map(|&tid| capture_if_complete(&mut capturer, &self.process, tid));
            send(&self.sender, Message::Captured(captures.collect()));
        }
    }
}

fn send(sender: &mpsc::Sender<Message>, message: Message) {
    if sender.send(message).is_err() {
        debug!("a reader's result is dropped, because another reader has failed");
    }
}

/// The thread's capture, if its stack reaches the root without a guess.
fn capture_if_complete(
    capturer: &mut Capturer,
    process: &Arc<Process>,
    tid: Tid,
) -> Option<Capture> {
    capturer.follow(process, tid, true);
    let outcome = capturer.look(tid, &[]);
    capturer.forget(tid);
    let Outcome::Captured(capture) = outcome else {
        return None;
    };

    let stack = &capture.stack;
    let is_complete = stack.end == End::Root && stack.frames.iter().all(|frame| !frame.guessed);
    is_complete.then_some(*capture)
}
