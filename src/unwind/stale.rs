//! Whether a stack was unwound with the code that was really there when it was copied.
//!
//! The mappings that we know may be older than the stack, and what the process has now may be newer
//! than it. A stale stack has wrong frames or wrong names, so it is never shown.

use super::{End, Stack};
use crate::module::{AddressSpace, Site};

/// When the stack was copied. It decides which sign of staleness is looked for first.
#[derive(Clone, Copy, Debug)]
pub enum CopyAge {
    /// We have just copied it, together with the fingerprints of the modules that come and go.
    Fresh,
    /// Something else copied it some milliseconds ago.
    Late,
}

#[derive(Clone, Copy)]
enum Sign {
    /// There is a new mapping at the address that was in no code.
    NewMapping,
    /// The walk met code in a file that holds no module, and that file is due for another look.
    UnexplainedCode,
    /// One of the stack's modules has left its place.
    MissingModule,
}

/// The check of one stack. It must be made straight after the walk.
pub struct StaleCheck {
    /// The address at which the walk found no code, if there is one.
    pub stray_address: Option<u64>,
}

impl StaleCheck {
    pub fn of(stack: &Stack, space: &mut AddressSpace) -> StaleCheck {
        let stray_address = match (stack.frames.first(), stack.end) {
            (Some(first), _) if space.site(first.address) == Site::NotCode => Some(first.address),
            (_, End::BadReturnAddress(address)) => Some(address),
            _ => None,
        };
        StaleCheck { stray_address }
    }

    /// `are_modules_in_place` checks the stack's modules by the caller's own means.
    ///
    /// The first sign that is found brings `space` up to date, so another try can do better.
    pub fn is_stale(
        &self,
        age: CopyAge,
        space: &mut AddressSpace,
        are_modules_in_place: impl Fn(&mut AddressSpace) -> bool,
    ) -> bool {
        let signs = match age {
            CopyAge::Fresh => [Sign::NewMapping, Sign::UnexplainedCode, Sign::MissingModule],
            CopyAge::Late => [Sign::MissingModule, Sign::UnexplainedCode, Sign::NewMapping],
        };

        signs.into_iter().any(|sign| match sign {
            Sign::NewMapping => self
                .stray_address
                .is_some_and(|address| space.has_changed_at(address)),
            Sign::UnexplainedCode => space.refresh_for_unexplained_code(),
            Sign::MissingModule => !are_modules_in_place(space),
        })
    }
}
