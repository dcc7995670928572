use super::*;
use crate::harness::answers::finding;

/// Traces one round of the C fixture, checks the count, and returns the profile.
#[track_caller]
fn traced(user: User, flags: &str, function: &str) -> Value {
    let mut scene = Scene::new(user, fixture_with(CALLS, flags), function);
    let (profile, answer) = scene.round(&format!("--trace {function}"));

    let (trace, what) = (
        &profile["traces"][0],
        format!("{function} {flags} as {user:?}"),
    );
    assert!(answer[0] > 0.0 && answer[1] == 0.0, "{what}: {answer:?}");
    assert_eq!(
        number(&trace["calls"]),
        answer[0],
        "{what}: {}",
        notes(&profile)
    );
    assert_eq!(trace["exact"], true, "{what}");
    profile
}

#[test]
fn counts_are_exact_and_every_call_is_timed() {
    let protected = match system::IS_AARCH64 {
        true => "-mbranch-protection=standard -no-pie",
        false => "-fcf-protection -no-pie",
    };
    for user in users() {
        for flags in ["", "-O0", protected, "-static"] {
            for function in ["plain", "recursive", "loops", "getppid"] {
                let profile = traced(user, flags, function);
                assert_eq!(
                    profile["traces"][0]["untimed"], 0,
                    "{function} {flags} {user:?}"
                );

                let method = if user == User::Root {
                    "uprobes"
                } else {
                    "breakpoints"
                };
                assert_eq!(profile["probes"][0]["method"], method);
            }
        }
    }
}

#[test]
fn a_call_that_leaves_by_a_jump_is_timed_to_its_return() {
    for user in users() {
        let trace = &traced(user, "", "tail")["traces"][0];
        assert_eq!(trace["untimed"], 0, "{trace}");
        assert!(number(&trace["histogram"][0]["to_us"]) > 2000.0, "{trace}");
        assert_eq!(traced(user, "", "many_returns")["traces"][0]["untimed"], 0);

        // That this one makes tail calls shows only as it runs.
        let mut scene = Scene::new(user, fixture(CALLS), "computed_tail");
        let tool = scene.attach("--trace computed_tail");
        let calls = (0..20).map(|_| scene.target.ask()[0]).last();
        let trace = &scene.detach(tool)["traces"][0];
        assert_eq!(trace["calls"].as_f64(), calls);
        assert!(number(&trace["histogram"][0]["to_us"]) > 2000.0, "{trace}");
    }
}

#[test]
fn a_call_that_never_returns_is_counted_and_not_timed() {
    for user in users() {
        let profile = traced(user, "", "escapes");
        assert_eq!(profile["traces"][0]["untimed"], 4);
        assert_has(&notes(&profile), "no end was seen of 4 calls");

        for (program, name, whole) in [
            (
                fixture("probes/throws.cpp"),
                "parse",
                "db::parse(std::string const&)",
            ),
            (rust_program(), "store::weigh", "calls::store::weigh"),
        ] {
            let (profile, answer) = Scene::new(user, program, "").round(&format!("--trace {name}"));
            let trace = &profile["traces"][0];
            assert_eq!(trace["function"], whole);
            assert_eq!(number(&trace["calls"]), answer[0], "{user:?}");

            // The returns of two copies do not all fit in the debug registers.
            let most = if user == User::Root || name == "parse" {
                answer[1]
            } else {
                answer[0]
            };
            assert!(
                (answer[1]..=most).contains(&number(&trace["untimed"])),
                "{user:?}: {trace}"
            );
        }
    }
}

#[test]
fn what_cannot_be_told_is_not_guessed() {
    if !with_root() {
        return;
    }
    traced(User::Root, "", "with_table");

    let mut scene = Scene::new(User::Root, fixture(CALLS), "loops_and_jumps");
    let (profile, _) = scene.round("--trace loops_and_jumps");
    assert_eq!(profile["traces"][0]["exact"], false);
    assert_eq!(profile["traces"][0]["max_us"], Value::Null);

    let mut scene = Scene::new(User::Root, fixture(CALLS), "computed_tail mixes");
    let (profile, _) = scene.round("--trace computed_tail");
    assert!(
        number(&profile["traces"][0]["max_us"]) < 1.5e6,
        "{}",
        profile["traces"]
    );
}

#[test]
fn go_calls_are_paired_though_stacks_move() {
    for (user, flags) in users()
        .into_iter()
        .flat_map(|it| [(it, ""), (it, "-ldflags=-s")])
    {
        let mut scene = Scene::new(user, go_program(flags), "");
        let (profile, answer) = scene.round("--trace descend");
        let trace = &profile["traces"][0];
        assert_eq!(answer, [84.0, 0.0]);
        assert_eq!(
            [&trace["calls"], &trace["untimed"]],
            [84, 0],
            "{user:?} {flags}"
        );
        assert!(number(&trace["histogram"][0]["to_us"]) > 3000.0, "{trace}");

        run(&mut scene.rtop("--trace double")).fails(1, "inlined in main.descend");
    }
}

#[test]
fn one_slow_call_in_a_hundred_is_the_answer() {
    for user in users() {
        let profile = traced(user, "", "lookup");
        let trace = &profile["traces"][0];

        // The calls last until a time of the clock, so a busy machine lengthens few of them.
        let cost = number(&profile["probes"][0]["cost_us"]);
        assert_near("the median", number(&trace["p50_us"]), 300.0, 30.0 + cost);
        for slow in &list(&trace["slowest"])[..3] {
            assert!(number(&slow["duration_us"]) >= 30_000.0, "{slow}");
            assert_eq!(functions(slow)[..2], ["lookup", "main"]);
        }
        finding(&profile, "tail", "1 call of lookup in");
    }
}

#[test]
fn a_slow_call_says_for_which_lock_it_waited() {
    for user in users() {
        let profile = traced(user, "", "locked");
        let doing = &profile["traces"][0]["slowest"][0]["meanwhile"][0];
        assert_has(doing["description"].as_str().unwrap(), "mutex ledger");
        assert!(functions(doing).contains(&"locked"), "{doing}");
    }
}

#[test]
fn inlined_calls_are_said_to_be_unseen() {
    for user in users().into_iter().take(1) {
        let mut scene = Scene::new(user, fixture(CALLS), "partly_inlined");
        let (profile, answer) = scene.round("--trace partly_inlined");
        assert_eq!(2.0 * number(&profile["traces"][0]["calls"]), answer[0]);
        assert_has(&notes(&profile), "where it is inlined: in one_round");

        run(&mut scene.rtop("--trace wholly_inlined")).fails(1, "inlined in one_round");
        assert_has(
            &notes(&traced(user, "-g0", "plain")),
            "could not tell whether",
        );
    }
}

#[test]
fn a_function_with_a_variant_for_each_processor_is_the_one_in_use() {
    for user in users().into_iter().take(1) {
        let mut scene = Scene::new(user, fixture(CALLS), "plain");
        scene.target.ask();
        let (profile, _) = scene.round("--trace 'libc'::strcmp");
        assert!(
            number(&profile["traces"][0]["calls"]) > 100.0,
            "{}",
            profile["traces"]
        );
    }
}

#[test]
fn a_command_is_traced_from_its_start() {
    if !with_root() {
        return;
    }
    for (flags, options) in [("", ""), ("-static", ""), ("", heap::flag())] {
        let (saved, program) = (Saved::new(), fixture_with(CALLS, flags));
        let options = format!(
            "{} {options} --export json=/dev/null --trace plain",
            saved.flag()
        );
        let output = rtop(&format!("{options} -- {} plain once", program.display())).ok();
        assert_eq!(
            format!("{}\n", saved.summary()["traces"][0]["calls"]),
            output.stdout
        );
    }
}

#[test]
fn filters_diffs_and_exports_have_the_calls() {
    for user in users().into_iter().take(1) {
        let mut scene = Scene::new(user, fixture(CALLS), "plain");
        scene.round("--trace plain --trace recursive");
        let opened = scene.saved.opened();

        let stacks = folded(format!("{opened} --metric calls"));
        assert_eq!(
            ["newcomer", "plain", "recursive"].map(|it| stacks.under(it)),
            [30.0, 42.0, 41.0]
        );
        assert_eq!(
            summary(format!("{opened} --ignore newcomer"))["traces"][0]["calls"],
            12
        );
        assert_eq!(
            summary(format!("{opened} --from 1000"))["traces"][0]["calls"],
            0
        );

        let path = scene.saved.0.path();
        let report = rtop(&opened).ok().stdout;
        assert_has(
            &report,
            &format!(
                "12  28.6% from {}",
                answers::place("one_round", CALLS, "calls plain")
            ),
        );
        let diff = rtop(&format!("{opened} --diff {}/run", path.display()))
            .ok()
            .stdout;
        assert_has(&diff, "Calls of plain\n  base  42,");

        rtop(&format!(
            "{opened} --export callgrind={}/out",
            path.display()
        ))
        .ok();
        let tree = shell(
            path,
            "callgrind_annotate --tree=caller --threshold=100 --sort=calls --auto=no out",
        );
        for caller in ["newcomer (30x)", "one_round (12x)", "recursive (40x)"] {
            assert_has(&tree, caller);
        }
    }
}
