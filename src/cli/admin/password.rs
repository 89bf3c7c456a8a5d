//! Gets a new password from a terminal, from stdin or at random, and leaves storing it to the caller. It is never an
//! argument, which other users of the machine could see.

use std::io::{self, IsTerminal, Read, Write};

use anyhow::{Context, Result, bail, ensure};

use crate::access::{Password, random_bytes};

#[derive(clap::Args)]
pub struct Source {
    /// Read the password from stdin [default: ask on a terminal, or else make one and print it]
    #[arg(long)]
    password_stdin: bool,
}

pub struct NewPassword {
    pub text: String,
    is_generated: bool,
}

impl Source {
    pub fn get(&self) -> Result<NewPassword> {
        let (text, is_generated) = match (io::stdin().is_terminal(), self.password_stdin) {
            (true, _) => (prompt()?, false),
            (false, true) => (read(io::stdin())?, false),
            // Hex needs no quoting in a URL or a shell.
            (false, false) => (hex::encode(random_bytes::<16>()), true),
        };
        Password::new(text.as_bytes())?;
        Ok(NewPassword { text, is_generated })
    }
}

impl NewPassword {
    /// Prints the password if it was generated. Call this once the broker has accepted it.
    pub fn print_if_generated(&self) -> Result<()> {
        if self.is_generated {
            let lost = "cannot write the password to stdout; set another with `corecast user passwd`";
            writeln!(io::stdout(), "{}", self.text).context(lost)?;
        }
        Ok(())
    }
}

/// Runs `corecast hash-password`.
pub fn print_hash() -> Result<()> {
    let password = Password::new(Source { password_stdin: true }.get()?.text.as_bytes())?;
    super::screen::print([password.hash().as_str().into()])
}

fn prompt() -> Result<String> {
    let ask =
        |prompt| rpassword::prompt_password(prompt).context("cannot ask for a password; pipe it to --password-stdin");
    let password = ask("New password: ")?;
    ensure!(password == ask("Once more: ")?, "the two passwords differ; try again");
    Ok(password)
}

fn read(input: impl Read) -> Result<String> {
    let text = io::read_to_string(input.take(2 * Password::MAX_BYTES as u64));
    let text = text.context("cannot read the password from stdin; give it as UTF-8 text")?;
    let mut lines = text.trim_start_matches('\u{feff}').split('\n');
    let line = lines.next().unwrap_or_default().trim_end_matches('\r');
    ensure!(lines.all(|line| line.trim().is_empty()), "stdin has several lines; give only the password");
    // Such a character is nearly always left by an editor, and nobody would think of typing it to log in.
    let is_unseen = |it: char| it.is_control() || matches!(it, '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}');
    let unseen = line.chars().enumerate().find(|(_, it)| is_unseen(*it));
    if let Some((index, unseen)) = unseen {
        let (code, place) = (u32::from(unseen), index + 1);
        bail!(
            "the password on stdin has the invisible U+{code:04X} as character {place}; remove it, and save as UTF-8"
        );
    }
    ensure!(line.trim_start() == line, "the password on stdin starts with a blank; remove that from the file");
    ensure!(line.trim_end() == line, "the password on stdin ends with a blank; remove that from the file");
    Ok(line.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_read_less_its_line_end_and_what_cannot_be_seen_is_refused() {
        for text in ["a b", "a b\n", "a b\n  \n", "\u{feff}a b\r\n\r\n"] {
            assert_eq!(read(text.as_bytes()).unwrap(), "a b");
        }
        for (text, cause) in [
            ("secret \n", "ends with a blank"),
            ("secret\u{a0}", "ends with a blank"),
            (" secret", "starts with a blank"),
            ("secret\t\r\n", "U+0009 as character 7"),
            ("\u{200b}secret", "U+200B as character 1"),
            ("s\0e\0", "save as UTF-8"),
        ] {
            let error = read(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
        }
    }
}
