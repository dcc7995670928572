//! What libstdc++ and libc++ have in common.

use super::collection::{Collection, Payload, Sort, Walk};
use super::walks::{Places, Positions, Tree, TreeLinks};
use super::{Contents, DecodeError, Decoded, Elements, require};
use crate::symbol::types::Type;
use crate::symbol::types::containers::Container;
use crate::value::ValueReader;
use crate::value::data::Value;
use std::ops::Range;

/// Both libraries keep three pointers: to the first element, past the last, and past the buffer.
pub fn vector(
    reader: &mut ValueReader,
    vector: &Value,
    [start, end, buffer_end]: [&str; 3],
) -> Decoded<Contents> {
    let first = reader.field_target(vector, start)?;
    let Some(size @ 1..) = first.ty.size else {
        return Err(DecodeError::UnknownLayout);
    };

    let start = reader.field_number(vector, start)?;
    let end = reader.field_number(vector, end)?;
    let buffer_end = reader.field_number(vector, buffer_end).unwrap_or(end);
    require(start <= end && end <= buffer_end && (end - start) % size == 0)?;
    Ok(Contents::Elements(Elements::new(
        first,
        (end - start) / size,
    )))
}

pub fn bits(words: u64, left: Range<u64>) -> Contents {
    let count = left.end - left.start;
    let walk = Positions {
        places: Places::Bits { words },
        element: Type::boolean(),
        left,
    };
    Contents::Collection(Collection::new(Sort::Sequence, Some(count), walk))
}

pub fn optional(
    reader: &mut ValueReader,
    optional: &Value,
    flag: &str,
    value: &str,
) -> Decoded<Contents> {
    let engaged = reader.field_number(optional, flag)?;
    if engaged == 0 {
        return Ok(Contents::Literal("std::nullopt"));
    }

    require(engaged == 1)?;
    reader.field(optional, value).map(Contents::Inner)
}

pub fn pair(reader: &mut ValueReader, pair: &Value) -> Decoded<Contents> {
    let mut member = |name| Decoded::Ok((Some(name), reader.field(pair, name)?));
    Ok(Contents::Members(vec![member("first")?, member("second")?]))
}

/// A stack or a queue is the container that it adapts.
pub fn adaptor(reader: &mut ValueReader, adaptor: &Value) -> Decoded<Contents> {
    reader.field(adaptor, "c").map(Contents::wrapping)
}

/// The names of the parts of a variant: its index, its union, and that union's first alternative and rest.
pub struct VariantNames {
    pub index: &'static str,
    pub union: &'static str,
    pub first: &'static str,
    pub rest: &'static str,
}

/// The member of the union that has the live alternative, with the note for it.
pub fn alternative(
    reader: &mut ValueReader,
    variant: &Value,
    names: &VariantNames,
) -> Decoded<Option<(Value, String)>> {
    const MAX_ALTERNATIVES: u64 = 255;

    let field = reader.field(variant, names.index)?;
    let index = reader.number(&field)? as u64;
    let width = 8 * field.ty.size.unwrap_or(0).min(8) as u32;
    if index.trailing_ones() >= width {
        return Ok(None);
    }

    require(index < MAX_ALTERNATIVES)?;
    let mut union = reader.field(variant, names.union)?;
    let mut member = |union: &Value, name| {
        let found = reader.find_member(union, |_| false, |member, _| member.is_named(name));
        require(found.is_some()).and(found.ok_or(DecodeError::UnknownLayout))
    };
    for _ in 0..index {
        union = member(&union, names.rest)?;
    }
    Ok(Some((
        member(&union, names.first)?,
        format!("index {index}"),
    )))
}

/// The bytes of each character of a `basic_string<...>`, which is often only declared.
pub fn character_width(string: &Type) -> Decoded<u64> {
    let arguments = string.name.split_once('<').map_or("", |it| it.1);
    match arguments.split(',').next() {
        Some("char" | "char8_t") => Ok(1),
        Some("char16_t") => Ok(2),
        Some("wchar_t" | "char32_t") => Ok(4),
        _ => Err(DecodeError::UnknownLayout),
    }
}

/// A container of nodes.
pub struct Nodes {
    /// The member or base that does the work.
    pub inner: Value,
    pub payload: Payload,
    sort: Sort,
}

impl Nodes {
    pub fn of(reader: &mut ValueReader, container: &Value) -> Decoded<Nodes> {
        let is_inner = |ty: &Type| matches!(Container::of(ty), Some(Container::Nodes(_)));
        let inner = reader.field_where(container, |_, ty| is_inner(ty))?;
        let Some(Container::Nodes(nodes)) = Container::of(&inner.ty) else {
            return Err(DecodeError::UnknownLayout);
        };

        let sort = match container.ty.bare_name() {
            name if name.ends_with("map") => Sort::Map,
            name if name.ends_with("set") => Sort::Set,
            _ => Sort::Sequence,
        };
        let first = reader.argument(container, 0)?;
        let stated = stated_offset(reader, &inner).ok();
        let place = |alignment| stated.unwrap_or_else(|| nodes.offset(alignment));

        let payload = if sort != Sort::Map {
            let offset = place(reader.cache.types.alignment(&first));
            Payload::of_element(first, offset)
        } else if let Ok(payload) = defined_pair(reader, &inner, nodes.argument, place) {
            payload
        } else {
            let pair = [first, reader.argument(container, 1)?];
            Payload::of_pair(&mut reader.cache.types, pair, place)?
        };
        Ok(Nodes {
            inner,
            payload,
            sort,
        })
    }

    pub fn collection(&self, count: Option<u64>, walk: impl Walk + 'static) -> Contents {
        Contents::Collection(Collection::new(self.sort, count, walk))
    }

    /// `header` is the node that is part of the container, and the parent of the root.
    pub fn tree(
        &self,
        reader: &mut ValueReader,
        container: &Value,
        count: u64,
        (header, root): (&Value, u64),
        links: TreeLinks,
    ) -> Decoded<Contents> {
        let walk = Tree::new(root, header.storage.address()?, links, self.payload.clone());
        let order = reader.argument(container, if self.sort == Sort::Map { 2 } else { 1 });
        let is_less =
            |it: &Type| it.bare_name() == "less" && it.qualified_name().starts_with("std::");
        Ok(Contents::Collection(Collection {
            is_ascending: order.is_ok_and(|it| is_less(&it)),
            ..Collection::new(self.sort, Some(count), walk)
        }))
    }
}

/// The element of a tuple that `holder` has as its member, or as its base if the element is empty.
pub fn tuple_element(reader: &mut ValueReader, holder: &Value) -> Option<Value> {
    let member = reader.parts(holder, false).pop();
    member.or_else(|| reader.parts(holder, true).pop())
}

/// Where a node has its element, if the debug information defines the node that the container's allocator makes.
/// The element's alignment can only be estimated, since a packed struct may look like any other.
fn stated_offset(reader: &mut ValueReader, inner: &Value) -> Decoded<u64> {
    let allocator = reader.field_where(inner, |_, ty| {
        let mut names = ty.name.split('<');
        names.next().is_some_and(|it| it.ends_with("allocator"))
            && names.next().is_some_and(|it| it.ends_with("_node"))
            && ty
                .record()
                .is_some_and(|it| it.first_type_argument.is_some())
    })?;
    let node = Value::at(&reader.argument(&allocator, 0)?, 0);
    let element = reader.field_where(&node, |member, _| {
        member.is_named("_M_storage") || member.is_named("__value_")
    })?;
    Ok(element.storage.address()?)
}

/// The entry of a map by the definition of its pair, which also shows whether the value is packed.
fn defined_pair(
    reader: &mut ValueReader,
    inner: &Value,
    argument: usize,
    place: impl Fn(u64) -> u64,
) -> Decoded<Payload> {
    let pair = Value::at(&reader.argument(inner, argument)?, 0);
    let (key, value) = (
        reader.field(&pair, "first")?,
        reader.field(&pair, "second")?,
    );
    let [of_pair, of_key] = [&pair, &key].map(|it| reader.cache.types.alignment(&it.ty));

    let start = place(of_pair.max(of_key));
    let placed = |part: Value| Decoded::Ok((part.ty, start.wrapping_add(part.storage.address()?)));
    Ok(Payload {
        key: Some(placed(key)?),
        value: placed(value)?,
    })
}

/// `left` counts from the start of the block that `pointers` leads to first.
pub fn deque(
    element: std::rc::Rc<Type>,
    (pointers, per_block): (u64, u64),
    left: Range<u64>,
) -> Contents {
    let count = left.end - left.start;
    let places = Places::Blocks {
        pointers,
        per_block,
    };
    let walk = Positions {
        places,
        element,
        left,
    };
    Contents::Collection(Collection::new(Sort::Sequence, Some(count), walk))
}
