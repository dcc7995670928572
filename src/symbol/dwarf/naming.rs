//! Putting an entry's whole name together from the scopes around it.
//!
//! clang's `-gsimple-template-names` leaves the arguments out of the names of templates. They are
//! spelled here from the entries of the parameters, or all instances would have one name.

use super::MAX_HOPS;
use super::die::Die;
use super::language::Language;
use crate::text;
use gimli::{AttributeValue, constants as dw};

/// How many entries are spelled for one name, and how deeply they may nest. Types can refer to each
/// other in a cycle, or double at each level.
const MAX_STEPS: usize = 1024;
const MAX_DEPTH: usize = 32;
/// How many children of entries are looked through for one name.
const MAX_CHILDREN: usize = 1 << 18;
/// No more arguments are spelled once the names that were read add up to this many bytes.
const MAX_BYTES: usize = 16 << 10;

/// Stands for a template argument that cannot be spelled.
const UNKNOWN: &str = "?";

impl Die {
    /// The name with the namespaces, modules, types and functions that the entry lies in.
    pub fn qualified_name(&self) -> Option<String> {
        Speller::default().qualified(self)
    }

    /// The last of the entry's origins that has a name. That is the declaration, which alone lies in
    /// its scopes. In place of a type in a type unit, clang leaves an entry with only a signature.
    pub(super) fn named_declaration(&self) -> Option<Die> {
        let last_named = |die: &Die| {
            let named = die.with_origins().filter(|it| it.has(dw::DW_AT_name));
            named.last().map(|it| it.into_owned())
        };
        last_named(self).or_else(|| last_named(&self.follow(dw::DW_AT_signature)?))
    }
}

#[derive(Default)]
struct Speller {
    steps: usize,
    depth: usize,
    bytes: usize,
    children: usize,
}

impl Speller {
    fn qualified(&mut self, die: &Die) -> Option<String> {
        let mut inner = die.named_declaration()?;
        let language = die.language();
        let mut parts = vec![self.unqualified(die, &inner)?];

        for _ in 0..MAX_HOPS {
            let Some(scope) = inner.scope() else { break };
            let declaration = scope.named_declaration();

            let part = match (&declaration, scope.tag()) {
                (_, dw::DW_TAG_module) if !language.is_foreign() => None,
                (Some(declaration), _) => self.unqualified(&scope, declaration),
                (None, dw::DW_TAG_namespace) => Some("(anonymous namespace)".into()),
                (None, dw::DW_TAG_subprogram | dw::DW_TAG_module) => None,
                (None, _) => Some("{unnamed type}".into()),
            };
            parts.extend(part);
            inner = declaration.unwrap_or(scope);
        }

        if language == Language::D {
            drop_repeated_scopes(&mut parts);
        }
        parts.reverse();
        Some(parts.join(language.separator()))
    }

    /// The name that `declaration` gives to `die`, with its template arguments.
    fn unqualified(&mut self, die: &Die, declaration: &Die) -> Option<String> {
        let name = text::from_bytes(&declaration.string(dw::DW_AT_name)?);
        self.bytes += name.len();
        if !declaration.may_omit_template_arguments() || has_arguments(&name) {
            return Some(name);
        }

        // Either of the two may have the parameters.
        let mut arguments = self.arguments(declaration);
        if arguments.is_none() && die.key() != declaration.key() {
            arguments = self.arguments(die);
        }
        let Some(arguments) = arguments else {
            return Some(name);
        };

        let arguments = arguments.join(", ");
        let gap = if arguments.ends_with('>') { " " } else { "" };
        Some(format!("{name}<{arguments}{gap}>"))
    }

    /// `None` if the entry is no template. An empty pack makes it one without arguments.
    fn arguments(&mut self, template: &Die) -> Option<Vec<String>> {
        let can_be_template = matches!(
            template.tag(),
            dw::DW_TAG_subprogram
                | dw::DW_TAG_class_type
                | dw::DW_TAG_structure_type
                | dw::DW_TAG_union_type
        );
        if !can_be_template {
            return None;
        }

        let mut arguments: Option<Vec<String>> = None;
        for child in self.children(template) {
            let parameters = match child.tag() {
                dw::DW_TAG_GNU_template_parameter_pack => self.children(&child),
                dw::DW_TAG_template_type_parameter
                | dw::DW_TAG_template_value_parameter
                | dw::DW_TAG_GNU_template_template_param => vec![child],
                _ => continue,
            };

            let arguments = arguments.get_or_insert_default();
            for parameter in parameters {
                arguments.push(self.argument(&parameter).unwrap_or(UNKNOWN.into()));
                if self.is_spent() {
                    return Some(vec![UNKNOWN.into()]);
                }
            }
        }
        arguments
    }

    fn is_spent(&self) -> bool {
        self.steps > MAX_STEPS || self.bytes > MAX_BYTES || self.children > MAX_CHILDREN
    }

    fn children(&mut self, die: &Die) -> Vec<Die> {
        if self.children > MAX_CHILDREN {
            return Vec::new();
        }

        let children = die.children();
        self.children += children.len();
        children
    }

    fn argument(&mut self, parameter: &Die) -> Option<String> {
        self.steps += 1;
        match parameter.tag() {
            dw::DW_TAG_template_type_parameter => self.type_of(parameter, ""),
            dw::DW_TAG_template_value_parameter => self.value(parameter),
            _ => {
                let name = parameter.string(dw::DW_AT_GNU_template_name)?;
                self.bytes += name.len();
                Some(text::from_bytes(&name))
            }
        }
    }

    fn value(&mut self, parameter: &Die) -> Option<String> {
        let number = match parameter.attribute(dw::DW_AT_const_value)? {
            AttributeValue::Sdata(number) => number.to_string(),
            other => other.udata_value()?.to_string(),
        };

        Some(match self.type_of(parameter, "")?.as_str() {
            "bool" => (number != "0").to_string(),
            "int" => number,
            "unsigned int" => number + "U",
            "long" => number + "L",
            "unsigned long" => number + "UL",
            "long long" => number + "LL",
            "unsigned long long" => number + "ULL",
            other => format!("({other}){number}"),
        })
    }

    /// The type of an entry, around what has been spelled of its declarator, such as `*const`.
    fn type_of(&mut self, owner: &Die, declarator: &str) -> Option<String> {
        if !owner.has(dw::DW_AT_type) {
            return Some(declare("void", declarator));
        }

        self.steps += 1;
        if self.is_spent() || self.depth >= MAX_DEPTH {
            return None;
        }
        let die = owner.follow(dw::DW_AT_type)?;

        self.depth += 1;
        let spelled = self.spell_type(&die, declarator);
        self.depth -= 1;
        spelled
    }

    fn spell_type(&mut self, die: &Die, declarator: &str) -> Option<String> {
        match die.tag() {
            dw::DW_TAG_pointer_type => self.type_of(die, &format!("*{declarator}")),
            dw::DW_TAG_reference_type => self.type_of(die, &format!("&{declarator}")),
            dw::DW_TAG_rvalue_reference_type => self.type_of(die, &format!("&&{declarator}")),
            dw::DW_TAG_const_type => self.with_qualifier("const", die, declarator),
            dw::DW_TAG_volatile_type => self.with_qualifier("volatile", die, declarator),
            dw::DW_TAG_array_type => {
                let mut declarator = bracketed(declarator);
                for bound in self.children(die).iter().take(MAX_DEPTH) {
                    let count = bound.number(dw::DW_AT_count);
                    declarator += &count.map_or("[]".into(), |count| format!("[{count}]"));
                }
                self.type_of(die, &declarator)
            }
            dw::DW_TAG_subroutine_type => {
                let parameters = self.parameters(die)?;
                self.type_of(die, &format!("{}({parameters})", bracketed(declarator)))
            }
            _ => Some(declare(&self.qualified(die)?, declarator)),
        }
    }

    /// A qualifier follows the star of a pointer, and goes before any other type.
    fn with_qualifier(&mut self, word: &str, die: &Die, declarator: &str) -> Option<String> {
        let target = die.follow(dw::DW_AT_type);
        if target.is_some_and(|it| it.tag() == dw::DW_TAG_pointer_type) {
            return self.type_of(die, &declare(word, declarator));
        }
        Some(format!("{word} {}", self.type_of(die, declarator)?))
    }

    fn parameters(&mut self, function: &Die) -> Option<String> {
        let mut parameters = Vec::new();
        for parameter in &self.children(function) {
            parameters.push(match parameter.tag() {
                dw::DW_TAG_unspecified_parameters => "...".into(),
                _ => self.type_of(parameter, "")?,
            });
        }
        Some(parameters.join(", "))
    }
}

/// clang never leaves out the arguments of an operator, whose sign may look like some.
fn has_arguments(name: &str) -> bool {
    name.contains('<') || name.ends_with('>')
}

fn declare(base: &str, declarator: &str) -> String {
    if declarator.is_empty() || declarator.starts_with('[') {
        format!("{base}{declarator}")
    } else {
        format!("{base} {declarator}")
    }
}

/// A pointer to an array or to a function needs brackets.
fn bracketed(declarator: &str) -> String {
    if declarator.starts_with(['*', '&']) {
        format!("({declarator})")
    } else {
        declarator.to_owned()
    }
}

/// D's compilers give some entries their whole name, and the main function one that is in no module.
/// `parts` has the innermost first.
fn drop_repeated_scopes(parts: &mut Vec<String>) {
    let module = format!("{}.", parts.last().map_or("", String::as_str));
    let is_whole = |part: &String| part == "D main" || part.starts_with(&module);
    if let Some(whole) = parts.iter().position(is_whole) {
        parts.truncate(whole + 1);
    }
}
