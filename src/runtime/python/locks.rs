//! What a Python thread waits for, and which locks its frames hold.
//!
//! Python builds its locks, queues and joins on one kind of semaphore. The innermost frames tell
//! which of them a wait is for, and their slots have the object.

use super::frames::PythonFrame;
use super::objects::{Item, Objects};
use super::threads::{self, State};
use crate::model::wait::{Kind, Object};
use crate::runtime::memory::{WORD, field};
use crate::runtime::{RuntimeOwner, RuntimeWait};

const LOCK: &str = "_thread.lock";
const RLOCK: &str = "_thread.RLock";
const SIMPLE_QUEUE: &str = "_queue.SimpleQueue";

/// How many values of a frame's stack are searched, and how many frames and variables for a name.
const MAX_VALUES: u64 = 32;
const MAX_NAMING_FRAMES: usize = 8;
const MAX_NAMES: usize = 2048;

/// The functions of the standard library that wait on a `Condition` for a purpose of their own.
const BUILT_ON_CONDITIONS: [(&str, &str, Kind); 8] = [
    ("threading.py", "wait", Kind::Condvar),
    ("threading.py", "wait_for", Kind::Condvar),
    ("threading.py", "acquire", Kind::Semaphore),
    ("threading.py", "_wait", Kind::Barrier),
    ("queue.py", "get", Kind::Channel),
    ("queue.py", "put", Kind::Channel),
    ("queue.py", "join", Kind::Channel),
    ("concurrent/futures/_base.py", "result", Kind::Future),
];

/// The wait of a thread on this futex, if that is within its interpreter's GIL.
pub fn for_gil(objects: &Objects, runtime: u64, state: State, futex: u64) -> Option<RuntimeWait> {
    let (memory, layout) = (&objects.memory, objects.layout);
    let gil = match layout.minor {
        ..=11 => field(runtime, layout.gil)?,
        12.. => memory.pointer(state.interpreter, layout.gil)?,
    };
    if futex.wrapping_sub(gil) >= layout.gil_size {
        return None;
    }

    let address = field(gil, layout.gil_holder)?;
    let is_locked = memory.u32(gil, layout.gil_locked)? == 1;
    let token = if is_locked {
        memory.u32(address, 0)?
    } else {
        0
    };
    Some(RuntimeWait {
        object: Object {
            address: Some(gil),
            ..Object::of_kind(Kind::Gil)
        },
        owner: RuntimeOwner::Token { address, token },
    })
}

/// The wait of a thread on this futex, if it is for an object of Python's. `frames` are innermost
/// first.
pub fn for_object(objects: &Objects, frames: &[&PythonFrame], futex: u64) -> Option<RuntimeWait> {
    let innermost = frames.first()?;
    let function = innermost.code.is_in("threading.py");
    let function = function.then(|| innermost.code.short_name());
    if let Some("join" | "_wait_for_tstate_lock" | "_shutdown") = function {
        return Some(join(objects, innermost));
    }

    let (lock, type_name) = awaited_object(objects, innermost, futex)?;
    let (kind, address, owner) = match type_name {
        RLOCK => (Kind::Mutex, lock, owner_of_rlock(objects, lock)?),
        SIMPLE_QUEUE => (Kind::Channel, lock, RuntimeOwner::NotRecorded),
        _ if function == Some("wait") => {
            let (kind, address) = purpose_of_condition(objects, frames)?;
            (kind, address, RuntimeOwner::NotRecorded)
        }
        _ => (Kind::Mutex, lock, RuntimeOwner::NotRecorded),
    };

    let name = name_of(objects, frames, address).or_else(|| objects.type_name(address));
    let object = Object {
        address: Some(address),
        name,
        ..Object::of_kind(kind)
    };
    Some(RuntimeWait { object, owner })
}

fn join(objects: &Objects, frame: &PythonFrame) -> RuntimeWait {
    let thread = frame.first_argument(objects);
    let id_field = thread.and_then(|thread| {
        let ident = objects.integer(objects.attribute(thread, "_ident")?)?;
        threads::id_field(objects, ident as u64)
    });
    RuntimeWait {
        object: Object {
            address: thread,
            ..Object::of_kind(Kind::Join)
        },
        owner: id_field.map_or(RuntimeOwner::NotRecorded, RuntimeOwner::Id),
    }
}

/// In every version, the holder's ident follows the lock proper.
fn owner_of_rlock(objects: &Objects, lock: u64) -> Option<RuntimeOwner> {
    let address = field(lock, objects.layout.object_header + WORD)?;
    let token = objects.memory.u32(address, 0)?;
    Some(RuntimeOwner::Token { address, token })
}

/// The object among a frame's slots that a futex belongs to, and its type. Some slots are stale, but
/// only one object can fit.
fn awaited_object(
    objects: &Objects,
    frame: &PythonFrame,
    futex: u64,
) -> Option<(u64, &'static str)> {
    // From 3.13 on a thread may sleep on a semaphore of its own, which follows the address of what it
    // waits for.
    let parked_on = objects.memory.pointer(futex.checked_sub(WORD)?, 0);
    let targets = [
        Some(futex),
        parked_on.filter(|_| objects.layout.minor >= 13),
    ];
    let fits = |object: u64| {
        let size = objects.size_of(object).unwrap_or(0);
        let mut targets = targets.into_iter().flatten();
        targets.any(|it| it.wrapping_sub(object) < size || objects.body(object, 0) == Some(it))
    };

    let values = frame.code.variables..frame.code.variables + MAX_VALUES;
    let slots = values.chain(0..frame.code.variables);
    slots
        .filter_map(|index| frame.slot(objects, index))
        .find_map(|slot| {
            let object = receiver_of(objects, slot).unwrap_or(slot);
            let name = objects.type_name(object)?;
            let known = [LOCK, RLOCK, SIMPLE_QUEUE]
                .into_iter()
                .find(|&it| it == name)?;
            fits(object).then_some((object, known))
        })
}

/// The object of a bound method that is written in C.
fn receiver_of(objects: &Objects, method: u64) -> Option<u64> {
    let is_method = objects.type_name(method)?.starts_with("builtin_");
    is_method.then(|| objects.memory.pointer(method, objects.layout.method_self))?
}

/// The kind of a wait in `Condition.wait`, and the object that the user's code has called.
fn purpose_of_condition(objects: &Objects, frames: &[&PythonFrame]) -> Option<(Kind, u64)> {
    let kind_of = |frame: &PythonFrame| {
        let mut known = BUILT_ON_CONDITIONS.iter();
        let code = &frame.code;
        let row = known.find(|(file, name, _)| code.short_name() == *name && code.is_in(file))?;
        Some(row.2)
    };
    let waiting = frames.iter().map_while(|&it| Some((kind_of(it)?, it)));

    // A barrier's `_wait` is called by its `wait`.
    let (kind, frame) = waiting.max_by_key(|&(kind, _)| kind != Kind::Condvar)?;
    Some((kind, frame.first_argument(objects)?))
}

/// `cache_lock` for a global variable, or `Pool._lock` for an attribute of a frame's `self`.
pub fn name_of(objects: &Objects, frames: &[&PythonFrame], object: u64) -> Option<String> {
    let key_in = |items: &mut dyn Iterator<Item = Item>| {
        objects.string(items.take(MAX_NAMES).find(|it| it.value == object)?.key)
    };
    frames.iter().take(MAX_NAMING_FRAMES).find_map(|frame| {
        let globals = objects.layout.frame_globals;
        let globals = objects.memory.pointer(frame.address, globals)?;
        key_in(&mut objects.dict(globals)).or_else(|| {
            let owner = frame.first_argument(objects)?;
            let attribute = key_in(&mut objects.attributes(owner))?;
            Some(format!("{}.{attribute}", objects.type_name(owner)?))
        })
    })
}

/// The locks that a frame has taken by `with`, and is still within the block of.
///
/// The block keeps the lock's `__exit__` on the frame's stack: as a bound method, or from 3.14 on as
/// a descriptor with the lock after it.
pub fn held_by(objects: &Objects, frame: &PythonFrame) -> Vec<u64> {
    let first = frame.code.variables;
    let depth = frame.block_depth(objects).unwrap_or(0).min(MAX_VALUES);
    let lock_at = |index| {
        let method = frame.slot(objects, index)?;
        let object = if objects.is_a(method, "method_descriptor") {
            frame.slot(objects, index + 1)?
        } else {
            receiver_of(objects, method)?
        };
        objects.is_a(object, LOCK).then_some(object)
    };
    (first..first + depth).filter_map(lock_at).collect()
}

/// Whether the thread is in `Condition.wait`, which gives up a lock that a `with` block has taken.
pub fn may_have_lent_lock(frames: &[&PythonFrame]) -> bool {
    let mut innermost = frames.iter().take(2);
    innermost.any(|it| it.code.short_name() == "wait" && it.code.is_in("threading.py"))
}
