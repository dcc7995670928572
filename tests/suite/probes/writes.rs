use super::*;
use crate::harness::answers::{finding, findings, place};

#[test]
fn each_write_has_its_thread_and_its_line() {
    for user in users() {
        let mut scene = Scene::new(user, fixture(WRITERS), "");
        let (profile, _) = scene.round("--watch total --watch tickets --watch server.state");
        let watches = list(&profile["watches"]);
        assert_eq!(
            Vec::from_iter(watches.iter().map(|it| &it["writes"])),
            [40, 40, 20]
        );
        assert_eq!(profile["totals"]["writes"], 100);

        // Neither atomic updates nor the stores of one thread are the sign of a race.
        assert_eq!(findings(&profile, "writers").len(), 1);
        for (function, comment) in [("first", "first adds"), ("second", "second adds")] {
            finding(&profile, "writers", &place(function, WRITERS, comment));
        }
        assert_eq!(watches[1]["stacks"][0]["store"], "atomic");
        let state = &watches[2]["stacks"][0];
        assert_eq!(
            state["frames"][0]["line"],
            line_of(WRITERS, "sets the state")
        );
    }
}

#[test]
fn a_store_that_meets_two_registers_or_has_many_steps_counts_once() {
    for user in users() {
        for expression in ["*current", "*head"] {
            let (profile, _) =
                Scene::new(user, fixture(WRITERS), "").round(&format!("--watch {expression}"));
            assert_eq!(profile["watches"][0]["writes"], 20, "{expression}");
        }
    }
}

#[test]
fn a_symbol_or_an_address_needs_no_debug_information() {
    for user in users().into_iter().take(1) {
        let mut scene = Scene::new(user, fixture_with(WRITERS, "-g0"), "");
        let address = scene.target.ask()[0] as u64;
        let (profile, _) = scene.round(&format!("--watch tickets --watch {address:#x}:8"));
        assert_eq!(profile["totals"]["writes"], 80, "{}", profile["watches"]);
    }
}

#[test]
fn threads_can_be_born_while_all_debug_registers_are_taken() {
    for user in users() {
        let mut scene = Scene::new(user, fixture(WRITERS), "");
        let (profile, answer) = scene.round("--watch pair --watch total --watch tickets");
        assert_eq!(answer[1], 40.0);
        assert_eq!(profile["totals"]["writes"], 100);
    }
}
