//! Telling the user's frames from those of libraries, and folding the latter.

use super::*;

fn is_tokio(function: &str) -> bool {
    function.contains("tokio::runtime")
}

#[test]
fn a_brief_dump_has_the_users_frames_and_a_piped_one_has_all() {
    let target = tokio_service("block");
    let brief = eventually("a dump meets the blocked task", || {
        let text = rstack(&format!("--brief {target}")).ok().stdout;
        text.contains("load_config").then_some(text)
    });
    assert_has(&brief, "service::main");

    let whole = rstack(&target.to_string()).ok().stdout;
    let (few, all) = (brief.lines().count(), whole.lines().count());
    assert!(few <= 40 && all > 3 * few, "{few} of {all} lines:\n{brief}");
}

#[test]
fn brief_exports_keep_their_totals_and_the_user_may_say_whose_code_it_is() {
    let target = tokio_service("block");
    let saved = Saved::of(format!("{target} -d 1"));
    let stacks = |flags: &str| folded(format!("{} --focus load_config {flags}", saved.opened()));
    let most_tokio_frames = |stacks: &Folded| {
        let count =
            |(stack, _): &(Vec<String>, f64)| stack.iter().filter(|it| is_tokio(it)).count();
        stacks.0.iter().map(count).max().unwrap()
    };

    let (whole, brief) = (stacks(""), stacks("--brief"));
    assert!(
        most_tokio_frames(&whole) > 10 && most_tokio_frames(&brief) == 0,
        "{brief:?}"
    );
    assert_eq!(brief.under("tokio_service::load_config"), whole.total());
    assert!(most_tokio_frames(&stacks("--brief --own tokio")) > 10);

    let corrected = format!("{} --library load_config", saved.opened());
    finding(&summary(corrected), "stall", "repeat");
}

#[test]
fn idle_threads_can_be_left_out() {
    let target = start(fixture("answers/stall.c"), "lock");
    let profile = summary(format!("{target} -d 0.9 --hide-idle"));
    let names: Vec<_> = list(&profile["threads"])
        .iter()
        .map(|it| &it["name"])
        .collect();
    assert_eq!(names, ["server"]);
}

#[test]
fn sources_that_have_moved_are_found() {
    let directory = scratch();
    let path = directory.path().display();
    shell(
        directory.path(),
        "mkdir -p built/answers; cp $F/fixture.h built; cp -r $F/platforms built
         cp $F/answers/family.c built/answers
         gcc -O2 -g -pthread $PWD/built/answers/family.c -o family; mv built moved",
    );
    let parent = start(directory.path().join("family"), "locked");
    let child = parent.child();
    settle(child, 0);

    let line = "poll(NULL, 0, -1);";
    assert!(!rstack(&child.to_string()).ok().stdout.contains(line));
    for flag in [
        format!("{path}/built={path}/moved"),
        format!("{path}/moved"),
    ] {
        assert_has(
            &rstack(&format!("--source-path {flag} {child}")).ok().stdout,
            line,
        );
    }
    rstack(&format!("--source-path {path}/built {child}")).exits(2);
}
