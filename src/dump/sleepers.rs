//! A head start on a process with many threads: those that can be read without a stop, on several
//! CPUs at once.

use crate::Result;
use crate::capture::{Capture, Capturer, Outcome, Settings};
use crate::module::Catalog;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::End;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

/// A reader has the process's mappings to read first, which pays only for so many threads.
const THREADS_FOR_A_READER: usize = 128;
/// The machine has other work to do.
const MAX_READERS: usize = 4;
const BATCH: usize = 16;

enum Message {
    Captured(Vec<Capture>),
    /// A reader that was given up never drops its end of the channel.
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
    let due = Arc::new((tids.to_vec(), AtomicUsize::new(0)));
    let start = |_: &usize| {
        let (pid, process, catalog) = (process.pid(), Arc::clone(process), Arc::clone(catalog));
        let (due, captured, done) = (Arc::clone(&due), sender.clone(), sender.clone());
        let work = move |watchdog| {
            let mut capturer = Capturer::new(
                Settings {
                    no_stop: true,
                    ..settings
                },
                catalog,
                watchdog,
            );
            while let Some(batch) = due
                .0
                .chunks(BATCH)
                .nth(due.1.fetch_add(1, Ordering::Relaxed))
            {
                let captures = batch
                    .iter()
                    .filter_map(|&tid| whole(&mut capturer, &process, tid));
                let _ = captured.send(Message::Captured(captures.collect()));
            }
        };
        std::thread::Builder::new()
            .spawn(move || done.send(Message::Done(crate::stop::trace(pid, work))))
            .is_ok()
    };
    let mut readers = (0..wanted.min(std::thread::available_parallelism().map_or(1, usize::from)))
        .filter(start)
        .count();
    drop(sender);
    while readers > 0 {
        match messages.recv() {
            Ok(Message::Captured(captures)) => captures.into_iter().for_each(&mut take),
            Ok(Message::Done(result)) => readers = result.map(|()| readers - 1)?,
            Err(_) => break,
        }
    }
    Ok(())
}

fn whole(capturer: &mut Capturer, process: &Arc<Process>, tid: Tid) -> Option<Capture> {
    capturer.follow(process, tid, true);
    let Outcome::Captured(capture) = capturer.look(tid, &[]) else {
        return None;
    };
    (capture.stack.end == End::Root && capture.stack.frames.iter().all(|frame| !frame.guessed))
        .then_some(*capture)
}
