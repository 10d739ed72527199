//! Rules that name the earlier network's devices, with the fix in each firewall's own commands.

use std::collections::BTreeMap;

use super::{iptables, without_comment};
use crate::doctor::Finding;
use crate::kernel::nft::Table;
use crate::model::code::Code;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::text::command_word;
use crate::resource::ruleset::TABLE;

/// As iptables spells flannel's bridge, Calico's veths and ours.
const OLD: [&str; 3] = ["cni0", "cni+", "cali+"];
const NEW: &str = "ovl+";

pub fn naming_old_devices() -> Vec<Finding> {
    // One fix often mends many rules.
    let mut by_fix = BTreeMap::new();
    let mut listed_by_iptables = Vec::new();
    for (backend, rules) in iptables("filter", &[""]) {
        for (rule, fix) in in_iptables(&backend.program(), &rules) {
            by_fix.entry(fix).or_insert(rule);
        }
        if !backend.is_legacy && rules.iter().any(|rule| rule.starts_with("-A")) {
            listed_by_iptables.push(format!("{} filter", backend.family.pick("ip", "ip6")));
        }
    }
    // kube-proxy's and Calico's own rules are many, and none is the operator's.
    let is_operators = |table: &String| {
        let name = table.split_once(' ').unwrap_or_default().1;
        let is_programs = ["nat", "mangle", "raw", "kube-proxy", "calico"].contains(&name);
        table != TABLE && !is_programs && !listed_by_iptables.contains(table)
    };
    let tables = Table::all().unwrap_or_default().into_iter();
    for (rule, fix) in tables
        .filter(is_operators)
        .flat_map(|table| in_nftables(&table))
    {
        by_fix.entry(fix).or_insert(rule);
    }
    let finding = |(fix, rule): (String, String)| {
        let message = format!(
            "{rule} names the earlier network's devices, so it does not apply to overlay's pods"
        );
        (Code::FirewallNamesOldDevice.warning(message, fix)).shown_by(format!(
            "that chain has no like rule for {NEW}, the devices of overlay's pods"
        ))
    };
    by_fix.into_iter().map(finding).collect()
}

fn firewalld(zone: &str) -> String {
    let zone = command_word(zone, "ZONE");
    format!("firewall-cmd --permanent --zone={zone} --add-interface={NEW}; firewall-cmd --reload")
}

/// Rules in words, each with a fix.
fn in_iptables(program: &str, listing: &[String]) -> Vec<(String, String)> {
    let mut chains = BTreeMap::<_, Vec<_>>::new();
    for line in listing {
        if let ["-A", chain, ref rule @ ..] = Vec::from_iter(line.split(' '))[..] {
            (chains.entry(chain).or_default()).push(without_comment(rule));
        }
    }
    chains.retain(|name, _| !name.starts_with("cali-"));
    let mut found = Vec::new();
    for (chain, rules) in chains {
        let accepts_by_default = listing.contains(&format!("-P {chain} ACCEPT"));
        let describe =
            |rule: &[&str]| format!("the {program} rule `-A {chain} {}`", rule.join(" "));
        let (mut inserts, mut first) = (Vec::new(), None);
        // From the bottom, so that one insert does not move the next one's place.
        for (place, rule) in rules.iter().enumerate().rev() {
            let changes_nothing =
                accepts_by_default && rules[place..].iter().all(|rule| accepts(rule));
            let Some(twin) = missing_twin(rule, &rules).filter(|_| !changes_nothing) else {
                continue;
            };
            match other_fix(chain, &twin) {
                Some(fix) => found.push((describe(rule), fix)),
                None => {
                    let words = Vec::from_iter(twin.into_iter().map(shell_word)).join(" ");
                    let chain = command_word(chain, "CHAIN");
                    inserts.push(format!("{program} -I {chain} {} {words}", place + 1));
                    first = Some(describe(rule));
                }
            }
        }
        found.extend(first.map(|rule| (rule, inserts.join("; "))));
    }
    found
}

fn accepts(rule: &[&str]) -> bool {
    rule.ends_with(&["-j", "ACCEPT"])
}

/// The same rule for our devices, if this one names the old ones and the chain has none as good.
fn missing_twin<'a>(rule: &[&'a str], chain: &[Vec<&str>]) -> Option<Vec<&'a str>> {
    let is_old = |pair: &[&str]| ["-i", "-o"].contains(&pair[0]) && OLD.contains(&pair[1]);
    let place = rule.windows(2).position(is_old)?;
    let twin = Vec::from_iter(
        rule.iter()
            .map(|&word| if OLD.contains(&word) { NEW } else { word }),
    );
    let is_negated = place > 0 && rule[place - 1] == "!";
    let accepts_all = [rule[place], NEW, "-j", "ACCEPT"];
    let is_as_good = |other: &Vec<&str>| match is_negated {
        true => other.contains(&NEW),
        false => *other == twin || accepts(rule) && *other == accepts_all,
    };
    (!chain.iter().any(is_as_good)).then_some(twin)
}

/// For a rule that a copy would not mend, or that a front end would undo.
fn other_fix(chain: &str, twin: &[&str]) -> Option<String> {
    if twin
        .windows(3)
        .any(|words| words[0] == "!" && words[2] == NEW)
    {
        let chain = command_word(chain, "CHAIN");
        return Some(format!(
            "make the rule in {chain} that leaves out the old devices leave out {NEW} too"
        ));
    }
    if let Some(zone) = twin.last()?.strip_prefix("IN_") {
        return Some(firewalld(zone));
    }
    let &[side, NEW, "-j", "ACCEPT"] = twin else {
        return None;
    };
    let way = if side == "-i" { "in" } else { "out" };
    let route = if chain.ends_with("forward") {
        "route "
    } else {
        ""
    };
    (chain.starts_with("ufw")).then(|| format!("ufw {route}allow {way} on {NEW}"))
}

/// Anything that a shell would act on becomes a placeholder.
fn shell_word(word: &str) -> &str {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:,+!".contains(c);
    if word.chars().all(is_plain) {
        word
    } else {
        "TEXT"
    }
}

fn in_nftables(name: &str) -> Vec<(String, String)> {
    let Ok(table) = Table::named(name) else {
        return Vec::new();
    };
    let rules = table.rules(None).unwrap_or_default();
    let with_new =
        Vec::from_iter((rules.iter()).filter(|rule| rule.mentions(POD_DEVICE_PREFIX, &table)));
    let mut found = Vec::new();
    for rule in &rules {
        let chain = rule.chain();
        let has_twin =
            (with_new.iter()).any(|other| other.chain() == chain && other.ends_like(rule));
        let old = ["cni0", "cali"]
            .into_iter()
            .find(|old| rule.mentions(old, &table));
        let Some(old) = old.filter(|_| !has_twin) else {
            continue;
        };
        let zone = (rule.target()).and_then(|chain| chain.strip_prefix("filter_IN_"));
        let (family, table_name) = name.split_once(' ').unwrap_or_default();
        let fix = match zone {
            Some(zone) if !zone.starts_with("policy_") => firewalld(zone),
            // The zone's own rule stands for all of firewalld's.
            _ if name == "inet firewalld" => continue,
            _ => format!(
                "name \"{POD_DEVICE_PREFIX}*\" too wherever `nft list chain {family} {} {}` shows {old}",
                command_word(table_name, "TABLE"),
                command_word(chain, "CHAIN")
            ),
        };
        found.push((
            format!("a rule in nftables table {name}, chain {chain},"),
            fix,
        ));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f3_each_firewall_gets_the_fix_in_its_own_commands() {
        assert_eq!(NEW, format!("{POD_DEVICE_PREFIX}+"));
        // A listing, then its fixes after the arrow.
        for case in [
            "-P INPUT DROP | -A INPUT -i lo -j ACCEPT | -A INPUT -i cni0 -j ACCEPT => iptables -I INPUT 2 -i ovl+ -j ACCEPT",
            r#"-A FORWARD -i cni+ -m comment --comment "no $(id) here" -j DROP => iptables -I FORWARD 1 -i ovl+ -j DROP"#,
            r#"-A INPUT -i cni0 -j LOG --log-prefix "`id`" => iptables -I INPUT 1 -i ovl+ -j LOG --log-prefix TEXT"#,
            "-A ufw-user-input -i cni0 -j ACCEPT => ufw allow in on ovl+",
            "-A ufw-user-forward -o cali+ -j ACCEPT => ufw route allow out on ovl+",
            "-A INPUT_ZONES -i cni0 -g IN_trusted => firewall-cmd --permanent --zone=trusted --add-interface=ovl+; firewall-cmd --reload",
            "-A INPUT -i cni0 -p udp -j ACCEPT | -A INPUT -j KNOWN | -A INPUT -i cni0 -j DROP => iptables -I INPUT 3 -i ovl+ -j DROP; iptables -I INPUT 1 -i ovl+ -p udp -j ACCEPT",
            "-A FORWARD -i cni0 -j DROP | -A FORWARD -i ovl+ -m comment --comment overlay -j ACCEPT => iptables -I FORWARD 1 -i ovl+ -j DROP",
            "-A INPUT ! -i cni0 -j DROP => make the rule in INPUT that leaves out the old devices leave out ovl+ too",
            "-A INPUT -i ovl+ -j RETURN | -A INPUT ! -i cni0 -j DROP => ",
            "-P INPUT DROP | -A INPUT -i cni0 -p udp -j ACCEPT | -A INPUT -i ovl+ -j ACCEPT => ",
            "-P FORWARD ACCEPT | -A FORWARD -i cni0 -j ACCEPT | -A FORWARD -o cni0 -j ACCEPT => ",
            "-A cali-INPUT -i cali+ -g cali-wl-to-host => ",
        ] {
            let (listing, expected) = case.split_once(" => ").unwrap();
            let lines = Vec::from_iter(listing.split(" | ").map(str::to_owned));
            let fixes = in_iptables("iptables", &lines)
                .into_iter()
                .map(|(_, fix)| fix);
            assert_eq!(Vec::from_iter(fixes).join(" | "), expected, "{listing}");
        }
    }
}
