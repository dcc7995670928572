//! A core file, as the kernel or `gcore` writes it. Only its headers and notes are kept; memory is
//! read as it is asked for.
//!
//! The ids in a core may be those of other processes by now, so nothing is ever looked up by them.

#[cfg(target_arch = "aarch64")]
mod calls;
mod file;
mod layout;
mod memory;
mod notes;
mod own_ids;
mod stand_ins;
mod zstd;

use super::maps::Mapping;
use super::signal::FatalSignal;
use super::source::{Abilities, Identity, SavedThread, Source};
use super::thread::Stat;
use crate::sys::Tid;
use crate::{Error, Result, text};
use file::{CoreFile, Truncation};
use memory::Memory;
use notes::Notes;
use rustc_hash::FxHashMap;
use stand_ins::StandIns;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Where a core and the files of its process are.
#[derive(Clone, Copy)]
pub struct CorePaths<'a> {
    pub core: &'a Path,
    /// This file stands in for the program that the core names.
    pub program: Option<&'a Path>,
    /// The directory under which the process's files are looked for first.
    pub sysroot: Option<&'a Path>,
}

pub struct Core {
    path: PathBuf,
    pid: Tid,
    command: String,
    command_line: String,
    entry: Option<u64>,
    signal: Option<FatalSignal>,
    threads: BTreeMap<Tid, SavedThread>,
    /// The ids that threads wrote into locks, if `gcore` saw other ones from outside a pid
    /// namespace. Otherwise it is empty.
    own_ids: FxHashMap<Tid, Tid>,
    mappings: Vec<Mapping>,
    memory: Memory,
    stand_ins: StandIns,
    truncation: Option<Truncation>,
    /// If the notes are damaged, a thread that is not listed may have been alive.
    has_damaged_notes: bool,
}

impl Core {
    pub fn open(paths: CorePaths) -> Result<Core> {
        Core::parse(paths).map_err(|why| Error::BadCore {
            path: text::from_path(paths.core),
            why,
        })
    }

    fn parse(paths: CorePaths) -> Result<Core, String> {
        let file = CoreFile::open(paths.core)?;
        let truncation = file.truncation();

        let notes = Notes::read(&file);
        let Some(first_thread) = notes.first_thread else {
            return Err(match truncation {
                Some(cut) => {
                    format!("it is truncated ({cut}), and the threads' registers are lost")
                }
                None => "it is corrupt: it describes no thread".into(),
            });
        };

        let stand_ins = StandIns::new(notes.program(), paths.program, paths.sysroot);
        let mut memory = Memory::new(file);
        memory.borrow_headers(&notes.files, &stand_ins);
        #[cfg(target_arch = "aarch64")]
        let notes = calls::added_to(notes, &memory, &stand_ins);

        Ok(Core {
            path: paths.core.to_owned(),
            mappings: layout::mappings(&memory, &notes),
            own_ids: own_ids::find(&memory, &notes.threads),
            pid: notes.pid.unwrap_or(first_thread),
            command: notes.command,
            command_line: notes.command_line,
            entry: notes.entry,
            signal: notes.signal,
            threads: notes.threads,
            memory,
            stand_ins,
            truncation,
            has_damaged_notes: notes.is_damaged,
        })
    }
}

impl Source for Core {
    fn identity(&self) -> Identity {
        Identity {
            pid: self.pid,
            parent: 0,
            in_pid_namespace: !self.own_ids.is_empty(),
        }
    }

    fn abilities(&self) -> Abilities {
        Abilities {
            can_run: false,
            has_current_ids: false,
            has_all_memory: false,
            has_all_threads: !self.has_damaged_notes,
            has_thread_names: false,
        }
    }

    fn check_access(&self) -> Result<()> {
        Ok(())
    }

    fn command(&self) -> String {
        self.command.clone()
    }

    fn command_line(&self) -> String {
        self.command_line.clone()
    }

    fn entry(&self) -> Option<u64> {
        self.entry
    }

    /// A core has our root, and the program that the user gave. Its other entries lead nowhere,
    /// since they lie below a regular file.
    fn path(&self, entry: &str) -> PathBuf {
        match (entry, self.stand_ins.given_program()) {
            ("root", _) => "/".into(),
            ("exe", Some(program)) => program.to_owned(),
            _ => self.path.join(entry),
        }
    }

    /// The main thread comes first, and the others follow by id.
    fn threads(&self) -> Vec<Tid> {
        let mut tids: Vec<Tid> = self.threads.keys().copied().collect();
        tids.sort_by_key(|&tid| tid != self.pid);
        tids
    }

    fn thread_count(&self) -> usize {
        self.threads.len()
    }

    /// Nothing is reached through a thread of a core, so any id will do.
    fn live_thread(&self) -> Tid {
        self.pid
    }

    /// A core without threads is refused when it is opened.
    fn find_live_thread(&self) -> bool {
        true
    }

    fn await_live_thread(&self) -> bool {
        true
    }

    fn stat(&self, tid: Tid) -> Option<Stat> {
        if !self.threads.contains_key(&tid) {
            return None;
        }

        // A core keeps no name but the main thread's.
        let name = if tid == self.pid {
            self.command.clone()
        } else {
            String::new()
        };
        Some(Stat {
            name,
            state: 'R',
            flags: 0,
            faults: 0,
            system_ns: 0,
            children_ns: 0,
            started: 0,
            cpu: 0,
        })
    }

    fn own_tid(&self, tid: Tid) -> Option<Tid> {
        self.own_ids.get(&tid).copied()
    }

    fn control_block(&self, tid: Tid) -> Option<u64> {
        self.memory.control_block(self.threads.get(&tid)?)
    }

    fn mappings(&self) -> io::Result<Vec<Mapping>> {
        Ok(self.mappings.clone())
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.memory.read(address, buffer)
    }

    fn read_ranges(&self, _: Tid, ranges: &[Range<u64>], buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.read_all(ranges, buffer))
    }

    fn read_all(&self, ranges: &[Range<u64>], buffer: &mut [u8]) -> usize {
        let mut done = 0;
        for range in ranges {
            let rest = &mut buffer[done..];
            let wanted = (range.end.saturating_sub(range.start) as usize).min(rest.len());
            let copied = self.memory.read(range.start, &mut rest[..wanted]);
            done += copied;
            if copied < wanted {
                break;
            }
        }
        done
    }

    fn saved_in(&self) -> Option<&Path> {
        Some(&self.path)
    }

    fn saved_thread(&self, tid: Tid) -> Option<&SavedThread> {
        self.threads.get(&tid)
    }

    fn fatal_signal(&self) -> Option<FatalSignal> {
        self.signal
    }

    fn stand_ins(&self, path: &Path) -> Vec<(PathBuf, File)> {
        self.stand_ins.open(path).collect()
    }

    fn is_header_from_stand_in(&self, address: u64) -> bool {
        self.memory.is_borrowed(address)
    }

    fn warning(&self) -> Option<String> {
        if let Some(cut) = self.truncation {
            Some(format!(
                "the core file is truncated ({cut}), so some memory is missing"
            ))
        } else if self.has_damaged_notes {
            Some("the core file's notes are corrupt, so threads may be missing".into())
        } else {
            None
        }
    }
}
