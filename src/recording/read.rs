//! Reading a recording back, a chunk at a time. The file is untrusted.

use super::rename::Renamer;
use super::{MAGIC, MAX_CHUNK, VERSION};
use crate::module::Catalog;
use crate::profile::{Profile, Record};
use crate::{Error, Result, sys, text};
use std::io::{self, BufReader, Read};
use std::path::Path;

/// Fills `profile` from a file. With a catalog, the names that the recording lacks are looked up
/// there.
pub fn open(path: &Path, profile: Profile, catalog: Option<&Catalog>) -> Result<Profile> {
    let failed =
        |why: String| Error::Other(format!("cannot open {}: {why}", text::from_path(path)));
    let file = std::fs::File::open(path).map_err(|error| failed(sys::reason(&error)))?;
    read(BufReader::new(file), profile, catalog).map_err(failed)
}

/// Reads up to `length` bytes. Fewer mean that the input has ended.
fn take(input: &mut impl Read, length: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    input
        .take(length as u64)
        .read_to_end(&mut bytes)
        .map_err(|error: io::Error| sys::reason(&error))?;
    Ok(bytes)
}

pub fn read(
    mut input: impl Read,
    mut profile: Profile,
    catalog: Option<&Catalog>,
) -> Result<Profile, String> {
    let head = take(&mut input, MAGIC.len() + 4)?;
    match head
        .strip_prefix(&MAGIC)
        .and_then(<[u8]>::first_chunk)
        .map(|version| u32::from_le_bytes(*version))
    {
        _ if head.is_empty() => return Err("it is empty, not an rtop recording".into()),
        None | Some(0) => return Err("it is not an rtop recording".into()),
        Some(version) if version > VERSION => {
            return Err(format!(
                "its format is version {version}, and this rtop reads up to version {VERSION}; use a newer rtop"
            ));
        }
        Some(_) => {}
    }
    let mut renamer = catalog.map(Renamer::new);
    let mut offset = head.len();
    while !profile.is_complete {
        let corrupt = |what| format!("it is corrupt: the chunk at byte {offset} {what}");
        let header = take(&mut input, 12)?;
        let &[packed_size, size, checksum] = header.as_chunks().0 else {
            break;
        };
        let [packed_size, size, checksum] = [packed_size, size, checksum].map(u32::from_le_bytes);
        // After a crash of the machine, the end of a file can read as zeros.
        if (packed_size, size) == (0, 0) {
            break;
        }
        if packed_size.max(size) as usize > MAX_CHUNK {
            return Err(corrupt("has an impossible size"));
        }
        let packed = take(&mut input, packed_size as usize)?;
        if packed.len() < packed_size as usize {
            break;
        }
        let lines = (crc32fast::hash(&packed) == checksum).then(|| {
            take(
                &mut flate2::read::DeflateDecoder::new(&packed[..]),
                size as usize + 1,
            )
        });
        let lines = lines
            .and_then(Result::ok)
            .filter(|lines| lines.len() == size as usize)
            .ok_or_else(|| corrupt("fails its checksum"))?;
        for record in serde_json::Deserializer::from_slice(&lines).into_iter::<Record>() {
            let mut record = record.map_err(|_| corrupt("holds something that is not a record"))?;
            if let Some(renamer) = &mut renamer {
                renamer.improve(&mut record);
            }
            profile
                .apply(record)
                .map_err(|_| corrupt("holds a record that makes no sense"))?;
        }
        offset += header.len() + packed.len();
    }
    if profile.run.rate_hz == 0.0 {
        return Err("it was cut before anything was recorded".into());
    }
    profile.settle();
    if !profile.is_complete {
        profile
            .notes
            .push("the recording was cut short: rtop was killed, its disk was full, or it is still running".into());
    }
    if let Some(renamer) = renamer {
        renamer.revise_notes(&mut profile.notes);
    }
    Ok(profile)
}
