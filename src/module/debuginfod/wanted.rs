//! The files that a debuginfod server can be asked for, with their names there and in the cache.

use crate::text::{self, printable};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');
/// The most bytes in the name of a file, and in a path.
const NAME_MAX: usize = 255;
const PATH_MAX: usize = 4096;

enum Kind {
    DebugFile,
    Source,
}

pub struct Wanted {
    kind: Kind,
    /// In hexadecimal.
    pub build_id: String,
    /// What follows the build id in the URL.
    pub url_tail: String,
    /// The file's name in the cache's directory for the build.
    pub cached_name: String,
    /// What the user knows it as.
    pub label: String,
    pub max_size: Option<u64>,
}

impl Wanted {
    pub fn debug_file(build_id: &[u8], label: &str, max_size: Option<u64>) -> Wanted {
        Wanted {
            kind: Kind::DebugFile,
            build_id: text::hex(build_id),
            url_tail: "debuginfo".into(),
            cached_name: "debuginfo".into(),
            label: label.into(),
            max_size,
        }
    }

    /// A server knows only absolute paths. One with `..` could lead to any other of its URLs.
    pub fn source(build_id: &[u8], path: &str, max_size: u64) -> Option<Wanted> {
        let climbs = path.split('/').any(|part| part == "..");
        if !path.starts_with('/') || climbs || path.len() > PATH_MAX || path.contains('\0') {
            return None;
        }

        Some(Wanted {
            kind: Kind::Source,
            build_id: text::hex(build_id),
            url_tail: format!("source{}", utf8_percent_encode(path, ESCAPED_IN_PATH)),
            cached_name: cached_source_name(path),
            label: printable(text::file_name(path)).into(),
            max_size: Some(max_size),
        })
    }

    pub fn description(&self) -> String {
        match self.kind {
            Kind::DebugFile => format!("debug information for {}", self.label),
            Kind::Source => format!("the source file {}", self.label),
        }
    }

    /// Keeps the likes of a login page out of the cache.
    pub fn check_start(&self, bytes: &[u8]) -> Result<(), String> {
        const MAGIC: [u8; 4] = object::elf::ELFMAG;
        const PAGE_STARTS: [&[u8]; 2] = [b"<!doctype html", b"<html"];

        let is_page = |start: &&[u8]| {
            let own = bytes.trim_ascii_start().get(..start.len());
            own.is_some_and(|own| own.eq_ignore_ascii_case(start))
        };
        match self.kind {
            Kind::DebugFile if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) => {
                Err("it sent something that is not an ELF file".into())
            }
            Kind::Source if PAGE_STARTS.iter().any(is_page) => Err("it sent a web page".into()),
            _ => Ok(()),
        }
    }
}

/// The path as one name. Of a path that is too long for that, the end and a checksum are kept.
fn cached_source_name(path: &str) -> String {
    let escaped = path.replace('#', "#_").replace('/', "##");
    let name = format!("source{escaped}");
    if name.len() <= NAME_MAX {
        return name;
    }

    let start = format!("source-{:08x}-", crc32fast::hash(path.as_bytes()));
    let cut = name.ceil_char_boundary(name.len() - (NAME_MAX - start.len()));
    start + &name[cut..]
}
