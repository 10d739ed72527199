//! Lets pod traffic through a FORWARD chain whose policy is DROP, as Docker leaves it.

use anyhow::Result;
use parking_lot::Mutex;

use super::{Context, Failures, Kind, Resource, RowDiff, Rows};
use crate::kernel::iptables::Backend;
use crate::kernel::nft::{self, Table};
use crate::kernel::runtime::unblock;
use crate::model::code::Code;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::plan::Local;
use crate::model::problem::Problem;
use crate::model::subnet::listed;
use crate::model::text::command_word;
use crate::model::transport::Transports;
use crate::resource::ruleset::TABLE;

pub const DROPS_FORWARDING: &str = Code::FirewallDropsForwarding.name();
const ENDING: &str = "-m comment --comment overlay -j ACCEPT";
const DROP_POLICY: &str = "-P FORWARD DROP";

pub static KIND: Kind = Kind::named("FORWARD rules");

#[derive(Default)]
pub struct ForwardRules {
    /// What drops pod traffic in spite of our rules.
    problems: Mutex<Vec<Problem>>,
    generation: Mutex<Vec<u8>>,
}

/// Whether a rule is needed depends on the chain that it goes in. So a row is a command that is still
/// to be run, and none is wanted.
impl Resource for ForwardRules {
    type Key = Command;
    type Value = ();
    const KIND: &'static Kind = &KIND;

    async fn desired(&self, cx: &Context) -> Result<Option<Rows<Self>>> {
        Ok(cx.desired.local.as_ref().map(|_| Rows::<Self>::new()))
    }

    async fn read(&self, cx: &Context, _: &Rows<Self>) -> Result<Rows<Self>> {
        let (desired, is_enabled) = (cx.desired.clone(), cx.config.forward_rules);
        let (commands, problems) =
            unblock(move || drift_with(desired.local.as_ref(), &desired.transports, is_enabled))
                .await?;
        *self.problems.lock() = problems;
        Ok(commands.into_iter().map(|command| (command, ())).collect())
    }

    async fn write(
        &self,
        _: &Context,
        diff: &RowDiff<Self>,
        _: &Rows<Self>,
    ) -> Result<Failures<Self>> {
        // Those that append sort before those that delete. One that fails says that iptables does.
        let commands = Vec::from_iter(diff.remove.iter().map(|(command, ())| command.clone()));
        unblock(move || run_all(&commands)).await?;
        Ok(Vec::new())
    }

    async fn may_have_drifted(&self, _: &Context) -> bool {
        let (generation, mut seen) = (
            nft::generation().unwrap_or_default(),
            self.generation.lock(),
        );
        std::mem::replace(&mut *seen, generation) != *seen
            || Backend::legacy_in_use().next().is_some()
    }

    fn problems(&self) -> Vec<Problem> {
        self.problems.lock().clone()
    }
}

/// Appended, so that a policy enforcer's rules and the operator's come first.
fn wanted(tunnels: &[String]) -> Vec<String> {
    let pods = format!("{POD_DEVICE_PREFIX}+");
    let rules = |device| ["-i", "-o"].map(|side| format!("-A FORWARD {side} {device} {ENDING}"));
    [&pods].into_iter().chain(tunnels).flat_map(rules).collect()
}

/// An iptables command that is still to be run.
pub type Command = (Backend, String);

/// The commands that would put our rules right, and what would drop pod traffic even then.
pub fn drift(local: Option<&Local>, is_enabled: bool) -> Result<(Vec<Command>, Vec<Problem>)> {
    drift_with(local, &Transports::default(), is_enabled)
}

pub fn drift_with(
    local: Option<&Local>,
    transports: &Transports,
    is_enabled: bool,
) -> Result<(Vec<Command>, Vec<Problem>)> {
    let tunnels = local
        .map(|local| transports.devices(local))
        .unwrap_or_default();
    let has_pods_in = |family| local.is_some_and(|local| local.has_pods_in(family));
    let chains = nft::forward_chains()?;
    let mut problems: Vec<Problem> = (chains.iter())
        .filter(|chain| chain.family().is_none_or(has_pods_in))
        .filter_map(|chain| foreign_drop(chain, &tunnels))
        .collect();
    let mut commands = Vec::new();
    for backend in Backend::in_use(&chains) {
        let matters = has_pods_in(backend.family);
        let wanted = if is_enabled && matters {
            wanted(&tunnels)
        } else {
            Vec::new()
        };
        let drops = |chain: &nft::ForwardChain| {
            Backend::owning(chain) == Some(backend) && chain.drops_by_default
        };
        match backend.forward_chain() {
            Ok(held) => {
                commands.extend(differences(&held, &wanted).map(|command| (backend, command)));
                problems.extend(blanket_rule(backend, &held, &tunnels).filter(|_| matters));
            }
            Err(error) if matters && (backend.is_legacy || chains.iter().any(drops)) => {
                problems.push(Code::CannotAddForwardRules.warning(
                    format!("FORWARD may drop pod traffic, and cannot be changed: {error:#}"),
                    format!("install {}, and check that it runs", backend.program()),
                ));
            }
            // Without a DROP policy iptables need not even be installed.
            Err(_) => {}
        }
    }
    Ok((commands, problems))
}

pub fn run_all(commands: &[Command]) -> Result<()> {
    (commands.iter()).try_for_each(|(backend, command)| backend.run(command).map(drop))
}

pub fn remove() -> Result<()> {
    run_all(&drift(None, false)?.0)
}

fn differences<'a>(held: &'a [String], wanted: &'a [String]) -> impl Iterator<Item = String> + 'a {
    let is_needed = held.iter().any(|line| line == DROP_POLICY);
    let missing = wanted
        .iter()
        .filter(move |rule| is_needed && !held.contains(rule));
    let unwanted = held
        .iter()
        .filter(|rule| rule.ends_with(ENDING) && !wanted.contains(rule));
    missing
        .cloned()
        .chain(unwanted.map(|rule| rule.replacen("-A", "-D", 1)))
}

/// A rule that drops everything comes before any that we append.
fn blanket_rule(backend: Backend, held: &[String], tunnels: &[String]) -> Option<Problem> {
    let mut before_pods = held
        .iter()
        .take_while(|rule| !rule.contains(&format!("{POD_DEVICE_PREFIX}+")));
    let is_blanket = |rule: &&String| {
        ["-A FORWARD -j DROP", "-A FORWARD -j REJECT"]
            .iter()
            .any(|start| rule.starts_with(start))
    };
    let rule = before_pods.find(is_blanket)?;
    let program = backend.program();
    let insert = |rule: &String| {
        format!(
            "{program} {}",
            rule.replacen("-A", "-I", 1).replace(ENDING, "-j ACCEPT")
        )
    };
    Some(
        Code::FirewallDropsForwarding.warning(
            format!("the {program} rule `{rule}` drops forwarded packets"),
            wanted(tunnels)
                .iter()
                .map(insert)
                .collect::<Vec<_>>()
                .join("; "),
        ),
    )
}

/// An accept in our table cannot override a drop in another, and that table is not ours to edit.
fn foreign_drop(chain: &nft::ForwardChain, tunnels: &[String]) -> Option<Problem> {
    let nft::ForwardChain { table, name, .. } = chain;
    if Backend::owning(chain).is_some()
        || [TABLE, "ip kube-proxy", "ip6 kube-proxy"].contains(&table.as_str())
    {
        return None;
    }
    let foreign = Table::named(table).ok()?;
    let rules = foreign.rules(Some(name)).unwrap_or_default();
    // firewalld decides in chains of its own, which cannot be judged from here.
    let is_zoned = table == "inet firewalld";
    let drops =
        chain.drops_by_default || !is_zoned && rules.iter().any(|rule| rule.refuses_everything());
    (drops
        && !rules
            .iter()
            .any(|rule| rule.mentions(POD_DEVICE_PREFIX, &foreign)))
    .then(|| {
        let tunnels = listed(tunnels.iter().map(|name| format!("{name:?}")));
        let devices = format!("{{ \"{POD_DEVICE_PREFIX}*\", {tunnels} }}");
        let (family, table_name) = table.split_once(' ').unwrap_or_default();
        let place = [
            command_word(table_name, "TABLE"),
            command_word(name, "CHAIN"),
        ]
        .join(" ");
        let rule = |side| format!("insert rule {family} {place} {side} {devices} accept");
        Code::FirewallDropsForwarding.warning(
            format!("nftables table {table}, chain {name}, drops forwarded packets by default"),
            format!("nft '{}' && nft '{}'", rule("iifname"), rule("oifname")),
        )
    })
}
