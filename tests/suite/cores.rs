//! `rstack --core`.
