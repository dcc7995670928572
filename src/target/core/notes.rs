//! The notes of a core: its threads, its mapped files and its signal.

use super::{FatalSignal, SavedThread};
use crate::arch::syscall::Syscall;
use crate::arch::{self, OtherRegisters, Registers};
use crate::elf::{clipped, string_at};
use crate::sys::Tid;
use crate::target::auxiliary_value;
use crate::text;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::NoteIterator;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const MAX_FILES: usize = 1 << 22;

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
    /// The one that got the signal, if there is one.
    pub first_thread: Option<Tid>,
    pub signal: Option<FatalSignal>,
    pub files: Vec<MappedFile>,
    pub entry: Option<u64>,
    pub vdso: Option<u64>,
    /// An address on the main thread's stack.
    pub on_stack: Option<u64>,
    /// The thread that the notes which follow are about.
    current: Option<Tid>,
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

impl Notes {
    /// Takes in one note segment. Returns whether all of it made sense.
    pub fn add(&mut self, segment: &[u8]) -> bool {
        let Ok(mut notes) = NoteIterator::<FileHeader64<LE>>::new(LE, 4, segment) else {
            return false;
        };
        let mut is_sound = true;
        loop {
            match notes.next() {
                Ok(Some(note)) if note.name() == b"CORE" => {
                    is_sound &= self.note(note.n_type(LE), note.desc()).is_some()
                }
                Ok(Some(_)) => {}
                Ok(None) => return is_sound,
                Err(_) => return false,
            }
        }
    }

    /// The offsets are those in `elf_prstatus`, `elf_prpsinfo` and `siginfo_t`.
    fn note(&mut self, kind: elf::NoteType, bytes: &[u8]) -> Option<()> {
        match kind {
            elf::NT_PRSTATUS => {
                self.current = None;
                let tid = Some(Tid::from_le_bytes(field(bytes, 32)?)).filter(|&tid| tid > 0)?;
                let saved = arch::saved_registers(bytes.get(112..)?)?;
                let thread = SavedThread {
                    registers: Registers::of_stopped(&saved),
                    other_registers: OtherRegisters::of_stopped(&saved),
                    returning: Syscall::returning(&saved),
                };
                if self.first_thread.is_none() {
                    self.first_thread = Some(tid);
                    self.signal =
                        FatalSignal::new(i16::from_le_bytes(field(bytes, 12)?).into(), tid);
                }
                self.threads.insert(tid, thread);
                self.current = Some(tid);
            }
            elf::NT_FPREGSET => self
                .threads
                .get_mut(&self.current?)?
                .other_registers
                .set_vectors(bytes),
            elf::NT_PRPSINFO => {
                let string = |offset, size| {
                    text::from_bytes(string_at(&[clipped(bytes, offset, size), &[0]].concat(), 0))
                };
                self.pid = Some(Tid::from_le_bytes(field(bytes, 24)?));
                (self.command, self.command_line) =
                    (string(40, 16), string(56, 80).trim_end().to_owned());
            }
            elf::NT_SIGINFO => {
                let number = i32::from_le_bytes(field(bytes, 0)?);
                let is_its = |signal: &&mut FatalSignal| {
                    Some(signal.tid) == self.current && signal.number == number
                };
                if let Some(signal) = self.signal.as_mut().filter(is_its) {
                    signal.explain(
                        i32::from_le_bytes(field(bytes, 8)?),
                        u64::from_le_bytes(field(bytes, 16)?),
                    );
                }
            }
            elf::NT_AUXV => {
                [self.entry, self.vdso, self.on_stack] =
                    [libc::AT_ENTRY, libc::AT_SYSINFO_EHDR, libc::AT_RANDOM]
                        .map(|key| auxiliary_value(bytes, key));
            }
            elf::NT_FILE => self.files = mapped_files(bytes)?,
            _ => {}
        }
        Some(())
    }
}

/// A count and a page size, three words for each mapping, and then their paths.
fn mapped_files(bytes: &[u8]) -> Option<Vec<MappedFile>> {
    let word = |index: usize| field(bytes, 8 * index).map(u64::from_le_bytes);
    let (count, page_size) = (
        Some(word(0)? as usize).filter(|&count| count <= MAX_FILES)?,
        word(1)?,
    );
    let names = bytes.get(8 * (2 + 3 * count)..)?.split(|&byte| byte == 0);
    let file = |(index, name): (usize, &[u8])| {
        let kept = name.strip_suffix(b" (deleted)");
        Some(MappedFile {
            range: word(2 + 3 * index)?..word(3 + 3 * index)?,
            offset: word(4 + 3 * index)?.checked_mul(page_size)?,
            path: OsStr::from_bytes(kept.unwrap_or(name)).into(),
            deleted: kept.is_some(),
        })
    };
    (0..count).zip(names).map(file).collect()
}
