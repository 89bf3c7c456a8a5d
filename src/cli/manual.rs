//! The `completions` and `man-pages` commands. clap generates both from the same definitions as `--help`.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::CommandFactory;

use super::Command;
use super::output::ignore_broken_pipe;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell that will read them
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct PagesArgs {
    /// Where to put them, such as /usr/local/share/man/man1
    dir: PathBuf,
}

pub fn completions(CompletionsArgs { shell }: CompletionsArgs) -> Result<()> {
    // The generator panics if a write fails, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "corecast", &mut script);
    ignore_broken_pipe(io::stdout().write_all(&script))
}

pub fn pages(PagesArgs { dir }: PagesArgs) -> Result<()> {
    let written = fs::create_dir_all(&dir).and_then(|()| clap_mangen::generate_to(Command::command(), &dir));
    written.map_err(|error| anyhow!("cannot write to {dir:?}: {error}; name a directory that you may write to"))
}
