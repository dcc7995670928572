//! The types of Rust's standard library.

use super::{Contents, DecodeError, Decoded, Elements, Namespace, require};
use crate::arch::WORD_SIZE;
use crate::symbol::types::Type;
use crate::value::ValueReader;
use crate::value::data::{Storage, Value};

pub const NAMESPACES: &[Namespace] = &[
    // A wide pointer is a struct in no namespace, and its name is the whole type.
    Namespace {
        prefix: "",
        types: &[
            ("&str", str_slice),
            ("&mut str", str_slice),
            ("&std::path::Path", str_slice),
            ("&std::ffi::os_str::OsStr", str_slice),
            ("alloc::boxed::Box<str,*", str_slice),
            ("&[*", slice),
            ("&mut [*", slice),
            ("alloc::boxed::Box<[*", slice),
            ("&dyn *", trait_object),
            ("&(dyn *", trait_object),
            ("&mut dyn *", trait_object),
            ("&mut (dyn *", trait_object),
            ("alloc::boxed::Box<dyn *", trait_object),
            ("alloc::boxed::Box<(dyn *", trait_object),
        ],
    },
    Namespace {
        prefix: "alloc::string::",
        types: &[("String", string)],
    },
    Namespace {
        prefix: "std::path::",
        types: &[("PathBuf", string)],
    },
    Namespace {
        prefix: "std::ffi::os_str::",
        types: &[("OsString", string)],
    },
    Namespace {
        prefix: "alloc::vec::",
        types: &[("Vec<*", vector)],
    },
    Namespace {
        prefix: "alloc::rc::",
        types: &[("Rc<*", rc)],
    },
    Namespace {
        prefix: "alloc::sync::",
        types: &[("Arc<*", arc)],
    },
    // From Rust 1.96 on, an atomic has its value in one of these.
    Namespace {
        prefix: "core::sync::atomic::private::",
        types: &[("Align*", wrapper)],
    },
    Namespace {
        prefix: "core::sync::atomic::",
        types: &[("Atomic*", atomic)],
    },
    Namespace {
        prefix: "core::cell::",
        types: &[("Cell<*", wrapper), ("UnsafeCell<*", wrapper)],
    },
    Namespace {
        prefix: "core::ptr::non_null::",
        types: &[("NonNull<*", wrapper)],
    },
    Namespace {
        prefix: "core::num::nonzero::",
        types: &[("NonZero<*", wrapper)],
    },
    Namespace {
        prefix: "core::num::niche_types::",
        types: &[("*", wrapper)],
    },
    Namespace {
        prefix: "core::mem::manually_drop::",
        types: &[("ManuallyDrop<*", wrapper)],
    },
    Namespace {
        prefix: "core::mem::maybe_dangling::",
        types: &[("MaybeDangling<*", wrapper)],
    },
];

/// DWARF has both as plain pointers, and only their names tell that they lead to a valid value.
pub fn is_reference_or_box(ty: &Type) -> bool {
    ty.is_pointer() && (ty.name.starts_with('&') || ty.name.starts_with("alloc::boxed::Box<"))
}

fn str_slice(reader: &mut ValueReader, text: &Value) -> Decoded<Contents> {
    reader.text_fields(text, "data_ptr", "length")
}

fn slice(reader: &mut ValueReader, slice: &Value) -> Decoded<Contents> {
    let first = reader.field_target(slice, "data_ptr")?;
    let count = reader.field_number(slice, "length")?;
    Ok(Contents::Elements(Elements::new(first, count)))
}

/// The buffer and the length of the `Vec` that a value is or has.
pub fn buffer(reader: &mut ValueReader, value: &Value) -> Decoded<(Storage, u64)> {
    let wrapped = reader.field(value, "ptr")?;
    let length = reader.field_number(value, "len")?;

    let pointer = reader.field_where(&wrapped, |_, ty| ty.is_pointer())?;
    let first = reader.target(&pointer).ok_or(DecodeError::UnknownLayout)?;
    Ok((first.storage, length))
}

fn require_capacity(reader: &mut ValueReader, value: &Value, length: u64) -> Decoded<()> {
    let capacity = reader.field_number(value, "cap").unwrap_or(length);
    require(length <= capacity)
}

fn string(reader: &mut ValueReader, string: &Value) -> Decoded<Contents> {
    let (start, length) = buffer(reader, string)?;
    require_capacity(reader, string, length)?;
    Ok(Contents::bytes(start, length))
}

/// The buffer's pointer is to bytes, so the type of the elements comes from the type argument.
fn vector(reader: &mut ValueReader, vector: &Value) -> Decoded<Contents> {
    let record = vector.ty.record();
    let element = record
        .and_then(|record| record.first_type_argument.as_ref())
        .ok_or(DecodeError::UnknownLayout)?;
    let ty = reader.cache.types.get(Some(element));

    let (storage, count) = buffer(reader, vector)?;
    if !ty.is_zero_sized() {
        require_capacity(reader, vector, count)?;
    }

    Ok(Contents::Elements(Elements {
        first: Value { ty, storage },
        count,
        prefix: "vec!",
    }))
}

fn rc(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    counted(reader, pointer, "value")
}

fn arc(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    counted(reader, pointer, "data")
}

/// For something unsized the pointer is wide, and the value follows the two counts at its own alignment.
fn counted(reader: &mut ValueReader, pointer: &Value, field: &str) -> Decoded<Contents> {
    const COUNTS_SIZE: u64 = 2 * WORD_SIZE;

    let inner = reader.field(pointer, "pointer")?;
    if let Some(shared) = reader.target(&inner) {
        return reader.field(&shared, field).map(Contents::Pointee);
    }

    let (start, extra) = (reader.word(&inner, 0)?, reader.word(&inner, 1)?);
    let held = pointer.ty.name.split_once('<').map_or("", |it| it.1);
    // In an `Arc<Mutex<dyn Trait>>`, the vtable describes only the end of what is held.
    if held.trim_start_matches('(').starts_with("dyn ") {
        let mut object = reader
            .behind_trait(start, extra)?
            .ok_or(DecodeError::UnknownLayout)?;
        let alignment = reader.cache.types.alignment(&object.ty);
        object.storage = object.storage.plus(COUNTS_SIZE.next_multiple_of(alignment));
        return Ok(Contents::Pointee(object));
    }

    let shared = reader.field_target(&inner, "data_ptr")?;
    let first = reader.field(&shared, field)?;
    match held {
        name if name.starts_with("str,") => Ok(Contents::bytes(first.storage, extra)),
        name if name.starts_with('[') => Ok(Contents::Elements(Elements::new(first, extra))),
        _ => Err(DecodeError::UnknownLayout),
    }
}

fn trait_object(reader: &mut ValueReader, wide: &Value) -> Decoded<Contents> {
    let (data, vtable) = (
        reader.field_number(wide, "pointer")?,
        reader.field_number(wide, "vtable")?,
    );
    let object = reader.behind_trait(data, vtable)?;
    object
        .map(Contents::Pointee)
        .ok_or(DecodeError::UnknownLayout)
}

fn atomic(reader: &mut ValueReader, atomic: &Value) -> Decoded<Contents> {
    // An atomic `bool` holds a `u8`, which would be shown as a number.
    if !["AtomicBool", "Atomic<bool>"].contains(&atomic.ty.name.as_str()) {
        return wrapper(reader, atomic);
    }

    let is_set = reader.byte(&atomic.storage)? != 0;
    Ok(Contents::Literal(if is_set { "true" } else { "false" }))
}

fn wrapper(reader: &mut ValueReader, wrapper: &Value) -> Decoded<Contents> {
    match wrapper.ty.record().map(|record| &record.members[..]) {
        Some([only]) => Ok(Contents::Inner(reader.member(wrapper, only))),
        _ => Err(DecodeError::UnknownLayout),
    }
}
