//! The examples in docs/examples do their job with only the capabilities that they ask for.

use super::*;

fn example(name: &str) -> String {
    fs::read_to_string(source(&format!("../docs/examples/{name}"))).unwrap()
}

/// What follows `start` in its line.
fn setting<'a>(text: &'a str, start: &str) -> &'a str {
    text.lines()
        .find_map(|line| line.trim().strip_prefix(start))
        .unwrap()
}

/// Runs a script in a new pid namespace, beside a busy process named `shop` that only its own user
/// may read. `$LIMITED` runs a command as yet another user, with only these capabilities.
fn beside_a_shop(capabilities: &str, script: &str) -> Option<(Output, TempDir)> {
    let has_capabilities =
        rstack_tools::sys::kernel::setting("perf_event_paranoid").as_deref() <= Some("2");
    if !with_namespaces()
        || !with_perf_by_cpu()
        || !possible(has_capabilities, "a perf_event_paranoid of 2 at most")
    {
        return None;
    }

    let directory = scratch();
    let burn = fixture("always/burn.c");
    let prepare = format!(
        "cp {RTOP} .; chmod 777 .; install -o 7 -m 700 {} shop",
        burn.display()
    );
    shell(directory.path(), &prepare);

    let names = capabilities
        .split([' ', ',', ']'])
        .filter(|name| !name.is_empty());
    let list = Vec::from_iter(names.map(|name| format!("+{}", name.trim_start_matches("CAP_"))));
    let list = list.join(",").to_lowercase();
    let limited = format!(
        "setpriv {} --inh-caps={list} --ambient-caps={list}",
        crate::refusals::NOBODY
    );

    let script = format!(
        "sleep 600 | setpriv --reuid=7 --regid=7 --clear-groups ./shop 10 30 >/dev/null & {script}"
    );
    let mut namespace = command("unshare");
    namespace.args(["-pf", "--mount-proc", "sh", "-c", &script]);
    namespace
        .env("LIMITED", limited)
        .env("XDG_STATE_HOME", directory.path().join("state"));
    Some((run(namespace.current_dir(directory.path())).ok(), directory))
}

#[test]
fn the_systemd_unit() {
    let unit = example("rtop@.service");
    let capabilities = setting(&unit, "AmbientCapabilities=");
    assert_eq!(capabilities, setting(&unit, "CapabilityBoundingSet="));

    let arguments = setting(&unit, "ExecStart=/usr/local/bin/rtop ").replace("%i", "shop");
    let script = format!("$LIMITED ./rtop {arguments} -d 3 --export json=-");
    let Some((output, directory)) = beside_a_shop(capabilities, &script) else {
        return;
    };

    let profile = output.json();
    assert_eq!(profile["capture"], "perf");
    assert!(
        ["crunch", "await_line"]
            .iter()
            .all(|it| function_names(&profile).contains(it)),
        "{profile}"
    );
    assert!(directory.path().join("state/rtop/incidents").is_dir());
}

#[test]
fn the_daemon_set() {
    let file = example("daemonset.yaml");
    let script = "(sleep 1; dd if=/dev/zero of=/dev/null bs=1M count=3000) & $LIMITED ./rtop --all -d 3 --export json=-";
    let Some((output, _)) = beside_a_shop(setting(&file, "add: ["), script) else {
        return;
    };

    let profile = output.json();
    assert!(
        ["crunch", "vfs_read [kernel]"]
            .iter()
            .all(|it| function_names(&profile).contains(it)),
        "{profile}"
    );
}
