//! Appending records. Each chunk stands alone, so a file that is cut anywhere opens up to the cut.

use super::{MAGIC, MAX_CHUNK, VERSION};
use crate::profile::Record;
use crate::{Error, Result, text};
use flate2::Compression;
use flate2::write::DeflateEncoder;
use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// A chunk is written when it has grown to this size, if not before.
const FULL_CHUNK: usize = MAX_CHUNK / 16;

pub struct Writer {
    pub path: PathBuf,
    file: File,
    pending: Vec<u8>,
    /// How many more bytes may be written.
    room: u64,
    /// Why writing has stopped. The run goes on without.
    pub failure: Option<String>,
}

impl Writer {
    pub fn create(path: &Path, room: u64) -> Result<Writer> {
        let start = || {
            let mut file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(path)?;
            // The lock tells other runs that this file is not theirs to remove or replace.
            if file.metadata()?.is_file() {
                if let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
                    return Err(io::Error::other("another rtop is writing it"));
                }
                file.set_len(0)?;
                let _ = file.set_permissions(Permissions::from_mode(0o600));
            }
            file.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())
                .map(|()| file)
        };
        let file = start().map_err(Error::io(format!("cannot write {}", text::from_path(path))))?;
        Ok(Writer {
            path: path.to_owned(),
            file,
            pending: Vec::new(),
            room,
            failure: None,
        })
    }

    pub fn add(&mut self, record: &Record) {
        if self.failure.is_none() {
            serde_json::to_writer(&mut self.pending, record)
                .expect("a record has only string keys");
            self.pending.push(b'\n');
            if self.pending.len() >= FULL_CHUNK {
                self.flush();
            }
        }
    }

    pub fn flush(&mut self) {
        if self.failure.is_none() && !self.pending.is_empty() {
            self.failure = self
                .write_chunk()
                .err()
                .map(|error| crate::sys::reason(&error));
        }
        self.pending.clear();
    }

    fn write_chunk(&mut self) -> io::Result<()> {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&self.pending)?;
        let packed = encoder.finish()?;
        let header = [
            packed.len() as u32,
            self.pending.len() as u32,
            crc32fast::hash(&packed),
        ]
        .map(u32::to_le_bytes);
        let chunk = [header.as_flattened(), &packed].concat();
        self.room = self
            .room
            .checked_sub(chunk.len() as u64)
            .ok_or(io::Error::other(
                "it has reached its size limit; --save FILE has none",
            ))?;
        self.file.write_all(&chunk)
    }
}
