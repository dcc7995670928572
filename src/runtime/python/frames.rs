//! One thread's Python frames, as the interpreter has them.

use super::code::{Code, Codes, names_of_variables};
use super::layout::Layout;
use super::objects::Objects;
use super::threads::State;
use crate::runtime::memory::{WORD, field};
use std::sync::Arc;

/// Of a deeper stack, the outer frames are left out.
const MAX_FRAMES: usize = 1 << 14;
/// A frame with an owner from this value on is no function's: it marks where C has called Python.
const FIRST_MARKER_OWNER: u8 = 3;
const OWNED_BY_GENERATOR: u8 = 1;
/// Up to 3.10, a frame has an array of its open `try` and `with` blocks.
const MAX_BLOCKS: u32 = 20;
const BLOCK_SIZE: u64 = 12;
const BLOCK_DEPTH: u64 = 8;

#[derive(Clone)]
pub struct PythonFrame {
    pub address: u64,
    pub code: Arc<Code>,
    /// The index of the instruction that it is at. `None` before the first.
    pub instruction: Option<u64>,
    /// Where that instruction is in the target.
    pub instruction_address: u64,
}

/// The frames that one call of the interpreter's loop runs, innermost first. Up to 3.10 it is one.
#[derive(Clone, Default)]
pub struct Run {
    pub frames: Vec<PythonFrame>,
    /// An address within the machine frame of that call. 3.8 and 3.9 keep none.
    pub anchor: Option<u64>,
}

/// What the chain of frames gives before any of them is looked into.
enum Link {
    Frame(u64),
    /// The end of a run.
    Entry(Option<u64>),
}

/// The links of a thread's frames. They are read first and by themselves, since they change fastest.
pub struct Chain(Vec<Link>);

impl Chain {
    /// `None` if it cannot be followed to its end.
    pub fn read(objects: &Objects, state: State) -> Option<Chain> {
        let (memory, layout) = (&objects.memory, objects.layout);
        let mut cframe = match layout.minor {
            10..=12 => memory.pointer(state.address, layout.state_cframe),
            _ => None,
        };
        let mut frame = match layout.minor {
            11 | 12 => memory.u64(cframe?, layout.state_frame)?,
            _ => memory.u64(state.address, layout.state_frame)?,
        };

        let mut links = Vec::new();
        while frame != 0 && links.len() < MAX_FRAMES {
            memory.u64(frame, layout.frame_instruction)?;
            if layout.minor >= 12 && memory.u8(frame, layout.frame_owner)? >= FIRST_MARKER_OWNER {
                links.push(Link::Entry(Some(frame)));
            } else {
                links.push(Link::Frame(frame));
                let is_entry = match layout.minor {
                    ..=10 => true,
                    11 => memory.u8(frame, layout.frame_is_entry)? != 0,
                    12.. => false,
                };
                if is_entry {
                    links.push(Link::Entry(cframe));
                    cframe = cframe.and_then(|it| memory.pointer(it, layout.cframe_previous));
                }
            }
            frame = memory.u64(frame, layout.frame_previous)?;
        }
        Some(Chain(links))
    }

    pub fn has(&self, frame: &PythonFrame) -> bool {
        let is_it = |link: &Link| matches!(link, Link::Frame(address) if *address == frame.address);
        self.0.iter().any(is_it)
    }

    pub fn is_cut(&self) -> bool {
        self.0.len() >= MAX_FRAMES
    }

    /// Innermost first. `None` if a frame makes no sense.
    pub fn runs(&self, objects: &Objects, codes: &mut Codes) -> Option<Vec<Run>> {
        let mut runs = Vec::new();
        let mut frames = Vec::new();
        for link in &self.0 {
            match *link {
                Link::Frame(address) => {
                    let frame = PythonFrame::read(objects, codes, address)?;
                    frames.extend(frame.is_set_up(objects).then_some(frame));
                }
                Link::Entry(_) if frames.is_empty() => {}
                Link::Entry(anchor) => {
                    let frames = std::mem::take(&mut frames);
                    runs.push(Run { frames, anchor });
                }
            }
        }

        if !frames.is_empty() {
            let anchor = None;
            runs.push(Run { frames, anchor });
        }
        Some(runs)
    }
}

impl PythonFrame {
    pub fn read(objects: &Objects, codes: &mut Codes, address: u64) -> Option<PythonFrame> {
        let (memory, layout) = (&objects.memory, objects.layout);
        let code = objects.referent(memory.u64(address, layout.frame_code)?)?;
        let code = codes.get(objects, code)?;
        let start = start_of_bytecode(objects, address, &code)?;

        // In bytes. Before the first instruction it is a little below 0.
        let offset = match layout.minor {
            ..=9 => i64::from(memory.u32(address, layout.frame_instruction)? as i32),
            10 => 2 * i64::from(memory.u32(address, layout.frame_instruction)? as i32),
            11.. => (memory.u64(address, layout.frame_instruction)?).wrapping_sub(start) as i64,
        };
        let instruction = u64::try_from(offset).ok().map(|offset| offset / 2);
        let is_within = instruction.map_or(offset >= -2, |index| index < code.instructions);

        is_within.then_some(PythonFrame {
            address,
            code,
            instruction,
            instruction_address: start.wrapping_add_signed(offset),
        })
    }

    fn is_set_up(&self, objects: &Objects) -> bool {
        let layout = objects.layout;
        layout.minor < 11
            || self.instruction >= Some(self.code.first_traceable)
            || objects.memory.u8(self.address, layout.frame_owner) == Some(OWNED_BY_GENERATOR)
    }

    /// A frame that has been left stays in memory for a while, and is then at its `return`.
    pub fn is_returning(&self, layout: &Layout) -> bool {
        let opcode = self.instruction.and_then(|index| self.code.opcode(index));
        let returns = [layout.return_value, layout.return_constant];
        opcode.is_some_and(|opcode| opcode != 0 && returns.contains(&opcode.into()))
    }

    pub fn line(&self) -> Option<u32> {
        self.code.line(self.instruction)
    }

    /// The object in a slot. The variables come first, and then the stack of values.
    pub fn slot(&self, objects: &Objects, index: u64) -> Option<u64> {
        let slots = objects.layout.frame_slots;
        objects.referent(objects.memory.item(self.address, slots, index)?)
    }

    /// The first argument, which in a method is `self`.
    pub fn first_argument(&self, objects: &Objects) -> Option<u64> {
        // Up to 3.10, an argument that an inner function shares moves to a later slot of its name.
        let moved = || {
            let names = names_of_variables(objects, self.code.address)?;
            let index = names.iter().rposition(|name| *name == names[0])?;
            self.slot(objects, index as u64)
        };
        let object = self.slot(objects, 0).or_else(moved)?;
        objects
            .outside_cell(object)
            .filter(|_| self.code.arguments > 0)
    }

    /// How many values of its stack belong to the `with`, `for` and `try` blocks that it is in. A
    /// frame that runs does not record the top of its stack, and what is above these may be stale.
    pub fn block_depth(&self, objects: &Objects) -> Option<u64> {
        let (memory, layout) = (&objects.memory, objects.layout);
        if layout.minor >= 11 {
            return Some(self.code.protected_depth(self.instruction?));
        }

        let count = memory.u32(self.address, layout.frame_block_count)?;
        let innermost = u64::from(count.checked_sub(1).filter(|&it| it < MAX_BLOCKS)?);
        let offset = layout.frame_blocks + innermost * BLOCK_SIZE + BLOCK_DEPTH;
        memory.u32(self.address, offset).map(u64::from)
    }

    /// How many slots are in use in a frame that is suspended. `None` in one that runs.
    pub fn used_slots(&self, objects: &Objects) -> Option<u64> {
        let (memory, layout) = (&objects.memory, objects.layout);
        let count = || u64::try_from(memory.u32(self.address, layout.frame_top)? as i32).ok();
        match layout.minor {
            10 => Some(self.code.variables + count()?),
            11..=13 => count(),
            _ => {
                let top = memory.pointer(self.address, layout.frame_top)?;
                Some(top.checked_sub(field(self.address, layout.frame_slots)?)? / WORD)
            }
        }
    }
}

/// Without a GIL, each thread may run a copy of its own from 3.14 on.
fn start_of_bytecode(objects: &Objects, frame: u64, code: &Code) -> Option<u64> {
    let (memory, layout) = (&objects.memory, objects.layout);
    if layout.code_copies == 0 {
        return Some(code.start);
    }

    // The array of the copies begins with its length.
    let index = memory.u32(frame, layout.frame_code_copy)?;
    let copies = memory.pointer(code.address, layout.code_copies)?;
    memory.item(copies, WORD, index.into())
}
