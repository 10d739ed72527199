//! Says why a connection gets its verdict. The verdict itself comes from the compiled rows.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Serialize;

use super::Compiler;
use super::plan::{Plan, Subject};
use crate::model::policy::labels::Labels;
use crate::model::policy::rows::allows;
use crate::model::policy::{Action, Direction, Holder, Policy, Rule, Tier};
use crate::model::services::Protocol;

/// One end of a connection.
#[derive(Clone)]
pub struct End {
    pub name: String,
    pub address: IpAddr,
    pub holder: Option<Arc<Holder>>,
}

/// What the policies of one end say.
#[derive(Serialize)]
pub struct Finding {
    pub direction: Direction,
    /// The pod whose policies these are.
    pub pod: String,
    pub allowed: bool,
    /// The policies that select it in this direction.
    pub policies: Vec<String>,
    /// The rules that handed the connection on to the next tier.
    pub passed_by: Vec<Citation>,
    /// `None` if no rule matched.
    pub decided_by: Option<Citation>,
    /// If none did and it is denied, the rule that came closest.
    pub nearest: Option<Citation>,
    /// Its rules are too large to enforce, so it is closed.
    pub is_oversized: bool,
}

#[derive(Serialize)]
pub struct Citation {
    pub policy: String,
    /// Counted from 1, among the policy's rules of this direction.
    pub rule: usize,
    pub rule_name: Option<String>,
    pub action: Action,
    pub peers: String,
    pub ports: String,
    pub matches_peer: bool,
    pub matches_port: bool,
}

pub struct Question<'a> {
    pub policies: &'a [Arc<Policy>],
    pub namespaces: &'a BTreeMap<String, Arc<Labels>>,
    pub from: &'a End,
    pub to: &'a End,
    /// `None` for a protocol that has no ports.
    pub port: Option<(Protocol, u16)>,
}

impl Question<'_> {
    /// `None` if that end is no pod.
    pub fn answer(&self, direction: Direction) -> Option<Finding> {
        let (own, peer) = match direction {
            Direction::Egress => (self.from, self.to),
            Direction::Ingress => (self.to, self.from),
        };
        let subject = Subject {
            name: own.name.clone(),
            addresses: vec![own.address],
            device: None,
            pod: Some(own.holder.clone().filter(|holder| !holder.is_node())?),
            is_closed: false,
        };
        let mut compiler = Compiler::default();
        compiler.set_plan(Plan::new(self.policies, self.namespaces.clone(), vec![subject]).into());
        let addresses = [peer.address].into();
        let holder = (peer.holder.as_deref().cloned()).map(|it| Holder { addresses, ..it });
        compiler.replace_peer(None, holder.map(Arc::new));
        compiler.compile();

        let plan = compiler.plan();
        let policies = plan.subjects[0].1[direction as usize]
            .as_deref()
            .unwrap_or_default();
        let mut finding = Finding {
            direction,
            pod: own.name.clone(),
            allowed: allows(
                compiler.rows(),
                own.address,
                direction,
                peer.address,
                self.port,
            ),
            policies: policies.iter().map(ToString::to_string).collect(),
            passed_by: Vec::new(),
            decided_by: None,
            nearest: None,
            is_oversized: !compiler.oversized().is_empty(),
        };
        let is_isolated = policies.iter().any(|it| it.tier == Tier::NetworkPolicy);
        let mut passed = is_isolated
            .then_some(Tier::Baseline)
            .into_iter()
            .collect::<Vec<_>>();
        for policy in policies {
            for (number, rule) in (1..).zip(policy.rules(direction).unwrap_or_default()) {
                if passed.contains(&policy.tier) {
                    break;
                }
                let cited = self.cite(policy, number, rule, peer, plan);
                match (cited.matches_peer && cited.matches_port, rule.action) {
                    (true, Action::Pass) => {
                        passed.push(policy.tier);
                        finding.passed_by.push(cited);
                    }
                    (true, _) => {
                        (finding.decided_by, finding.nearest) = (Some(cited), None);
                        return Some(finding);
                    }
                    (false, Action::Accept) if !finding.allowed => {
                        let closeness = |it: &Citation| (it.matches_peer, it.matches_port);
                        if finding
                            .nearest
                            .as_ref()
                            .is_none_or(|it| closeness(it) < closeness(&cited))
                        {
                            finding.nearest = Some(cited);
                        }
                    }
                    (false, _) => {}
                }
            }
        }
        Some(finding)
    }

    fn cite(
        &self,
        policy: &Policy,
        number: usize,
        rule: &Rule,
        peer: &End,
        plan: &Plan,
    ) -> Citation {
        let labels = peer.holder.as_ref().map(|it| plan.labels_of(&it.namespace));
        let holder = peer.holder.as_deref().zip(labels.as_deref());
        let named = self
            .to
            .holder
            .as_ref()
            .map_or(&[][..], |it| &it.named_ports);
        let mut ports = rule
            .ports
            .iter()
            .flatten()
            .flat_map(|ports| ports.at(named));
        Citation {
            policy: policy.to_string(),
            rule: number,
            rule_name: rule.name.clone(),
            action: rule.action,
            peers: any_of(rule.peers.as_deref(), "any address"),
            ports: any_of(rule.ports.as_deref(), "any port"),
            matches_peer: (rule.peers.as_ref())
                .is_none_or(|peers| peers.iter().any(|it| it.matches(peer.address, holder))),
            matches_port: rule.ports.is_none()
                || ports.any(|(own, range)| {
                    self.port
                        .is_some_and(|(it, port)| it == own && range.contains(&port))
                }),
        }
    }
}

fn any_of(items: Option<&[impl ToString]>, everything: &str) -> String {
    const SHOWN: usize = 5;
    match items {
        None => everything.into(),
        Some([]) => "nothing".into(),
        Some(items) => {
            let more = (items.len() > SHOWN).then(|| format!("{} more", items.len() - SHOWN));
            let shown = items.iter().take(SHOWN).map(ToString::to_string);
            Vec::from_iter(shown.chain(more)).join(" or ")
        }
    }
}
