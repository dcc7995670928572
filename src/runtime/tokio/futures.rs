//! From a task's future to its chain of awaits, and to what the innermost of them waits for.
//!
//! The state of an `async fn` is an enum with a variant for each `await`. DWARF gives that variant the
//! line of the `await`, and a member `__awaitee`. A future that is written by hand is followed only
//! where it holds exactly one other.

use super::functions::Functions;
use super::place::Place;
use crate::model::script::ScriptCall;
use crate::model::wait::Kind;
use crate::runtime::tasks::TaskWait;
use crate::symbol::name;
use crate::symbol::types::Type;
use crate::text;
use crate::unwind::End;

/// One task's futures are looked into so many times at most.
const MAX_STEPS: usize = 2048;
/// How deep a future that is written by hand is searched, and how many branches are named.
const MAX_DEPTH: usize = 8;
const MAX_BRANCHES: usize = 4;
/// A `dyn Future` has a destructor, a size, an alignment and its `poll`.
const VTABLE_SIZE: u64 = 1;
const VTABLE_POLL: u64 = 3;

/// The starts of the paths of tokio's futures and async functions. The first that fits any of a chain's
/// innermost ones tells its wait, since a lock and a channel are built on a semaphore.
const WAITS: [(&str, Kind); 22] = [
    ("tokio::time::sleep", Kind::Sleep),
    ("tokio::time::interval", Kind::Sleep),
    ("tokio::runtime::task::join", Kind::Task),
    ("tokio::task::join_set", Kind::Task),
    ("tokio::sync::barrier", Kind::Barrier),
    ("tokio::sync::once_cell", Kind::Once),
    ("tokio::sync::oneshot", Kind::Channel),
    ("tokio::sync::mpsc", Kind::Channel),
    ("tokio::sync::broadcast", Kind::Channel),
    ("tokio::sync::watch", Kind::Channel),
    ("tokio::sync::mutex", Kind::Mutex),
    ("tokio::sync::rwlock", Kind::Rwlock),
    ("tokio::sync::batch_semaphore", Kind::Semaphore),
    ("tokio::sync::notify", Kind::Condvar),
    ("tokio::signal", Kind::Signal),
    ("tokio::process", Kind::Child),
    ("tokio::net::tcp::listener", Kind::Accept),
    ("tokio::net::unix::listener", Kind::Accept),
    ("tokio::io::util::read", Kind::Read),
    ("tokio::io::util::write", Kind::Write),
    ("tokio::io::util", Kind::Io),
    ("tokio::runtime::io", Kind::Io),
];

/// A chain of awaits.
pub struct Awaits<'a> {
    /// From the outside in.
    pub calls: Vec<ScriptCall>,
    pub end: End,
    /// `None` if the innermost call has not started.
    pub wait: Option<TaskWait>,
    /// The `JoinHandle` that is awaited, if one is.
    pub handle: Option<Place<'a>>,
}

pub struct Follower<'a, 'f> {
    functions: &'a mut Functions<'f>,
    steps_left: usize,
}

impl<'a, 'f> Follower<'a, 'f> {
    pub fn new(functions: &'a mut Functions<'f>) -> Follower<'a, 'f> {
        Follower {
            functions,
            steps_left: MAX_STEPS,
        }
    }

    fn take_step(&mut self) -> bool {
        self.steps_left = self.steps_left.saturating_sub(1);
        self.steps_left > 0
    }

    pub fn follow<'p>(&mut self, future: Place<'p>) -> Awaits<'p> {
        self.follow_within(future, MAX_DEPTH)
    }

    /// `nesting` is how many more futures with several branches may lie within each other.
    fn follow_within<'p>(&mut self, mut future: Place<'p>, nesting: usize) -> Awaits<'p> {
        let mut awaits = Awaits {
            calls: Vec::new(),
            end: End::Root,
            wait: None,
            handle: None,
        };

        while self.take_step() {
            if is_async(&future.ty) {
                let Some((variant, fields)) = future.variant() else {
                    awaits.end = End::Torn;
                    return awaits;
                };
                awaits.calls.push(self.functions.call_of(&future, variant));
                match fields.field("__awaitee") {
                    Some(awaited) => future = awaited,
                    None => return awaits,
                }
                continue;
            }

            let kind = kind_of(&future, &awaits.calls);
            let mut inner = Vec::new();
            if kind.is_none() {
                self.find_futures(&future, MAX_DEPTH, &mut inner);
            }
            if let [only] = &inner[..] {
                future = only.clone();
                continue;
            }

            awaits.wait = Some(match kind {
                Some(kind) => known_wait(kind, &future),
                None if inner.is_empty() || nesting == 0 => known_wait(Kind::Future, &future),
                None => self.wait_for_any(inner, nesting - 1),
            });
            awaits.handle = Some(future).filter(|it| it.ty.bare_name() == "JoinHandle");
            return awaits;
        }

        awaits.end = End::DepthLimit;
        awaits
    }

    /// The wait of a `select!` or a `join!`: "channel in read_orders, sleep".
    fn wait_for_any(&mut self, branches: Vec<Place>, nesting: usize) -> TaskWait {
        let mut describe = |branch| {
            let awaits = self.follow_within(branch, nesting);
            let kind = awaits.wait?.object.kind.code();
            let mut names = awaits
                .calls
                .iter()
                .rev()
                .map(|call| &call.place.function.name);
            Some(match names.find(|name| !name.starts_with("tokio::")) {
                Some(function) => format!("{kind} in {function}"),
                None => kind.to_owned(),
            })
        };
        let described = Vec::from_iter(branches.into_iter().filter_map(&mut describe));

        let mut wait = TaskWait::new(Kind::Select, None);
        wait.object.name = (!described.is_empty()).then(|| text::some_of(described, MAX_BRANCHES));
        wait
    }

    /// Adds the futures that a value holds, as far as they are async functions or tokio's own.
    fn find_futures<'p>(&mut self, holder: &Place<'p>, depth: usize, found: &mut Vec<Place<'p>>) {
        let parts = match self.pointee(holder) {
            Some(pointee) => vec![pointee],
            // The timer of a `timeout` is not what the task is there for.
            None if holder
                .ty
                .qualified_name()
                .starts_with("tokio::time::timeout::Timeout<") =>
            {
                Vec::from_iter(holder.field("value"))
            }
            None => holder.fields().into_iter().map(|(_, part)| part).collect(),
        };

        for part in parts {
            if is_async(&part.ty) {
                let is_suspended = part.field("__awaitee").is_some();
                found.extend(is_suspended.then_some(part));
            } else if is_tokio_future(&part.ty) {
                found.push(part);
            } else if depth > 0 && self.take_step() {
                self.find_futures(&part, depth - 1, found);
            }
        }
    }

    /// What a `Box` or a `&mut` leads to. Other pointers may lead to what other tasks own.
    fn pointee<'p>(&mut self, pointer: &Place<'p>) -> Option<Place<'p>> {
        let name = &pointer.ty.name;
        let target = name
            .strip_prefix("alloc::boxed::Box<")
            .or(name.strip_prefix("&mut "))?;
        if pointer.ty.is_pointer() {
            return pointer.target();
        }
        if !target
            .trim_start_matches('(')
            .starts_with("dyn core::future::future::Future")
        {
            return None;
        }

        let reader = pointer.reader;
        let vtable = pointer.field("vtable")?.word()?;
        let poll = reader.memory.item(vtable, 0, VTABLE_POLL)?;
        let ty = self.functions.future_polled_by(poll, reader)?;
        let has_its_size = ty.size == reader.memory.item(vtable, 0, VTABLE_SIZE);
        has_its_size.then_some(reader.place(ty, pointer.field("pointer")?.word()?))
    }
}

fn is_async(ty: &Type) -> bool {
    ty.name.starts_with("{async_") && ty.bare_name().contains("_env#")
}

/// Whether it is one of the types of tokio that are awaited by themselves.
fn is_tokio_future(ty: &Type) -> bool {
    const NAMES: [&str; 9] = [
        "time::sleep::Sleep",
        "runtime::task::join::JoinHandle",
        "sync::oneshot::Receiver",
        "sync::notify::Notified",
        "io::util::read::Read",
        "io::util::read_buf::ReadBuf",
        "io::util::read_exact::ReadExact",
        "io::util::read_line::ReadLine",
        "io::util::write_all::WriteAll",
    ];
    let path = ty.qualified_name().strip_prefix("tokio::");
    path.and_then(|path| path.split('<').next())
        .is_some_and(|path| NAMES.contains(&path))
}

/// `calls` are those that lead to the future.
fn kind_of(future: &Place, calls: &[ScriptCall]) -> Option<Kind> {
    let names = calls.iter().rev().map(|call| &*call.place.function.name);
    let mut paths = Vec::from_iter(names.take_while(|name| name.starts_with("tokio::")));
    paths.push(future.ty.qualified_name());

    let is_connecting =
        |path: &&str| path.starts_with("tokio::net::") && path.ends_with("::connect");
    if paths.iter().any(is_connecting) {
        return Some(Kind::Connect);
    }
    let fits = |start: &str| paths.iter().any(|path| path.starts_with(start));
    WAITS.iter().find(|row| fits(row.0)).map(|row| row.1)
}

fn known_wait(kind: Kind, future: &Place) -> TaskWait {
    let shared = match future.ty.bare_name() {
        "Acquire" => future.field("semaphore"),
        "Notified" => future.field("notify"),
        "Receiver" => future.field("inner"),
        _ => None,
    };

    let mut wait = TaskWait::new(kind, shared.and_then(|it| Some(it.target()?.address)));
    let path = name::shorten(future.ty.qualified_name());
    let is_telling = kind == Kind::Future || path.starts_with("tokio::");
    wait.reason = is_telling.then(|| path.into());
    wait
}
