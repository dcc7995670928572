//! `cargo bench [-- PART...]`: rstack and rtop beside other tools, in one run. The parts are listed
//! in `PARTS`.

#[path = "../../tests/suite/harness/mod.rs"]
pub mod harness;

mod allocations;
mod always;
mod checks;
mod crash;
mod dumps;
mod growth;
mod keys;
mod locks;
mod memory;
mod probes;
mod roots;
mod runtimes;
mod sampling;
mod shares;
mod soak;
mod values;

/// For `fixtures/parked.c`: the threads, and the depth that gives each 25 frames.
const PARKED: &str = "1000 20";

/// Each part, and whether a bare `cargo bench` runs it.
const PARTS: [(&str, fn(), bool); 28] = [
    ("dumps", dumps::run, true),
    ("values", values::run, true),
    ("sampling", sampling::own_cost, true),
    ("target", sampling::cost_to_the_target, true),
    ("switches", sampling::cost_to_a_ping_pong, true),
    ("shares", shares::run, true),
    ("locks", locks::run, true),
    ("python-dump", runtimes::python_dump, true),
    ("python-cost", runtimes::cost_to_python, true),
    ("python-shares", runtimes::python_shares, true),
    ("goroutines", runtimes::goroutines, true),
    ("crash", crash::run, true),
    ("probes", probes::run, true),
    ("estimates", probes::estimates, true),
    ("keys", keys::run, true),
    ("roots", roots::run, true),
    ("growth", growth::run, true),
    ("heap", allocations::cost, true),
    ("built-in", allocations::built_in_cost, true),
    ("sites", allocations::memory_for_sites, true),
    ("memory", memory::run, true),
    ("leaks", allocations::pause, true),
    ("checks", checks::cost, true),
    ("many", always::cost, true),
    ("soak", soak::run, false),
    ("heap-soak", allocations::soak, false),
    ("check-soak", checks::soak, false),
    ("keep-soak", always::soak, false),
];

fn main() {
    let chosen: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .collect();
    if let Some(unknown) = chosen
        .iter()
        .find(|name| PARTS.iter().all(|part| part.0 != *name))
    {
        panic!(
            "there is no part {unknown}; there are {:?}",
            PARTS.map(|part| part.0)
        );
    }
    for (name, run, is_default) in PARTS {
        if chosen.iter().any(|wanted| wanted == name) || (chosen.is_empty() && is_default) {
            println!("\n== {name} ==");
            run();
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of the times that a fixture reports for so many runs of its loop.
fn median_answer(target: &mut harness::Running, runs: usize) -> f64 {
    median((0..runs).map(|_| target.ask()[0]).collect())
}
