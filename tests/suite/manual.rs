//! The man pages and the completions, as man and the shells read them, and the docs' list of
//! options.

use crate::harness::*;

/// The long options in a text.
fn options(text: &str) -> Vec<String> {
    let option = regex::Regex::new(r"--[a-z][a-z-]+").unwrap();
    option
        .find_iter(text)
        .map(|found| found.as_str().to_owned())
        .collect()
}

#[test]
fn the_man_page_and_the_completions_have_every_option() {
    let directory = scratch();
    for (name, program) in [("rstack", RSTACK), ("rtop", RTOP)] {
        let through = |kind: &str, reader: &str| {
            shell(
                directory.path(),
                &format!("{program} --generate {kind} > {name}.{kind}; {reader}"),
            )
        };
        let page = through(
            "man",
            &format!("groff -man -ww -Tascii -P-cbou -rLL=500n {name}.man 2>&1"),
        );
        let bash = format!(
            "bash -c '. ./{name}.bash; COMP_WORDS=({name} --) COMP_CWORD=1; _{name} {name} -- {name}; echo ${{COMPREPLY[@]}}'"
        );
        let fish = format!(
            "HOME=$PWD fish --no-config -c 'source {name}.fish; complete -C \"{name} --\"'"
        );
        let texts = [
            page,
            through("bash", &bash),
            through("fish", &fish),
            through("zsh", &format!("zsh -n {name}.zsh; cat {name}.zsh")),
        ];
        assert!(!texts[0].contains("warning"), "{}", texts[0]);
        for option in options(&run(command(program).arg("--help")).ok().stdout) {
            texts.iter().for_each(|text| assert_has(text, &option));
        }
    }
    rstack("--generate pdf").fails(2, "possible values: man, bash, zsh, fish");
}

#[test]
fn the_commands_in_the_docs_have_only_options_that_exist() {
    let text = shell(&source(".."), "cat README.md docs/*.md");
    for (name, program) in [("rstack", RSTACK), ("rtop", RTOP)] {
        let known = options(&run(command(program).arg("--help")).ok().stdout);
        let line =
            regex::Regex::new(&format!(r"(?m)(^ +|`|\$ ){name} (.*?)( -- |  |`|\||$)")).unwrap();
        let used: Vec<String> = line
            .captures_iter(&text)
            .flat_map(|found| options(&found[2]))
            .collect();
        assert!(used.len() > 10);
        used.iter()
            .for_each(|option| assert!(known.contains(option), "{name} has no {option}"));
    }
}

#[test]
fn the_short_help_fits_a_screen_and_the_long_one_has_the_rest() {
    for program in [RSTACK, RTOP] {
        let help = |flag| {
            run(command(program).arg(flag).env("COLUMNS", "80"))
                .ok()
                .stdout
        };
        let (short, long) = (help("-h"), help("--help"));

        assert!(short.lines().count() <= 40, "{short}");
        assert_has(&short, "see more with '--help'");
        assert!(options(&long).len() > 2 * options(&short).len());
        assert_has(&long, "--debuginfo-path");
    }
}
