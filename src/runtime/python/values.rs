//! The variables of a frame, as text. No `__repr__` can be run, so only the built-in types show their
//! contents.

use super::code::names_of_variables;
use super::frames::PythonFrame;
use super::objects::Objects;
use crate::model::script::ScriptVariable;
use crate::text::printable;

const MAX_CHARACTERS: u64 = 200;
const MAX_ELEMENTS: u64 = 10;
/// Containers within so many others show only their length.
const MAX_DEPTH: u32 = 2;
const UNAVAILABLE: &str = "<unavailable>";

/// What a frame's variables referred to at one instant.
pub fn slots_of(objects: &Objects, frame: &PythonFrame) -> Vec<Option<u64>> {
    let indices = 0..frame.code.variables;
    indices.map(|index| frame.slot(objects, index)).collect()
}

/// Variables that have no value yet are left out.
pub fn variables(
    objects: &Objects,
    frame: &PythonFrame,
    slots: &[Option<u64>],
) -> Vec<ScriptVariable> {
    let names = names_of_variables(objects, frame.code.address).unwrap_or_default();
    let arguments = &names[..names.len().min(frame.code.arguments as usize)];

    let variable = |(name, &slot): (&u64, &Option<u64>)| {
        let object = objects.outside_cell(slot?)?;
        Some(ScriptVariable {
            name: objects.string(*name)?,
            value: printable(&show(objects, object, 0)).into_owned(),
            is_argument: arguments.contains(name),
        })
    };
    names.iter().zip(slots).filter_map(variable).collect()
}

fn show(objects: &Objects, object: u64, depth: u32) -> String {
    let Some(type_name) = objects.type_name(object) else {
        return UNAVAILABLE.into();
    };
    contents(objects, object, &type_name, depth)
        .unwrap_or_else(|| format!("<{type_name} at {object:#x}>"))
}

fn contents(objects: &Objects, object: u64, type_name: &str, depth: u32) -> Option<String> {
    let first_word = objects.body(object, 0);
    let more = |most| if first_word > Some(most) { "..." } else { "" };
    let element = |object| show(objects, object, depth + 1);

    Some(match type_name {
        "NoneType" => "None".into(),
        "bool" if objects.integer(object)? == 0 => "False".into(),
        "bool" => "True".into(),
        "int" => objects.integer(object)?.to_string(),
        "float" => format!("{:?}", f64::from_bits(first_word?)),
        "str" => {
            let text = objects.start_of_string(object, MAX_CHARACTERS)?;
            let escaped = text.escape_debug().to_string().replace("\\\"", "\"");
            format!("'{escaped}'{}", more(MAX_CHARACTERS))
        }
        "bytes" => {
            let bytes = objects.bytes(object, MAX_CHARACTERS)?;
            format!("b'{}'{}", bytes.escape_ascii(), more(MAX_CHARACTERS))
        }
        "tuple" | "list" | "dict" if depth >= MAX_DEPTH => {
            format!("<{type_name} of {}>", first_word?)
        }
        "tuple" => {
            let elements = objects.tuple(object, MAX_ELEMENTS)?.into_iter();
            let comma = if first_word == Some(1) { "," } else { "" };
            format!("({}{comma})", listed(elements.map(element), first_word?))
        }
        "list" => {
            let items = objects.memory.u64(object, objects.layout.list_items)?;
            let indices = 0..first_word?;
            let elements = indices.map_while(|index| objects.memory.item(items, 0, index));
            format!("[{}]", listed(elements.map(element), first_word?))
        }
        "dict" => {
            let items = objects.dict(object);
            let pairs = items.map(|it| format!("{}: {}", element(it.key), element(it.value)));
            format!("{{{}}}", listed(pairs, first_word?))
        }
        _ => return None,
    })
}

/// `1, 2, ... 98 more`.
fn listed(elements: impl Iterator<Item = String>, length: u64) -> String {
    let mut shown: Vec<String> = elements.take(MAX_ELEMENTS as usize).collect();
    if length > shown.len() as u64 {
        shown.push(format!("... {} more", length - shown.len() as u64));
    }
    shown.join(", ")
}
