//! The static programs of `make dist`, which `make test-platforms` builds for these tests.

use crate::harness::system::{SYSTEM, System};
use crate::harness::*;
use crate::stacks::CHAIN;
use std::fs;
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

fn dist() -> Option<&'static Path> {
    let directory = if let System::Static { directory } = &*SYSTEM {
        Some(directory.as_path())
    } else {
        None
    };
    possible(
        directory.is_some(),
        "the static programs: make test-platforms SYSTEMS=static",
    );
    directory
}

/// A root with the two programs and `/proc`. It has no library, no `/dev`, no `/sys` and no `/tmp`,
/// and is read-only.
struct BareRoot(TempDir);

impl BareRoot {
    fn new() -> Option<BareRoot> {
        let dist = dist().filter(|_| with_namespaces())?;
        let root = scratch();
        shell(
            root.path(),
            &format!("mkdir proc; cp '{0}/rstack' '{0}/rtop' .", dist.display()),
        );
        Some(BareRoot(root))
    }

    /// `environment` is all that the command gets. The mounts are in a namespace of its own, and
    /// end with it.
    fn command(&self, environment: &str, line: &str) -> Command {
        let mounts = "mount --bind -o ro . $PWD; cd $PWD; mount --rbind /proc proc";
        let script = format!("{mounts}; exec env -i {environment} $(command -v chroot) . {line}");

        let mut unshare = command("unshare");
        unshare
            .args(["--mount", "sh", "-ec", &script])
            .current_dir(self.0.path());
        unshare
    }

    fn run(&self, line: &str) -> Output {
        run(&mut self.command("", line))
    }
}

#[test]
fn the_programs_are_stripped_and_have_their_checksums() {
    let Some(dist) = dist() else { return };

    assert_eq!(
        shell(dist, "sha256sum --check SHA256SUMS"),
        "rstack: OK\nrtop: OK\n"
    );
    for program in ["rstack", "rtop"] {
        let headers = shell(
            dist,
            &format!("readelf --wide --sections --segments --dynamic {program}"),
        );

        assert_has(&headers, ".text");
        for unwanted in ["INTERP", "(NEEDED)", ".symtab", ".debug_info"] {
            assert!(!headers.contains(unwanted), "{program} has {unwanted}");
        }
    }
}

#[test]
fn the_ordinary_program_does_not_start_in_a_bare_root() {
    let Some(root) = BareRoot::new() else { return };
    shell(root.0.path(), &format!("cp '{RSTACK}' ordinary"));

    root.run("/ordinary --version").fails(127, "No such file");
}

#[test]
fn they_dump_and_profile_from_a_root_that_has_nothing_but_proc() {
    let Some(root) = BareRoot::new() else { return };
    let target = start(fixture("stacks/chain.c"), "").settled(1);

    for capture in CAPTURES {
        let process = root
            .run(&format!("/rstack --json --capture {capture} {target}"))
            .ok()
            .process();
        for thread in ["running", "blocked"] {
            assert_chain(named(&process["threads"], thread), &CHAIN);
        }

        let profile = root
            .run(&format!(
                "/rtop {target} --capture {capture} -d 1 --metric cpu --export folded=-"
            ))
            .ok();
        let profile = Folded::parse(&profile.stdout);
        assert!(
            profile.under("middle") > 0.5 * profile.total(),
            "{capture}: {profile:?}"
        );
    }

    let stuck = start(fixture("waits/deadlock.c"), "2").settled(0);
    assert_has(
        &root
            .run(&format!("/rstack --check {stuck}"))
            .exits(3)
            .stdout,
        "mutex locks+0x28",
    );
}

#[test]
fn they_find_leaks_from_a_root_that_has_nothing_but_proc() {
    let Some(root) = BareRoot::new() else { return };
    let mut target = start(fixture("heap/leaky.c"), "");

    let tool = spawn(&mut root.command(
        "",
        &format!("/rtop {target} {} --leaks --export json=-", heap::flag()),
    ));
    tool.thread_named("heap");
    target.nudge();
    assert_eq!(target.line(), "ready\n");

    let profile = heap::end(tool).json();
    let lost = list(&profile["heap"]["leaks"])
        .iter()
        .find(|leak| functions(leak)[0] == "lose_plain");
    assert_eq!(
        lost.map(|leak| number(&leak["bytes"])),
        Some(10_000.0),
        "{}",
        profile["heap"]
    );
    assert!(target.is_free());
}

#[test]
fn a_server_is_found_by_name_without_the_machines_name_service_modules() {
    let Some(root) = BareRoot::new() else { return };
    let target = start(fixture_with("stacks/chain.c", "-s"), "").settled(1);

    // With this setting alone no name would be found, since there is no such module.
    fs::create_dir(root.0.path().join("etc")).unwrap();
    fs::write(root.0.path().join("etc/nsswitch.conf"), "hosts: absent\n").unwrap();
    fs::write(root.0.path().join("etc/hosts"), "127.0.0.1 symbols\n").unwrap();

    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let url = format!("http://symbols:{}", server.local_addr().unwrap().port());
    let cache = scratch();
    let cache_path = format!("/proc/{target}/root{}", cache.path().display());

    let environment = format!("DEBUGINFOD_URLS={url} DEBUGINFOD_CACHE_PATH={cache_path}");
    let _tool = spawn(&mut root.command(&environment, &format!("/rstack {target}")));

    until("rstack connects", || server.accept().is_ok());
}
