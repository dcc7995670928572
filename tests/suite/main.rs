//! The built programs against real processes, by behaviour.

pub mod harness;

mod answers;
mod calls;
mod capture;
mod checks;
mod commands;
mod cores;
mod corrupt;
mod counters;
mod debug_files;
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
mod names;
mod numbers;
mod packed_cores;
mod platforms;
mod probes;
mod real_programs;
mod recordings;
mod refusals;
mod runtimes;
mod stack_usage;
mod stacks;
mod times;
mod ui;
mod values;
mod waits;
