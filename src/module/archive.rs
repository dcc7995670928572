//! The names of modules that are mapped straight out of an archive, as Android's loader and some
//! bundlers do.
//!
//! Only the offset of such a module is known, and the archive may be of any format. So no directory
//! is read: a zip file has each member's name in a header just before its bytes.

use crate::text;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// Offsets and sizes in a zip file's local header, which a name and an extra field follow.
mod local_header {
    pub const MAGIC: &[u8] = b"PK\x03\x04";
    pub const NAME_LENGTH: usize = 26;
    pub const EXTRA_LENGTH: usize = 28;
    pub const SIZE: usize = 30;
    pub const MAX_SIZE_IN_ALL: u64 = SIZE as u64 + 2 * u16::MAX as u64;
}

const MAX_NAME: usize = 1024;

/// The name of the member of a zip file whose bytes start at `offset`.
pub fn member_at(archive: &File, offset: u64) -> Option<String> {
    let length = offset.min(local_header::MAX_SIZE_IN_ALL);
    let mut before = vec![0; length as usize];
    archive.read_exact_at(&mut before, offset - length).ok()?;

    let mut headers = memchr::memmem::rfind_iter(&before, local_header::MAGIC);
    let name = headers.find_map(|start| name_in(&before[start..]))?;
    Some(text::from_bytes(&name[..name.len().min(MAX_NAME)]))
}

/// `None` unless the bytes are exactly one header.
fn name_in(header: &[u8]) -> Option<&[u8]> {
    let length_at = |at: usize| Some(u16::from_le_bytes(*header.get(at..)?.first_chunk()?));
    let name_length = usize::from(length_at(local_header::NAME_LENGTH)?);
    let extra_length = usize::from(length_at(local_header::EXTRA_LENGTH)?);

    let rest = header.get(local_header::SIZE..)?;
    let (name, extra) = rest.split_at_checked(name_length)?;
    (extra.len() == extra_length && !name.is_empty()).then_some(name)
}

/// What a module is called that starts at `offset` in the file at `path`.
pub fn module_name(path: &str, offset: u64, member: Option<&str>) -> String {
    match member {
        Some(member) => format!("{path}!/{member}"),
        None if offset > 0 => format!("{path}@{offset:#x}"),
        None => path.to_owned(),
    }
}
