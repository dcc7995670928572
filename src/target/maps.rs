//! The lines of `/proc/PID/maps`.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// Identifies a file for as long as something keeps it open or mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub offset: u64,
    pub file: Option<FileId>,
    /// A path, a name in brackets such as `[vdso]`, or empty.
    pub path: PathBuf,
    /// The path no longer leads to this file.
    pub deleted: bool,
}

/// Parses the file, leaving out lines that make no sense. The result is sorted and free of
/// overlaps.
pub fn parse(text: &[u8]) -> Vec<Mapping> {
    let mut mappings: Vec<Mapping> = Vec::new();
    for mut mapping in text.split(|&byte| byte == b'\n').filter_map(parse_line) {
        // The kernel writes a page at a time, and mappings can change in between. The later line is
        // the newer.
        while mappings
            .last()
            .is_some_and(|last| last.range.end > mapping.range.start)
        {
            mappings.pop();
        }
        if mappings
            .last()
            .is_some_and(|last| is_nameless_vdso(&mapping, last))
        {
            mapping.path = "[vdso]".into();
        }
        mappings.push(mapping);
    }
    mappings
}

/// gVisor names the vDSO's data, but not the code that follows it.
fn is_nameless_vdso(mapping: &Mapping, previous: &Mapping) -> bool {
    let follows_data =
        previous.path.as_os_str() == "[vvar]" && previous.range.end == mapping.range.start;
    follows_data && mapping.executable && !mapping.writable && mapping.path.as_os_str().is_empty()
}

fn parse_line(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    let permissions = text()?.as_bytes();
    let offset = hex(text()?)?;
    let (major, minor) = text()?.split_once(':')?;
    let inode = text()?.parse().ok()?;
    let device = libc::makedev(hex(major)? as u32, hex(minor)? as u32);
    let name = fields.next().unwrap_or_default().trim_ascii_start();
    let kept = name.strip_suffix(b" (deleted)");
    Some(Mapping {
        range: Some(hex(start)?..hex(end)?).filter(|range| !range.is_empty())?,
        readable: permissions.first() == Some(&b'r'),
        writable: permissions.get(1) == Some(&b'w'),
        executable: permissions.get(2) == Some(&b'x'),
        offset,
        file: (inode != 0).then_some(FileId { device, inode }),
        path: OsString::from_vec(unescape_newlines(kept.unwrap_or(name))).into(),
        deleted: kept.is_some(),
    })
}

/// The kernel spells a newline in a path as `\012`, and escapes nothing else.
fn unescape_newlines(mut name: &[u8]) -> Vec<u8> {
    let mut path = Vec::with_capacity(name.len());
    while let Some((&byte, rest)) = name.split_first() {
        let after_newline = name.strip_prefix(b"\\012");
        path.push(if after_newline.is_some() { b'\n' } else { byte });
        name = after_newline.unwrap_or(rest);
    }
    path
}

/// The index of the mapping that holds `address`.
pub fn position(mappings: &[Mapping], address: u64) -> Option<usize> {
    let index = mappings.partition_point(|mapping| mapping.range.end <= address);
    mappings
        .get(index)?
        .range
        .contains(&address)
        .then_some(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_survive() {
        let maps =
            parse(b"1000-2000 r-xp 00003000 fe:01 42    /a b/x\\012y (deleted)\n3000-4000 rw-p 0 00:00 0 \njunk");
        assert_eq!(maps.len(), 2);
        assert_eq!(maps[0].path, PathBuf::from("/a b/x\ny"));
        assert!(maps[0].deleted && maps[0].executable && maps[0].offset == 0x3000);
        assert_eq!(maps[1].file, None);
        assert_eq!(
            (position(&maps, 0x1fff), position(&maps, 0x2000)),
            (Some(0), None)
        );
    }
}
