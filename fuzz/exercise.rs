//! Running everything that parses untrusted bytes. The fuzzer and the property tests share this.

use clap::ValueEnum;
use rstack_tools::arch::{self, Registers};
use rstack_tools::dump::{self, Dumper};
use rstack_tools::elf::{Elf, Svma};
use rstack_tools::export::{Choices, Format, Selection};
use rstack_tools::module::{Catalog, Placed, Site, symtab};
use rstack_tools::profile::Profile;
use rstack_tools::symbol::{Symbolizer, jit, name};
use rstack_tools::target::{CorePaths, Process, maps, thread};
use rstack_tools::trace::name::Name;
use rstack_tools::unwind::cfi::Cfi;
use rstack_tools::unwind::{CodeMap, Memory, Options, Unwinder};
use rstack_tools::value::WantedVariables;
use rstack_tools::value::expression::Expression;
use rstack_tools::{cli, counters, memory, push};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

const STACK: u64 = 0x7000_0000;
/// Variables of the programs in `fixtures/values`.
const EXPRESSIONS: &str = "server *server.clients[chosen] shop::till CONFIG stock stock[\"pear\"] nested cubes \
                           queue items forwards bits as_text record SHOP HELD";

/// One module, and a stack that is full of addresses in it.
struct World(Placed, Vec<u64>);

impl Memory for World {
    fn word(&self, address: u64) -> Option<u64> {
        self.1
            .get((address.checked_sub(STACK)? / 8) as usize)
            .copied()
    }
}

impl CodeMap for &World {
    fn site(&mut self, address: u64) -> Site {
        if self.0.module.elf.is_code(Svma(address)) {
            Site::Module(self.0.clone())
        } else {
            Site::NotCode
        }
    }
}

/// Looks up and unwinds addresses all over the file's code. Returns how many had a name.
///
/// It unwinds from at most `most_bare` addresses that have no unwind rules.
pub fn elf(bytes: Vec<u8>, most_bare: usize) -> usize {
    let Ok(elf) = Elf::parse(bytes.into()) else {
        return 0;
    };
    let code = elf
        .segments
        .iter()
        .filter(|segment| segment.is_load() && segment.executable)
        .take(2);
    let spread =
        |start: u64, size: u64| (0..64).map(move |step| start.wrapping_add(size / 64 * step));
    let addresses =
        Vec::from_iter(code.flat_map(|segment| spread(segment.address, segment.memory_size)));
    let module = &Catalog::default().adopt("/nowhere/module".into(), elf);
    let cfi = Cfi::new(module);

    let has_rules = |&address: &u64| {
        let go = module.go().and_then(|table| table.function(Svma(address)));
        go.is_some() || cfi.function(Svma(address)).is_some()
    };
    let (mut unwound, bare): (Vec<u64>, Vec<u64>) = addresses.iter().copied().partition(has_rules);
    unwound.extend(bare.iter().step_by(bare.len().div_ceil(most_bare).max(1)));
    let placed = Placed {
        module: Arc::clone(module),
        bias: 0,
    };
    let world = World(placed, unwound);

    let (mut symbols, mut unwinder) = (Symbolizer::new(false), Unwinder::default());
    let _ = (
        symbols.report(module),
        module.python(),
        symtab::thread_locals(&module.elf, None),
        symtab::imported(&module.elf).count(),
    );

    let mut named = 0;
    for &address in &addresses {
        named += usize::from(
            symbols.at(module, Svma(address)).calls[0]
                .function
                .is_some(),
        );
        symbols.variable(module, Svma(address));
        cfi.landing_pads(Svma(address));
    }
    for &address in &world.1 {
        let stack = unwinder.unwind(
            Registers::at(address, STACK),
            &world,
            &mut &world,
            Options {
                fast: true,
                search: true,
            },
        );
        stack
            .frames
            .iter()
            .take(2)
            .for_each(|frame| drop(symbols.all_names(frame)));
    }
    named
}

/// It dumps with every option, or else explains the memory.
pub fn dumper(of_memory: bool) -> Dumper {
    let expressions = EXPRESSIONS.split(' ').map(|text| text.parse().unwrap());
    let for_memory = dump::Options {
        memory: Some(Arc::new(memory::Progress::new(drop))),
        skips_threads: true,
        ..dump::Options::default()
    };
    let options = dump::Options {
        variables: WantedVariables {
            arguments: true,
            locals: true,
        },
        registers: true,
        stack_usage: true,
        expressions: expressions.collect(),
        tasks: true,
        modules: true,
        ..dump::Options::default()
    };
    let options = if of_memory { for_memory } else { options };
    Dumper::new(options, Catalog::new(Default::default()))
}

/// Dumps a core with every option, as text and JSON. Returns how many frames it had.
pub fn core(core: &Path, program: Option<&Path>) -> usize {
    core_with(&mut dumper(false), core, program)
}

pub fn core_with(dumper: &mut Dumper, core: &Path, program: Option<&Path>) -> usize {
    let Ok(process) = Process::of_core(CorePaths {
        core,
        program,
        sysroot: None,
    }) else {
        return 0;
    };
    let mut dump = dumper.dump(&[Arc::new(process)]);
    dump.diagnose();

    let look = dump::text::Look {
        grouping: dump::text::Grouping::WithinProcesses,
        with_headings: true,
        is_brief: true,
        ..Default::default()
    };
    let mut text = Vec::new();
    dump::json::write(&mut text, &dump, &look).unwrap();
    dump::text::Printer::new(&mut text, &dump, &look)
        .stacks()
        .unwrap();
    assert!(
        !str::from_utf8(&text)
            .unwrap()
            .contains(|c: char| c.is_control() && c != '\n')
    );
    dump.processes
        .iter()
        .flat_map(|process| &process.threads)
        .map(|thread| thread.stack.frames.len())
        .sum()
}

/// Opens a recording and writes every format. Returns whether it opened.
pub fn recording(bytes: &[u8]) -> bool {
    let Ok(profile) =
        rstack_tools::recording::read(bytes, Profile::default().with_timeline(), None)
    else {
        return false;
    };
    for metric in ["wall", "lock-blame", "inuse-space", "leaked-space"] {
        let choices = Choices {
            metric: metric.into(),
            by_thread: true,
            ..Choices::default()
        };
        let Ok(report) = Selection::new(&profile, &choices) else {
            continue;
        };
        for format in Format::value_variants() {
            // A format may refuse a profile, as massif does one without a heap.
            let _ = format.write(
                &report,
                (metric == "lock-blame").then_some(&report),
                metric != "wall",
                &mut std::io::sink(),
            );
        }
    }
    true
}

/// A recording with these records in one chunk, made from the documented layout alone.
pub fn recording_of(records: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(records).unwrap();
    let packed = encoder.finish().unwrap();
    let words = [
        2,
        packed.len() as u32,
        records.len() as u32,
        crc32fast::hash(&packed),
    ]
    .map(u32::to_le_bytes);
    [b"\x89RTOP\r\n\x1a", words.as_flattened(), &packed].concat()
}

/// The reverse, for a recording that is known to be good.
pub fn records_of(recording: &[u8]) -> Vec<u8> {
    let (mut rest, mut records) = (&recording[12..], Vec::new());
    while let Some(size) = rest
        .first_chunk()
        .map(|size| u32::from_le_bytes(*size) as usize)
    {
        flate2::read::DeflateDecoder::new(&rest[12..12 + size])
            .read_to_end(&mut records)
            .unwrap();
        rest = &rest[12 + size..];
    }
    records
}

/// Takes the bytes for a function, and analyses and follows it in every way.
pub fn code(bytes: &[u8]) {
    const START: u64 = 0x1000;

    let end = START + bytes.len() as u64;
    let from = |address: u64| {
        bytes
            .get(address.wrapping_sub(START) as usize..)
            .unwrap_or_default()
    };
    arch::prologue::FunctionLayout::analyse(START..end, from);
    arch::epilogue::find_exit(START, from);
    arch::code::disassemble(bytes, START).for_each(drop);
    arch::code::data_addresses(bytes, START);
    arch::code::call_before(bytes, end);
    arch::exits::after_go_prologue(bytes, START);
    if let Some(body) = arch::exits::Body::read([(START, bytes)]) {
        body.sure_returns(&[START]);
        body.cheaper_point(arch::exits::entry_point(bytes, START));
        body.tail_calls();
    }

    let function = arch::detour::Code {
        bytes,
        address: START,
    };
    let needs = arch::detour::Needs {
        arguments: 1,
        ignores_null: true,
    };
    if let Ok(detour) = arch::detour::Detour::plan(function, &[], needs) {
        _ = detour.original(&mut arch::detour::Assembly::at(STACK));
    }

    let mut machine = arch::machine::Machine::new(&Registers::at(START, STACK));
    for _ in bytes {
        let instruction = arch::machine::Decoded::new(from(machine.pc), machine.pc);
        machine.step(instruction, &mut |address| Some(!address));
    }
}

pub fn text(bytes: &[u8]) {
    let typed = String::from_utf8_lossy(bytes);
    let _ = (
        typed.parse::<Expression>(),
        cli::duration(&typed),
        cli::size(&typed),
        counters::Event::parse(&typed),
        push::Label::parse(&typed),
        jit::parse_line(bytes),
    );

    let (given, whole) = typed.split_once('\n').unwrap_or((&typed, &typed));
    let function = Name::parse(given);
    let _ = (function.keyword(), function.fit(whole));

    let mappings = maps::parse(bytes);
    assert!(
        mappings
            .windows(2)
            .all(|pair| pair[0].range.end <= pair[1].range.start)
    );
    let _ = (
        thread::Stat::parse(bytes),
        thread::Position::parse(bytes),
        thread::Schedule::parse(bytes),
        thread::parse_kernel_stack(bytes),
    );
    assert!(
        !rstack_tools::text::printable(&name::shorten(&name::demangle(bytes)))
            .contains(char::is_control)
    );
}
