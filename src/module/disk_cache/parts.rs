//! The format of a file in the cache: named parts, one after another.
//!
//! A part has three little-endian 32-bit words, and then its name and its contents. The words are the
//! lengths of those two, and a CRC-32 of both. Parts are only ever appended, so a run can read a file
//! while another adds to it.

use bytes::{Buf, Bytes};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::{self, Write};

struct Part {
    contents: Bytes,
    checksum: u32,
}

pub struct Parts(FxHashMap<Bytes, Part>);

impl Parts {
    /// Also returns whether the file ends where a part does.
    pub fn list(mut rest: Bytes) -> (Parts, bool) {
        let mut parts = Parts(FxHashMap::default());
        while !rest.is_empty() {
            let Some((name, part)) = take_part(&mut rest) else {
                return (parts, false);
            };
            parts.0.insert(name, part);
        }
        (parts, true)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// `None` if there is no such part, and `Some(None)` if it is damaged.
    pub fn get(&self, name: &str) -> Option<Option<Bytes>> {
        let part = self.0.get(name.as_bytes())?;
        let is_sound = checksum(name, &part.contents) == part.checksum;
        Some(is_sound.then(|| part.contents.clone()))
    }
}

fn take_part(rest: &mut Bytes) -> Option<(Bytes, Part)> {
    let name_length = rest.try_get_u32_le().ok()? as usize;
    let length = rest.try_get_u32_le().ok()? as usize;
    let checksum = rest.try_get_u32_le().ok()?;
    // A crash can leave zeros in a file, which would read as very many parts.
    if name_length == 0 || rest.len() < name_length + length {
        return None;
    }

    let name = rest.split_to(name_length);
    let contents = rest.split_to(length);
    Some((name, Part { contents, checksum }))
}

fn checksum(name: &str, contents: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(name.as_bytes());
    hasher.update(contents);
    hasher.finalize()
}

/// How many bytes a part takes in a file.
pub fn stored_size(name: &str, contents: &[u8]) -> u64 {
    (size_of::<[u32; 3]>() + name.len() + contents.len()) as u64
}

/// The contents must be under 4 GiB.
pub fn append(mut file: &File, name: &str, contents: &[u8]) -> io::Result<()> {
    let words = [
        name.len() as u32,
        contents.len() as u32,
        checksum(name, contents),
    ];
    let header = words.map(u32::to_le_bytes);
    file.write_all(&[header.as_flattened(), name.as_bytes()].concat())?;
    file.write_all(contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damage_to_a_file_gives_other_contents() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let written: [(&str, &[u8]); 3] = [("a", b"first"), ("b", b""), ("c", b"third part")];
        for (name, contents) in written {
            append(file.as_file(), name, contents).unwrap();
        }
        let whole = std::fs::read(&file).unwrap();

        // Returns how many parts can be read.
        let check = |bytes: Vec<u8>| {
            let (parts, _) = Parts::list(bytes.into());
            let read = written.map(|(name, contents)| Some((parts.get(name)??, contents)));
            assert!(read.iter().flatten().all(|(read, real)| read == real));
            read.iter().flatten().count()
        };

        assert_eq!(check(whole.clone()), 3);
        for bit in 0..8 * whole.len() {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(check(damaged) < 3);
            assert!(check(whole[..bit / 8].to_vec()) < 3);
        }
    }
}
