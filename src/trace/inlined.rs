//! Where a function is inlined, so that no trap sees it.

use super::name::{Name, bare};
use crate::elf::Svma;
use crate::module::Module;
use crate::symbol::Symbolizer;
use crate::symbol::name::{demangle, shorten};
use crate::text;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The search goes through all the debug information, for at most this long.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_CALLS: usize = 200;
const MAX_LISTED: usize = 3;

struct Search {
    /// The functions that have a copy.
    callers: Vec<String>,
    is_complete: bool,
}

/// What the user should know of the calls that a probe of this function does not see.
pub fn remark(module: &Arc<Module>, whole: &str, symbols: &mut Symbolizer) -> Option<String> {
    if module.go().is_none() && !symbols.has_debug_info(module) {
        return Some(
            "without debug information, could not tell whether some calls are inlined".into(),
        );
    }

    // DWARF has only the plain name of a static function.
    let keyword = Name::parse(whole).keyword();
    let is_it = |name: &str| name == whole || (name == keyword && bare(whole) != whole);
    let search = search(module, &keyword, is_it, symbols);
    if !search.callers.is_empty() {
        let places = text::some_of(search.callers, MAX_LISTED);
        return Some(format!(
            "calls are not seen where it is inlined: in {places}"
        ));
    }
    let remark = "could not tell in time whether some calls are inlined";
    (!search.is_complete).then(|| remark.into())
}

/// "a, b and 7 more", if a function that fits the name is inlined anywhere.
pub fn places(module: &Arc<Module>, name: &Name, symbols: &mut Symbolizer) -> Option<String> {
    let search = search(
        module,
        &name.keyword(),
        |it| name.fit(it).is_some(),
        symbols,
    );
    (!search.callers.is_empty()).then(|| text::some_of(search.callers, MAX_LISTED))
}

fn search(
    module: &Arc<Module>,
    keyword: &str,
    is_wanted: impl Fn(&str) -> bool,
    symbols: &mut Symbolizer,
) -> Search {
    let finder = memchr::memmem::Finder::new(keyword);
    let is_wanted = |symbol: &[u8]| finder.find(symbol).is_some() && is_wanted(&demangle(symbol));

    let (mut addresses, is_complete) =
        symbols.inlined_calls(module, &is_wanted, Instant::now() + PATIENCE);
    for function in module.go().into_iter().flat_map(|it| it.functions()) {
        if function.inlined_names().any(is_wanted) {
            addresses.push(Svma(function.range.start));
        }
    }

    let mut callers = Vec::new();
    for address in addresses.into_iter().take(MAX_CALLS) {
        let resolved = symbols.at(module, address);
        let caller = resolved.calls.last().and_then(|it| it.function.as_deref());
        let is_itself = caller.is_some_and(|it| is_wanted(it.as_bytes()));
        callers.extend(caller.map(|it| {
            if is_itself {
                "itself".into()
            } else {
                shorten(it)
            }
        }));
    }
    callers.sort();
    callers.dedup();
    Search {
        callers,
        is_complete,
    }
}
