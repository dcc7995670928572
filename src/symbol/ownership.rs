//! Whose code a function is: the user's own, or that of a library or a language's runtime.
//!
//! It goes by the function's module, its source file and its name. docs/findings.md states the
//! rules.

use crate::model::script::Language;
use crate::text::file_name;
use regex::Regex;

/// The C library, the loader, and the kernel's own code.
const SYSTEM_MODULES: [&str; 6] = ["libc.so", "libc-", "ld-", "libpthread", "libgcc_s", "["];
/// Standard libraries and runtimes, wherever they are installed.
const RUNTIME_MODULES: [&str; 9] = [
    "libm.so",
    "libstdc++",
    "libc++",
    "libstd-",
    "libjvm",
    "libjava",
    "libjli",
    "libpython",
    "libnode",
];
/// These programs only run the user's code. A version may follow the name.
const INTERPRETERS: [&str; 5] = ["python", "node", "java", "ruby", "perl"];
/// A shared library is the system's if it is right in one of these, or in a directory for an
/// architecture.
const LIBRARY_DIRECTORIES: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];
/// The modules and sources that toolchains and package managers bring have one of these in their
/// paths.
const PACKAGE_PATHS: [&str; 15] = [
    "/usr/include/",
    "/usr/lib/gcc/",
    "/include/c++/",
    "/rustc/",
    "/rust/deps/",
    "/rustlib/",
    "/registry/src/",
    "/git/checkouts/",
    "/pkg/mod/",
    "@v",
    "/jvm/",
    "/lib-dynload/",
    "/site-packages/",
    "/dist-packages/",
    "/node_modules/",
];
/// The files of Python's standard library have one of these in their paths.
const PYTHON_LIBRARY: [&str; 3] = ["/lib/python3", "/lib64/python3", "<frozen "];

/// Names that languages reserve, for code that is linked into the program or generated in it.
const RESERVED_PREFIXES: [&str; 15] = [
    "std::",
    "core::",
    "alloc::",
    "__",
    "pthread_",
    "lll_",
    "[",
    "signal handler",
    "Interpreter",
    "Builtin:",
    "BytecodeHandler:",
    "java.",
    "jdk.",
    "sun.",
    "_IO_",
];
/// What a static program has of the C library around its own code.
const STATIC_LIBC: &str = "_start clone clone3 start_thread syscall futex_wait read write recv send \
    accept accept4 poll ppoll select epoll_wait epoll_pwait sleep usleep nanosleep clock_nanosleep \
    pause flock fsync sem_wait sem_timedwait malloc calloc realloc free abort raise";
/// Without debug information, only its name tells that a crate is not the user's.
const CRATES: &str = "tokio tokio_util mio futures futures_util futures_executor async_std smol \
    parking_lot parking_lot_core lock_api crossbeam_channel crossbeam_utils crossbeam_deque rayon \
    rayon_core hashbrown hyper hyper_util h2 tower axum tonic actix_rt actix_server actix_web serde \
    serde_json rustls tracing";
/// The first parts of the import paths of Go's standard library.
const GO_PACKAGES: &str = "runtime internal sync syscall os io net time bufio bytes strings strconv \
    fmt reflect context crypto encoding compress container database errors hash log math regexp \
    sort slices maps unicode path text html mime vendor";

/// What is known of a function.
#[derive(Clone, Copy, Default)]
pub struct Provenance<'a> {
    pub function: Option<&'a str>,
    pub file: Option<&'a str>,
    /// `None` for generated code.
    pub module: Option<&'a str>,
    /// See [`super::Call::script`].
    pub script: Option<Language>,
}

/// The file that tells whose a function is, of the one that declares it and the one of its current
/// line. A bare name may come from the symbol table, and be that of an object file.
pub fn telling_file<'a>(declared: Option<&'a str>, current: Option<&'a str>) -> Option<&'a str> {
    declared.filter(|path| path.contains('/')).or(current)
}

/// The user's corrections to our rules. Each pattern is tried on a function's name, on its source
/// file and on its module.
#[derive(Clone, Default)]
pub struct Ownership {
    /// These win over `library`.
    pub own: Vec<Regex>,
    pub library: Vec<Regex>,
}

impl Ownership {
    pub fn is_own(&self, code: Provenance) -> bool {
        let matches = |pattern: &Regex| {
            let mut texts = [code.function, code.file, code.module]
                .into_iter()
                .flatten();
            texts.any(|text| pattern.is_match(text))
        };
        self.own.iter().any(matches) || !(self.library.iter().any(matches) || is_library(code))
    }
}

/// Whether a function is of the C library or a standard library, and so says little of a stack.
pub fn is_commonplace(function: &str, module: &str) -> bool {
    const PREFIXES: [&str; 3] = ["std::", "core::", "alloc::"];
    const WAITS_IN_GO: [&str; 10] = [
        "runtime.futex",
        "runtime.gopark",
        "runtime.select",
        "runtime.chan",
        "runtime.sem",
        "runtime.netpollblock",
        "internal/poll.",
        "internal/sync.",
        "sync.",
        "time.Sleep",
    ];
    is_system(module)
        || starts_with_any(defining_path(function), &PREFIXES)
        || starts_with_any(function, &WAITS_IN_GO)
}

/// Whether a module is Python's interpreter. Its functions stand between any two that a script calls,
/// and so say little of what the script has called.
pub fn is_python(module: &str) -> bool {
    starts_with_any(file_name(module), &["python", "libpython"])
}

fn is_system(module: &str) -> bool {
    starts_with_any(file_name(module), &SYSTEM_MODULES)
}

fn is_library(code: Provenance) -> bool {
    if code.script == Some(Language::Python) {
        let is_standard = |file: &str| PYTHON_LIBRARY.iter().any(|part| file.contains(part));
        return code
            .file
            .is_some_and(|it| is_in_package(it) || is_standard(it));
    }
    if code.module.is_some_and(is_library_module) || code.file.is_some_and(is_in_package) {
        return true;
    }

    match code.function {
        Some(function) => is_library_function(function, code.file),
        // An offset in a shared library says less than the program's call into it.
        None => code.module.is_none_or(|module| module.contains(".so")),
    }
}

fn is_library_module(path: &str) -> bool {
    let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
    let is_for_libraries =
        LIBRARY_DIRECTORIES.contains(&directory) || file_name(directory).contains("-linux-");
    let without_version = name.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.');

    is_system(name)
        || starts_with_any(name, &RUNTIME_MODULES)
        || INTERPRETERS.contains(&without_version)
        || (name.contains(".so") && (is_for_libraries || is_in_package(path)))
}

fn is_in_package(path: &str) -> bool {
    PACKAGE_PATHS.iter().any(|part| path.contains(part))
}

fn is_library_function(function: &str, file: Option<&str>) -> bool {
    let name = defining_path(function);
    if starts_with_any(name, &RESERVED_PREFIXES) {
        return true;
    }

    let is_listed = |list: &str, word: Option<&str>| list.split(' ').any(|one| Some(one) == word);
    let first_part = |separators: &[char]| Some(name.split_once(separators)?.0);
    match file {
        Some(file) if !file.ends_with(".go") && !file.ends_with(".s") => false,
        Some(_) => is_listed(GO_PACKAGES, first_part(&['.', '/'])),
        None => {
            is_listed(STATIC_LIBC, Some(name))
                || is_listed(CRATES, first_part(&[':']))
                || is_listed(GO_PACKAGES, first_part(&['.', '/']))
        }
    }
}

/// The part of a name that begins with its crate. Of Rust's `<Type as Trait>::method` that is the
/// type, unless the type is built in or a parameter.
fn defining_path(name: &str) -> &str {
    let name = name.trim_start_matches(['<', '&']);
    let name = name.strip_prefix("mut ").unwrap_or(name);
    match name.split_once(" as ") {
        Some((implementor, implemented)) if !implementor.contains("::") => implemented,
        _ => name,
    }
}

fn starts_with_any(text: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| text.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A dash stands for what is not known.
    fn is_own(ownership: &Ownership, [function, file, module]: [&str; 3]) -> bool {
        let known = |text| (text != "-").then_some(text);
        ownership.is_own(Provenance {
            function: known(function),
            file: known(file),
            module: known(module),
            script: file.ends_with(".py").then_some(Language::Python),
        })
    }

    #[test]
    fn libraries_are_told_by_module_file_and_name() {
        for code in [
            ["deflate", "-", "/usr/lib/x86_64-linux-gnu/libz.so.1"],
            ["_PyEval_EvalFrameDefault", "-", "/usr/bin/python3.11"],
            ["mio::poll", "/u/.cargo/registry/src/x/mio/a.rs", "/srv/app"],
            ["tokio::runtime::park", "-", "/srv/app"],
            ["<&T as core::fmt::Debug>::fmt", "-", "/srv/app"],
            ["net/http.(*conn).serve", "net/http/server.go", "/srv/app"],
            ["example.org/x.F", "example.org/x@v1.0.0/x.go", "/srv/app"],
            ["-", "-", "/srv/libplugin.so"],
            [
                "Queue.get",
                "/usr/lib/python3.11/queue.py",
                "/usr/bin/python3.11",
            ],
            ["[no stack: moved]", "-", "-"],
        ] {
            assert!(!is_own(&Ownership::default(), code), "{code:?}");
        }
    }

    #[test]
    fn the_rest_is_the_users_own() {
        for code in [
            ["ProcSleep", "-", "/usr/lib/postgresql/15/bin/postgres"],
            ["read", "/src/reader.c", "/usr/lib/app/libapp.so"],
            ["<app::Pool as core::ops::Drop>::drop", "-", "/srv/app"],
            ["tokio::runtime::park", "/src/tokio/park.rs", "/srv/app"],
            ["main.serve", "/src/main.go", "/srv/app"],
            ["JS:*price app.js:3", "-", "-"],
            ["__init__", "/srv/app.py", "/usr/bin/python3.11"],
            ["-", "-", "/usr/sbin/nginx"],
        ] {
            assert!(is_own(&Ownership::default(), code), "{code:?}");
        }
    }

    #[test]
    fn the_user_has_the_last_word() {
        let ownership = Ownership {
            own: vec![Regex::new("libz|^util::hot").unwrap()],
            library: vec![Regex::new("^util::").unwrap()],
        };
        assert!(is_own(&ownership, ["deflate", "-", "/lib/libz.so.1"]));
        assert!(is_own(&ownership, ["util::hot", "-", "/srv/app"]));
        assert!(!is_own(&ownership, ["util::log", "-", "/srv/app"]));
    }
}
