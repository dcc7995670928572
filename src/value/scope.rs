//! Which variables are in scope at an address, in the function there and in each call that is
//! inlined into it.

use crate::elf::Svma;
use crate::module::{Module, ModuleCache};
use crate::symbol::{Die, DieKey, SourcePosition, Symbolizer};
use gimli::constants as dw;
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;
use std::sync::Arc;

/// How deeply blocks and inlined calls may nest, and how many of them are entered for one address.
const MAX_BLOCKS: usize = 1024;

/// An argument or a local variable.
pub struct Declared {
    pub name: String,
    pub die: Die,
    pub position: SourcePosition,
}

/// The variables of one call.
#[derive(Default)]
pub struct Scope {
    pub arguments: Vec<Declared>,
    /// Those of inner blocks come first.
    pub locals: Vec<Declared>,
}

/// A function as it is seen from one address in it.
pub struct Function {
    pub die: Die,
    /// One for each call, innermost first. The last is the function's own.
    pub scopes: Vec<Scope>,
}

#[derive(Default)]
pub struct Functions(ModuleCache<FxHashMap<Svma, Option<Rc<Function>>>>);

impl Functions {
    pub fn at(
        &mut self,
        symbols: &mut Symbolizer,
        module: &Arc<Module>,
        address: Svma,
    ) -> Option<Rc<Function>> {
        let read = || {
            let die = symbols.function_entry(module, address)?;
            let scopes = read_scopes(&die, address);
            Some(Rc::new(Function { die, scopes }))
        };

        let functions = self.0.get_or_insert_with(module, FxHashMap::default);
        functions.entry(address).or_insert_with(read).clone()
    }
}

fn read_scopes(function: &Die, address: Svma) -> Vec<Scope> {
    let mut scopes = Vec::new();
    let mut next = Some(function.clone());
    while scopes.len() < MAX_BLOCKS
        && let Some(call) = next
    {
        let (scope, inlined) = read_scope(call, address);
        scopes.push(scope);
        next = inlined;
    }

    scopes.reverse();
    scopes
}

/// The variables of one call, and the call that is inlined into it at this address.
fn read_scope(call: Die, address: Svma) -> (Scope, Option<Die>) {
    let mut scope = Scope::default();
    let mut inlined = None;
    let mut blocks = vec![call];

    for _ in 0..MAX_BLOCKS {
        let Some(block) = blocks.pop() else { break };

        let mut locals = Vec::new();
        for child in children_with_origins(&block) {
            match child.tag() {
                dw::DW_TAG_formal_parameter => push_if_named(&mut scope.arguments, child),
                dw::DW_TAG_variable if !child.flag(dw::DW_AT_declaration) => {
                    push_if_named(&mut locals, child);
                }
                dw::DW_TAG_GNU_formal_parameter_pack => blocks.push(child),
                dw::DW_TAG_lexical_block if covers(&child, address) != Some(false) => {
                    blocks.push(child);
                }
                dw::DW_TAG_inlined_subroutine if covers(&child, address) == Some(true) => {
                    inlined = Some(child);
                }
                _ => {}
            }
        }
        scope.locals.splice(..0, locals);
    }

    drop_duplicate_origins(&mut scope);
    (scope, inlined)
}

/// `None` if the entry does not say where its code is.
fn covers(block: &Die, address: Svma) -> Option<bool> {
    let ranges = block.ranges()?;
    Some(ranges.iter().any(|range| range.contains(&address.0)))
}

fn push_if_named(variables: &mut Vec<Declared>, die: Die) {
    if let Some(name) = die.name() {
        let position = die.declared();
        variables.push(Declared {
            name,
            die,
            position,
        });
    }
}

/// gcc may describe a variable of the origin in a block of its own making. The origin's entry,
/// which was listed because the variable seemed lost, must then go.
fn drop_duplicate_origins(scope: &mut Scope) {
    let described: FxHashSet<DieKey> = scope
        .arguments
        .iter()
        .chain(&scope.locals)
        .flat_map(|variable| variable.die.with_origins().skip(1))
        .map(|origin| origin.key())
        .collect();

    scope
        .locals
        .retain(|local| !described.contains(&local.die.key()));
}

/// An instance of a function leaves out the variables that it has lost, and lists the others in any
/// order. So we start from the variables of its origin, and put the instance's own in their place.
fn children_with_origins(block: &Die) -> Vec<Die> {
    let own = block.children();
    let Some(origin) = block.follow(dw::DW_AT_abstract_origin) else {
        return own;
    };

    let mut all = origin.children();
    all.retain(is_variable);
    let mut unclaimed: FxHashMap<DieKey, usize> = all.iter().map(Die::key).zip(0..).collect();

    for child in own {
        let index = if is_variable(&child) {
            let mut origins = child.with_origins();
            origins.find_map(|origin| unclaimed.remove(&origin.key()))
        } else {
            None
        };
        match index {
            Some(index) => all[index] = child,
            None => all.push(child),
        }
    }
    all
}

fn is_variable(die: &Die) -> bool {
    matches!(die.tag(), dw::DW_TAG_formal_parameter | dw::DW_TAG_variable)
}
