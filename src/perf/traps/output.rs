//! Where our BPF programs leave their records, and the code with which they do it.
//!
//! A record goes to a ring with much of its thread's stack. If that ring is full, or the program has
//! no use for so much, it goes to a second ring with the top of the stack only. So a burst of hits
//! costs stacks long before it costs counts.

use super::assembler::Register::{Frame, R0, R1, R2, R3, R4, R5, R6};
use super::assembler::{Code, Helper, Jump, Test};
use super::rings::{Batch, Rings, Room};
use crate::perf::record::{Callchain, Format};
use crate::sys;
use crate::sys::bpf::{Map, MapKind};
use crate::sys::perf::Scope;
use crate::sys::perf::bindings::{PERF_COUNT_SW_BPF_OUTPUT, PERF_TYPE_SOFTWARE, perf_event_attr};
use std::io;
use std::time::Duration;

pub const BRIEF_STACK_BYTES: u32 = 256;
const FORMAT: Format = Format {
    stack_bytes: 32 << 10,
    with_traced: true,
    callchain: Callchain::None,
    ..Format::STACKS
};

/// The slots of a program's stack that become the two words of `RawSample::traced`. A word of
/// padding comes before them, and a program has the slots below that to itself.
pub const TRACED: [i16; 2] = [-16, -8];
const PADDING: i16 = -24;

pub struct Output {
    rings: Rings,
    whole: Map<4, 4>,
    brief: Map<4, 4>,
    /// Its one entry counts the records for which there was no room.
    losses: Map<4, 8>,
    lost: u64,
}

impl Output {
    pub fn open(room: Room) -> io::Result<Output> {
        sys::bpf::lift_memory_limit();
        let mut rings = Rings::new(FORMAT);
        let mut add_set = |stack_bytes, is_last_resort: bool| {
            let events = Map::new(MapKind::Events, sys::own::configured_cpus() as u32)?;
            let mut attributes = perf_event_attr {
                type_: PERF_TYPE_SOFTWARE,
                config: PERF_COUNT_SW_BPF_OUTPUT.into(),
                ..Default::default()
            };
            attributes.sample_period = 1;
            FORMAT.apply(&mut attributes);
            attributes.sample_stack_user = stack_bytes;

            let known = rings.by_cpu().len();
            let largest_stack = is_last_resort.then_some(stack_bytes);
            rings.add_set(attributes, Scope::Cpu, room, largest_stack)?;
            for (cpu, ring) in rings.by_cpu().skip(known) {
                events.set(cpu.to_ne_bytes(), ring.event().descriptor().to_ne_bytes())?;
            }
            io::Result::Ok(events)
        };

        Ok(Output {
            whole: add_set(FORMAT.stack_bytes, false)?,
            brief: add_set(BRIEF_STACK_BYTES, true)?,
            losses: Map::new(MapKind::Array, 1)?,
            lost: 0,
            rings,
        })
    }

    pub fn take(&mut self, timeout: Duration) -> Batch {
        let mut batch = self.rings.take(timeout);
        let lost = self
            .losses
            .get([0; 4])
            .map_or(self.lost, u64::from_ne_bytes);
        batch.lost = lost - std::mem::replace(&mut self.lost, lost);
        batch.has_holes |= batch.lost > 0;
        batch
    }

    /// Adds code that writes a record with the whole stack, and takes the jump if it has. Like the
    /// next, it needs the program's context in `R6`.
    pub fn write_whole(&self, code: &mut Code) -> Jump {
        write(code, &self.whole)
    }

    /// Adds code that writes a record with the top of the stack, or else counts a loss.
    pub fn write_brief(&self, code: &mut Code) {
        let written = write(code, &self.brief);
        self.count_loss(code);
        code.land(written);
    }

    pub fn count_loss(&self, code: &mut Code) {
        code.store(Frame, PADDING, 0);
        code.call_on_map(Helper::MapLookup, self.losses.descriptor(), PADDING);
        let missing = code.jump_if(R0, Test::Equal, 0);
        code.set(R1, 1);
        code.add_atomically(R0, R1);
        code.land(missing);
    }
}

fn write(code: &mut Code, events: &Map<4, 4>) -> Jump {
    const THIS_CPU: u64 = 0xffff_ffff;

    code.store(Frame, PADDING, 0);
    code.set(R1, R6);
    code.set_map(R2, events.descriptor());
    code.set_word(R3, THIS_CPU);
    code.point(R4, PADDING);
    code.set(R5, i32::from(-PADDING));
    code.call(Helper::PerfOutput);
    code.jump_if(R0, Test::Equal, 0)
}
