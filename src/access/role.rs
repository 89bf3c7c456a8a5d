//! The rights that each role starts with, and those that a user loses when its role changes.

use std::sync::Arc;

use super::{NamePattern, Patterns, User};

/// Two samples of server-named queues: the bare prefix, and the prefix with every character that may follow it. A
/// pattern that matches both is assumed to match all such names.
const SERVER_NAMES: [&str; 2] =
    ["amq.gen-", "amq.gen-0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ-abcdefghijklmnopqrstuvwxyz_"];

impl User {
    /// The owner of a binding to a bridge that has outlived its administrator's rights. The colon keeps it apart from
    /// every user's name.
    pub const ADMINISTRATORS: &str = ":administrators";

    /// Makes a user with the default rights of this role. A monitor gets none, because it sees the names of others'
    /// server-named queues, which a client's rights would let it use.
    pub fn with_role(name: &str, admin: bool, monitor: bool) -> Self {
        match (admin, monitor) {
            (true, _) => Self { monitor, ..Self::administrator(name) },
            (false, true) => Self { name: name.into(), monitor, ..Self::default() },
            (false, false) => Self::new(name),
        }
    }

    /// Takes away the rights that came with the old role, and gives none that the user did not have.
    pub fn change_role(&mut self, admin: bool, monitor: bool) {
        if self.admin && !admin {
            let Self { read, write, amqp, .. } = Self::with_role(&self.name, admin, monitor);
            let kept = amqp.into_iter().filter_map(|(host, default)| {
                let patterns = held_part(&default, self.patterns(&host)?);
                (patterns != Patterns::default()).then(|| (host, Arc::new(patterns)))
            });
            (self.read, self.write, self.amqp) = (read, write, kept.collect());
        } else if monitor && !self.monitor && !admin {
            let defaults = Self::new(&self.name).amqp;
            self.amqp.retain(|host, patterns| defaults.get(host) != Some(patterns));
        }
        (self.admin, self.monitor) = (admin, monitor);
    }
}

/// Returns those of a new user's rights to server-named queues that `old` grants too.
fn held_part(default: &Patterns, old: &Patterns) -> Patterns {
    let held = |default: &NamePattern, old: &NamePattern| {
        if SERVER_NAMES.iter().all(|name| old.matches(name)) { default.clone() } else { NamePattern::default() }
    };
    Patterns {
        configure: held(&default.configure, &old.configure),
        write: held(&default.write, &old.write),
        read: held(&default.read, &old.read),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(mut user: User, admin: bool, monitor: bool) -> User {
        user.change_role(admin, monitor);
        user
    }

    #[test]
    fn a_demoted_administrator_has_the_rights_of_a_new_user_of_its_role() {
        for (was_monitor, monitor) in [(false, false), (false, true), (true, true)] {
            let user = changed(User::with_role("a", true, was_monitor), false, monitor);
            assert_eq!(user, User::with_role("a", false, monitor));
        }
    }

    #[test]
    fn a_client_that_becomes_a_monitor_keeps_only_the_rights_that_it_was_given() {
        let mut client = User { read: "quotes".parse().unwrap(), ..User::new("a") };
        client.amqp.insert("shop".into(), client.amqp["/"].clone());
        let monitor = changed(client.clone(), false, true);
        assert_eq!((&monitor.read, Vec::from_iter(monitor.amqp.keys())), (&client.read, vec![&"shop".into()]));
        assert_eq!(changed(client.clone(), true, false), User { admin: true, ..client });
    }

    #[test]
    fn a_role_that_stays_takes_nothing_away() {
        let monitor = User { monitor: true, ..User::new("a") };
        assert_eq!(changed(monitor.clone(), false, true), monitor);
    }
}
