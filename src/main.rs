//! rstack: what every thread of a process is doing and waiting for, live or in a core file.

use clap::Parser;
use rstack_tools::capture::Choice;
use rstack_tools::cli::{self, SearchOptions, ThreadOptions};
use rstack_tools::dump::progress::History;
use rstack_tools::dump::{self, Dumper};
use rstack_tools::stdout;
use rstack_tools::target::{self, CorePaths, Process};
use rstack_tools::value::Wanted;
use rstack_tools::value::expression::Expression;
use std::collections::HashSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

const PROGRAM: &str = "rstack";
const DEADLOCK: u8 = 3;

/// Show what every thread of a live process is doing and waiting for, without disturbing it, or
/// read a core file.
#[derive(Parser)]
#[command(name = PROGRAM, version)]
#[command(
    after_help = "Exit status: 0 done, 1 could not be done, 2 wrong usage, 3 --check found a deadlock."
)]
struct Arguments {
    /// Processes, by pid, by the id of one of their threads, or by name
    #[arg(value_name = "PID|NAME", required_unless_present = "core")]
    targets: Vec<String>,
    /// Print identical stacks once, with their threads, most common first
    #[arg(short, long)]
    group: bool,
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
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// The time from one dump to the next
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = cli::duration)]
    interval: Duration,
    /// Exit with status 3 if there is a deadlock, and with 1 if that cannot be told
    #[arg(long)]
    check: bool,
    /// Read a core file, written by the kernel or by gcore, instead of a live process
    #[arg(long, value_name = "FILE", conflicts_with_all = ["targets", "repeat", "kernel", "consistent", "capture"])]
    core: Option<PathBuf>,
    /// The core's program, if it is no longer where it ran
    #[arg(long, value_name = "FILE", requires = "core", conflicts_with = "targets", value_parser = file)]
    exe: Option<PathBuf>,
    #[command(flatten)]
    values: ValueOptions,
    #[command(flatten)]
    search: SearchOptions,
    #[command(flatten)]
    log: cli::LogOptions,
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
    /// Print a global or static, such as 'server.clients[0]->name' (repeatable). By itself it shows
    /// no stacks and stops nothing; with --repeat it is a watch
    #[arg(short, long, value_name = "EXPR", conflicts_with = "names_only")]
    print: Vec<Expression>,
    /// Show the bytes of stack that each frame and each thread uses, and fold recursion
    #[arg(long)]
    stack_usage: bool,
}

fn file(text: &str) -> Result<PathBuf, String> {
    let opened = rstack_tools::sys::fs::open_regular(text.as_ref());
    opened
        .map(|_| text.into())
        .map_err(|error| rstack_tools::sys::reason(&error))
}

impl Arguments {
    fn dump_options(&self) -> dump::Options {
        let &Arguments {
            group,
            names_only,
            no_stop,
            consistent,
            kernel,
            check,
            ..
        } = self;
        let ValueOptions {
            args,
            locals,
            registers,
            stack_usage,
            ref print,
        } = self.values;
        let is_about_threads = [
            group,
            consistent,
            kernel,
            check,
            args,
            locals,
            registers,
            stack_usage,
        ]
        .contains(&true)
            || !self.threads.filter().is_empty()
            || self.depth.is_some();
        dump::Options {
            threads: self.threads.filter(),
            depth: self.depth.map(|depth| depth as usize),
            names_only,
            capture: self.capture,
            no_stop,
            consistent,
            kernel,
            variables: Wanted {
                arguments: args,
                locals,
            },
            registers,
            stack_usage,
            expressions: print.clone(),
            skips_threads: !print.is_empty() && !is_about_threads,
        }
    }

    fn open_targets(&self) -> impl Iterator<Item = rstack_tools::Result<Process>> {
        let (program, sysroot) = (self.exe.as_deref(), self.search.sysroot.as_deref());
        let core = self.core.iter().map(move |core| {
            Process::of_core(CorePaths {
                core,
                program,
                sysroot,
            })
        });
        core.chain(
            self.targets
                .iter()
                .map(|target| target::find_process(target)),
        )
    }
}

fn main() -> ExitCode {
    let arguments: Arguments = cli::parse(PROGRAM);
    if let Err(message) = cli::check_capture(arguments.capture, arguments.no_stop) {
        cli::wrong_usage(PROGRAM, &message);
    }
    if arguments.consistent && arguments.capture == Choice::Perf {
        cli::wrong_usage(
            PROGRAM,
            "--consistent holds running threads, which --capture perf forbids",
        );
    }
    let _log = rstack_tools::logging::start(PROGRAM, arguments.log.verbose);
    rstack_tools::sys::own::grow_heap_in_large_steps();
    let mut status = 0;
    let mut processes: Vec<Arc<Process>> = Vec::new();
    for found in arguments.open_targets() {
        match found {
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

fn run(arguments: &Arguments, mut processes: Vec<Arc<Process>>) -> rstack_tools::Result<u8> {
    let &Arguments {
        group,
        json,
        repeat,
        interval,
        ..
    } = arguments;
    let options = arguments.dump_options();
    let is_watch = options.skips_threads && repeat > 1;
    let mut dumper = Dumper::new(
        options,
        arguments
            .search
            .catalog(Box::new(|line| cli::tell(PROGRAM, line))),
    );
    let (mut history, mut told, mut status) = (History::default(), HashSet::new(), 0);
    let (start, colour) = (Instant::now(), cli::stdout_takes_colour());
    for number in 1..=repeat {
        let began = Instant::now();
        let mut dump = dumper.dump(&processes);
        if repeat > 1 {
            history.add(&mut dump);
        }
        // An id that belongs to one of several processes is no error in the others.
        if !dump.processes.is_empty() {
            dump.errors
                .retain(|error| !matches!(error, rstack_tools::Error::NoThreadMatches(_)));
        }
        if arguments.check {
            dump.require_deadlock_check();
        }
        let is_read = dump.processes.is_empty()
            || stdout::print(|out| {
                if json {
                    return writeln!(out, "{}", dump::json::render(&dump, group));
                }
                if is_watch {
                    let seconds = (began - start).as_secs_f64();
                    return dump::text::Printer::new(out, &dump, colour)
                        .watch(seconds, arguments.targets.len() > 1);
                }
                if repeat > 1 {
                    let gap = if number > 1 { "\n" } else { "" };
                    writeln!(
                        out,
                        "{gap}Dump {number} of {repeat}, at {:.1} s\n",
                        (began - start).as_secs_f64()
                    )?;
                }
                let mut printer = dump::text::Printer::new(out, &dump, colour);
                printer.stacks(group, arguments.targets.len() > 1)?;
                if repeat > 1 && number == repeat {
                    printer.progress(&history, repeat as usize, (began - start).as_secs_f64())?;
                }
                Ok(())
            })?;
        if !dump.errors.is_empty() {
            status = status.max(cli::FAILED);
            processes.retain(|process| process.check_access().is_ok());
        }
        if arguments.check && !dump.deadlocks.is_empty() {
            status = DEADLOCK;
        }
        if !is_read {
            break;
        }
        let messages = dump
            .warnings
            .iter()
            .cloned()
            .chain(dump.errors.iter().map(ToString::to_string));
        messages
            .filter(|message| told.insert(message.clone()))
            .for_each(|message| cli::tell(PROGRAM, message));
        if number == repeat || processes.is_empty() {
            // Freeing a large dump and its debug information would only delay our exit.
            std::mem::forget((dump, dumper));
            break;
        }
        std::thread::sleep(interval.saturating_sub(began.elapsed()));
    }
    Ok(status)
}
