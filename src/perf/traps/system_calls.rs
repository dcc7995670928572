//! A record for each system call of one process, from two programs on the kernel's tracepoints. The
//! first notes when a call begins, and the second writes the record as it ends. It takes root.

use super::assembler::Register::{Frame, R0, R1, R2, R3, R4, R6, R7, R8};
use super::assembler::{Code, Helper, Jump, Test};
use super::output::{Output, TRACED};
use super::rings::{Batch, Room};
use super::{Trap, Traps};
use crate::arch::syscall::{PC_REGISTER, SP_REGISTER};
use crate::model::{MILLISECOND, Nanos};
use crate::perf::RawSample;
use crate::sys::bpf::{Link, Map, MapKind, Program, Trigger};
use crate::sys::{self, Tid};
use crate::target::Process;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// So many threads can be in a call at once.
const MAX_CALLS: u32 = 1 << 16;
/// The calls from one pc and sp get the whole stack once in this time. They can save up for so many.
const WHOLE_STACK_INTERVAL: i32 = MILLISECOND as i32;
const WHOLE_STACK_BURST: i32 = 64;
const MAX_POSITIONS: u32 = 1 << 13;

// Slots of the programs' stack.
const THREAD: i16 = -32;
const POSITION: i16 = -48;
const SCRATCH: i16 = -56;

pub struct SystemCalls {
    _links: [Link; 2],
    tables: Tables,
}

struct Tables {
    output: Output,
    /// By thread, the start and the number of the call that it is in.
    calls: Map<8, 16>,
    /// By pc and sp, the time up to which the allowance of whole stacks is spent.
    allowances: Map<16, 8>,
    /// Its one entry is not 0 during a pause. A call that has begun before is still recorded.
    pause: Map<4, 8>,
    filter: Filter,
}

/// How a program knows the process.
struct Filter {
    /// The device and the inode of the pid namespace, unless that is the machine's.
    namespace: Option<(u64, u64)>,
    pid: Tid,
}

impl SystemCalls {
    pub fn open(process: &Process, room: Room) -> io::Result<SystemCalls> {
        let tables = Tables {
            output: Output::open(room)?,
            calls: Map::new(MapKind::Hash, MAX_CALLS)?,
            allowances: Map::new(MapKind::Cache, MAX_POSITIONS)?,
            pause: Map::new(MapKind::Array, 1)?,
            filter: Filter::of(process)?,
        };

        let link = |code: Vec<u64>, name| {
            Program::load(Trigger::RawTracepoint, &code)?.link_to_tracepoint(name)
        };
        // The exits come first, so that no call begins without its end being seen.
        let exits = link(tables.at_exit(), c"sys_exit")?;
        let entries = link(tables.at_entry(), c"sys_enter")?;
        Ok(SystemCalls {
            _links: [entries, exits],
            tables,
        })
    }

    /// When the call of a record began, and its number.
    pub fn start_and_number(sample: &RawSample) -> (Nanos, i64) {
        let [start, number] = sample.traced;
        (start, number as i64)
    }
}

impl Traps for SystemCalls {
    fn add(&mut self, _: &[Trap]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn set_armed(&mut self, is_armed: bool) -> io::Result<()> {
        let is_paused = u64::from(!is_armed);
        self.tables.pause.set([0; 4], is_paused.to_ne_bytes())
    }

    fn take(&mut self, timeout: Duration) -> Batch {
        self.tables.output.take(timeout)
    }
}

impl Filter {
    fn of(process: &Process) -> io::Result<Filter> {
        let pid = process.pid();
        if sys::tracefs::has_our_ids() {
            let namespace = None;
            return Ok(Filter { namespace, pid });
        }

        let namespace = std::fs::metadata(process.path("ns/pid"))?;
        Ok(Filter {
            namespace: Some((namespace.dev(), namespace.ino())),
            pid: process.own_tid(pid).ok_or(io::ErrorKind::NotFound)?,
        })
    }

    /// Begins a program. It takes the jump in any other process, and otherwise has its context in `R6`
    /// and an id of the thread in [`THREAD`].
    fn begin(&self, code: &mut Code) -> Jump {
        code.set(R6, R1);
        if let Some((device, inode)) = self.namespace {
            // In another namespace this gives zeros.
            code.set_word(R1, device);
            code.set_word(R2, inode);
            code.point(R3, THREAD);
            code.set(R4, 8);
            code.call(Helper::IdsInNamespace);
            code.load(R0, Frame, THREAD);
        } else {
            code.call(Helper::Ids);
            code.store(Frame, THREAD, R0);
        }
        code.shift_right(R0, 32);
        code.jump_if(R0, Test::Differs, self.pid)
    }
}

impl Tables {
    /// The context has the address of the registers, and then the call's number.
    fn at_entry(&self) -> Vec<u64> {
        let mut code = Code::default();
        let mut to_end = vec![self.filter.begin(&mut code)];

        code.store(Frame, SCRATCH, 0);
        code.call_on_map(Helper::MapLookup, self.pause.descriptor(), SCRATCH);
        to_end.push(code.jump_if(R0, Test::Equal, 0));
        code.load(R1, R0, 0);
        to_end.push(code.jump_if(R1, Test::Differs, 0));

        code.load(R1, R6, 8);
        for never_returns in [libc::SYS_exit, libc::SYS_exit_group] {
            to_end.push(code.jump_if(R1, Test::Equal, never_returns as i32));
        }
        code.store(Frame, TRACED[1], R1);
        code.call(Helper::Now);
        code.store(Frame, TRACED[0], R0);

        code.point(R3, TRACED[0]);
        code.set(R4, 0);
        code.call_on_map(Helper::MapUpdate, self.calls.descriptor(), THREAD);
        to_end.push(code.jump_if(R0, Test::Equal, 0));
        self.output.count_loss(&mut code);
        code.finish(to_end)
    }

    fn at_exit(&self) -> Vec<u64> {
        let mut code = Code::default();
        let mut to_end = vec![self.filter.begin(&mut code)];

        code.call_on_map(Helper::MapLookup, self.calls.descriptor(), THREAD);
        to_end.push(code.jump_if(R0, Test::Equal, 0));
        code.load(R7, R0, 0);
        code.store(Frame, TRACED[0], R7);
        code.load(R1, R0, 8);
        code.store(Frame, TRACED[1], R1);
        code.call_on_map(Helper::MapDelete, self.calls.descriptor(), THREAD);

        let spent = self.take_allowance(&mut code);
        to_end.push(self.output.write_whole(&mut code));
        code.land(spent);
        self.output.write_brief(&mut code);
        code.finish(to_end)
    }

    /// Adds code that pays for one whole stack at the time in `R7`, or else takes the jump.
    fn take_allowance(&self, code: &mut Code) -> Jump {
        let allowances = self.allowances.descriptor();
        code.load(R8, R6, 0);
        for (slot, register) in [(POSITION, PC_REGISTER), (POSITION + 8, SP_REGISTER)] {
            code.point(R1, slot);
            code.set(R2, 8);
            code.set(R3, R8);
            code.add(R3, register as i32);
            code.call(Helper::ReadKernel);
        }

        code.call_on_map(Helper::MapLookup, allowances, POSITION);
        let known = code.jump_if(R0, Test::Differs, 0);
        code.point(R3, TRACED[0]);
        code.set(R4, 0);
        code.call_on_map(Helper::MapUpdate, allowances, POSITION);
        let first = code.jump();

        code.land(known);
        code.load(R1, R0, 0);
        code.set(R2, R7);
        code.add(R2, WHOLE_STACK_BURST * WHOLE_STACK_INTERVAL);
        let spent = code.jump_if(R1, Test::Above, R2);
        let in_debt = code.jump_if(R1, Test::Above, R7);
        code.set(R1, R7);
        code.land(in_debt);
        code.add(R1, WHOLE_STACK_INTERVAL);
        code.store(R0, 0, R1);

        code.land(first);
        spent
    }
}
