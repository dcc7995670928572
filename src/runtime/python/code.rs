//! Code objects. Each is read once, and recognised afterwards by a few of its fields, because another
//! may come to have its address.

use super::objects::Objects;
use super::tables;
use crate::model::script::{Language, ScriptFunction};
use crate::runtime::memory::field;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The cache is emptied when it has this many bytes of tables and bytecode, or this many entries.
const MAX_CACHED_BYTES: usize = 32 << 20;
const MAX_CACHED: usize = 1 << 16;
/// Of longer bytecode or tables, only so many bytes are read.
const MAX_BYTES: u64 = 4 << 20;
/// A function with more variables than this is taken to be damaged.
pub const MAX_VARIABLES: u64 = 1 << 12;

/// Bits of a code object's flags.
const HAS_STAR_ARGUMENTS: u32 = 0x0c;
const CAN_SUSPEND: u32 = 0x2a0;

pub struct Code {
    pub address: u64,
    pub function: Arc<ScriptFunction>,
    /// Where its instructions are in the target.
    pub start: u64,
    pub instructions: u64,
    /// A frame that has not come to this instruction is still being set up, and no traceback has it.
    pub first_traceable: u64,
    /// How many slots of a frame hold variables, and how many of those are arguments. The stack of
    /// values follows them.
    pub variables: u64,
    pub arguments: u64,
    /// It is that of a generator or a coroutine.
    pub can_suspend: bool,
    identity: Identity,
    minor: u8,
    bytecode: Vec<u8>,
    lines: Vec<u8>,
    handlers: Vec<u8>,
}

/// The addresses of the name, the file and the table of lines, and the first line.
type Identity = [u64; 4];

#[derive(Default)]
pub struct Codes {
    by_address: FxHashMap<u64, Arc<Code>>,
    bytes: usize,
}

impl Codes {
    /// `None` if there is no code object at the address.
    pub fn get(&mut self, objects: &Objects, address: u64) -> Option<Arc<Code>> {
        let identity = identity_of(objects, address)?;
        if let Some(known) = self.by_address.get(&address)
            && known.identity == identity
        {
            return Some(Arc::clone(known));
        }

        let code = Arc::new(Code::read(objects, address, identity)?);
        if self.bytes > MAX_CACHED_BYTES || self.by_address.len() > MAX_CACHED {
            *self = Codes::default();
        }
        self.bytes += code.bytecode.len() + code.lines.len() + code.handlers.len();
        self.by_address.insert(address, Arc::clone(&code));
        Some(code)
    }
}

fn identity_of(objects: &Objects, code: u64) -> Option<Identity> {
    let (memory, layout) = (&objects.memory, objects.layout);
    Some([
        memory.pointer(code, layout.code_name)?,
        memory.pointer(code, layout.code_file)?,
        memory.pointer(code, layout.code_lines)?,
        memory.u32(code, layout.code_first_line)?.into(),
    ])
}

impl Code {
    fn read(objects: &Objects, address: u64, identity: Identity) -> Option<Code> {
        let (memory, layout) = (&objects.memory, objects.layout);
        if !objects.is_a(address, "code") {
            return None;
        }
        let [name, file, lines, first_line] = identity;
        let function = ScriptFunction {
            language: Language::Python,
            name: objects.string(name)?,
            file: Some(objects.string(file)?),
            first_line: Some(first_line as u32),
        };

        let (start, instructions, first_traceable, handlers) = if layout.minor >= 11 {
            (
                field(address, layout.code_bytes)?,
                objects.body(address, 0)?,
                memory.u32(address, layout.code_first_traceable)?.into(),
                objects.bytes(memory.pointer(address, layout.code_handlers)?, MAX_BYTES)?,
            )
        } else {
            let bytes = memory.pointer(address, layout.code_bytes)?;
            let start = field(bytes, layout.bytes_data)?;
            (start, objects.body(bytes, 0)? / 2, 0, Vec::new())
        };

        let flags = memory.u32(address, layout.code_flags)?;
        let arguments = [
            memory.u32(address, layout.code_arguments)?,
            memory.u32(address, layout.code_keywords)?,
            (flags & HAS_STAR_ARGUMENTS).count_ones(),
        ];
        Some(Code {
            address,
            function: Arc::new(function),
            start,
            instructions,
            first_traceable,
            variables: names_of_variables(objects, address)?.len() as u64,
            arguments: arguments.into_iter().map(u64::from).sum(),
            can_suspend: flags & CAN_SUSPEND != 0,
            identity,
            minor: layout.minor,
            bytecode: memory.bytes(start, 0, 2 * instructions.min(MAX_BYTES / 2))?,
            lines: objects.bytes(lines, MAX_BYTES)?,
            handlers,
        })
    }

    /// `None` is the place before the first instruction.
    pub fn line(&self, instruction: Option<u64>) -> Option<u32> {
        let first_line = self.function.first_line?;
        match instruction {
            Some(index) => tables::line(self.minor, &self.lines, first_line, index),
            None => Some(first_line),
        }
    }

    pub fn opcode(&self, instruction: u64) -> Option<u8> {
        let offset = instruction.checked_mul(2)?;
        self.bytecode.get(offset as usize).copied()
    }

    /// See [`tables::protected_depth`].
    pub fn protected_depth(&self, instruction: u64) -> u64 {
        tables::protected_depth(&self.handlers, instruction)
    }

    /// The name without its class.
    pub fn short_name(&self) -> &str {
        let name = &self.function.name;
        name.rsplit('.').next().unwrap_or(name)
    }

    /// Whether its file has this path within the standard library.
    pub fn is_in(&self, path: &str) -> bool {
        let file = self.function.file.as_deref().unwrap_or_default();
        let directory = file.strip_suffix(path).and_then(|it| it.strip_suffix('/'));
        directory.is_some_and(|it| crate::text::file_name(it).starts_with("python3"))
    }
}

/// The string for each slot of a frame that holds a variable.
pub fn names_of_variables(objects: &Objects, code: u64) -> Option<Vec<u64>> {
    let layout = objects.layout;
    let tuples = [layout.code_variables, layout.code_cells, layout.code_free];

    let mut names = Vec::new();
    for offset in tuples.into_iter().filter(|&offset| offset != 0) {
        let tuple = objects.memory.pointer(code, offset)?;
        names.extend(objects.tuple(tuple, MAX_VARIABLES)?);
    }
    (names.len() < MAX_VARIABLES as usize).then_some(names)
}
