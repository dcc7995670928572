//! What the back ends have in common. Each exports its parts of this under its own names.

pub mod body;
pub mod flow;
pub mod overlay;
pub mod paths;
pub mod step;
pub mod syscall;
