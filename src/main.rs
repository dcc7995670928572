//! rstack: what every thread of a process is doing and waiting for, live or in a core file.

use clap::Parser;
use rstack_tools::capture::Choice;
use rstack_tools::cli::{self, FrameOptions, SearchOptions, ThreadOptions};
use rstack_tools::dump::progress::History;
use rstack_tools::dump::text::{Grouping, Look, Printer};
use rstack_tools::dump::{self, Dump, Dumper};
use rstack_tools::memory::{Progress, Report};
use rstack_tools::target::{self, CorePaths, Process};
use rstack_tools::value::WantedVariables;
use rstack_tools::value::expression::Expression;
use rstack_tools::{Error, Result, logging, stdout, sys};
use std::collections::{HashMap, HashSet};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

const PROGRAM: &str = "rstack";
/// The exit status when `--check` has found a deadlock.
const DEADLOCK: u8 = 3;
/// What `-h` has.
const COMMON_OPTIONS: [(&str, &str); 13] = [
    ("targets", "Processes, by pid or by name"),
    ("group", "Print identical stacks once"),
    ("brief", "Fold the frames of libraries"),
    ("tasks", "List goroutines and async tasks"),
    ("memory", "Say what the memory is, and who holds it"),
    ("children", "Their descendants too"),
    ("on_crash", "Wait for a fatal signal, and dump then"),
    ("json", "Print JSON"),
    ("repeat", "Take N dumps, to find stuck threads"),
    ("core", "Read a core file"),
    ("args", "Show the arguments of each frame"),
    ("locals", "Show the local variables of each frame"),
    ("print", "Print a global, such as 'server.clients[0]'"),
];

/// Show what every thread of a live process is doing and waiting for, without disturbing it, or
/// read a core file.
#[derive(Parser)]
#[command(name = PROGRAM, version)]
#[command(
    after_help = "Exit status: 0 done, 1 could not be done, 2 wrong usage, \
                  3 --check found a deadlock."
)]
struct Arguments {
    /// Processes, by pid, by the id of one of their threads, or by name
    #[arg(value_name = "PID|NAME", required_unless_present = "core")]
    targets: Vec<String>,
    /// Print identical stacks once, with their threads, most common first
    #[arg(short, long)]
    group: bool,
    /// List the goroutines, asyncio tasks and tokio tasks in place of the threads. It stops none
    #[arg(long)]
    tasks: bool,
    /// Say what the memory is and who holds it, in place of the threads. It pauses the process only
    /// with --consistent; with --repeat it says what grows
    #[arg(long, conflicts_with_all = ["group", "tasks", "on_crash", "names_only", "kernel", "check"])]
    #[arg(conflicts_with_all = ["depth", "args", "locals", "registers", "stack_usage", "ThreadOptions"])]
    memory: bool,
    /// List every executable and library too, with its build id and its package
    #[arg(long)]
    modules: bool,
    /// Their descendants too. --group then groups across processes
    #[arg(long, conflicts_with = "core")]
    children: bool,
    /// Wait until the process gets a fatal signal, dump it with arguments, and let it die as it
    /// would have. Meanwhile each of its signals and new threads takes about 0.1 ms longer
    #[arg(long, conflicts_with_all = ["core", "children", "repeat", "no_stop", "capture", "kernel"])]
    on_crash: bool,
    /// Print JSON, one line for each dump
    #[arg(short, long)]
    json: bool,
    #[command(flatten)]
    threads: ThreadOptions,
    /// At most N frames for each thread
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,
    /// Skip source lines and inlined calls, which is faster
    #[arg(long)]
    names_only: bool,
    /// How running threads are read
    #[arg(long, value_name = "HOW", default_value = "auto")]
    capture: Choice,
    /// Never stop a thread. Where perf events are not allowed, running threads then have no stack
    #[arg(long)]
    no_stop: bool,
    /// Show all threads at one instant, by holding the running ones until all are read
    #[arg(long, conflicts_with = "no_stop")]
    consistent: bool,
    /// Show the kernel's frames of blocked threads too (takes root)
    #[arg(long)]
    kernel: bool,
    /// Take N dumps, and say which threads are stuck and which move
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// The time from one dump to the next
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = cli::duration)]
    interval: Duration,
    /// Exit with status 3 if there is a deadlock, and with 1 if the waits cannot be read. It cannot
    /// cover locks whose holder is unknown, such as Go's and Java's, and says so when it meets them
    #[arg(long, value_name = "WHICH", require_equals = true)]
    #[arg(num_args = 0..=1, default_missing_value = "proved")]
    check: Option<Certainty>,
    /// Read a core file, written by the kernel or by gcore, instead of a live process
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["targets", "repeat", "kernel", "consistent", "capture"])]
    core: Option<PathBuf>,
    /// The core's program, if it is no longer where it ran
    #[arg(
        long,
        value_name = "FILE",
        requires = "core",
        conflicts_with = "targets"
    )]
    #[arg(value_parser = readable_file)]
    exe: Option<PathBuf>,
    #[command(flatten)]
    values: ValueOptions,
    #[command(flatten)]
    frames: FrameOptions,
    #[command(flatten)]
    search: SearchOptions,
    #[command(flatten)]
    log: cli::LogOptions,
}

/// The deadlocks that `--check` fails for.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Certainty {
    /// Those in which each lock records its holder
    Proved,
    /// Also those in which a holder is known only by its guard, as with Rust's locks and Python's Lock
    Likely,
}

impl Certainty {
    fn is_met_in(self, dump: &Dump) -> bool {
        let has_likely = matches!(self, Certainty::Likely) && !dump.likely_deadlocks.is_empty();
        has_likely || !dump.deadlocks.is_empty()
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Values")]
struct ValueOptions {
    /// Show the arguments of each frame. Unlike a plain dump, this stops a sleeping thread for a
    /// moment, to learn its registers, where its call comes through that unchanged; --no-stop
    /// forbids it
    #[arg(long, conflicts_with = "names_only")]
    args: bool,
    /// Show the local variables of each frame. It stops threads as --args does
    #[arg(long, conflicts_with = "names_only")]
    locals: bool,
    /// Show the registers of each thread. It stops threads as --args does
    #[arg(long)]
    registers: bool,
    /// Print a global, static or thread-local, such as 'server.clients[0]->name', 'users["ada"]',
    /// 'queue.size()' or '*(Job *)0x5610a0' (repeatable). By itself it shows no stacks and stops
    /// nothing; with --repeat it is a watch
    #[arg(short, long, value_name = "EXPR", conflicts_with = "names_only")]
    print: Vec<Expression>,
    /// Show the bytes of stack that each frame and each thread uses, and fold recursion
    #[arg(long)]
    stack_usage: bool,
}

fn readable_file(text: &str) -> Result<PathBuf, String> {
    match sys::fs::open_regular(text.as_ref()) {
        Ok(_) => Ok(text.into()),
        Err(error) => Err(sys::reason(&error)),
    }
}

impl Arguments {
    /// Exits if options contradict each other in a way that clap cannot check.
    fn check_usage(&self) {
        if let Err(message) = cli::check_capture(self.capture, self.no_stop) {
            cli::wrong_usage(PROGRAM, &message);
        }
        if self.on_crash && self.targets.len() > 1 {
            cli::wrong_usage(PROGRAM, "--on-crash waits for one process");
        }
        if self.consistent && self.capture == Choice::Perf {
            let message = "--consistent holds running threads, which --capture perf forbids";
            cli::wrong_usage(PROGRAM, message);
        }
    }

    fn lists_modules(&self) -> bool {
        self.modules || !self.search.section.is_empty()
    }

    /// Whether `--print` is given without any option that is about threads or memory.
    fn only_prints(&self) -> bool {
        let values = &self.values;
        let is_about_more = self.group
            || self.memory
            || self.tasks
            || self.lists_modules()
            || self.on_crash
            || self.consistent
            || self.kernel
            || self.check.is_some()
            || self.depth.is_some()
            || !self.threads.filter().is_empty()
            || values.args
            || values.locals
            || values.registers
            || values.stack_usage;
        !values.print.is_empty() && !is_about_more
    }

    fn dump_options(&self) -> dump::Options {
        dump::Options {
            threads: self.threads.filter(),
            depth: self.depth.map(|depth| depth as usize),
            names_only: self.names_only,
            capture: self.capture,
            no_stop: self.no_stop,
            consistent: self.consistent,
            kernel: self.kernel,
            tasks: self.tasks,
            modules: self.lists_modules(),
            memory: (self.memory).then(|| Arc::new(Progress::new(|line| cli::tell(PROGRAM, line)))),
            variables: WantedVariables {
                arguments: self.values.args || (self.on_crash && !self.names_only),
                locals: self.values.locals,
            },
            registers: self.values.registers,
            stack_usage: self.values.stack_usage,
            expressions: self.values.print.clone(),
            ownership: self.frames.ownership(),
            skips_threads: self.memory || self.only_prints(),
        }
    }

    fn look(&self, dump: &Dump) -> Look {
        let is_on_terminal = !self.json && io::stdout().is_terminal();
        Look {
            colour: cli::stdout_takes_colour(),
            grouping: match (self.group, self.children) {
                (false, _) => Grouping::None,
                (true, false) => Grouping::WithinProcesses,
                (true, true) => Grouping::AcrossProcesses,
            },
            with_headings: self.targets.len() > 1 || self.children,
            with_titles: self.children,
            with_modules: self.lists_modules(),
            is_brief: self.frames.folding().applies(is_on_terminal) && dump.has_own_code(),
            short_paths: is_on_terminal,
            sources: self.search.source_path.clone(),
        }
    }

    /// Opens the core, or else each live process.
    fn open_targets(&self) -> impl Iterator<Item = Result<Process>> {
        let core = self.core.iter().map(|core| {
            Process::of_core(CorePaths {
                core,
                program: self.exe.as_deref(),
                sysroot: self.search.sysroot.as_deref(),
            })
        });
        let live = self.targets.iter().map(|name| target::find_process(name));
        core.chain(live)
    }
}

fn main() -> ExitCode {
    let arguments: Arguments = cli::parse(PROGRAM, &COMMON_OPTIONS);
    arguments.check_usage();
    let _log = logging::start(PROGRAM, arguments.log.verbose);
    sys::own::grow_heap_in_large_steps();

    // A target that cannot be opened does not keep the others from being dumped.
    let mut status = 0;
    let mut processes: Vec<Arc<Process>> = Vec::new();
    for opened in arguments.open_targets() {
        match opened {
            Ok(process) if processes.iter().any(|known| known.pid() == process.pid()) => {}
            Ok(process) => processes.push(Arc::new(process)),
            Err(error) => {
                cli::tell(PROGRAM, error);
                status = cli::FAILED;
            }
        }
    }

    match run(&arguments, processes) {
        Ok(outcome) => status.max(outcome).into(),
        Err(error) => {
            cli::tell(PROGRAM, error);
            cli::FAILED.into()
        }
    }
}

/// Takes and prints the dumps. Returns the exit status.
fn run(arguments: &Arguments, mut processes: Vec<Arc<Process>>) -> Result<u8> {
    let catalog = arguments
        .search
        .catalog(Box::new(|line| cli::tell(PROGRAM, line)));
    let mut dumper = Dumper::new(arguments.dump_options(), Arc::clone(&catalog));
    let mut series = Series::new(arguments);
    let mut status = 0;

    for number in 1..=arguments.repeat {
        let began = Instant::now();
        let mut dump = match &processes[..] {
            [process] if arguments.on_crash => {
                let options = arguments.dump_options();
                let pid = process.pid();
                let waiting = format!("waiting for process {pid} to crash; Ctrl-C gives up");
                dump::at_crash(process, options, Arc::clone(&catalog), || {
                    cli::tell(PROGRAM, waiting)
                })?
            }
            _ if arguments.children => dump::with_children(&mut dumper, &processes),
            _ => dumper.dump(&processes),
        };
        series.review(&mut dump);
        let has_reader = dump.processes.is_empty()
            || stdout::print(|out| series.write(out, &dump, number, began))?;

        if !dump.errors.is_empty() {
            status = status.max(cli::FAILED);
            processes.retain(|process| is_still_readable(process));
        }
        if arguments.check.is_some_and(|least| least.is_met_in(&dump)) {
            status = DEADLOCK;
        }
        if !has_reader {
            break;
        }
        series.tell_new_messages(&dump);

        if number == arguments.repeat || processes.is_empty() {
            // Freeing a large dump and its debug information would only delay our exit.
            std::mem::forget((dump, dumper));
            break;
        }

        // The first dump loads symbols, and so may read the process long after it has begun.
        let spent = if number == 1 {
            Duration::ZERO
        } else {
            began.elapsed()
        };
        std::thread::sleep(arguments.interval.saturating_sub(spent));
    }
    Ok(status)
}

fn is_still_readable(process: &Process) -> bool {
    process
        .check_access()
        .inspect_err(|error| log::debug!("a process is left out of later dumps: {error}"))
        .is_ok()
}

/// The dumps of one run, which are several under `--repeat`, and what has been said of them.
struct Series<'a> {
    arguments: &'a Arguments,
    start: Instant,
    history: History,
    /// The first report on the memory of each process, and when it was made.
    first_memory: HashMap<sys::Tid, (Report, Instant)>,
    /// The warnings and errors that have been printed.
    told: HashSet<String>,
}

impl Series<'_> {
    fn new(arguments: &Arguments) -> Series<'_> {
        Series {
            arguments,
            start: Instant::now(),
            history: History::default(),
            first_memory: HashMap::new(),
            told: HashSet::new(),
        }
    }

    /// Marks the threads of a new dump that are stuck, settles what counts as an error in it, and
    /// finds its findings.
    fn review(&mut self, dump: &mut Dump) {
        if self.arguments.repeat > 1 {
            self.history.add(dump);
            self.compare_memory(dump);
        }

        // An id that belongs to one of several processes is no error in the others.
        if !dump.processes.is_empty() {
            dump.errors
                .retain(|error| !matches!(error, Error::NoThreadMatches(_)));
        }
        if self.arguments.check.is_some() {
            dump.require_deadlock_check();
        }
        dump.diagnose();
        if self.arguments.check.is_some_and(|it| !it.is_met_in(dump)) {
            dump.warn_of_unchecked_locks();
        }
    }

    fn compare_memory(&mut self, dump: &mut Dump) {
        for dumped in &mut dump.processes {
            let (pid, Some(report)) = (dumped.process.pid(), &mut dumped.memory) else {
                continue;
            };
            match self.first_memory.get(&pid) {
                Some((first, time)) => report.compare_with(first, time.elapsed().as_secs_f64()),
                None => _ = (self.first_memory).insert(pid, (report.clone(), Instant::now())),
            }
        }
    }

    /// Writes the dump that has this number, from 1, and was begun at this time.
    fn write(
        &self,
        out: &mut dyn Write,
        dump: &Dump,
        number: u32,
        began: Instant,
    ) -> io::Result<()> {
        let Arguments { json, repeat, .. } = *self.arguments;
        let look = self.arguments.look(dump);
        let seconds = (began - self.start).as_secs_f64();

        if json {
            return dump::json::write(out, dump, &look);
        }
        if repeat == 1 {
            return Printer::new(out, dump, &look).stacks();
        }
        if self.arguments.only_prints() {
            return Printer::new(out, dump, &look).watch(seconds);
        }

        let gap = if number > 1 { "\n" } else { "" };
        writeln!(out, "{gap}Dump {number} of {repeat}, at {seconds:.1} s\n")?;
        let mut printer = Printer::new(out, dump, &look);
        printer.stacks()?;
        if number == repeat && !self.arguments.memory {
            printer.progress(&self.history, repeat as usize, seconds)?;
        }
        Ok(())
    }

    /// Prints those warnings and errors of a dump that no earlier one has had.
    fn tell_new_messages(&mut self, dump: &Dump) {
        let warnings = dump.warnings.iter().cloned();
        let errors = dump.errors.iter().map(ToString::to_string);
        for message in warnings.chain(errors) {
            if self.told.insert(message.clone()) {
                cli::tell(PROGRAM, message);
            }
        }
    }
}
