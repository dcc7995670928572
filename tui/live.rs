//! A live run, from attaching or starting the target to the exports.

use crate::arguments::Arguments;
use crate::{deliver, events, tell, ui};
use rstack_tools::capture::{Settings, SourcePlan};
use rstack_tools::heap::{self, Hooks};
use rstack_tools::module::Catalog;
use rstack_tools::profile::Profile;
use rstack_tools::recording::{Writer, store};
use rstack_tools::session::{EarlyFeed, Options, Sampled, Session, Start};
use rstack_tools::sys::signal::{self, Blocked, ENDING, Received, SUSPENDING};
use rstack_tools::sys::{self, Tid};
use rstack_tools::target::{self, Process};
use rstack_tools::{Error, Result, cli, export, text};
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Descriptors that are left for modules, debug files, exports and the like.
const RESERVED_FILES: u64 = 48;
/// Each event lengthens its thread's context switches a little, and is read twice a second.
const MAX_EVENT_FILES: usize = 4096;
/// For each CPU, a feed of samples takes two rings and two events at least.
const LEAST_FEED_FILES: usize = 4;
const POLL: Duration = Duration::from_millis(20);

pub fn take_signal(timeout: Duration) -> Option<Received> {
    signal::take(&[ENDING.as_slice(), &SUSPENDING].concat(), timeout)
}

pub fn run(arguments: &Arguments, base: Option<Arc<Profile>>) -> Result<u8> {
    let with_ui = arguments.shows_ui();
    let attached = arguments.target().map(target::find_process).transpose()?;
    attached.iter().try_for_each(Process::check_access)?;
    let tried_on = attached.as_ref().map_or(0, Process::live_thread);
    let sampled = events::choose(arguments, tried_on)?;
    let plan = SourcePlan::new(arguments.capture, arguments.no_stop, tried_on)?;
    // The file is not replaced until there is something to record.
    arguments
        .save
        .as_deref()
        .map_or(Ok(()), export::file::check)?;
    let download = Arc::new(Mutex::new(None));
    let shown = Arc::clone(&download);
    let catalog = arguments.search.catalog(Box::new(move |line| {
        if with_ui {
            *rstack_tools::lock(&shown) = Some((Instant::now(), line))
        } else {
            tell(line)
        }
    }));
    // With the heap's hooks, a command is held at its start for longer than the rings last.
    let starts_at_once = attached.is_none() && !arguments.tracks_heap();
    let early_feed = if starts_at_once {
        EarlyFeed::open(&plan, arguments.rate, arguments.children)
    } else {
        EarlyFeed::default()
    };
    // The command starts before we block any signal or raise any limit, which it would inherit.
    let born = attached.is_none().then(Start::now);
    let (child, process, hooks) = match attached {
        Some(process) => (None, Arc::new(process), None),
        None => start(arguments, &catalog)?,
    };
    // They stay blocked to the end, so that a second signal cannot cut an export short.
    std::mem::forget(Blocked::while_tracing());
    signal::survive_size_limit();
    let run = Run {
        process,
        born,
        plan,
        early_feed,
        sampled,
        hooks,
        catalog,
        download,
    };
    let status = profile(run, child.as_ref(), arguments, base, with_ui);
    let Some(child) = child else { return status };
    let status = status.unwrap_or_else(|error| {
        tell(error);
        cli::FAILED
    });
    wait_for(child).map(|of_child| if of_child == 0 { status } else { of_child })
}

fn start(
    arguments: &Arguments,
    catalog: &Arc<Catalog>,
) -> Result<(Option<Child>, Arc<Process>, Option<Hooks>)> {
    let (program, rest) = arguments
        .command
        .split_first()
        .expect("a live run has a target or a command");
    let mut command = Command::new(program);
    command.args(rest);
    if arguments.tracks_heap() {
        let (child, process, hooks) = heap::start(command, catalog, arguments.heap_options())?;
        return Ok((Some(child), process, Some(hooks)));
    }
    let child = command
        .spawn()
        .map_err(Error::io(format!("cannot run {}", program.display())))?;
    let process = Process::open(child.id() as Tid)?;
    Ok((Some(child), Arc::new(process), None))
}

struct Run {
    process: Arc<Process>,
    /// When we started the process, if we did.
    born: Option<Start>,
    plan: SourcePlan,
    early_feed: EarlyFeed,
    sampled: Sampled,
    hooks: Option<Hooks>,
    catalog: Arc<Catalog>,
    /// The latest word from debuginfod, and when it came.
    download: Arc<Mutex<Option<(Instant, String)>>>,
}

fn profile(
    Run {
        process,
        born,
        plan,
        early_feed,
        sampled,
        mut hooks,
        catalog,
        download,
    }: Run,
    child: Option<&Child>,
    arguments: &Arguments,
    base: Option<Arc<Profile>>,
    with_ui: bool,
) -> Result<u8> {
    // A command that has already finished gives an empty profile. One that we may not read is an
    // error.
    if child.is_some()
        && let Err(error) = process.check_access()
        && process.find_live_thread()
    {
        return Err(error);
    }
    let (pid, files) = (process.pid(), sys::own::raise_file_limit());
    if arguments.tracks_heap() && hooks.is_none() {
        hooks = Some(Hooks::install(
            &process,
            &catalog,
            arguments.heap_options(),
        )?);
    }
    let saved = arguments
        .save
        .as_deref()
        .map(|path| Writer::create(path, u64::MAX))
        .transpose()?;
    let recording = saved
        .inspect(|saved| store::link(&saved.path, pid))
        .or_else(|| {
            store::create(pid)
                .map_err(|error| {
                    tell(format_args!(
                        "this run is not recorded: {error}; --save FILE records it elsewhere"
                    ))
                })
                .ok()
        });
    let options = Options {
        early_feed,
        ..session_options(arguments, born, plan, sampled, files)
    };
    let session = Session::start(
        process,
        options,
        Arc::clone(&catalog),
        arguments.empty_profile(),
        recording,
        hooks,
    )?;
    let mut failures = Vec::new();
    if with_ui {
        let (profile, catalog) = (Arc::clone(&session.profile), Arc::clone(&catalog));
        let source = ui::Source {
            profile,
            base: base.clone(),
            choices: arguments.choices(),
            catalog,
        };
        let live = ui::Live {
            session: &session,
            heap: arguments.heap_options(),
            may_stop: !arguments.no_stop,
            download: &download,
        };
        failures.extend(ui::show(source, Some(live)).err());
        session.cancel_downloads();
    } else {
        record(&session, child, arguments.duration);
    }
    session.detach();
    while !session.is_drained() {
        if take_signal(Duration::from_millis(2))
            .is_some_and(|received| handle(received, Some(&session), child))
        {
            session.cancel_downloads();
        }
    }
    if session.has_target_exited() && child.is_none() {
        tell(format_args!("process {pid} has exited"));
    }
    let profile = Arc::clone(&session.profile);
    let finished = session.finish();
    failures.extend(finished.error);
    let mut profile = rstack_tools::lock(&profile);
    arguments
        .suppressed
        .iter()
        .for_each(|suppressions| suppressions.apply(&mut profile));
    // The UI is gone by the time of the scan for leaks.
    let heap = arguments.heap_options();
    let mut status = deliver(
        &profile,
        base.as_deref(),
        arguments,
        &catalog,
        !with_ui || base.is_some() || heap.leaks || heap.check,
    )?;
    if profile.achieved_hz() < 0.8 * arguments.rate && profile.seconds() * arguments.rate > 20.0 {
        tell(format_args!(
            "sampled at {:.0} Hz, lower than the {} Hz asked for; times are still measured",
            profile.achieved_hz(),
            arguments.rate
        ));
    }
    match finished.recording {
        Some(Writer {
            path,
            failure: Some(why),
            ..
        }) => {
            tell(format_args!(
                "the recording {} is cut short: {why}",
                text::from_path(&path)
            ));
            status = status.max(u8::from(arguments.save.is_some()));
        }
        Some(Writer { path, .. }) if with_ui && arguments.export.is_empty() => {
            tell(format_args!(
                "recorded to {}; `rtop --export FORMAT` exports it",
                text::from_path(&path)
            ));
        }
        _ => {}
    }
    failures.iter().for_each(tell);
    Ok(if failures.is_empty() {
        status
    } else {
        cli::FAILED
    })
}

/// It shares out our descriptors, of which there are `files`.
fn session_options(
    arguments: &Arguments,
    born: Option<Start>,
    plan: SourcePlan,
    sampled: Sampled,
    files: u64,
) -> Options {
    let mut left = files.saturating_sub(RESERVED_FILES).min(1 << 20) as usize;
    let mut take = |wanted: usize| {
        let taken = wanted.min(left);
        left -= taken;
        (taken, left)
    };

    let (least_for_feed, rest) = take(
        plan.perf
            .map_or(0, |_| LEAST_FEED_FILES * sys::own::online_cpus()),
    );
    let (for_children, rest) = take(if arguments.children { rest / 2 } else { 0 });
    let (event_files, rest) = take((rest / 2).min(MAX_EVENT_FILES));
    let (more_for_feed, spare_files) = take(if plan.perf.is_some_and(|access| !access.by_cpu) {
        rest / 2
    } else {
        0
    });

    Options {
        start: born.unwrap_or_else(Start::now),
        rate_hz: arguments.rate,
        duration: arguments.duration,
        children: arguments.children,
        is_ours: born.is_some(),
        capture: Settings {
            no_stop: arguments.no_stop,
            keep_brief_sleeps: true,
            spare_files,
            ..Settings::default()
        },
        plan,
        early_feed: EarlyFeed::default(),
        sampled,
        event_files,
        feed_files: least_for_feed + more_for_feed,
        max_processes: 1 + for_children,
    }
}

/// Acts on a signal, and returns whether it asks us to finish.
fn handle(received: Received, session: Option<&Session>, child: Option<&Child>) -> bool {
    match (SUSPENDING.contains(&received.signal), session, child) {
        (true, Some(session), _) => session.while_paused(signal::suspend_self),
        (true, None, _) => signal::suspend_self(),
        // The terminal has sent it to the command too.
        (false, _, Some(child)) if !received.is_from_terminal => {
            signal::forward(child, received.signal)
        }
        _ => {}
    }
    ENDING.contains(&received.signal)
}

/// Waits for the end of a run without the UI. A command decides for itself what a signal means.
fn record(session: &Session, child: Option<&Child>, duration: Option<Duration>) {
    let shows_progress = io::stderr().is_terminal() && child.is_none();
    let (start, mut shown) = (Instant::now(), 0);
    let of = duration.map_or(String::new(), |duration| {
        format!(" of {:.0}", duration.as_secs_f64())
    });
    while !session.has_ended() {
        // A signal ends the wait at once. The end of a long run need not be noticed as quickly as
        // that of a short one.
        let patience = (start.elapsed() / 50).clamp(POLL / 4, 5 * POLL);
        if take_signal(patience).is_some_and(|received| handle(received, Some(session), child))
            && child.is_none()
        {
            session.cancel_downloads();
            break;
        }
        if shows_progress && start.elapsed().as_secs() > shown {
            shown = start.elapsed().as_secs();
            let profile = rstack_tools::lock(&session.profile);
            let threads = text::count(
                profile
                    .threads
                    .iter()
                    .filter(|thread| !thread.has_exited)
                    .count(),
                "thread",
            );
            let deadlock = if profile.waits.deadlocks.is_empty() {
                ""
            } else {
                ", DEADLOCK"
            };
            let line = format!(
                "\r\x1b[Krecording: {shown}{of} s, {threads}, {:.0} Hz{deadlock} (Ctrl-C ends it)",
                profile.achieved_hz()
            );
            drop(profile);
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
    if shown > 0 {
        let _ = io::stderr().write_all(b"\r\x1b[K");
    }
}

/// The command's exit status, as a shell gives it.
fn wait_for(mut child: Child) -> Result<u8> {
    loop {
        if let Some(status) = child
            .try_wait()
            .map_err(Error::io("cannot wait for the command"))?
        {
            return Ok(status
                .code()
                .or(status.signal().map(|signal| 128 + signal))
                .unwrap_or(1) as u8);
        }
        if let Some(received) = take_signal(POLL) {
            handle(received, None, Some(&child));
        }
    }
}
