//! What the types of the standard libraries hold: libstdc++'s, libc++'s and Rust's.
//!
//! Members are found by name, so a layout that we do not know is shown as the struct that it is.

use super::data::{Place, Value};
use super::types::{Kind, Member, Type};
use super::{Missing, ValueReader};

pub enum Contents {
    /// The place of the first byte, and how many there are.
    Text(Place, u64),
    /// The first element, how many there are, and what stands before the bracket.
    Elements(Value, u64, &'static str),
    /// A pointer that owns or borrows this.
    Pointee(Value),
    /// A wrapper that adds nothing to this.
    Inner(Value),
    Word(&'static str),
}

/// `Err(None)`: the layout is not the one that we know.
type Found<T> = Result<T, Option<Missing>>;
type Reader = fn(&mut ValueReader, &Value) -> Found<Contents>;

/// By namespace and name. A final `*` stands for any rest.
const READERS: &[(&str, &str, Reader)] = &[
    ("std::__cxx11::", "basic_string<char,*", cpp_string),
    ("std::", "basic_string_view<char,*", |it, view| {
        it.text(view, "_M_str", "_M_len")
    }),
    ("std::", "vector<*", |it, vector| {
        cpp_vector(it, vector, ["_M_start", "_M_finish", "_M_end_of_storage"])
    }),
    ("std::", "array<*", |it, array| {
        it.field(array, "_M_elems").map(Contents::Inner)
    }),
    ("std::", "unique_ptr<*", cpp_unique),
    ("std::", "shared_ptr<*", |it, shared| {
        it.behind(shared, "_M_ptr").map(Contents::Pointee)
    }),
    ("std::", "optional<*", |it, optional| {
        cpp_optional(it, optional, "_M_engaged", "_M_value")
    }),
    ("std::", "atomic<*", |it, atomic| {
        it.field(atomic, "_M_i")
            .or_else(|_| it.field(atomic, "_M_p"))
            .map(Contents::Inner)
    }),
    ("std::__1::", "basic_string<char,*", libcxx_string),
    ("std::__1::", "basic_string_view<char,*", |it, view| {
        it.text(view, "__data_", "__size_")
            .or_else(|_| it.text(view, "__data", "__size"))
    }),
    ("std::__1::", "vector<*", |it, vector| {
        cpp_vector(it, vector, ["__begin_", "__end_", "__cap_"])
    }),
    ("std::__1::", "array<*", |it, array| {
        it.field(array, "__elems_").map(Contents::Inner)
    }),
    ("std::__1::", "unique_ptr<*", |it, unique| {
        it.behind(unique, "__ptr_")
            .or_else(|_| it.behind(unique, "__value_"))
            .map(Contents::Pointee)
    }),
    ("std::__1::", "shared_ptr<*", |it, shared| {
        it.behind(shared, "__ptr_").map(Contents::Pointee)
    }),
    ("std::__1::", "optional<*", |it, optional| {
        cpp_optional(it, optional, "__engaged_", "__val_")
    }),
    ("std::__1::", "atomic<*", |it, atomic| {
        it.field(atomic, "__a_value").map(Contents::Inner)
    }),
    ("", "&str", rust_str),
    ("", "&mut str", rust_str),
    ("", "&std::path::Path", rust_str),
    ("", "&std::ffi::os_str::OsStr", rust_str),
    ("", "alloc::boxed::Box<str,*", rust_str),
    ("", "&[*", rust_slice),
    ("", "&mut [*", rust_slice),
    ("", "alloc::boxed::Box<[*", rust_slice),
    ("alloc::string::", "String", rust_string),
    ("std::path::", "PathBuf", rust_string),
    ("std::ffi::os_str::", "OsString", rust_string),
    ("alloc::vec::", "Vec<*", rust_vec),
    ("alloc::rc::", "Rc<*", |it, counted| {
        rust_counted(it, counted, "value")
    }),
    ("alloc::sync::", "Arc<*", |it, counted| {
        rust_counted(it, counted, "data")
    }),
    ("core::sync::atomic::", "Atomic*", rust_atomic),
    ("core::cell::", "Cell<*", rust_wrapper),
    ("core::cell::", "UnsafeCell<*", rust_wrapper),
    ("core::ptr::non_null::", "NonNull<*", rust_wrapper),
    ("core::num::nonzero::", "NonZero<*", rust_wrapper),
    ("core::num::niche_types::", "*", rust_wrapper),
    ("core::mem::manually_drop::", "ManuallyDrop<*", rust_wrapper),
];

impl ValueReader<'_> {
    /// `None` for a type that is not one of these.
    pub(super) fn contents(&mut self, value: &Value) -> Option<Result<Contents, Missing>> {
        let of = &value.of;
        let found = match of.kind {
            Kind::Pointer { .. }
                if of.name.starts_with('&') || of.name.starts_with("alloc::boxed::Box<") =>
            {
                Ok(Contents::Pointee(self.target(value)?))
            }
            Kind::Record(_) | Kind::Incomplete => {
                let is_it = |(space, name, _): &&(&str, &str, Reader)| {
                    name.strip_suffix('*')
                        .map_or(of.name == *name, |start| of.name.starts_with(start))
                        && of.qualified_name().strip_suffix(&of.name) == Some(space)
                };
                READERS.iter().find(is_it)?.2(self, value)
            }
            _ => return None,
        };
        found.map_or_else(|why| why.map(Err), |contents| Some(Ok(contents)))
    }

    fn field(&mut self, value: &Value, name: &str) -> Found<Value> {
        self.search(
            value,
            |_| true,
            |member, _| member.name.as_deref() == Some(name),
        )
        .ok_or(None)
    }

    fn count(&mut self, value: &Value, name: &str) -> Found<u64> {
        let field = self.field(value, name)?;
        Ok(self.number(&field)? as u64)
    }

    fn word(&mut self, value: &Value, index: u64) -> Found<u64> {
        Ok(self.bits(&value.place.plus(8 * index), 0, 64)? as u64)
    }

    /// What the pointer in a field leads to.
    fn behind(&mut self, value: &Value, name: &str) -> Found<Value> {
        let field = self.field(value, name)?;
        self.target(&field).ok_or(None)
    }

    fn text(&mut self, value: &Value, pointer: &str, length: &str) -> Found<Contents> {
        Ok(Contents::Text(
            self.behind(value, pointer)?.place,
            self.count(value, length)?,
        ))
    }
}

/// A container that contradicts itself has not been constructed yet, or is being changed.
fn require(is_sound: bool) -> Found<()> {
    if is_sound {
        Ok(())
    } else {
        Err(Some(Missing::Unavailable))
    }
}

/// Read by its ABI: clang describes this type only in the library itself.
fn cpp_string(it: &mut ValueReader, string: &Value) -> Found<Contents> {
    const INLINE_CAPACITY: u64 = 15;
    let (start, length) = (it.word(string, 0)?, it.word(string, 1)?);
    let is_inline =
        matches!(string.place, Place::Memory(address) if address.wrapping_add(16) == start);
    require(
        length
            <= if is_inline {
                INLINE_CAPACITY
            } else {
                it.word(string, 2).unwrap_or(u64::MAX)
            },
    )?;
    Ok(Contents::Text(Place::Memory(start), length))
}

/// The lowest bit tells a capacity, a length and a pointer from a length in one byte with the text
/// after it.
fn libcxx_string(it: &mut ValueReader, string: &Value) -> Found<Contents> {
    const INLINE_CAPACITY: u64 = 22;
    let first = it.bits(&string.place, 0, 8)? as u64;
    if first & 1 == 0 {
        return require(first / 2 <= INLINE_CAPACITY)
            .map(|()| Contents::Text(string.place.plus(1), first / 2));
    }
    let (capacity, length, start) = (
        it.word(string, 0)?,
        it.word(string, 1)?,
        it.word(string, 2)?,
    );
    require(length <= capacity).map(|()| Contents::Text(Place::Memory(start), length))
}

fn cpp_vector(
    it: &mut ValueReader,
    vector: &Value,
    [start, end, room_end]: [&str; 3],
) -> Found<Contents> {
    let first = it.behind(vector, start)?;
    let size = first.of.size.filter(|&size| size > 0).ok_or(None)?;
    let (start, end) = (it.count(vector, start)?, it.count(vector, end)?);
    let room_end = it.count(vector, room_end).unwrap_or(end);
    require(start <= end && end <= room_end && (end - start) % size == 0)?;
    Ok(Contents::Elements(first, (end - start) / size, ""))
}

/// It holds a tuple of the pointer and the deleter, which may be a pointer too.
fn cpp_unique(it: &mut ValueReader, unique: &Value) -> Found<Contents> {
    let head = it
        .search(
            unique,
            |_| true,
            |_, of| of.name.starts_with("_Head_base<0"),
        )
        .ok_or(None)?;
    it.behind(&head, "_M_head_impl").map(Contents::Pointee)
}

fn cpp_optional(
    it: &mut ValueReader,
    optional: &Value,
    flag: &str,
    value: &str,
) -> Found<Contents> {
    match it.count(optional, flag)? {
        0 => Ok(Contents::Word("std::nullopt")),
        engaged => require(engaged == 1)
            .and_then(|()| it.field(optional, value))
            .map(Contents::Inner),
    }
}

fn rust_str(it: &mut ValueReader, text: &Value) -> Found<Contents> {
    it.text(text, "data_ptr", "length")
}

fn rust_slice(it: &mut ValueReader, slice: &Value) -> Found<Contents> {
    Ok(Contents::Elements(
        it.behind(slice, "data_ptr")?,
        it.count(slice, "length")?,
        "",
    ))
}

/// The buffer and the length of the `Vec` that a value is or has.
fn rust_buffer(it: &mut ValueReader, value: &Value) -> Found<(Place, u64)> {
    let (start, length) = (it.field(value, "ptr")?, it.count(value, "len")?);
    Ok((
        it.search(&start, |_| true, is_pointer)
            .and_then(|pointer| it.target(&pointer))
            .ok_or(None)?
            .place,
        length,
    ))
}

fn is_pointer(_: &Member, of: &Type) -> bool {
    matches!(of.kind, Kind::Pointer { .. })
}

fn rust_string(it: &mut ValueReader, string: &Value) -> Found<Contents> {
    let (start, length) = rust_buffer(it, string)?;
    require(length <= it.count(string, "cap").unwrap_or(length))?;
    Ok(Contents::Text(start, length))
}

fn rust_vec(it: &mut ValueReader, vector: &Value) -> Found<Contents> {
    let of = it.known.types.get(Some(
        vector
            .of
            .record()
            .and_then(|record| record.first_type_argument.as_ref())
            .ok_or(None)?,
    ));
    let (place, length) = rust_buffer(it, vector)?;
    require(of.size == Some(0) || length <= it.count(vector, "cap").unwrap_or(length))?;
    Ok(Contents::Elements(Value { of, place }, length, "vec!"))
}

/// One of something unsized has a wide pointer, which is a struct, and is shown as it is.
fn rust_counted(it: &mut ValueReader, counted: &Value, name: &str) -> Found<Contents> {
    let shared = it.behind(counted, "pointer")?;
    it.field(&shared, name).map(Contents::Pointee)
}

fn rust_atomic(it: &mut ValueReader, atomic: &Value) -> Found<Contents> {
    if !["AtomicBool", "Atomic<bool>"].contains(&atomic.of.name.as_str()) {
        return rust_wrapper(it, atomic);
    }
    Ok(Contents::Word(if it.bits(&atomic.place, 0, 8)? == 0 {
        "false"
    } else {
        "true"
    }))
}

fn rust_wrapper(it: &mut ValueReader, wrapper: &Value) -> Found<Contents> {
    match wrapper.of.record().map(|record| &record.members[..]) {
        Some([only]) => Ok(Contents::Inner(it.member(wrapper, only))),
        _ => Err(None),
    }
}
