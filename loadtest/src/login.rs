//! Reads the user, password and virtual host of a URL. Sending them is left to each protocol.

use anyhow::{Context, Result, ensure};

pub const DEFAULT_VHOST: &str = "/";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    pub user: String,
    pub password: String,
    pub vhost: String,
    /// Whether the URL names a user. Only AMQP logs in without one.
    is_given: bool,
}

impl Default for Login {
    fn default() -> Self {
        Self { user: "guest".into(), password: "guest".into(), vhost: DEFAULT_VHOST.into(), is_given: false }
    }
}

impl Login {
    /// The user and password, if the URL has them.
    pub fn given(&self) -> Option<(&str, &str)> {
        self.is_given.then_some((&self.user, &self.password))
    }

    /// Reads `[user:password@]address[/vhost]`, and returns the address too.
    pub fn split_from(text: &str) -> Result<(Self, &str)> {
        ensure!(!text.contains('?'), "the URL takes no options; in a password or virtual host, write ? as %3F");
        let mut login = Self::default();
        let (credentials, rest) = text.rsplit_once('@').map_or((None, text), |(before, rest)| (Some(before), rest));
        if let Some(credentials) = credentials {
            let (user, password) = credentials.split_once(':').context("write USER:PASSWORD@ before the host")?;
            (login.user, login.password) = (unescape(user)?, unescape(password)?);
            login.is_given = true;
        }
        let (address, vhost) = rest.split_once('/').unwrap_or((rest, ""));
        if !vhost.is_empty() {
            login.vhost = unescape(vhost)?;
        }
        ensure!(login.vhost.len() <= usize::from(u8::MAX), "a virtual host's name has at most 255 bytes");
        Ok((login, address))
    }
}

fn unescape(text: &str) -> Result<String> {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let digits = part.get(..2).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        bytes.push(u8::from_str_radix(digits.context("two hex digits must follow a %; write % itself as %25")?, 16)?);
        bytes.extend(part[2..].bytes());
    }
    String::from_utf8(bytes).context("the URL's % escapes must make UTF-8")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        let show =
            |(login, address): (Login, _)| format!("{} {} {address} {}", login.user, login.password, login.vhost);
        Login::split_from(text).map_or_else(|error| error.to_string(), show)
    }

    #[test]
    fn what_is_left_out_has_its_default_and_the_rest_is_unescaped() {
        assert_eq!(read("broker"), "guest guest broker /");
        assert_eq!(read("broker:1/"), "guest guest broker:1 /");
        assert_eq!(read("me:a:b%40c@[::1]:1/%2fx"), "me a:b@c [::1]:1 /x");
    }

    #[test]
    fn a_bad_login_is_refused_with_the_remedy() {
        assert!(read("me@broker").contains("USER:PASSWORD"));
        assert!(read("me:100%@broker").contains("%25"));
        assert!(read("broker/%ff").contains("UTF-8"));
        assert!(read("broker?heartbeat=5").contains("no options"));
        assert!(read(&format!("broker/{}", "v".repeat(256))).contains("255"));
    }
}
