//! Which variables are in scope at an address, in the function there and in each call that is
//! inlined into it.

use crate::elf::Svma;
use crate::module::Module;
use crate::module::ModuleId;
use crate::symbol::{Die, Place, Symbolizer};
use gimli::constants as dw;
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;
use std::sync::Arc;

/// How deeply blocks and inlined calls may nest, and how many of them are entered for one address.
const MAX_BLOCKS: usize = 1024;

pub struct Declared {
    pub name: String,
    pub die: Die,
    pub place: Place,
}

#[derive(Default)]
pub struct Scope {
    pub arguments: Vec<Declared>,
    /// Those of inner blocks first.
    pub locals: Vec<Declared>,
}

pub struct Function {
    pub die: Die,
    /// Innermost first. The last is the function's own.
    pub scopes: Vec<Scope>,
}

#[derive(Default)]
pub struct Functions(FxHashMap<(ModuleId, Svma), Option<Rc<Function>>>);

impl Functions {
    pub fn at(
        &mut self,
        symbols: &mut Symbolizer,
        module: &Arc<Module>,
        address: Svma,
    ) -> Option<Rc<Function>> {
        let read = || {
            let die = symbols.function_entry(module, address)?;
            let mut scopes = Vec::new();
            let mut next = Some(die.clone());
            while let Some(call) = next.take().filter(|_| scopes.len() < MAX_BLOCKS) {
                let (scope, inlined) = read_scope(call, address.0);
                scopes.insert(0, scope);
                next = inlined;
            }
            Some(Rc::new(Function { die, scopes }))
        };
        self.0
            .entry((module.id, address))
            .or_insert_with(read)
            .clone()
    }
}

/// The variables of one call, and the call that is inlined into it at this address.
fn read_scope(call: Die, address: u64) -> (Scope, Option<Die>) {
    let (mut scope, mut inlined, mut blocks) = (Scope::default(), None, vec![call]);
    for _ in 0..MAX_BLOCKS {
        let Some(block) = blocks.pop() else { break };
        let mut locals = Vec::new();
        for child in children_with_origins(&block) {
            let covers = || {
                child
                    .ranges()
                    .map(|ranges| ranges.iter().any(|range| range.contains(&address)))
            };
            match child.tag() {
                dw::DW_TAG_formal_parameter => scope.arguments.extend(declared(child)),
                dw::DW_TAG_variable if !child.flag(dw::DW_AT_declaration) => {
                    locals.extend(declared(child))
                }
                dw::DW_TAG_GNU_formal_parameter_pack => blocks.push(child),
                dw::DW_TAG_lexical_block if covers() != Some(false) => blocks.push(child),
                dw::DW_TAG_inlined_subroutine if covers() == Some(true) => inlined = Some(child),
                _ => {}
            }
        }
        scope.locals.splice(..0, locals);
    }
    // gcc may describe a variable of the origin in a block of its own making.
    let origins = scope
        .arguments
        .iter()
        .chain(&scope.locals)
        .flat_map(|declared| declared.die.lineage().skip(1));
    let described: FxHashSet<_> = origins.map(|origin| origin.key()).collect();
    scope
        .locals
        .retain(|declared| !described.contains(&declared.die.key()));
    (scope, inlined)
}

fn declared(die: Die) -> Option<Declared> {
    Some(Declared {
        name: die.name()?,
        place: die.declared(),
        die,
    })
}

/// An instance of a function leaves out the variables that it has lost, and lists the others in any
/// order.
fn children_with_origins(block: &Die) -> Vec<Die> {
    let own = block.children();
    let Some(origin) = block.follow(dw::DW_AT_abstract_origin) else {
        return own;
    };
    let is_variable =
        |die: &Die| matches!(die.tag(), dw::DW_TAG_formal_parameter | dw::DW_TAG_variable);
    let mut all = origin.children();
    all.retain(is_variable);
    let mut places: FxHashMap<_, _> = all.iter().map(Die::key).zip(0..).collect();
    for child in own {
        let origin = is_variable(&child).then(|| {
            child
                .lineage()
                .find_map(|origin| places.remove(&origin.key()))
        });
        match origin.flatten() {
            Some(place) => all[place] = child,
            None => all.push(child),
        }
    }
    all
}
