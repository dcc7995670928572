//! `rstack --args`, `--locals`, `--registers` and `--print`.
