//! The built programs against real processes, by behaviour.

pub mod harness;

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod always;
mod answers;
mod calls;
mod capture;
mod checks;
mod commands;
mod cores;
mod corrupt;
mod counters;
mod debug_files;
mod debug_shapes;
mod debuginfod;
mod disk_cache;
mod dist;
mod dumps;
mod exports;
mod harm;
mod heap;
mod large_dumps;
mod layers;
mod locks;
mod log;
mod manual;
mod memory;
mod modules;
mod names;
mod numbers;
mod packed_cores;
mod platforms;
mod probes;
mod real_programs;
mod recordings;
mod refusals;
mod runtimes;
mod sources;
mod stack_usage;
mod stacks;
mod times;
mod ui;
mod values;
mod waits;
