//! Imports policies into a broker that has some already, and queues with messages. It decides which to set, and leaves
//! the safe order of the writes to `ranking`.

use std::collections::HashSet;

use super::Import;
use crate::backoffice::definitions::ranking::{self, Gap, Step, describe, ranked_scope};
use crate::backoffice::definitions::{named, named_in};
use crate::backoffice::error::ApiError;
use crate::catalog::Resource;
use crate::config::Policy;

/// Returns what RabbitMQ knows a policy by: its name, its virtual host, and whether it is an operator policy.
fn identity(policy: &Policy) -> Option<(String, Option<String>, bool)> {
    let scope = ranked_scope(policy)?;
    Some((policy.rank.as_ref()?.name.clone()?, scope.host.clone(), scope.is_operator))
}

impl Import<'_> {
    pub(super) async fn policies(&mut self, mut policies: Vec<Policy>) -> Result<(), ApiError> {
        let names: HashSet<_> = policies.iter().filter_map(identity).collect();
        let is_in_file = |policy: &Policy| identity(policy).is_some_and(|it| names.contains(&it));
        let scopes: HashSet<_> = policies.iter().map(|policy| policy.scope.to_string()).collect();
        let configured: HashSet<_> =
            self.office.settings.borrow().policy_scopes.iter().map(ToString::to_string).collect();
        let is_configured = |policy: &Policy| configured.contains(&policy.scope.to_string());
        // An export gives the config file's policies an order, in place of their position in that file.
        let is_configured_alike = |policy: &mut Policy| {
            let old = self.known.policies.get(&policy.scope.to_string()).filter(|_| is_configured(policy));
            old.is_some_and(|old| old.clone().with_order(0) == policy.clone().with_order(0))
        };
        self.report.unchanged += policies.extract_if(.., is_configured_alike).count();
        let mut gaps = Vec::new();
        policies.retain_mut(|policy| {
            let Some(old) = self.known.policies.get(&policy.scope.to_string()).filter(|old| *old != policy) else {
                return true;
            };
            let why = if is_configured(policy) {
                gaps.extend(Gap::of(policy, false));
                "the config file has another; take that out".into()
            } else if identity(old).and(identity(policy)).is_some() && !is_in_file(old) && is_higher(old, policy) {
                format!("{} always comes before it for {}", describe(old), policy.scope)
            } else {
                return true;
            };
            self.skip(describe(policy), why);
            false
        });
        gaps.extend(policies.iter_mut().filter_map(|policy| self.empty_if_dead_end(policy)));
        self.report.skipped.extend(ranking::empty_dependents(&mut policies, gaps));

        let is_in_force = |policy: &mut Policy| self.known.policies.get(&policy.scope.to_string()) == Some(policy);
        self.report.unchanged += policies.extract_if(.., is_in_force).count();
        // A policy whose pattern has changed in the file replaces the one of its name, as it does in RabbitMQ.
        let replaced = self
            .known
            .policies
            .values()
            .filter(|old| is_in_file(old) && !scopes.contains(&old.scope.to_string()) && !is_configured(old));
        let set = policies.iter().map(|new| (self.known.policies.get(&new.scope.to_string()), Some(new)));
        self.apply_or_undo(&ranking::stages(&Vec::from_iter(set.chain(replaced.map(|old| (Some(old), None)))))).await?;
        self.report.changed.policies = policies.len();
        Ok(())
    }

    /// Takes the steps, stage by stage. If one fails, it puts the old policies back, so that no limit stays lifted.
    async fn apply_or_undo(&self, stages: &[Vec<Step>]) -> Result<(), ApiError> {
        for (index, stage) in stages.iter().enumerate() {
            if let Err(error) = self.ask_all(stage.iter().collect(), |step| step.forward()).await {
                // Undoing only replaces and removes policies, which neither a full disk nor a limit can prevent.
                self.ask_all(stages[..=index].iter().flatten().rev().collect(), |step| step.backward()).await?;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Takes all the settings out of a policy that would make dead letters for an exchange that leads nowhere.
    fn empty_if_dead_end(&mut self, policy: &mut Policy) -> Option<Gap> {
        let (host, name) = (ranked_scope(policy)?.host.as_deref()?.into(), policy.rules.dead_letter.clone()?);
        let target = Resource { host, name };
        let lost_way = match policy.amqp.dead_letter_key.as_deref() {
            Some(queue) if target.name.is_empty() => {
                let queue = Resource { name: queue.into(), ..target };
                let is_lost = self.lost_queues.contains(&queue) && !self.known.queues.contains_key(&queue);
                is_lost.then(|| named("queue", &queue.name))
            }
            _ => self
                .dead_ends
                .contains(&target)
                .then(|| named_in("the bindings of exchange", &target.name, &target.host)),
        };
        let why =
            format!("its dead letters need {}, which could not be imported; correct that, and import again", lost_way?);
        let gap = Gap::of(policy, true);
        self.skip(describe(policy), why);
        *policy = policy.without_settings();
        gap
    }
}

fn is_higher(policy: &Policy, other: &Policy) -> bool {
    policy.rank.as_ref().zip(other.rank.as_ref()).is_some_and(|(own, other)| own.level() > other.level())
}
