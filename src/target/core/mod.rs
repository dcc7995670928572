//! A core file, as the kernel or `gcore` writes it. Only its headers and notes are kept; memory is
//! read as asked for.

mod layout;
mod notes;
mod signal;

pub use signal::FatalSignal;

use super::maps::Mapping;
use super::thread::Stat;
use crate::arch::syscall::Syscall;
use crate::arch::{self, OtherRegisters, Registers};
use crate::elf::{self, HEAD_SIZE, Segment};
use crate::sys::fs::{open_regular, open_regular_in};
use crate::sys::{self, Tid};
use crate::{Error, Result, text};
use notes::Notes;
use object::LittleEndian as LE;
use object::elf::{ET_CORE, FileHeader64, PT_NOTE, ProgramHeader64, SectionHeader64};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const MAX_SEGMENTS: u64 = 1 << 22;
const MAX_NOTE_BYTES: u64 = 1 << 30;

/// A thread as the core has it.
pub struct SavedThread {
    pub registers: Registers,
    pub other_registers: OtherRegisters,
    /// The call that it was returning from, and its result.
    pub returning: Option<(Syscall, i64)>,
}

/// Where a core and the files of its process are.
#[derive(Clone, Copy)]
pub struct CorePaths<'a> {
    pub core: &'a Path,
    /// Stands in for the program that the core names.
    pub program: Option<&'a Path>,
    pub sysroot: Option<&'a Path>,
}

pub struct Core {
    pub path: PathBuf,
    pub signal: Option<FatalSignal>,
    pub(super) pid: Tid,
    pub(super) command: String,
    pub(super) command_line: String,
    pub(super) entry: Option<u64>,
    pub(super) mappings: Vec<Mapping>,
    /// The ids that threads wrote into locks, where `gcore` saw other ones from outside a pid
    /// namespace.
    pub(super) own_ids: FxHashMap<Tid, Tid>,
    file: File,
    /// Sorted, and cut to what the file really holds.
    loads: Vec<Segment>,
    threads: BTreeMap<Tid, SavedThread>,
    /// The program's path in the core, and the file that the user gave for it.
    program: Option<(PathBuf, PathBuf)>,
    sysroot: Option<PathBuf>,
    /// The first pages of mapped files that the core lacks, by address, from the files that are
    /// there now.
    borrowed: BTreeMap<u64, Vec<u8>>,
    /// How long the file is, and how long its headers say that it is.
    lengths: (u64, u64),
    has_all_threads: bool,
}

impl Core {
    pub(super) fn open(paths: CorePaths) -> Result<Core> {
        Core::read_file(paths).map_err(|why| Error::BadCore {
            path: text::from_path(paths.core),
            why,
        })
    }

    fn read_file(paths: CorePaths) -> Result<Core, String> {
        let file = open_regular(paths.core).map_err(|error| sys::reason(&error))?;
        let length = file.metadata().map_err(|error| sys::reason(&error))?.len();
        let segments = read_segments(&file, length)?;
        let end_of = |segment: &Segment| segment.offset.saturating_add(segment.file_size);
        let promised = segments
            .iter()
            .filter(|segment| segment.file_size > 0)
            .map(end_of)
            .max()
            .unwrap_or(0);
        let (mut notes, mut room, mut has_all_threads) = (Notes::default(), MAX_NOTE_BYTES, true);
        for segment in segments.iter().filter(|segment| segment.kind == PT_NOTE) {
            let bytes = read_part(&file, length, segment.offset..end_of(segment), room);
            room -= bytes.len() as u64;
            has_all_threads &= notes.add(&bytes) && bytes.len() as u64 == segment.file_size;
        }
        let Some(first) = notes.first_thread else {
            return Err(match length < promised {
                true => format!(
                    "it is truncated ({length} of {promised} bytes), and the threads' registers are lost"
                ),
                false => "it is corrupt: it describes no thread".into(),
            });
        };
        let mut loads: Vec<Segment> = segments.into_iter().filter(Segment::is_load).collect();
        loads.sort_by_key(|segment| segment.address);
        for segment in &mut loads {
            segment.file_size = segment
                .file_size
                .min(segment.memory_size)
                .min(length.saturating_sub(segment.offset));
        }
        let is_program = |file: &&notes::MappedFile| {
            notes.entry.is_some_and(|entry| file.range.contains(&entry))
        };
        let program = notes
            .files
            .iter()
            .find(is_program)
            .map(|file| file.path.clone());
        let mut core = Core {
            path: paths.core.to_owned(),
            signal: notes.signal.take(),
            pid: notes.pid.unwrap_or(first),
            command: std::mem::take(&mut notes.command),
            command_line: std::mem::take(&mut notes.command_line),
            entry: notes.entry,
            mappings: Vec::new(),
            own_ids: FxHashMap::default(),
            file,
            loads,
            threads: std::mem::take(&mut notes.threads),
            program: program.zip(paths.program.map(Path::to_owned)),
            sysroot: paths.sysroot.map(Path::to_owned),
            borrowed: BTreeMap::new(),
            lengths: (length, promised),
            has_all_threads,
        };
        core.borrow_first_pages(&notes);
        core.mappings = layout::mappings(&core, &notes);
        core.own_ids = core.find_own_ids().unwrap_or_default();
        Ok(core)
    }

    /// The files on this machine that may be the one that the process had at `path`, the likeliest
    /// first.
    pub fn candidates(&self, path: &Path) -> impl Iterator<Item = (PathBuf, File)> {
        let given = self
            .program
            .iter()
            .filter(move |(named, _)| named == path)
            .map(|(_, given)| given.as_path());
        let plain = |path: &Path| Some((path.to_owned(), open_regular(path).ok()?));
        let in_root = move |root: &PathBuf| {
            Some((
                root.join(path.strip_prefix("/").unwrap_or(path)),
                open_regular_in(root, path).ok()?,
            ))
        };
        given
            .filter_map(plain)
            .chain(self.sysroot.iter().filter_map(in_root))
            .chain([path].into_iter().filter_map(plain))
    }

    fn borrow_first_pages(&mut self, notes: &Notes) {
        const MAX_BORROWED: usize = 4096;
        let is_lost = |file: &&notes::MappedFile| {
            file.offset == 0 && self.read(file.range.start, &mut [0; HEAD_SIZE]) < HEAD_SIZE
        };
        let first_page = |mapped: &notes::MappedFile| {
            let (_, file) = self.candidates(&mapped.path).next()?;
            let mut page = vec![0; HEAD_SIZE];
            file.read_at(&mut page, 0).ok()?;
            elf::program_headers(&page).map(|_| (mapped.range.start, page))
        };
        self.borrowed = notes
            .files
            .iter()
            .filter(is_lost)
            .filter_map(first_page)
            .take(MAX_BORROWED)
            .collect();
    }

    /// Whether the ELF header at this address is from a file and not from the core, and so proves
    /// nothing.
    pub fn is_borrowed(&self, address: u64) -> bool {
        self.borrowed.contains_key(&address)
    }

    /// glibc and musl keep each thread's id in the block that its thread pointer leads to.
    fn find_own_ids(&self) -> Option<FxHashMap<Tid, Tid>> {
        const OFFSETS: [u64; 2] = [0x2d0, 0x30];
        let ids_at = |offset: u64| -> Option<FxHashMap<Tid, Tid>> {
            let id_of = |(&tid, thread): (&Tid, &SavedThread)| {
                let mut id = [0; 4];
                self.read(
                    thread.other_registers.thread_pointer.checked_add(offset)?,
                    &mut id,
                );
                Some((tid, Tid::from_le_bytes(id))).filter(|(_, id)| (1..=1 << 22).contains(id))
            };
            self.threads.iter().map(id_of).collect()
        };
        let found: Vec<_> = OFFSETS.into_iter().filter_map(ids_at).collect();
        let are_ours = found
            .iter()
            .any(|ids| ids.iter().all(|(outer, own)| outer == own));
        found.into_iter().next().filter(|_| !are_ours)
    }

    /// The main thread first, and the others by id.
    pub(super) fn tids(&self) -> Vec<Tid> {
        let mut tids: Vec<Tid> = self.threads.keys().copied().collect();
        tids.sort_by_key(|&tid| tid != self.pid);
        tids
    }

    pub fn thread(&self, tid: Tid) -> Option<&SavedThread> {
        self.threads.get(&tid)
    }

    /// False if the notes are damaged. A thread that is not there may then have been alive.
    pub fn has_all_threads(&self) -> bool {
        self.has_all_threads
    }

    /// A core keeps no name but the main thread's.
    pub(super) fn stat(&self, tid: Tid) -> Option<Stat> {
        let name = if tid == self.pid {
            self.command.clone()
        } else {
            String::new()
        };
        self.thread(tid).map(|_| Stat {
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

    /// What the user should know about the file.
    pub fn warning(&self) -> Option<String> {
        match self.lengths {
            (length, promised) if length < promised => Some(format!(
                "the core file is truncated ({length} of {promised} bytes), so some memory is missing"
            )),
            _ => (!self.has_all_threads)
                .then(|| "the core file's notes are corrupt, so threads may be missing".into()),
        }
    }

    /// Reads as much as the core has from `address` on, and returns how much that was.
    pub(super) fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        while let Some(count) = address
            .checked_add(done as u64)
            .and_then(|at| self.read_once(at, &mut buffer[done..]))
            .filter(|&count| count > 0)
        {
            done += count;
        }
        done
    }

    fn read_once(&self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        if let Some((start, page)) = self.borrowed.range(..=address).next_back()
            && let bytes @ [_, ..] = elf::clipped(page, address - start, buffer.len() as u64)
        {
            buffer[..bytes.len()].copy_from_slice(bytes);
            return Some(bytes.len());
        }
        let segment = &self.loads[self
            .loads
            .partition_point(|segment| segment.address <= address)
            .checked_sub(1)?];
        let skipped = address - segment.address;
        let count = segment
            .file_size
            .checked_sub(skipped)?
            .min(buffer.len() as u64) as usize;
        self.file
            .read_at(&mut buffer[..count], segment.offset + skipped)
            .ok()
    }
}

/// As much of a range as the file has, and at most `limit` bytes.
fn read_part(file: &File, length: u64, range: Range<u64>, limit: u64) -> Vec<u8> {
    let mut bytes = vec![0; range.end.min(length).saturating_sub(range.start).min(limit) as usize];
    if file.read_exact_at(&mut bytes, range.start).is_ok() {
        bytes
    } else {
        Vec::new()
    }
}

fn read_segments(file: &File, length: u64) -> Result<Vec<Segment>, String> {
    const HEADER_SIZE: u64 = size_of::<ProgramHeader64<LE>>() as u64;
    let part =
        |start: u64, size: u64| read_part(file, length, start..start.saturating_add(size), size);
    let head = part(0, size_of::<FileHeader64<LE>>() as u64);
    let packers: [(&[u8], &str); 4] = [
        (b"\x28\xb5\x2f\xfd", "zstd"),
        (b"\x04\x22\x4d\x18", "lz4"),
        (b"\xfd7zXZ", "xz"),
        (b"\x1f\x8b", "gzip"),
    ];
    if let Some((_, packer)) = packers.iter().find(|(magic, _)| head.starts_with(magic)) {
        return Err(format!(
            "it is compressed; expand it with `{packer} -d` or `coredumpctl dump`"
        ));
    }
    let header = match elf::array::<FileHeader64<LE>>(&head) {
        _ if head.is_empty() => return Err("it is empty".into()),
        _ if !head.starts_with(b"\x7fELF") => return Err("it is not an ELF file".into()),
        [] => return Err("it is truncated within its header".into()),
        [header, ..] if header.e_type.get(LE) != ET_CORE => {
            return Err("it is an ELF file, but no core".into());
        }
        [header, ..] => header,
    };
    if header.e_machine.get(LE) != arch::ELF_MACHINE || elf::program_headers(&head).is_none() {
        return Err("it is not from a 64-bit process of this kind of machine".into());
    }
    // With more segments than the header can count, the first section has their number.
    let count = match header.e_phnum.get(LE) {
        u16::MAX => {
            let section = part(
                header.e_shoff.get(LE),
                size_of::<SectionHeader64<LE>>() as u64,
            );
            elf::array::<SectionHeader64<LE>>(&section)
                .first()
                .map_or(u16::MAX.into(), |first| first.sh_info.get(LE))
        }
        count => count.into(),
    };
    let size = u64::from(count).min(MAX_SEGMENTS) * HEADER_SIZE;
    let table = part(header.e_phoff.get(LE), size);
    if (table.len() as u64) < size {
        return Err("it is truncated within its headers".into());
    }
    Ok(elf::segments(&table))
}
