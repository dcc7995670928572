//! Rust's locks, cells and values that are made on first use.

use super::{Contents, DecodeError, Decoded, Namespace};
use crate::value::ValueReader;
use crate::value::data::Value;

const UNINITIALISED: Contents = Contents::Literal("<uninitialised>");

/// The locks have moved from one module to another.
pub const NAMESPACES: &[Namespace] = &[
    Namespace {
        prefix: "std::sync::poison::mutex::",
        types: &[("Mutex<*", mutex)],
    },
    Namespace {
        prefix: "std::sync::mutex::",
        types: &[("Mutex<*", mutex)],
    },
    Namespace {
        prefix: "std::sync::poison::rwlock::",
        types: &[("RwLock<*", rwlock)],
    },
    Namespace {
        prefix: "std::sync::rwlock::",
        types: &[("RwLock<*", rwlock)],
    },
    Namespace {
        prefix: "std::sync::once_lock::",
        types: &[("OnceLock<*", once)],
    },
    Namespace {
        prefix: "std::sync::lazy_lock::",
        types: &[("LazyLock<*", once)],
    },
    Namespace {
        prefix: "core::cell::",
        types: &[("RefCell<*", ref_cell)],
    },
    Namespace {
        prefix: "std::sys::thread_local::native::lazy::",
        types: &[("Storage<*", lazy_local)],
    },
    Namespace {
        prefix: "std::sys::thread_local::native::eager::",
        types: &[("Storage<*", eager_local)],
    },
];

fn own_field(reader: &mut ValueReader, value: &Value, name: &str) -> Decoded<Value> {
    let field = reader.find_member(value, |_| false, |member, _| member.is_named(name));
    field.ok_or(DecodeError::UnknownLayout)
}

/// What a lock guards may be half changed while it is held, so its state is noted.
fn lock(
    reader: &mut ValueReader,
    lock: &Value,
    word: &str,
    describe: fn(u64) -> Option<&'static str>,
) -> Decoded<Contents> {
    let (inner, poison) = (
        own_field(reader, lock, "inner")?,
        own_field(reader, lock, "poison")?,
    );
    let state = describe(reader.field_number(&inner, word)?);
    let is_poisoned = poison.ty.size == Some(1) && reader.byte(&poison.storage)? != 0;

    let notes = Vec::from_iter(state.into_iter().chain(is_poisoned.then_some("poisoned")));
    Ok(Contents::Noted(
        own_field(reader, lock, "data")?,
        notes.join(", "),
    ))
}

fn mutex(reader: &mut ValueReader, mutex: &Value) -> Decoded<Contents> {
    lock(reader, mutex, "futex", |word| {
        (word != 0).then_some("locked")
    })
}

/// The lowest 30 bits count the readers, and are all set for a writer.
fn rwlock(reader: &mut ValueReader, rwlock: &Value) -> Decoded<Contents> {
    const WRITER: u64 = (1 << 30) - 1;

    lock(reader, rwlock, "state", |word| match word & WRITER {
        0 => None,
        WRITER => Some("locked"),
        _ => Some("locked for reading"),
    })
}

fn ref_cell(reader: &mut ValueReader, cell: &Value) -> Decoded<Contents> {
    let borrows = own_field(reader, cell, "borrow")?;
    let is_changing = (reader.word(&borrows, 0)? as i64) < 0;
    let note = if is_changing { "borrowed mutably" } else { "" };
    Ok(Contents::Noted(
        own_field(reader, cell, "value")?,
        note.into(),
    ))
}

/// The number that stands for a complete `Once` has changed twice.
fn once(reader: &mut ValueReader, cell: &Value) -> Decoded<Contents> {
    let once = own_field(reader, cell, "once")?;
    let (state, complete) = match reader.field_number(&once, "state_and_queued") {
        Ok(state) => match cell.ty.rust_version().ok_or(DecodeError::UnknownLayout)? {
            90.. => (state, 0),
            _ => (state, 3),
        },
        Err(_) => (reader.field_number(&once, "state")?, 4),
    };
    if state != complete {
        return Ok(UNINITIALISED);
    }

    let holder = own_field(reader, cell, "value").or_else(|_| own_field(reader, cell, "data"))?;
    Ok(Contents::wrapping(
        holder.with_type(&reader.argument(cell, 0)?),
    ))
}

/// The static behind a `thread_local!` whose value is made on first use.
fn lazy_local(reader: &mut ValueReader, storage: &Value) -> Decoded<Contents> {
    let state = own_field(reader, storage, "state")?;
    let state = reader.field_where(&state, |_, ty| ty.bare_name() == "State")?;
    let variant = reader.variant(&state)?.ok_or(DecodeError::UnknownLayout)?;
    if variant.ty.bare_name() != "Alive" {
        return Ok(UNINITIALISED);
    }

    // The value used to be part of the state.
    let holder =
        own_field(reader, storage, "value").or_else(|_| own_field(reader, &variant, "__0"))?;
    Ok(Contents::wrapping(
        holder.with_type(&reader.argument(storage, 0)?),
    ))
}

fn eager_local(reader: &mut ValueReader, storage: &Value) -> Decoded<Contents> {
    own_field(reader, storage, "val").map(Contents::wrapping)
}
