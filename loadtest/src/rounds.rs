//! Measures servers in turns, so that whatever else the machine does falls on all of them alike. One turn is left to
//! `scenario`.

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
    pub rounds: Vec<Measurement>,
}

impl<'a> Candidate<'a> {
    /// Finds each of the scenario's servers.
    pub fn all_of(scenario: &'a Scenario) -> Result<Vec<Self>> {
        scenario.check()?;
        let options = scenario.common();
        let mut candidates = Vec::new();
        for (index, url) in options.servers.iter().enumerate() {
            let server = match url.is_udp() {
                true => Server::find_udp(url, options.pids.get(index).copied(), options),
                false => Server::find(url, options.pids.get(index).copied(), options.ca.as_deref(), options.timeout),
            };
            let server = server.with_context(|| url.to_string())?;
            candidates.push(Self { scenario, generator: Process::myself()?, server, rounds: Vec::new() });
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
        let Self { scenario, generator, server, rounds } = self;
        Run { options: scenario.common(), server, generator, is_first_round: rounds.is_empty(), progress }
    }
}
