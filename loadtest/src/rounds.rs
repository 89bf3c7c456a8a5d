//! Measures servers in turns, so that whatever else the machine does falls on all of them alike. One turn is left to
//! `scenario`.

use std::net::SocketAddr;

use anyhow::{Context, Result};

use crate::args::Scenario;
use crate::measure::{Measurement, Process};
use crate::progress::Progress;
use crate::scenario::Run;
use crate::server::Server;

/// One scenario on one server.
pub struct Candidate<'a> {
    scenario: &'a Scenario,
    generator: Process,
    pub server: Server,
    subscriber_address: Option<SocketAddr>,
    pub rounds: Vec<Measurement>,
}

impl<'a> Candidate<'a> {
    /// Finds each of the scenario's servers.
    pub fn all_of(scenario: &'a Scenario) -> Result<Vec<Self>> {
        scenario.check()?;
        let options = scenario.common();
        let locate = |url| Server::find(url, None, options.ca.as_deref(), options.timeout).map(|it| it.target.address);
        let subscriber_address =
            options.subscriber_server.as_ref().map(locate).transpose().context("--subscriber-server")?;
        let mut candidates = Vec::new();
        for (index, url) in options.servers.iter().enumerate() {
            let server = match url.is_udp() {
                true => Server::find_udp(url, options.pids.get(index).copied(), options),
                false => Server::find(url, options.pids.get(index).copied(), options.ca.as_deref(), options.timeout),
            };
            let server = server.with_context(|| url.to_string())?;
            candidates.push(Self {
                scenario,
                generator: Process::myself()?,
                server,
                subscriber_address,
                rounds: Vec::new(),
            });
        }
        Ok(candidates)
    }

    pub fn take_turn(&mut self) -> Result<()> {
        let (url, rounds) = (&self.server.url, self.scenario.common().rounds);
        let progress = Progress::new(format!("round {}/{rounds}  {url}", self.rounds.len() + 1));
        let measurement = self.run(progress).measure(self.scenario).with_context(|| url.to_string())?;
        self.rounds.push(measurement);
        Ok(())
    }

    pub fn run(&self, progress: Progress) -> Run<'_> {
        let Self { scenario, generator, server, rounds, .. } = self;
        let subscriber_address = self.subscriber_address;
        Run {
            options: scenario.common(),
            server,
            subscriber_address,
            generator,
            is_first_round: rounds.is_empty(),
            progress,
        }
    }
}
