//! Containers, dynamic types, thread-local variables, and the expressions that reach into them.

use super::globals::assert_prints;
use super::without_addresses;
use crate::harness::*;
use std::path::PathBuf;

const COMPILERS: [&str; 6] = [
    "g++ -O2",
    "g++ -O0 -D_GLIBCXX_DEBUG",
    "g++ -O1 -D_GLIBCXX_USE_CXX11_ABI=0",
    "g++ -O1 -gdwarf-4",
    "clang++ -O2",
    "clang++ -O1 -stdlib=libc++",
];

fn cpp_program(compiler: &str) -> PathBuf {
    built_by(&format!(
        "{compiler} -std=c++17 -g -pthread $F/values/containers.cpp -o fixture -ldl"
    ))
}

fn print(target: &Running, expression: &str) -> Output {
    run(command(RSTACK).args([&target.to_string(), "--print", expression]))
}

const CONTAINERS: &str = r#"
    stock = {["a \"quoted\" fig"] = {id = 3, price = 1}, ["apple"] = {id = 1, price = 2.5}, ["pear"] = {id = 2, price = 0.5}}
    nothing = {}
    falling = {[99 'c'] = 122 'z', [98 'b'] = 121 'y', [97 'a'] = 120 'x'}
    by_state = {[State::Busy] = 1.5}
    wide = {[1] = {mark = 7}}
    nested = {[1] = {{2, 3}, {}}}
    repeated = {[1] = 10, [1] = 11, [1] = 12, [2] = 20}
    primes = {2, 3, 5}
    words = {"a", "b", "b"}
    one_name = {["ada"] = 36}
    twins = {4, 4}
    no_items = {}
    items = {{id = 1, price = 1}, {id = 2, price = 2}}
    forwards = {7, 8, 9}
    lanes = {{lanes = {1, 2, 3, 4}}}
    packed = {{number = 2.5}}
    packed_by_name = {[97 'a'] = {number = 3.5}}
    no_numbers = {}
    pile = {1, 2}
    urgent = {3}
    numbers = {0, 1, 2, 3, 4}
    as_text = <index 1> "text"
    as_item = <index 2> {id = 5, price = 6}
    as_number = <index 0> 8
    record = {1, "two", {}, {51 '3'}}
    couple = {first = 1, second = 2.5}
    wide_text = "wïde, and too long to be inline"
    utf16 = "é😀"
    utf32 = "ok"
    wide_pointer = 0x_ "ptr"
    wide_array = "arr"
    with_zero = "a\x00b""#;

const EXPRESSIONS: &str = r#"
    stock["pear"].price = 0.5
    stock["a \"quoted\" fig"].id = 3
    stock[wanted].id = 2
    squares[1999] = 3996001
    squares.size() = 2000
    squares[10..12] = {[10] = 100, [11] = 121}
    falling[97] = 120 'x'
    by_state[Busy] = 1.5
    repeated[1] = 10
    negatives_last[-1] = 1
    by_truth[true] = 2
    nested[1][0].size() = 2
    primes[5] = 5
    cubes[1234] = 1879080904
    cubes.size() = 2000
    queue[0] = -3000
    queue[5999] = 2999
    queue[2998..3002] = {-2, -1, 0, 1}
    queue.size() = 6000
    items[1].id = 2
    forwards.size() = 3
    forwards[1..] = {8, 9}
    bits[..3] = {true, false, true}
    bits[68..] = {false, true}
    numbers[1] = 1
    numbers[3..99] = {3, 4}
    as_item.price = 6
    record[1] = "two"
    record.3.0 = 51 '3'
    couple.second = 2.5
    wide_text[1..4] = "ïde"
    utf16.size() = 3
    points[1..] = {{x = 3, y = 4}, {x = 5, y = 6}}
    points.len() = 3
    *(Item *)context = {id = 11, price = 12.5}
    ((struct shop::Item *) context)->id = 11
    ((point_t *)address_of_points)[1..2] = {{x = 3, y = 4}}
    ((short *)points)[..3] = {1, 2, 3}"#;

const CLASSES: &str = r#"
    book.serial = 1
    stocked->serial = 1
    stocked->pages = 4
    named.price = 2
    owned->content = 9
    catalog[2]->content = 9"#;

#[test]
fn the_containers_of_cpp_have_what_the_fixture_has_put_in() {
    for compiler in COMPILERS
        .into_iter()
        .filter(|it| system::can_build_with(it))
    {
        println!("{compiler}");
        let target = start(cpp_program(compiler), "");
        for expected in [CONTAINERS, EXPRESSIONS, CLASSES] {
            assert_prints(&target, expected);
        }

        let squares = (0..1000).map(|it| format!("[{it}] = {}, ", it * it));
        let squares = format!(
            "squares = {{{}... (2000 elements)}}\n",
            String::from_iter(squares)
        );
        assert_eq!(print(&target, "squares").ok().stdout, squares);
    }
}

#[test]
fn an_object_is_shown_as_the_class_that_it_is() {
    for compiler in ["g++ -O2", "clang++ -O2", "g++ -O2 -fno-rtti"] {
        let target = start(cpp_program(compiler), "");
        let shown = |expression| without_addresses(&print(&target, expression).ok().stdout);

        for (expression, parts) in [
            (
                "*stocked",
                &[
                    "= (shop::Book) {<Priced> = {<Named> = {",
                    "serial = 1",
                    "pages = 4}",
                ][..],
            ),
            ("named", &["(shop::Book) {", "count = 3"]),
            ("owned", &["0x_ -> (shop::Box<int>) {", "content = 9}"]),
            (
                "catalog",
                &["[1] = 0x_ -> {_vptr", "[2] = 0x_ -> (shop::Box<int>) {"],
            ),
        ] {
            parts
                .iter()
                .for_each(|part| assert_has(&shown(expression), part));
        }
    }
}

#[test]
fn an_address_can_be_cast_and_what_does_not_fit_says_why() {
    let target = start(cpp_program("g++ -O2"), "");
    let address = print(&target, "context").ok().stdout;
    let address = address.trim().rsplit(' ').next().unwrap();
    assert_has(
        &print(&target, &format!("((Item *){address})->price"))
            .ok()
            .stdout,
        "= 12.5",
    );

    for (expression, why) in [
        ("*(Nonesuch *)context", "no type is named `Nonesuch`"),
        ("*(Item *)8", "the memory at 0x8 cannot be read"),
        ("*(Item *)stock", "a cast needs a pointer or a number"),
        ("stock[\"plum\"]", "there is no key \"plum\""),
        ("cubes[2000]", "there is no key 2000"),
        ("stock[1]", "1 cannot be a key of the type basic_string"),
        (
            "by_state[Gone]",
            "no global or static variable is named `Gone`",
        ),
        ("forwards[3]", "index 3 is out of bounds: the length is 3"),
        ("queue[-1]", "out of bounds"),
        ("numbers[9..]", "the range starts at 9, after its end at 5"),
        ("wide_pointer[1..]", "the range needs an end"),
        ("items[..1].id", "nothing can follow"),
        ("book.size()", "a length needs"),
    ] {
        print(&target, expression).fails(1, why);
    }
}

#[test]
fn a_damaged_container_is_shown_up_to_the_damage_and_marked() {
    for compiler in ["g++ -O2", "clang++ -O1 -stdlib=libc++"] {
        if !system::can_build_with(compiler) {
            continue;
        }
        let target = start(cpp_program(compiler), "");
        assert_prints(
            &target,
            "looped_map = @0x_: {[1] = 1, <corrupt or changing; it claims 3 elements>}
             cut_list = @0x_: {1, 2, <corrupt or changing; it claims 3 elements>}",
        );
        assert_has(
            &print(&target, "looped_list").ok().stdout,
            ", <corrupt or changing>}",
        );
        print(&target, "looped_list.size()").fails(1, "is corrupt, or is being changed");
    }
}

#[test]
fn the_containers_of_rust_have_what_the_fixture_has_put_in() {
    let expected = r#"
        SHOP.stock = {"pear": 4}
        SHOP.stock["pear"] = 4
        SHOP.squares[4998] = 24980004
        SHOP.squares.len() = 2500
        SHOP.tags = {-3}
        SHOP.tags[-3] = -3
        SHOP.none = {}
        SHOP.prices = {1: "one", 2: "two"}
        SHOP.many[4321] = 12963
        SHOP.many[4998..] = {4998: 14994, 4999: 14997}
        SHOP.colours = {Colour::Red, Colour::Green}
        SHOP.colours[Green] = Colour::Green
        SHOP.empty = {}
        SHOP.queue = [1, 2, 3]
        SHOP.queue[1] = 2
        SHOP.chain = [7, 8]
        SHOP.borrowed = Cow::Borrowed("lent")
        SHOP.owned = Cow::Owned("mine")
        SHOP.owned.len() = 4
        SHOP.shape = 0x_ -> Circle {radius: 4}
        SHOP.shape.radius = 4
        SHOP.shared = 0x_ -> 1180591620717411303424
        SHOP.seen = 0x_ -> Circle {radius: 9}
        SHOP.name = "corner"
        SHOP.row = [5, 6]
        SHOP.paths["a.b"] = 2
        NEVER = <uninitialised>
        LIMIT = 77
        UNUSED = <uninitialised>
        FREE = vec![1]
        FREE[0] = 1
        HELD = <locked> 5
        HELD.data = 5
        POISONED = <poisoned> 6
        READ = <locked for reading> (1, 2)
        WRITTEN = <locked> 3"#;

    for level in [0, 2] {
        let script = format!(
            "rustc --edition 2021 -g -C opt-level={level} $F/values/containers.rs -o fixture"
        );
        let target = start(built_by(&script), "");
        assert_prints(&target, expected);

        print(&target, "SHOP.outcomes[1]").fails(1, "1 cannot be a key");
        assert_has(&print(&target, "SHOP.guarded").ok().stdout, "= Arc {");

        let many = String::from_iter((0..1000).map(|it| format!("{it}: {}, ", 3 * it)));
        assert_has(
            &print(&target, "SHOP.many").ok().stdout,
            &format!("{{{many}... (5000 elements)}}"),
        );
        assert_eq!(
            print(&target, "DEPTH").ok().stdout,
            format!("[LWP {target}] DEPTH = 3\n")
        );
        assert_has(
            &print(&target, "NAMES").ok().stdout,
            r#"NAMES = vec!["first", "second"]"#,
        );
    }
}

#[test]
fn each_thread_has_its_own_value_of_a_thread_local() {
    for model in ["", "-ftls-model=initial-exec", "-mtls-dialect=gnu2"] {
        let library = cpp_program(&format!("g++ -O2 -DLIBRARY -shared -fPIC {model}"));
        let target = spawn(command(cpp_program("g++ -O2")).env("LIBRARY", library)).ready();
        let (main, worker) = (target.pid(), threads_of(target.pid())[1]);

        let both = print(&target, "depth").ok().stdout;
        assert_eq!(
            both,
            format!("[LWP {main}] depth = 100\n[LWP {worker}] depth = 7\n")
        );

        let expressions = "-p request -p count_call::calls -p in_library -p hidden";
        let process = dump(format!("--tid {worker} {expressions} {target}"));
        let values = list(&process["values"]).iter();
        assert_eq!(
            Vec::from_iter(values.map(|it| (it["tid"].clone(), it["value"].clone()))),
            ["\"GET /\"", "2", "40", "{5, 46}"].map(|it| (worker.into(), it.into())),
            "{model}"
        );

        // This thread has never used the library, so it has no value or the first one.
        let unused = print(&target, "in_library").ok().stdout;
        let unused = unused.lines().next().unwrap();
        assert!(
            unused.ends_with("= <unavailable>") || unused.ends_with("= 1"),
            "{unused}"
        );
    }
}

#[test]
fn a_thread_local_is_never_taken_for_another() {
    let program = |flags: &str| {
        let compile = format!("gcc -g -O1 -pthread {flags} $F/values/thread_locals.c");
        built_by(&format!(
            "{compile} -DSECOND -c -o second.o && {compile} second.o -o fixture -ldl"
        ))
    };
    for flags in ["-gsplit-dwarf", "-fdata-sections -Wl,--gc-sections"] {
        let target = start(program(flags), "");
        assert_has(&print(&target, "first").ok().stdout, "first = 41\n");
        assert_has(&print(&target, "next").ok().stdout, "next = 42\n");
        print(&target, "in_each_file").fails(1, "2 variables have that name");
        if flags.contains("gc-sections") {
            print(&target, "never_used").fails(1, "is named `never_used`");
        }
    }

    let [old, new] = ["in_old", "in_new"].map(|name| {
        fixture_with(
            "values/thread_locals.c",
            &format!("-shared -fPIC -DLIBRARY={name}"),
        )
    });
    let target = spawn(command(program("")).args([old, new])).ready();
    let worker = threads_of(target.pid())[1];
    assert_eq!(
        print(&target, "in_new").ok().stdout,
        format!("[LWP {target}] in_new = 222\n[LWP {worker}] in_new = <unavailable>\n")
    );
}
