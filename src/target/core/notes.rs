//! The notes of a core: its threads, its mapped files and its signal.

use super::file::CoreFile;
use crate::arch::{self, OtherRegisters, Registers};
use crate::elf::clipped;
use crate::sys::{self, Tid};
use crate::target::auxv;
use crate::target::maps::DELETED_SUFFIX;
use crate::target::signal::FatalSignal;
use crate::target::source::SavedThread;
use crate::text;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::NoteIterator;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_NOTE_BYTES: u64 = 1 << 30;
const MAX_FILES: usize = 1 << 22;
/// Linux aligns a core's notes to four bytes, even on a 64-bit machine.
const NOTE_ALIGNMENT: u64 = 4;

/// Offsets in `struct elf_prstatus` on 64-bit Linux.
mod prstatus {
    pub const CURSIG: usize = 12;
    pub const PID: usize = 32;
    pub const REGISTERS: usize = 112;
}

/// Offsets and sizes in `struct elf_prpsinfo` on 64-bit Linux.
mod prpsinfo {
    pub const PID: usize = 24;
    pub const FNAME: u64 = 40;
    pub const FNAME_SIZE: u64 = 16;
    pub const PSARGS: u64 = 56;
    pub const PSARGS_SIZE: u64 = 80;
}

/// Offsets in `siginfo_t` on 64-bit Linux.
mod siginfo {
    pub const SIGNO: usize = 0;
    pub const CODE: usize = 8;
    /// The union, which starts with a sender's pid or with a fault's address.
    pub const FIELDS: usize = 16;
}

/// One mapping of a file.
pub struct MappedFile {
    pub range: Range<u64>,
    pub offset: u64,
    pub path: PathBuf,
    pub deleted: bool,
}

#[derive(Default)]
pub struct Notes {
    pub pid: Option<Tid>,
    pub command: String,
    pub command_line: String,
    pub threads: BTreeMap<Tid, SavedThread>,
    /// If there is a signal, this is the thread that got it.
    pub first_thread: Option<Tid>,
    pub signal: Option<FatalSignal>,
    pub files: Vec<MappedFile>,
    pub entry: Option<u64>,
    pub vdso: Option<u64>,
    /// An address on the main thread's stack.
    pub on_stack: Option<u64>,
    /// Whether some notes are missing or make no sense.
    pub is_damaged: bool,
    page_size: Option<u64>,
    /// The thread that the notes which follow are about.
    current_thread: Option<Tid>,
}

impl Notes {
    pub fn read(core: &CoreFile) -> Notes {
        let mut notes = Notes::default();
        let mut room = MAX_NOTE_BYTES;

        for segment in &core.segments {
            if segment.kind != elf::PT_NOTE {
                continue;
            }

            let bytes = core.read_part(segment.offset, segment.file_size.min(room));
            room -= bytes.len() as u64;
            notes.is_damaged |= bytes.len() as u64 != segment.file_size;

            if let Err(error) = notes.add_segment(&bytes) {
                log::debug!("the core's notes are corrupt: {error}");
                notes.is_damaged = true;
            }
        }
        notes
    }

    /// The path of the file that holds the entry point. If that is a loader, which was given the program
    /// as an argument, it is the first file that is mapped in parts and is not named as a library.
    pub fn program(&self) -> Option<&Path> {
        let entry = self.entry?;
        let started = self.files.iter().find(|file| file.range.contains(&entry))?;
        let is_library = |file: &MappedFile| {
            let name = file.path.file_name();
            name.is_some_and(|name| name.to_string_lossy().contains(".so"))
        };

        let mut images = self.files.chunk_by(|a, b| a.path == b.path);
        let program = images.find(|parts| parts.len() > 1 && !is_library(&parts[0]));
        match program {
            Some(parts) if is_library(started) => Some(&parts[0].path),
            _ => Some(&started.path),
        }
    }

    /// The page size of the machine that wrote the core, or ours if the core does not tell it. The
    /// one in `NT_FILE` will not do: that is only a unit, and `gcore` makes it 1.
    pub fn page_size(&self) -> u64 {
        let stated = self.page_size.filter(|size| size.is_power_of_two());
        stated.unwrap_or_else(|| {
            log::debug!("the core does not tell its page size, so ours is used");
            sys::page_size()
        })
    }

    fn add_segment(&mut self, segment: &[u8]) -> object::Result<()> {
        let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, NOTE_ALIGNMENT, segment)?;
        while let Some(note) = notes.next()? {
            let kind = note.n_type(LE);
            let is_known =
                note.name() == b"CORE" || (note.name() == b"LINUX" && kind == elf::NT_ARM_TLS);
            if is_known && self.add_note(kind, note.desc()).is_none() {
                log::debug!("the core has a corrupt note of type {:#x}", kind.0);
                self.is_damaged = true;
            }
        }
        Ok(())
    }

    /// Returns `None` if the note makes no sense.
    fn add_note(&mut self, kind: elf::NoteType, bytes: &[u8]) -> Option<()> {
        match kind {
            elf::NT_PRSTATUS => self.add_thread(bytes)?,
            elf::NT_FPREGSET => {
                let thread = self.threads.get_mut(&self.current_thread?)?;
                thread.other_registers.set_vectors(bytes);
            }
            elf::NT_ARM_TLS => {
                let thread = self.threads.get_mut(&self.current_thread?)?;
                thread.other_registers.thread_pointer = u64::from_le_bytes(field(bytes, 0)?);
            }
            elf::NT_PRPSINFO => self.add_process_info(bytes)?,
            elf::NT_SIGINFO => self.add_signal_info(bytes)?,
            elf::NT_AUXV => {
                self.entry = auxv::value(bytes, libc::AT_ENTRY);
                self.vdso = auxv::value(bytes, libc::AT_SYSINFO_EHDR);
                self.on_stack = auxv::value(bytes, libc::AT_RANDOM);
                self.page_size = auxv::value(bytes, libc::AT_PAGESZ);
            }
            elf::NT_FILE => self.files = mapped_files(bytes)?,
            _ => {}
        }
        Some(())
    }

    fn add_thread(&mut self, bytes: &[u8]) -> Option<()> {
        // If this note is corrupt, those that follow must not be taken for the previous thread's.
        self.current_thread = None;

        let tid = Tid::from_le_bytes(field(bytes, prstatus::PID)?);
        if tid <= 0 {
            return None;
        }
        let saved = arch::saved_registers(bytes.get(prstatus::REGISTERS..)?)?;
        let thread = SavedThread {
            registers: Registers::of_stopped(&saved),
            other_registers: OtherRegisters::of_stopped(&saved),
            #[cfg(target_arch = "x86_64")]
            returning: arch::syscall::Syscall::returning(&saved),
            // Only the thread's code tells. See `super::calls`.
            #[cfg(target_arch = "aarch64")]
            returning: None,
        };

        if self.first_thread.is_none() {
            let signal = i16::from_le_bytes(field(bytes, prstatus::CURSIG)?);
            self.first_thread = Some(tid);
            self.signal = FatalSignal::new(signal.into(), tid);
        }
        self.threads.insert(tid, thread);
        self.current_thread = Some(tid);
        Some(())
    }

    fn add_process_info(&mut self, bytes: &[u8]) -> Option<()> {
        self.pid = Some(Tid::from_le_bytes(field(bytes, prpsinfo::PID)?));
        self.command = text_field(bytes, prpsinfo::FNAME, prpsinfo::FNAME_SIZE);

        let arguments = text_field(bytes, prpsinfo::PSARGS, prpsinfo::PSARGS_SIZE);
        self.command_line = arguments.trim_end().to_owned();
        Some(())
    }

    fn add_signal_info(&mut self, bytes: &[u8]) -> Option<()> {
        let number = i32::from_le_bytes(field(bytes, siginfo::SIGNO)?);

        if let Some(signal) = &mut self.signal
            && Some(signal.tid) == self.current_thread
            && signal.number == number
        {
            let code = i32::from_le_bytes(field(bytes, siginfo::CODE)?);
            let first_word = u64::from_le_bytes(field(bytes, siginfo::FIELDS)?);
            signal.explain(code, first_word);
        }
        Some(())
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// The text in an array of `char`. It has no NUL at its end if it fills the array.
fn text_field(bytes: &[u8], offset: u64, size: u64) -> String {
    let array = clipped(bytes, offset, size);
    text::from_bytes(array.split(|&byte| byte == 0).next().unwrap_or_default())
}

/// `NT_FILE` has a count and the unit of its offsets, then the start, end and offset of each
/// mapping, and then their paths.
fn mapped_files(bytes: &[u8]) -> Option<Vec<MappedFile>> {
    const WORD: usize = size_of::<u64>();
    const HEADER_WORDS: usize = 2;
    const MAPPING_WORDS: usize = 3;
    let word = |index: usize| field(bytes, WORD * index).map(u64::from_le_bytes);

    let count = word(0)? as usize;
    let offset_unit = word(1)?;
    if count > MAX_FILES {
        return None;
    }
    let names = bytes.get(WORD * (HEADER_WORDS + MAPPING_WORDS * count)..)?;

    let mut files = Vec::new();
    for (index, name) in names.split(|&byte| byte == 0).take(count).enumerate() {
        let first = HEADER_WORDS + MAPPING_WORDS * index;
        let deleted_name = name.strip_suffix(DELETED_SUFFIX.as_bytes());
        files.push(MappedFile {
            range: word(first)?..word(first + 1)?,
            offset: word(first + 2)?.checked_mul(offset_unit)?,
            path: OsStr::from_bytes(deleted_name.unwrap_or(name)).into(),
            deleted: deleted_name.is_some(),
        });
    }
    Some(files)
}
