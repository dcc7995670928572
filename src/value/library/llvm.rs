//! The types of libc++, which is LLVM's library.
//!
//! Before release 20 many members were halves of compressed pairs, so they have two names here.

use super::cpp::{self, Nodes, VariantNames};
use super::walks::{Chain, TreeLinks};
use super::{Contents, DecodeError, Decoded, Namespace, require, size_of_type};
use crate::arch::WORD_SIZE as WORD;
use crate::value::ValueReader;
use crate::value::data::{Storage, Value};

pub const NAMESPACES: &[Namespace] = &[Namespace {
    prefix: "std::__1::",
    types: &[
        ("basic_string<*", string),
        ("basic_string_view<*", string_view),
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
}];

/// If the lowest bit is set, the string has a capacity, a length and a pointer. Otherwise the rest
/// of the first byte is the length, and the text follows in the place of the second character.
fn string(reader: &mut ValueReader, string: &Value) -> Decoded<Contents> {
    const INLINE_BYTES: u64 = 23;

    let width = cpp::character_width(&string.ty)?;
    let first_byte = u64::from(reader.byte(&string.storage)?);
    if first_byte & 1 == 0 {
        let length = first_byte >> 1;
        require(length < INLINE_BYTES / width)?;
        let start = string.storage.plus(width);
        return Ok(Contents::Text {
            start,
            length,
            width,
        });
    }

    let capacity = reader.word(string, 0)?;
    let length = reader.word(string, 1)?;
    let start = Storage::Memory(reader.word(string, 2)?);
    require(length <= capacity)?;
    Ok(Contents::Text {
        start,
        length,
        width,
    })
}

fn string_view(reader: &mut ValueReader, view: &Value) -> Decoded<Contents> {
    cpp::character_width(&view.ty)?;
    let text = reader.text_fields(view, "__data_", "__size_");
    text.or_else(|_| reader.text_fields(view, "__data", "__size"))
}

fn vector(reader: &mut ValueReader, value: &Value) -> Decoded<Contents> {
    cpp::vector(reader, value, ["__begin_", "__end_", "__cap_"])
}

fn bit_vector(reader: &mut ValueReader, vector: &Value) -> Decoded<Contents> {
    let count = reader.field_number(vector, "__size_")?;
    let capacity_words = reader.word_of(vector, &["__cap_", "__cap_alloc_"])?;
    require(count.div_ceil(8 * WORD) <= capacity_words)?;
    Ok(cpp::bits(
        reader.field_number(vector, "__begin_")?,
        0..count,
    ))
}

fn array(reader: &mut ValueReader, array: &Value) -> Decoded<Contents> {
    // An empty one has some bytes in place of its elements.
    if [", 0>", ", 0UL>"]
        .iter()
        .any(|end| array.ty.name.ends_with(end))
    {
        return Ok(Contents::Literal("{}"));
    }
    reader.field(array, "__elems_").map(Contents::Inner)
}

fn deque(reader: &mut ValueReader, deque: &Value) -> Decoded<Contents> {
    const BLOCK_BYTES: u64 = 4096;
    const LEAST_PER_BLOCK: u64 = 16;

    let element = reader.argument(deque, 0)?;
    let per_block = (BLOCK_BYTES / size_of_type(&element)?.max(1)).max(LEAST_PER_BLOCK);
    let map = reader.field(deque, "__map_")?;
    let pointers = reader.field_number(&map, "__begin_")?;
    let blocks = reader.field_number(&map, "__end_")?.wrapping_sub(pointers) / WORD;

    let start = reader.field_number(deque, "__start_")?;
    let end = start.saturating_add(reader.word_of(deque, &["__size_"])?);
    require(end <= blocks.saturating_mul(per_block))?;
    Ok(cpp::deque(element, (pointers, per_block), start..end))
}

fn list(reader: &mut ValueReader, list: &Value) -> Decoded<Contents> {
    let nodes = Nodes::of(reader, list)?;
    let header = reader.field(&nodes.inner, "__end_")?;
    let count = reader.word_of(&nodes.inner, &["__size_", "__size_alloc_"])?;

    let (first, end) = (reader.word(&header, 1)?, header.storage.address()?);
    Ok(nodes.collection(
        Some(count),
        Chain::double(first, end, (WORD, 0), nodes.payload.clone()),
    ))
}

fn forward_list(reader: &mut ValueReader, list: &Value) -> Decoded<Contents> {
    let nodes = Nodes::of(reader, list)?;
    let first = reader.word_of(&nodes.inner, &["__before_begin_"])?;
    Ok(nodes.collection(None, Chain::single(first, nodes.payload.clone())))
}

/// The root is the left child of a node that is part of the container.
fn tree(reader: &mut ValueReader, container: &Value) -> Decoded<Contents> {
    const LINKS: TreeLinks = TreeLinks {
        left: 0,
        right: WORD,
        parent: 2 * WORD,
    };

    let nodes = Nodes::of(reader, container)?;
    let header = reader.field_among(&nodes.inner, &["__end_node_", "__pair1_"])?;
    let count = reader.word_of(&nodes.inner, &["__size_", "__pair3_"])?;
    let root = reader.word(&header, 0)?;
    nodes.tree(reader, container, count, (&header, root), LINKS)
}

fn hash_table(reader: &mut ValueReader, table: &Value) -> Decoded<Contents> {
    let nodes = Nodes::of(reader, table)?;
    let first = reader.word_of(&nodes.inner, &["__first_node_", "__p1_"])?;
    let count = reader.word_of(&nodes.inner, &["__size_", "__p2_"])?;
    Ok(nodes.collection(Some(count), Chain::single(first, nodes.payload.clone())))
}

fn unique_ptr(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    let target = reader.field_target(pointer, "__ptr_");
    target
        .or_else(|_| reader.field_target(pointer, "__value_"))
        .map(Contents::Pointee)
}

fn shared_ptr(reader: &mut ValueReader, pointer: &Value) -> Decoded<Contents> {
    reader
        .field_target(pointer, "__ptr_")
        .map(Contents::Pointee)
}

fn optional(reader: &mut ValueReader, value: &Value) -> Decoded<Contents> {
    cpp::optional(reader, value, "__engaged_", "__val_")
}

fn atomic(reader: &mut ValueReader, atomic: &Value) -> Decoded<Contents> {
    reader.field(atomic, "__a_value").map(Contents::Inner)
}

fn variant(reader: &mut ValueReader, variant: &Value) -> Decoded<Contents> {
    const NAMES: VariantNames = VariantNames {
        index: "__index",
        union: "__data",
        first: "__head",
        rest: "__tail",
    };

    match cpp::alternative(reader, variant, &NAMES)? {
        Some((holder, note)) => Ok(Contents::Noted(reader.field(&holder, "__value")?, note)),
        None => Ok(Contents::Literal("<valueless>")),
    }
}

/// Its one member has a base for each element.
fn tuple(reader: &mut ValueReader, tuple: &Value) -> Decoded<Contents> {
    if tuple.ty.name == "tuple<>" {
        return Ok(Contents::Members(Vec::new()));
    }

    let inner = reader.field(tuple, "__base_")?;
    let leaves = reader.parts(&inner, true).into_iter();
    let elements = leaves.map(|leaf| Some((None, cpp::tuple_element(reader, &leaf)?)));
    let elements = elements
        .collect::<Option<Vec<_>>>()
        .filter(|it| !it.is_empty());
    elements
        .map(Contents::Members)
        .ok_or(DecodeError::UnknownLayout)
}
