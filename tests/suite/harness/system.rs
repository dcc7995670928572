//! The other system that `scripts/test-on` claims to run the tests on, and the proof that it does.
//!
//! A wrapper that fell back on the machine's own compiler or kernel would make every test pass and
//! show nothing. So each test checks the claim as it starts a program, and fails if the claim is
//! false.

use std::env::var;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Once};

#[derive(Debug, PartialEq, Eq)]
pub enum System {
    /// The machine itself, of which nothing is claimed.
    Host,
    /// Fixtures are linked with the glibc below `root`.
    Glibc {
        version: String,
        root: PathBuf,
    },
    /// A guest. A `restricted` one runs the tests as a user, under Yama and with
    /// `perf_event_paranoid` at 3.
    Linux {
        version: String,
        restricted: bool,
    },
    Gvisor,
    Go {
        version: String,
    },
    /// A "t" after the version marks the free-threaded build.
    Python {
        version: String,
    },
    /// The machine itself, with the programs of `make dist` in `directory`.
    Static {
        directory: PathBuf,
    },
}

pub static NAME: LazyLock<String> = LazyLock::new(|| var("RSTACK_TEST_SYSTEM").unwrap_or_default());

pub static SYSTEM: LazyLock<System> =
    LazyLock::new(|| match NAME.split('-').collect::<Vec<_>>()[..] {
        [""] => System::Host,
        ["glibc", version] => {
            let root = var("RSTACK_TEST_SYSROOT").expect("a glibc needs RSTACK_TEST_SYSROOT");
            System::Glibc {
                version: version.into(),
                root: fs::canonicalize(root).unwrap(),
            }
        }
        ["linux", version] => System::Linux {
            version: version.into(),
            restricted: false,
        },
        ["linux", version, "user"] => System::Linux {
            version: version.into(),
            restricted: true,
        },
        ["gvisor"] => System::Gvisor,
        ["go", version] => System::Go {
            version: version.into(),
        },
        ["python", version] => System::Python {
            version: version.into(),
        },
        ["static"] => System::Static {
            directory: var("RSTACK_TEST_DIST")
                .expect("static needs RSTACK_TEST_DIST")
                .into(),
        },
        _ => panic!("no system is called {}", *NAME),
    });

/// A guest has no compiler. It uses the fixtures that a run of the same tests on the host has left,
/// or on another processor has the host build them.
pub fn is_guest() -> bool {
    matches!(*SYSTEM, System::Linux { .. } | System::Gvisor)
}

/// Everything takes ten to a hundred times as long there, so how time is shared out shows nothing.
pub fn is_emulated() -> bool {
    matches!(*SYSTEM, System::Linux { .. })
}

pub const IS_AARCH64: bool = cfg!(target_arch = "aarch64");

/// glibc's dynamic loader.
pub const LOADER: &str = match IS_AARCH64 {
    true => "/lib/ld-linux-aarch64.so.1",
    false => "/lib64/ld-linux-x86-64.so.2",
};

/// Whether there is what this command of a compiler needs. Neither musl nor libc++ is set up for cross
/// builds.
pub fn can_build_with(compiler: &str) -> bool {
    let is_native_only = compiler.contains("musl") || compiler.contains("libc++");
    super::possible(
        !IS_AARCH64 || !is_native_only,
        "a native compiler for musl or libc++",
    )
}

/// Whether our address of a thread's innermost frame is a peer's. On aarch64 the kernel moves a stopped
/// thread back to the instruction of a call that it will make again, and we show the thread in the call.
pub fn is_same_pc(ours: u64, theirs: u64) -> bool {
    ours == theirs || (IS_AARCH64 && ours == theirs + 4)
}

pub fn is_gvisor() -> bool {
    *SYSTEM == System::Gvisor
}

/// Whether the C library has this start file or archive.
pub fn can_link(file: &str) -> bool {
    let System::Glibc { .. } = &*SYSTEM else {
        return true;
    };
    output_of(Command::new("gcc").arg(format!("-print-file-name={file}"))).starts_with('/')
}

/// Whether fixtures can load the machine's own libraries, which need a glibc that is as new as the
/// machine's.
pub fn can_load_host_libraries() -> bool {
    let System::Glibc { version, .. } = &*SYSTEM else {
        return true;
    };
    let minor = |version: &str| {
        version
            .trim()
            .split('.')
            .nth(1)
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    minor(version) >= minor(&output_of(Command::new("getconf").arg("GNU_LIBC_VERSION")))
}

/// Panics unless we are on the system that is claimed. After one failure, every later call panics
/// too.
pub(super) fn verify() {
    static VERIFIED: Once = Once::new();
    VERIFIED.call_once(|| match &*SYSTEM {
        System::Host | System::Static { .. } => {}
        System::Glibc { version, .. } => verify_glibc(version),
        System::Linux {
            version,
            restricted,
        } => verify_linux(version, *restricted),
        System::Gvisor => {
            super::assert_has(&output_of(&mut Command::new("dmesg")), "Starting gVisor")
        }
        System::Python { version } => {
            let script = "import sys; print('%d.%d%s' % (*sys.version_info[:2], sys.abiflags))";
            let mut python = Command::new(super::runtimes::python_program());
            assert_eq!(output_of(python.args(["-c", script])).trim(), version);
        }
        System::Go { version } => {
            super::assert_has(
                &output_of(Command::new("go").arg("version")),
                &format!(" go{version}"),
            );
        }
    });
}

/// Panics if a running fixture has loaded another glibc than the one that is claimed.
pub(super) fn verify_process(pid: i32) {
    let System::Glibc { root, .. } = &*SYSTEM else {
        return;
    };

    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let files = maps
        .lines()
        .filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let names: Vec<&Path> = files.collect();

    // A launcher such as `unshare` is the machine's own, and the fixture is its child.
    if names
        .first()
        .is_some_and(|program| program.starts_with("/usr/bin"))
    {
        return super::children_of(pid).into_iter().for_each(verify_process);
    }
    for file in names {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let is_glibc = name == "libc.so.6" || name.starts_with("libc-2.");
        assert!(
            !is_glibc || file.starts_with(root),
            "the fixture runs with {}, not with {}",
            file.display(),
            *NAME
        );
    }
}

fn verify_glibc(version: &str) {
    let directory = super::scratch();
    let program = directory.path().join("version");

    for linking in ["-pie", "-static"] {
        let source = super::source("platforms/libc_version.c");
        output_of(
            Command::new("gcc")
                .arg(linking)
                .arg(source)
                .arg("-o")
                .arg(&program),
        );
        assert_eq!(
            output_of(&mut Command::new(&program)).trim(),
            version,
            "the glibc of a program built {linking}"
        );
    }
}

fn verify_linux(version: &str, restricted: bool) {
    let setting = |name: &str| {
        fs::read_to_string(format!("/proc/sys/kernel/{name}"))
            .unwrap()
            .trim()
            .to_owned()
    };

    let release = setting("osrelease");
    assert!(
        release.starts_with(&format!("{version}.")),
        "this is Linux {release}, not {version}"
    );
    assert_eq!(
        super::is_root(),
        !restricted,
        "whether the tests run as root"
    );

    if restricted {
        assert_eq!(setting("yama/ptrace_scope"), "1");
        assert_eq!(setting("perf_event_paranoid"), "3");
    }
}

/// The harness's own `run` would call `verify` again.
fn output_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}
