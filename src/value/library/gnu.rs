//! The types of libstdc++, which is gcc's library.

use super::cpp::{self, Nodes, VariantNames};
use super::walks::{Chain, TreeLinks};
use super::{Contents, DecodeError, Decoded, Decoder, Namespace, require, size_of_type};
use crate::arch::WORD_SIZE as WORD;
use crate::value::ValueReader;
use crate::value::data::{Storage, Value};

/// In debug mode these are in a namespace of their own, as the bases of the checked containers.
const CONTAINERS: &[(&str, Decoder)] = &[
    ("vector<bool,*", bit_vector),
    ("vector<*", vector),
    ("array<*", array),
    ("deque<*", deque),
    ("list<*", list),
    ("forward_list<*", forward_list),
    ("map<*", tree),
    ("multimap<*", tree),
    ("set<*", tree),
    ("multiset<*", tree),
    ("unordered_*", hash_table),
];

pub const NAMESPACES: &[Namespace] = &[
    Namespace {
        prefix: "std::__cxx11::",
        types: &[("basic_string<*", string), ("list<*", list)],
    },
    Namespace {
        prefix: "std::",
        types: &[
            ("basic_string<*", old_string),
            ("basic_string_view<*", string_view),
            ("unique_ptr<*", unique_ptr),
            ("shared_ptr<*", shared_ptr),
            ("optional<*", optional),
            ("atomic<*", atomic),
            ("variant<*", variant),
            ("tuple<*", tuple),
            ("pair<*", cpp::pair),
            ("stack<*", cpp::adaptor),
            ("queue<*", cpp::adaptor),
            ("priority_queue<*", cpp::adaptor),
        ],
    },
    Namespace {
        prefix: "std::",
        types: CONTAINERS,
    },
    Namespace {
        prefix: "std::__cxx1998::",
        types: CONTAINERS,
    },
    Namespace {
        prefix: "std::__cxx1998::__cxx11::",
        types: CONTAINERS,
    },
    Namespace {
        prefix: "std::__debug::",
        types: &[
            ("vector<*", checked),
            ("deque<*", checked),
            ("list<*", checked),
            ("forward_list<*", checked),
            ("map<*", checked),
            ("set<*", checked),
            ("multi*", checked),
            ("unordered_*", checked),
            ("array<*", array),
        ],
    },
];

fn checked(reader: &mut ValueReader, container: &Value) -> Decoded<Contents> {
    let mut bases = reader.parts(container, true).into_iter();
    let plain = bases.find(|base| base.ty.bare_name() == container.ty.bare_name());
    plain
        .map(Contents::wrapping)
        .ok_or(DecodeError::UnknownLayout)
}

/// This is read by its ABI, because clang describes the type only in the library itself. After any
/// allocator it has a pointer, a length, and then either a capacity or the text itself.
fn string(reader: &mut ValueReader, string: &Value) -> Decoded<Contents> {
    const INLINE_BYTES: u64 = 15;

    let width = cpp::character_width(&string.ty)?;
    let string = &reader
        .field(string, "_M_p")
        .unwrap_or_else(|_| string.clone());
    let start = reader.word(string, 0)?;
    let length = reader.word(string, 1)?;
    let capacity = match string.storage {
        Storage::Memory(address) if address.wrapping_add(2 * WORD) == start => INLINE_BYTES / width,
        _ => reader.word(string, 2).unwrap_or(u64::MAX),
    };
    require(length <= capacity)?;

    let start = Storage::Memory(start);
    Ok(Contents::Text {
        start,
        length,
        width,
    })
}

/// A string of the old ABI is a pointer to its text. The length and the capacity lie before that.
fn old_string(reader: &mut ValueReader, string: &Value) -> Decoded<Contents> {
    let width = cpp::character_width(&string.ty)?;
    let string = &reader
        .field(string, "_M_p")
        .unwrap_or_else(|_| string.clone());
    let start = reader.word(string, 0)?;
    let length = reader.memory.word(start.wrapping_sub(3 * WORD))?;
    require(length <= reader.memory.word(start.wrapping_sub(2 * WORD))?)?;

    let start = Storage::Memory(start);
    Ok(Contents::Text {
        start,
        length,
        width,
    })
}

fn string_view(reader: &mut ValueReader, view: &Value) -> Decoded<Contents> {
    cpp::character_width(&view.ty)?;
    reader.text_fields(view, "_M_str", "_M_len")
}

fn vector(reader: &mut ValueReader, value: &Value) -> Decoded<Contents> {
    cpp::vector(
        reader,
        value,
        ["_M_start", "_M_finish", "_M_end_of_storage"],
    )
}

fn bit_vector(reader: &mut ValueReader, vector: &Value) -> Decoded<Contents> {
    let words = reader.word_of(vector, &["_M_start"])?;
    let finish = reader.field(vector, "_M_finish")?;
    let whole_bytes = reader.field_number(&finish, "_M_p")?.wrapping_sub(words);
    let more_bits = reader.field_number(&finish, "_M_offset")?;

    require(whole_bytes < 1 << 47 && more_bits < 8 * WORD)?;
    Ok(cpp::bits(words, 0..8 * whole_bytes + more_bits))
}

fn array(reader: &mut ValueReader, array: &Value) -> Decoded<Contents> {
    reader.field(array, "_M_elems").map(Contents::Inner)
}

/// Each end has its element, the bounds of that one's block, and the place of the pointer to that block.
fn deque(reader: &mut ValueReader, deque: &Value) -> Decoded<Contents> {
    const BLOCK_BYTES: u64 = 512;

    let element = reader.argument(deque, 0)?;
    let size = size_of_type(&element)?.max(1);
    let per_block = (BLOCK_BYTES / size).max(1);
    let mut end = |name| {
        let end = reader.field(deque, name)?;
        let first = reader.field_number(&end, "_M_first")?;
        let index = reader.field_number(&end, "_M_cur")?.wrapping_sub(first) / size;
        require(index < per_block)?;
        Decoded::Ok((reader.field_number(&end, "_M_node")?, index))
    };

    let ((pointers, first), (last_pointer, last)) = (end("_M_start")?, end("_M_finish")?);
    let blocks = last_pointer.wrapping_sub(pointers) / WORD;
    require(blocks < 1 << 47 && first <= blocks * per_block + last)?;
    Ok(cpp::deque(
        element,
        (pointers, per_block),
        first..blocks * per_block + last,
    ))
}

/// That of the old ABI keeps no count.
fn list(reader: &mut ValueReader, list: &Value) -> Decoded<Contents> {
    let nodes = Nodes::of(reader, list)?;
    let header = reader.field(&nodes.inner, "_M_node")?;
    let count = reader.field_number(&header, "_M_size").ok();

    let (first, end) = (reader.word(&header, 0)?, header.storage.address()?);
    Ok(nodes.collection(
        count,
        Chain::double(first, end, (0, WORD), nodes.payload.clone()),
    ))
}

fn forward_list(reader: &mut ValueReader, list: &Value) -> Decoded<Contents> {
    let nodes = Nodes::of(reader, list)?;
    let first = reader.word_of(&nodes.inner, &["_M_head"])?;
    Ok(nodes.collection(None, Chain::single(first, nodes.payload.clone())))
}

fn tree(reader: &mut ValueReader, container: &Value) -> Decoded<Contents> {
    const LINKS: TreeLinks = TreeLinks {
        parent: WORD,
        left: 2 * WORD,
        right: 3 * WORD,
    };

    let nodes = Nodes::of(reader, container)?;
    let header = reader.field(&nodes.inner, "_M_header")?;
    let count = reader.field_number(&nodes.inner, "_M_node_count")?;
    let root = reader.field_number(&header, "_M_parent")?;
    nodes.tree(reader, container, count, (&header, root), LINKS)
}

fn hash_table(reader: &mut ValueReader, table: &Value) -> Decoded<Contents> {
    let nodes = Nodes::of(reader, table)?;
    let first = reader.word_of(&nodes.inner, &["_M_before_begin"])?;
    let count = reader.field_number(&nodes.inner, "_M_element_count")?;
    Ok(nodes.collection(Some(count), Chain::single(first, nodes.payload.clone())))
}

/// It holds a tuple of the pointer and the deleter, which may be a pointer too.
fn unique_ptr(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    let first = reader.field_where(pointer, |_, ty| ty.name.starts_with("_Head_base<0"))?;
    reader
        .field_target(&first, "_M_head_impl")
        .map(Contents::Pointee)
}

fn shared_ptr(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    reader
        .field_target(pointer, "_M_ptr")
        .map(Contents::Pointee)
}

fn optional(reader: &mut ValueReader, value: &Value) -> Decoded<Contents> {
    cpp::optional(reader, value, "_M_engaged", "_M_value")
}

fn atomic(reader: &mut ValueReader, atomic: &Value) -> Decoded<Contents> {
    let value = reader.field(atomic, "_M_i");
    value
        .or_else(|_| reader.field(atomic, "_M_p"))
        .map(Contents::Inner)
}

/// An alternative may be kept as mere bytes, so its type comes from the type argument of its holder.
fn variant(reader: &mut ValueReader, variant: &Value) -> Decoded<Contents> {
    const NAMES: VariantNames = VariantNames {
        index: "_M_index",
        union: "_M_u",
        first: "_M_first",
        rest: "_M_rest",
    };

    let Some((holder, note)) = cpp::alternative(reader, variant, &NAMES)? else {
        return Ok(Contents::Literal("<valueless>"));
    };
    Ok(Contents::Noted(
        holder.with_type(&reader.argument(&holder, 0)?),
        note,
    ))
}

/// Each link of the chain of bases has the next link, and a holder of one element.
fn tuple(reader: &mut ValueReader, tuple: &Value) -> Decoded<Contents> {
    const MAX_ELEMENTS: usize = 256;

    let mut elements = Vec::new();
    let mut link = reader.parts(tuple, true).pop();
    while let Some(bases) = link.take().map(|it| reader.parts(&it, true)) {
        let named = |name| bases.iter().find(|base| base.ty.bare_name() == name);
        let holder = named("_Head_base").filter(|_| elements.len() < MAX_ELEMENTS);
        let holder = holder.ok_or(DecodeError::UnknownLayout)?;

        let element = cpp::tuple_element(reader, holder);
        elements.push((None, element.ok_or(DecodeError::UnknownLayout)?));
        link = named("_Tuple_impl").cloned();
    }

    let is_known = !elements.is_empty() || tuple.ty.name == "tuple<>";
    is_known
        .then_some(Contents::Members(elements))
        .ok_or(DecodeError::UnknownLayout)
}
