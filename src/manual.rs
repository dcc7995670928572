//! What is made from the definition of a program's command line: the short help of `-h`, and the man
//! page and shell completions of `--generate`.

use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::Shell;
use std::io::{self, Write};

const OPTION: &str = "generate";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    Man,
    Bash,
    Zsh,
    Fish,
}

/// Adds `--generate` to a command line.
pub fn with_option(command: Command) -> Command {
    let option = Arg::new(OPTION)
        .long(OPTION)
        .value_name("KIND")
        .value_parser(value_parser!(Kind))
        .exclusive(true)
        .help("Print the man page, or completions for a shell");

    command.next_help_heading(None).arg(option)
}

/// Leaves only these options in `-h`, with these texts. `--help` keeps all that it has.
pub fn with_short_help(command: Command, common: &[(&str, &'static str)]) -> Command {
    command.mut_args(
        |option| match common.iter().find(|(id, _)| option.get_id() == id) {
            Some(&(_, short)) => {
                let long = option.get_long_help().or(option.get_help()).cloned();
                option.long_help(long.unwrap_or_default()).help(short)
            }
            None => option.hide_short_help(true),
        },
    )
}

/// What `--generate` asks for, if it was given.
pub fn asked_for(matches: &ArgMatches) -> Option<Kind> {
    matches.get_one(OPTION).copied()
}

pub fn write(kind: Kind, mut command: Command, out: &mut dyn Write) -> io::Result<()> {
    let shell = match kind {
        Kind::Man => return clap_mangen::Man::new(command).render(out),
        Kind::Bash => Shell::Bash,
        Kind::Zsh => Shell::Zsh,
        Kind::Fish => Shell::Fish,
    };

    // The generator panics if it cannot write, so it writes to memory.
    let mut script = Vec::new();
    let name = command.get_name().to_owned();
    clap_complete::generate(shell, &mut command, name, &mut script);
    out.write_all(&script)
}
