//! `--print`.

use super::{c_program, cpp_program, rust_program, without_addresses};
use crate::harness::*;

/// Checks lines of `expression = value`.
#[track_caller]
pub fn assert_prints(target: &Running, expected: &str) {
    let lines: Vec<&str> = expected.trim().lines().map(str::trim).collect();
    let arguments = lines
        .iter()
        .flat_map(|line| ["--print", line.split_once(" = ").unwrap().0]);
    let output = run(command(RSTACK).arg(target.to_string()).args(arguments)).ok();
    assert_eq!(
        without_addresses(&output.stdout)
            .lines()
            .collect::<Vec<_>>(),
        lines
    );
}

#[test]
fn c_globals_are_read_without_a_stop() {
    for compiler in ["gcc -O2", "clang -O2", "gcc -O2 -flto", "gcc -O2 -static"] {
        let target = start(c_program(compiler), "").settled(0);
        let switches = || {
            threads_of(target.pid())
                .into_iter()
                .map(|tid| status_of(tid, "voluntary_ctxt_switches"))
                .collect::<Vec<_>>()
        };
        let before = switches();
        assert_prints(
            &target,
            if compiler.contains("-flto") {
                "first.next->at.y = 4\nscalars::calls = 42"
            } else {
                r#"
                server.clients[0]->name = 0x_ "ada"
                server.clients[chosen]->next->next->at = {x = 3, y = 4}
                *server.clients[1] = {name = 0x_ "grace", at = {x = 3, y = 4}, next = 0x_ <first>}
                (*first.next).name[1] = 114 'r'
                server.load = 0.25
                server.grid[1] = {4, 5, 6}
                server.motto = "be quick"
                server.on_idle = 0x_ <rest>
                zeros = {0 <repeats 100 times>}
                hostile = 0x_ "a\n\x1b[2J\"\xff"
                seed = 7
                'values.c'::seed = 7
                calls = 42
                scalars::calls = 42"#
            },
        );
        assert_eq!(switches(), before);
    }
}

#[test]
fn cpp_and_rust_globals() {
    let cpp = r#"
        shop::till = {<Named> = {serial = 12}, state = State::Busy, items = {{id = 1, price = 2.5}, {id = 2, price = 0.75}}, special = 0x_ -> {id = 9, price = 99.5}}
        till.serial = 12
        till.items[1].price = 0.75
        till.special->id = 9
        *till.special = {id = 9, price = 99.5}
        shop::Till::opened = 3
        visitors = 17
        impostor = {_M_start = 0x0, _M_finish = 0x0}"#;
    for compiler in ["g++ -O2", "clang++ -O2"] {
        assert_prints(&start(cpp_program(compiler), "").settled(0), cpp);
    }
    let rust = r#"
        values::CONFIG = Config {name: "demo", corners: [Point {x: 1, y: 2}, Point {x: 3, y: 4}], limit: Some((9, Point {x: 5, y: 6}))}
        CONFIG.corners[1].y = 4
        CONFIG.limit.0.1.x = 5
        REQUESTS = 12
        IS_UP = true
        QUEUE.data[1] = 5"#;
    let target = spawn(&mut servers::attachable(rust_program(2))).ready();
    assert_prints(&target.settled(0), rust);
}

#[test]
fn a_long_value_is_cut_and_says_so() {
    let target = start(c_program("gcc -O2"), "");
    let text = rstack(&format!("--print counting {target}")).ok().stdout;
    assert!(
        text.starts_with("counting = {0, 1, 2, ")
            && text.ends_with(", 999, ... (3000 elements)}\n"),
        "{text}"
    );
}

#[test]
fn what_cannot_be_printed_says_why() {
    let target = start(c_program("gcc -O2"), "");
    for (expression, why) in [
        (
            "nonesuch",
            "no global or static variable is named `nonesuch`",
        ),
        (
            "server.nonesuch",
            "there is no member `nonesuch`: the type is server",
        ),
        ("*chosen", "`*` needs a pointer: the type is int"),
        (
            "server.clients[3]",
            "index 3 is out of bounds: the length is 3",
        ),
        (
            "server.clients[2]->name",
            "the memory at 0x0 cannot be read",
        ),
        ("wild->next->name", "the memory at 0x20 cannot be read"),
        ("*server.on_idle", "has no value"),
        ("zeros[server]", "the index is not an integer"),
    ] {
        let process = rstack(&format!("-j --print {expression} --print chosen {target}"))
            .fails(1, why)
            .process();
        assert!(
            process["values"][0]["value"].is_null() && process["values"][1]["value"] == "1",
            "{process}"
        );
        assert_has(process["values"][0]["error"].as_str().unwrap(), why);
    }
    rstack(&format!("--print server+1 {target}"))
        .fails(2, "expected `.`, `->`, `[` or the end at `+1`");
    let stripped = start(c_program("gcc -O2 -s"), "");
    rstack(&format!("--print server {stripped}")).fails(1, "has no debug information");
}

#[test]
fn names_across_files_and_libraries() {
    let script = "gcc -O2 -g -shared -fPIC -DLIBRARY $F/values/linked.c -o liblinked.so
                  gcc -O2 -g -c -DSECOND -x c - -I$F/values -o second.o < $F/values/linked.c
                  gcc -O2 -g $F/values/linked.c second.o -L. -llinked -Wl,-rpath,$PWD -o fixture";
    let target = start(built_by(script), "");
    assert_prints(
        &target,
        "copied = 2\nin_library = 30\n'liblinked.so'::in_library = 30\n'linked.c'::twin = 10\nhandle->secret = 44",
    );
    // Without the library's debug information, the program's declaration serves.
    let bare = start(built_by(&format!("{script}; strip liblinked.so")), "");
    assert_prints(&bare, "copied = 2");
    rstack(&format!("--print in_library {bare}"))
        .fails(1, "liblinked.so, which has no debug information");
    rstack(&format!("--print twin {target}")).fails(1, "2 variables have that name; give one: '");
}

#[test]
fn repeating_is_a_watch() {
    let target = start(c_program("gcc -O2"), "beats");
    let beats = |line: &str| {
        line.split_once(" s] beats = ")
            .unwrap()
            .1
            .parse::<u64>()
            .unwrap()
    };
    until("the value is seen to change", || {
        let text = rstack(&format!("--print beats --repeat 3 --interval 5ms {target}"))
            .ok()
            .stdout;
        let seen: Vec<u64> = text.lines().map(beats).collect();
        assert!(seen.len() == 3 && seen.is_sorted(), "{text}");
        seen[0] < seen[2]
    });
    let lost = rstack(&format!("--print *wild --repeat 2 --interval 0 {target}"))
        .fails(1, "0x10 cannot be read");
    assert_eq!(lost.stdout.matches("*wild = <unavailable>\n").count(), 2);
}
