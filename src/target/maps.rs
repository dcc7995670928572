//! The lines of `/proc/PID/maps`.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// What the kernel appends to the path of a file that has been removed or replaced.
pub(super) const DELETED_SUFFIX: &str = " (deleted)";

/// Identifies a file for as long as something keeps it open or mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// A range of addresses that a process has mapped with the same permissions from the same source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    /// Where in the file the mapping starts.
    pub offset: u64,
    pub file: Option<FileId>,
    /// A path, a name in brackets such as `[vdso]`, or empty.
    pub path: PathBuf,
    /// The path no longer leads to this file.
    pub deleted: bool,
}

impl Mapping {
    /// Whether it must not be read. Reading a device's memory can act on the device. `[vdso]`,
    /// `[vvar]` and `[vsyscall]` are the kernel's.
    pub fn is_special(&self) -> bool {
        let is_device = self.path.starts_with("/dev") && !self.is_shared_memory();
        is_device || self.path.as_os_str().as_bytes().starts_with(b"[v")
    }

    /// Whether it is memory that has a file only so that processes can share it.
    pub fn is_shared_memory(&self) -> bool {
        let path = self.path.as_os_str().as_bytes();
        ["/dev/shm/", "/dev/zero", "/memfd:", "/SYSV"]
            .iter()
            .any(|prefix| path.starts_with(prefix.as_bytes()))
    }
}

/// Parses the file, leaving out lines that make no sense. The result is sorted and free of
/// overlaps.
pub fn parse(text: &[u8]) -> Vec<Mapping> {
    let mut mappings: Vec<Mapping> = Vec::new();
    for mut mapping in text.split(|&byte| byte == b'\n').filter_map(parse_line) {
        // The kernel writes a page at a time, and mappings can change in between. The later line is
        // the newer.
        let overlaps = |last: &mut Mapping| last.range.end > mapping.range.start;
        while mappings.pop_if(overlaps).is_some() {}

        if let Some(previous) = mappings.last()
            && is_nameless_vdso(&mapping, previous)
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

/// A line is `START-END PERMISSIONS OFFSET MAJOR:MINOR INODE PATH`.
fn parse_line(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut next_field = || str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();

    let (start, end) = next_field()?.split_once('-')?;
    let range = hex(start)?..hex(end)?;
    if range.is_empty() {
        return None;
    }

    let permissions = next_field()?.as_bytes();
    let offset = hex(next_field()?)?;
    let (major, minor) = next_field()?.split_once(':')?;
    let device = libc::makedev(hex(major)? as u32, hex(minor)? as u32);
    let inode = next_field()?.parse().ok()?;

    let name = fields.next().unwrap_or_default().trim_ascii_start();
    let deleted_name = name.strip_suffix(DELETED_SUFFIX.as_bytes());
    let path = unescape_newlines(deleted_name.unwrap_or(name));

    Some(Mapping {
        range,
        readable: permissions.first() == Some(&b'r'),
        writable: permissions.get(1) == Some(&b'w'),
        executable: permissions.get(2) == Some(&b'x'),
        offset,
        file: (inode != 0).then_some(FileId { device, inode }),
        path: OsString::from_vec(path).into(),
        deleted: deleted_name.is_some(),
    })
}

/// The kernel spells a newline in a path as `\012`, and escapes nothing else.
fn unescape_newlines(mut name: &[u8]) -> Vec<u8> {
    let mut path = Vec::with_capacity(name.len());
    while let Some((&byte, rest)) = name.split_first() {
        if let Some(after_newline) = name.strip_prefix(b"\\012") {
            path.push(b'\n');
            name = after_newline;
        } else {
            path.push(byte);
            name = rest;
        }
    }
    path
}

/// The path that a link in `/proc` has, as `maps` gives it.
pub fn without_deleted_suffix(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    let kept = bytes.strip_suffix(DELETED_SUFFIX.as_bytes());
    OsStr::from_bytes(kept.unwrap_or(bytes)).as_ref()
}

/// The index of the mapping that holds `address`, in a sorted list.
pub fn position(mappings: &[Mapping], address: u64) -> Option<usize> {
    let index = mappings.partition_point(|mapping| mapping.range.end <= address);
    let mapping = mappings.get(index)?;
    mapping.range.contains(&address).then_some(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_survive() {
        let maps = parse(
            b"1000-2000 r-xp 00003000 fe:01 42    /a b/x\\012y (deleted)\n\
              3000-4000 rw-p 0 00:00 0 \n\
              junk",
        );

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
