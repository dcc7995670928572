//! The types of libstdc++ (gcc's library) and of libc++ (LLVM's).

use super::{Contents, DecodeError, Decoded, Elements, Namespace, require};
use crate::value::data::{Storage, Value};
use crate::value::{ValueReader, WORD_SIZE};

pub const NAMESPACES: &[Namespace] = &[
    Namespace {
        prefix: "std::__cxx11::",
        types: &[("basic_string<char,*", gnu_string)],
    },
    Namespace {
        prefix: "std::",
        types: &[
            ("basic_string_view<char,*", gnu_string_view),
            ("vector<*", gnu_vector),
            ("array<*", gnu_array),
            ("unique_ptr<*", gnu_unique_ptr),
            ("shared_ptr<*", gnu_shared_ptr),
            ("optional<*", gnu_optional),
            ("atomic<*", gnu_atomic),
        ],
    },
    Namespace {
        prefix: "std::__1::",
        types: &[
            ("basic_string<char,*", llvm_string),
            ("basic_string_view<char,*", llvm_string_view),
            ("vector<*", llvm_vector),
            ("array<*", llvm_array),
            ("unique_ptr<*", llvm_unique_ptr),
            ("shared_ptr<*", llvm_shared_ptr),
            ("optional<*", llvm_optional),
            ("atomic<*", llvm_atomic),
        ],
    },
];

/// This is read by its ABI, because clang describes the type only in the library itself. It has a
/// pointer, a length, and then either a capacity or the text itself.
fn gnu_string(reader: &mut ValueReader, string: &Value) -> Decoded<Contents> {
    const INLINE_OFFSET: u64 = 2 * WORD_SIZE as u64;
    const INLINE_CAPACITY: u64 = 15;

    let start = reader.word(string, 0)?;
    let length = reader.word(string, 1)?;
    let capacity = match string.storage {
        Storage::Memory(address) if address.wrapping_add(INLINE_OFFSET) == start => INLINE_CAPACITY,
        _ => reader.word(string, 2).unwrap_or(u64::MAX),
    };
    require(length <= capacity)?;

    let start = Storage::Memory(start);
    Ok(Contents::Text { start, length })
}

fn gnu_string_view(reader: &mut ValueReader, view: &Value) -> Decoded<Contents> {
    reader.text_fields(view, "_M_str", "_M_len")
}

fn gnu_vector(reader: &mut ValueReader, value: &Value) -> Decoded<Contents> {
    vector(reader, value, "_M_start", "_M_finish", "_M_end_of_storage")
}

fn gnu_array(reader: &mut ValueReader, array: &Value) -> Decoded<Contents> {
    reader.field(array, "_M_elems").map(Contents::Inner)
}

/// It holds a tuple of the pointer and the deleter, which may be a pointer too.
fn gnu_unique_ptr(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    let first = reader.field_where(pointer, |_, ty| ty.name.starts_with("_Head_base<0"))?;
    reader
        .field_target(&first, "_M_head_impl")
        .map(Contents::Pointee)
}

fn gnu_shared_ptr(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    reader
        .field_target(pointer, "_M_ptr")
        .map(Contents::Pointee)
}

fn gnu_optional(reader: &mut ValueReader, value: &Value) -> Decoded<Contents> {
    optional(reader, value, "_M_engaged", "_M_value")
}

fn gnu_atomic(reader: &mut ValueReader, atomic: &Value) -> Decoded<Contents> {
    reader
        .field(atomic, "_M_i")
        .or_else(|_| reader.field(atomic, "_M_p"))
        .map(Contents::Inner)
}

/// If the lowest bit is set, the string has a capacity, a length and a pointer. Otherwise the rest
/// of the first byte is the length, and the text follows it.
fn llvm_string(reader: &mut ValueReader, string: &Value) -> Decoded<Contents> {
    const INLINE_CAPACITY: u64 = 22;

    let first_byte = u64::from(reader.byte(&string.storage)?);
    if first_byte & 1 == 0 {
        let length = first_byte >> 1;
        require(length <= INLINE_CAPACITY)?;
        let start = string.storage.plus(1);
        return Ok(Contents::Text { start, length });
    }

    let capacity = reader.word(string, 0)?;
    let length = reader.word(string, 1)?;
    let start = Storage::Memory(reader.word(string, 2)?);
    require(length <= capacity)?;
    Ok(Contents::Text { start, length })
}

fn llvm_string_view(reader: &mut ValueReader, view: &Value) -> Decoded<Contents> {
    reader
        .text_fields(view, "__data_", "__size_")
        .or_else(|_| reader.text_fields(view, "__data", "__size"))
}

fn llvm_vector(reader: &mut ValueReader, value: &Value) -> Decoded<Contents> {
    vector(reader, value, "__begin_", "__end_", "__cap_")
}

fn llvm_array(reader: &mut ValueReader, array: &Value) -> Decoded<Contents> {
    reader.field(array, "__elems_").map(Contents::Inner)
}

fn llvm_unique_ptr(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    reader
        .field_target(pointer, "__ptr_")
        .or_else(|_| reader.field_target(pointer, "__value_"))
        .map(Contents::Pointee)
}

fn llvm_shared_ptr(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    reader
        .field_target(pointer, "__ptr_")
        .map(Contents::Pointee)
}

fn llvm_optional(reader: &mut ValueReader, value: &Value) -> Decoded<Contents> {
    optional(reader, value, "__engaged_", "__val_")
}

fn llvm_atomic(reader: &mut ValueReader, atomic: &Value) -> Decoded<Contents> {
    reader.field(atomic, "__a_value").map(Contents::Inner)
}

/// Both libraries keep three pointers: to the first element, past the last, and past the buffer.
fn vector(
    reader: &mut ValueReader,
    vector: &Value,
    start_field: &str,
    end_field: &str,
    buffer_end_field: &str,
) -> Decoded<Contents> {
    let first = reader.field_target(vector, start_field)?;
    let Some(size @ 1..) = first.ty.size else {
        return Err(DecodeError::UnknownLayout);
    };

    let start = reader.field_number(vector, start_field)?;
    let end = reader.field_number(vector, end_field)?;
    let buffer_end = reader.field_number(vector, buffer_end_field).unwrap_or(end);
    require(start <= end && end <= buffer_end && (end - start) % size == 0)?;

    Ok(Contents::Elements(Elements::new(
        first,
        (end - start) / size,
    )))
}

fn optional(
    reader: &mut ValueReader,
    optional: &Value,
    flag_field: &str,
    value_field: &str,
) -> Decoded<Contents> {
    let engaged = reader.field_number(optional, flag_field)?;
    if engaged == 0 {
        return Ok(Contents::Literal("std::nullopt"));
    }

    require(engaged == 1)?;
    reader.field(optional, value_field).map(Contents::Inner)
}
