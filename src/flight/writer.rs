//! The thread that writes incidents, so that a slow disk holds no sampling up.

use super::folder::{self, Folder};
use super::incident::{Firing, Reporting};
use crate::recording::Past;
use crate::{Result, sys, text};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

/// So many jobs may wait. Each keeps its part of the ring in memory.
const MAX_WAITING: usize = 16;

enum Job {
    Incident(Firing, Past),
    Save(Past, PathBuf),
}

pub struct Writer {
    /// `None` once it has finished.
    running: Option<(SyncSender<Job>, JoinHandle<()>)>,
    tell: fn(&str),
}

impl Writer {
    pub fn start(folder: Folder, reporting: Arc<Reporting>, tell: fn(&str)) -> Result<Writer> {
        let (jobs, arriving) = mpsc::sync_channel(MAX_WAITING);
        let mut desk = Desk {
            folder,
            reporting,
            has_failed_to_save: false,
            tell,
        };
        let thread = crate::spawn("incidents", move || {
            for job in arriving {
                desk.carry_out(job);
                sys::own::return_free_memory();
            }
        })?;

        let running = Some((jobs, thread));
        Ok(Writer { running, tell })
    }

    fn is_taken(&self, job: Job) -> bool {
        let running = self.running.as_ref();
        running.is_some_and(|(jobs, _)| jobs.try_send(job).is_ok())
    }

    pub fn add(&self, firing: Firing, past: Past) {
        let code = firing.cause.code();
        if !self.is_taken(Job::Incident(firing, past)) {
            (self.tell)(&format!(
                "an incident ({code}) is lost: too many wait to be written"
            ));
        }
    }

    /// Replaces a file with a recording of this time.
    pub fn save(&self, past: Past, path: PathBuf) {
        if !self.is_taken(Job::Save(past, path)) {
            log::debug!("the recording is not saved this time, since the disk is behind");
        }
    }

    /// Waits until all is written.
    pub fn finish(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            crate::join(thread);
        }
    }
}

struct Desk {
    folder: Folder,
    reporting: Arc<Reporting>,
    has_failed_to_save: bool,
    tell: fn(&str),
}

impl Desk {
    fn carry_out(&mut self, job: Job) {
        match job {
            Job::Incident(firing, past) => {
                let code = firing.cause.code();
                let line = self.write_incident(firing, &past).unwrap_or_else(|error| {
                    let folder = text::from_path(self.folder.path());
                    let why = sys::reason(&error);
                    format!("an incident ({code}) is lost: cannot write to {folder}: {why}")
                });
                (self.tell)(&line);
            }
            Job::Save(past, path) => self.save(&past, &path),
        }
    }

    fn write_incident(&self, firing: Firing, past: &Past) -> io::Result<String> {
        let (code, unix_ms) = (firing.cause.code(), firing.unix_ms);
        let incident = firing.into_incident(past, &self.reporting)?;
        let report = self.folder.add(code, unix_ms, &incident)?;
        Ok(format!(
            "saved {}: {}",
            text::from_path(&report),
            incident.headline
        ))
    }

    fn save(&mut self, past: &Past, path: &Path) {
        let saved = folder::replace_privately(path, &past.encode(&[]));
        if let (Err(error), false) = (&saved, self.has_failed_to_save) {
            (self.tell)(&format!(
                "cannot write {}: {}",
                text::from_path(path),
                sys::reason(error)
            ));
        }
        self.has_failed_to_save = saved.is_err();
    }
}
