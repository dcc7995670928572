//! `--generate`: a program's man page or shell completions, from the definition of its command
//! line.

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
