//! Damage to the cores of real programs, which is how the readers of runtimes, containers, guards and heaps
//! get their input. A core is too large to be an input itself, so an input says which of its words to change.

use crate::exercise;
use rstack_tools::dump::Dumper;
use std::cell::RefCell;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::{LazyLock, OnceLock};
use tempfile::NamedTempFile;

thread_local! {
    /// They keep the programs' debug information, which would take most of each run to read again.
    static DUMPERS: RefCell<[Dumper; 2]> = RefCell::new([false, true].map(exercise::dumper));
}

/// A copy of a core that only this process changes.
struct Core {
    file: NamedTempFile,
    /// The words that are not zero, each with its offset.
    words: Vec<(u64, u64)>,
}

impl Core {
    fn copy_of(path: &std::path::Path) -> Core {
        let bytes = fs::read(path).unwrap();
        let file = NamedTempFile::new_in(std::env::var_os("FUZZ_COPIES").unwrap()).unwrap();
        fs::write(&file, &bytes).unwrap();

        let words = bytes.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
        let words = (0..).step_by(8).zip(words).filter(|&(_, word)| word != 0);
        Core {
            file,
            words: words.collect(),
        }
    }

    fn word(&self, number: u32) -> (u64, u64) {
        self.words[number as usize % self.words.len()]
    }
}

fn write(file: &File, (offset, word): (u64, u64)) {
    file.write_all_at(&word.to_le_bytes(), offset).unwrap();
}

/// `choice` picks the core, and whether its memory is explained. Each patch has the number of a word and an
/// operand, whose lowest bits say what becomes of the word.
pub fn exercise(choice: u8, patches: &[u8]) {
    static CORES: LazyLock<Vec<(std::path::PathBuf, OnceLock<Core>)>> = LazyLock::new(|| {
        let entries = fs::read_dir(std::env::var_os("FUZZ_CORES").unwrap()).unwrap();
        let mut paths = Vec::from_iter(entries.map(|it| it.unwrap().path()));
        paths.sort();
        paths.into_iter().map(|it| (it, OnceLock::new())).collect()
    });
    let (path, core) = &CORES[usize::from(choice / 2) % CORES.len()];
    let core = core.get_or_init(|| Core::copy_of(path));

    let numbers = Vec::from_iter(
        patches
            .as_chunks()
            .0
            .iter()
            .map(|it| u32::from_le_bytes(*it)),
    );
    let patches = numbers.as_chunks().0;
    for &[number, operand] in patches {
        let (offset, word) = core.word(number);
        let new = match operand % 4 {
            0 => 0,
            1 => word ^ 1 << (operand / 4 % 64),
            2 => i64::from(operand as i32 >> 2) as u64,
            // A pointer then leads to something real, and often into a cycle.
            _ => core.word(number.wrapping_add(operand / 4 % 16)).1,
        };
        write(core.file.as_file(), (offset, new));
    }

    DUMPERS.with_borrow_mut(|dumpers| {
        exercise::core_with(&mut dumpers[usize::from(choice % 2)], core.file.path(), None)
    });
    for &[number, _] in patches {
        write(core.file.as_file(), core.word(number));
    }
}
