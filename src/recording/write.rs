//! Appending records. Each chunk stands alone, so a file that is cut anywhere opens up to the cut.

use super::framing::{ChunkHeader, MAGIC, MAX_CHUNK, VERSION};
use crate::model::record::Record;
use crate::{Error, Result, sys, text};
use flate2::Compression;
use flate2::write::DeflateEncoder;
use std::fs::{File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// A chunk is written when it has grown to this size, if not before.
pub(super) const FULL_CHUNK: usize = MAX_CHUNK / 16;
/// A recording tells much about the process, so only its owner may read it.
const PRIVATE: u32 = 0o600;

pub struct Writer {
    pub path: PathBuf,
    file: File,
    /// The lines of the next chunk.
    pending: Vec<u8>,
    /// How many more bytes may be written.
    room: u64,
    /// Why writing has stopped. The run goes on without a recording.
    pub failure: Option<String>,
}

impl Writer {
    /// Starts a recording whose chunks may take up to `room` bytes.
    pub fn create(path: &Path, room: u64) -> Result<Writer> {
        let failed = Error::io(format!("cannot write {}", text::from_path(path)));
        Ok(Writer {
            path: path.to_owned(),
            file: start_file(path).map_err(failed)?,
            pending: Vec::new(),
            room,
            failure: None,
        })
    }

    pub fn add(&mut self, record: &Record) {
        if self.failure.is_some() {
            return;
        }

        add_line(&mut self.pending, record);
        if self.pending.len() >= FULL_CHUNK {
            self.flush();
        }
    }

    /// Writes the records that have been added as one chunk.
    pub fn flush(&mut self) {
        if self.failure.is_none()
            && !self.pending.is_empty()
            && let Err(error) = self.write_chunk()
        {
            self.failure = Some(sys::reason(&error));
        }
        self.pending.clear();
    }

    fn write_chunk(&mut self) -> io::Result<()> {
        let chunk = compress(&self.pending, Compression::default());
        let Some(room) = self.room.checked_sub(chunk.len() as u64) else {
            return Err(io::Error::other(
                "it has reached its size limit; --save FILE has none",
            ));
        };
        self.room = room;
        self.file.write_all(&chunk)
    }
}

pub(super) fn add_line(lines: &mut Vec<u8>, record: &Record) {
    serde_json::to_writer(&mut *lines, record).expect("a record has only string keys");
    lines.push(b'\n');
}

/// Makes a chunk of these lines, with its header.
pub(super) fn compress(lines: &[u8], level: Compression) -> Vec<u8> {
    let mut encoder = DeflateEncoder::new(Vec::new(), level);
    let compressed = encoder.write_all(lines).and_then(|()| encoder.finish());
    let compressed = compressed.expect("writing to memory cannot fail");

    let header = ChunkHeader {
        compressed_size: compressed.len() as u32,
        expanded_size: lines.len() as u32,
        checksum: crc32fast::hash(&compressed),
    };
    [header.to_bytes(), compressed].concat()
}

pub(super) fn file_header() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

/// Opens the file and writes its header. A device or a pipe is written to as it is.
fn start_file(path: &Path) -> io::Result<File> {
    // Truncating on opening would destroy a recording that another run is writing.
    let mut file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(PRIVATE)
        .open(path)?;

    if file.metadata()?.is_file() {
        // The lock tells other runs that this file is not theirs to remove or replace.
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("another rtop is writing it"));
            }
            Err(error) => log::debug!("cannot lock {}: {error}", text::from_path(path)),
        }

        file.set_len(0)?;
        if let Err(error) = file.set_permissions(Permissions::from_mode(PRIVATE)) {
            log::debug!("cannot make {} private: {error}", text::from_path(path));
        }
    }

    file.write_all(&file_header())?;
    Ok(file)
}
