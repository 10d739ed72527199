//! Lets pod traffic through a FORWARD chain whose policy is DROP, as Docker leaves it.

use anyhow::Result;

use crate::kernel::iptables::Backend;
use crate::kernel::nft;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::problem::Problem;

const ENDING: &str = "-m comment --comment overlay -j ACCEPT";
const DROP_POLICY: &str = "-P FORWARD DROP";

/// Appended, so that a policy enforcer's rules and the operator's come first.
fn wanted(tunnel: &str) -> Vec<String> {
    let devices = [format!("{POD_DEVICE_PREFIX}+"), tunnel.to_owned()];
    let rules = |device| ["-i", "-o"].map(|side| format!("-A FORWARD {side} {device} {ENDING}"));
    devices.iter().flat_map(rules).collect()
}

/// An iptables command that is still to be run.
pub type Command = (Backend, String);

/// The commands that would put our rules right, and what would drop pod traffic even then.
pub fn drift(tunnel: &str, is_enabled: bool) -> Result<(Vec<Command>, Vec<Problem>)> {
    let chains = nft::forward_chains()?;
    let mut problems: Vec<Problem> = chains
        .iter()
        .filter_map(|chain| foreign_drop(chain, tunnel))
        .collect();
    let wanted = if is_enabled {
        wanted(tunnel)
    } else {
        Vec::new()
    };
    let mut commands = Vec::new();
    for backend in Backend::in_use(&chains) {
        let drops = |chain: &nft::ForwardChain| Backend::owns(chain) && chain.drops_by_default;
        match backend.forward_chain() {
            Ok(held) => {
                commands.extend(differences(&held, &wanted).map(|command| (backend, command)))
            }
            Err(error) if backend == Backend::Legacy || chains.iter().any(drops) => {
                problems.push(Problem::warning(
                    "CannotAddForwardRules",
                    format!("FORWARD may drop pod traffic, and cannot be changed: {error:#}"),
                    format!("install {}", backend.program()),
                ));
            }
            // Without a DROP policy iptables need not even be installed.
            Err(_) => {}
        }
    }
    Ok((commands, problems))
}

/// Returns the number of changes, and what still drops pod traffic.
pub fn apply(tunnel: &str, is_enabled: bool) -> Result<(usize, Vec<Problem>)> {
    let (commands, problems) = drift(tunnel, is_enabled)?;
    for (backend, command) in &commands {
        backend.run(command)?;
    }
    Ok((commands.len(), problems))
}

pub fn remove() -> Result<()> {
    apply("", false).map(drop)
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

/// An accept in our table cannot override a drop in another, and that table is not ours to edit.
fn foreign_drop(chain: &nft::ForwardChain, tunnel: &str) -> Option<Problem> {
    let nft::ForwardChain { table, name, .. } = chain;
    let accepts_pods = || {
        let rules = nft::run(&format!("list chain {table} {name}")).unwrap_or_default();
        rules.contains(&format!("\"{POD_DEVICE_PREFIX}*\""))
    };
    (chain.drops_by_default && !Backend::owns(chain) && !accepts_pods()).then(|| {
        let devices = format!("{{ \"{POD_DEVICE_PREFIX}*\", \"{tunnel}\" }}");
        let rule = |side| format!("add rule {table} {name} {side} {devices} accept");
        Problem::warning(
            "FirewallDropsForwarding",
            format!("nftables table {table}, chain {name}, drops forwarded packets by default"),
            format!("nft '{}; {}'", rule("iifname"), rule("oifname")),
        )
    })
}
