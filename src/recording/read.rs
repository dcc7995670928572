//! Reading a recording back, a chunk at a time. The file is untrusted.

use super::framing::{ChunkHeader, FILE_HEADER_SIZE, MAGIC, MAX_CHUNK, VERSION};
use super::symbolize::LateSymbolizer;
use crate::model::record::Record;
use crate::module::Catalog;
use crate::profile::Profile;
use crate::{Error, Result, sys, text};
use flate2::read::DeflateDecoder;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

const CUT_SHORT: &str =
    "the recording was cut short: rtop was killed, its disk was full, or it is still running";

/// Fills `profile` from a file. With a catalog, the names that the recording lacks are looked up
/// there.
pub fn open(path: &Path, profile: Profile, catalog: Option<&Catalog>) -> Result<Profile> {
    let failed =
        |why: String| Error::Other(format!("cannot open {}: {why}", text::from_path(path)));
    let file = File::open(path).map_err(|error| failed(sys::reason(&error)))?;
    read(BufReader::new(file), profile, catalog).map_err(failed)
}

/// As [`open`], from any input. The error is the part of a message that follows the file's name.
pub fn read(
    mut input: impl Read,
    mut profile: Profile,
    catalog: Option<&Catalog>,
) -> Result<Profile, String> {
    check_file_header(&read_up_to(&mut input, FILE_HEADER_SIZE)?)?;

    let mut symbolizer = catalog.map(LateSymbolizer::new);
    let mut offset = FILE_HEADER_SIZE;
    while !profile.quality.is_complete {
        let Some(chunk) = Chunk::read(&mut input, offset)? else {
            break;
        };
        chunk.apply(&mut profile, symbolizer.as_mut())?;
        offset += ChunkHeader::SIZE + chunk.compressed.len();
    }

    if profile.run.rate_hz == 0.0 {
        return Err("it was cut before anything was recorded".into());
    }
    profile.settle();

    if !profile.quality.is_complete {
        profile.quality.notes.push(CUT_SHORT.into());
    }
    if let Some(symbolizer) = symbolizer {
        symbolizer.revise_notes(&mut profile.quality.notes);
    }
    Ok(profile)
}

/// The records of a chunk that has never left our memory.
pub(super) fn own_chunk(mut bytes: &[u8]) -> Vec<Record> {
    let chunk = Chunk::read(&mut bytes, 0).ok().flatten();
    let lines = chunk.and_then(|chunk| chunk.expand().ok());
    let lines = lines.expect("we have made the chunk");

    let records = serde_json::Deserializer::from_slice(&lines).into_iter();
    let records: serde_json::Result<_> = records.collect();
    records.expect("we have written the records")
}

/// Fewer bytes than `length` mean that the input has ended.
fn read_up_to(input: impl Read, length: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    input
        .take(length as u64)
        .read_to_end(&mut bytes)
        .map_err(|error| sys::reason(&error))?;
    Ok(bytes)
}

fn check_file_header(header: &[u8]) -> Result<(), String> {
    if header.is_empty() {
        return Err("it is empty, not an rtop recording".into());
    }

    let version = header.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk);
    match version.copied().map(u32::from_le_bytes) {
        None | Some(0) => Err("it is not an rtop recording".into()),
        Some(1..=VERSION) => Ok(()),
        Some(version) => Err(format!(
            "its format is version {version}, and this rtop reads up to version {VERSION}; \
             use a newer rtop"
        )),
    }
}

fn corrupt(offset: usize, what: &str) -> String {
    format!("it is corrupt: the chunk at byte {offset} {what}")
}

struct Chunk {
    /// Where in the file the chunk begins.
    offset: usize,
    header: ChunkHeader,
    compressed: Vec<u8>,
}

impl Chunk {
    /// Returns `None` if the input ends before the chunk does.
    fn read(input: &mut impl Read, offset: usize) -> Result<Option<Chunk>, String> {
        let Some(header) = ChunkHeader::parse(&read_up_to(&mut *input, ChunkHeader::SIZE)?) else {
            return Ok(None);
        };

        // After a crash of the machine, the end of a file can read as zeros.
        if header.compressed_size == 0 && header.expanded_size == 0 {
            return Ok(None);
        }
        if header.compressed_size.max(header.expanded_size) as usize > MAX_CHUNK {
            return Err(corrupt(offset, "has an impossible size"));
        }

        let size = header.compressed_size as usize;
        let compressed = read_up_to(input, size)?;
        if compressed.len() < size {
            return Ok(None);
        }
        Ok(Some(Chunk {
            offset,
            header,
            compressed,
        }))
    }

    fn expand(&self) -> Result<Vec<u8>, String> {
        if crc32fast::hash(&self.compressed) != self.header.checksum {
            return Err("the CRC differs".into());
        }

        // Asking for one byte more shows a chunk that is larger than its header says.
        let size = self.header.expanded_size as usize;
        let lines = read_up_to(DeflateDecoder::new(&self.compressed[..]), size + 1)?;
        if lines.len() != size {
            return Err(format!("it does not expand to {size} bytes"));
        }
        Ok(lines)
    }

    fn apply(
        &self,
        profile: &mut Profile,
        mut symbolizer: Option<&mut LateSymbolizer>,
    ) -> Result<(), String> {
        let offset = self.offset;
        let lines = self.expand().map_err(|why| {
            log::debug!("cannot expand the chunk at byte {offset}: {why}");
            corrupt(offset, "fails its checksum")
        })?;

        for record in serde_json::Deserializer::from_slice(&lines).into_iter::<Record>() {
            let mut record = record.map_err(|error| {
                let why = error.to_string();
                log::debug!(
                    "cannot parse the chunk at byte {offset}: {}",
                    text::printable(&why)
                );
                corrupt(offset, "holds something that is not a record")
            })?;
            if let Some(symbolizer) = &mut symbolizer {
                symbolizer.improve(&mut record);
            }
            profile
                .apply(record)
                .map_err(|_| corrupt(offset, "holds a record that makes no sense"))?;
        }
        Ok(())
    }
}
