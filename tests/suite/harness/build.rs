//! Building fixtures from source, once for each recipe.

use super::{command, run, spawn, system};
use std::collections::HashMap;
use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::Duration;
use tempfile::TempDir;

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures")
        .join(name)
}

/// The number of the line that has this comment.
pub fn line_of(name: &str, comment: &str) -> u64 {
    let text = fs::read_to_string(source(name)).unwrap();
    text.lines()
        .position(|line| line.contains(&format!("/* {comment} */")))
        .expect("no such comment") as u64
        + 1
}

/// A directory that any user can enter.
pub fn scratch() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    directory
}

/// Some fixtures take a minute of CPU time to build, and the machine may be busy.
const BUILD_DEADLINE: Duration = Duration::from_secs(600);

/// Runs shell commands in a directory. `$F` is the directory of the fixtures.
#[track_caller]
pub fn shell(directory: &Path, script: &str) -> String {
    let mut shell = command("sh");
    shell
        .args(["-ec", script])
        .current_dir(directory)
        .env("F", source(""));
    shell
        .env("GOCACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("go"))
        .env("GOFLAGS", "-buildvcs=false");
    spawn(&mut shell).finish_within(BUILD_DEADLINE).ok().stdout
}

/// A directory that no other run of the suite uses while this one lasts.
pub fn run_directory() -> &'static Path {
    static CLAIMED: LazyLock<(PathBuf, File)> = LazyLock::new(|| {
        let claim = |number: u32| {
            let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("run-{number}"));
            fs::create_dir_all(&directory).unwrap();

            let lock = File::open(&directory).unwrap();
            match lock.try_lock() {
                Ok(()) => Some((directory, lock)),
                Err(TryLockError::WouldBlock) => None,
                Err(error) => panic!("cannot lock {}: {error}", directory.display()),
            }
        };
        (0..).find_map(claim).unwrap()
    });
    &CLAIMED.0
}

/// Where built fixtures go. `scripts/test-on` keeps those of each system apart.
fn fixtures_directory() -> PathBuf {
    std::env::var_os("RSTACK_TEST_FIXTURES").map_or_else(|| run_directory().into(), PathBuf::from)
}

/// The file `fixture` that the script makes.
pub fn built_by(script: &str) -> PathBuf {
    static BUILT: LazyLock<Mutex<HashMap<String, Arc<OnceLock<PathBuf>>>>> =
        LazyLock::new(Mutex::default);
    let slot = Arc::clone(BUILT.lock().unwrap().entry(script.to_owned()).or_default());
    let build = || {
        let name = format!(
            "{}-{:08x}",
            env!("CARGO_CRATE_NAME"),
            crc32fast::hash(script.as_bytes())
        );
        let directory = fixtures_directory().join(name);
        if system::is_guest() {
            system::verify();
            if let Some(shared) = std::env::var_os("RSTACK_TEST_BUILDER") {
                build_on_host(Path::new(&shared), script, &directory);
            }
            assert!(
                directory.exists(),
                "a guest has no compiler, and the run on the host did not build: {script}"
            );
            return directory.join("fixture");
        }

        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(&directory).unwrap();
        shell(&directory, script);
        directory.join("fixture")
    };
    slot.get_or_init(build).clone()
}

/// As [`shell`], for a script that runs other people's readers on the files of a directory. An aarch64
/// guest has no such programs, so its host runs the script on a copy.
#[track_caller]
pub fn by_readers(directory: &Path, script: &str) -> String {
    let Some(shared) = std::env::var_os("RSTACK_TEST_BUILDER").map(PathBuf::from) else {
        return shell(directory, script);
    };

    let name = format!("read-{:016x}", fastrand::u64(..));
    let given = shared.join(format!("{name}-given"));
    run(command("cp").arg("-rT").arg(directory).arg(&given)).ok();

    let back = scratch();
    let back = back.path().join(&name);
    let script = format!("cp -rT ../{name}-given .; rm -r ../{name}-given; ({script}) >.printed");
    build_on_host(&shared, &script, &back);
    run(command("cp").arg("-rT").arg(&back).arg(directory)).ok();
    fs::read_to_string(back.join(".printed")).unwrap()
}

/// Has `scripts/test-aarch64` run the script with its cross compilers, and copies what that makes to
/// `directory`. The guest and its host both see the folder `shared`.
fn build_on_host(shared: &Path, script: &str, directory: &Path) {
    let built = shared.join(directory.file_name().unwrap());
    let outcome = built.with_extension("outcome");

    if !outcome.exists() {
        fs::write(built.with_extension("draft"), script).unwrap();
        fs::rename(
            built.with_extension("draft"),
            built.with_extension("wanted"),
        )
        .unwrap();
        let start = std::time::Instant::now();
        while !outcome.exists() {
            assert!(
                start.elapsed() < BUILD_DEADLINE,
                "the host has not built: {script}"
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    let outcome = fs::read_to_string(outcome).unwrap();
    assert!(outcome.ends_with("built\n"), "{script}:\n{outcome}");
    run(command("cp").arg("-rT").arg(built).arg(directory)).ok();
}

/// A C or C++ fixture, optimised and with debug information unless `flags` say otherwise.
pub fn fixture_with(name: &str, flags: &str) -> PathBuf {
    let compiler = if name.ends_with(".cpp") {
        "g++ -std=c++17"
    } else {
        "gcc"
    };
    built_by(&format!(
        "{compiler} -O2 -g -pthread $F/{name} -o fixture {flags}"
    ))
}

pub fn fixture(name: &str) -> PathBuf {
    fixture_with(name, "")
}

/// A command that runs a fixture which is built with `-fsanitize=KIND`. Older sanitizers fail on the
/// widely random addresses of newer kernels, so it runs without those.
pub fn sanitized(name: &str, kind: &str) -> std::process::Command {
    let mut program = command("setarch");
    program
        .arg("-R")
        .arg(fixture_with(name, &format!("-fsanitize={kind}")));
    program
}

/// A fixture that `cargo test` has built.
pub fn example(name: &str) -> PathBuf {
    Path::new(super::RSTACK)
        .with_file_name("examples")
        .join(name)
}

/// A library to preload into our own programs. They run on the machine's glibc, whichever the
/// fixtures are built for.
pub fn preloaded_into_us(name: &str) -> PathBuf {
    built_by(&format!(
        "PATH=${{OUR_COMPILERS:-/usr/bin:/bin}} gcc -O2 -g -shared -fPIC $F/{name} -o fixture -ldl"
    ))
}
