//! Firewall rules that were written for the earlier pod network, and that do not apply to overlay's
//! pods. `overlayctl plan` looks for them too.

use std::collections::BTreeMap;

use super::Finding;
use crate::kernel::iptables::Backend;
use crate::kernel::nft::Table;
use crate::model::code::Code;
use crate::model::family::Family;
use crate::model::lease::POD_DEVICE_PREFIX;
use crate::model::subnet::{Subnet, listed};
use crate::model::text::command_word;
use crate::resource::ruleset::TABLE;

/// As iptables spells flannel's bridge and Calico's veths.
const OLD_DEVICES: [&str; 3] = ["cni0", "cni+", "cali+"];

/// The kinds of iptables that have a table, each with its rules as `-S` prints them.
fn iptables(table: &'static str, chains: &[&str]) -> Vec<(Backend, Vec<String>)> {
    let tables = Table::all().unwrap_or_default();
    let has_table =
        |family: &Family| tables.contains(&format!("{} {table}", family.pick("ip", "ip6")));
    let with_nft = Family::ALL
        .into_iter()
        .filter(has_table)
        .map(|family| Backend {
            family,
            is_legacy: false,
        });
    let rules = |backend: Backend| {
        let list = |chain| backend.run(format!("-t {table} -S {chain}").trim_end());
        let listings = Vec::from_iter(chains.iter().flat_map(list));
        (
            backend,
            listings
                .iter()
                .flat_map(|text| text.lines())
                .map(str::to_owned)
                .collect(),
        )
    };
    with_nft
        .chain(Backend::legacy_having(table))
        .map(rules)
        .collect()
}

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
            "no rule of that chain names {POD_DEVICE_PREFIX}+, the devices of overlay's pods"
        ))
    };
    by_fix.into_iter().map(finding).collect()
}

fn firewalld(zone: &str) -> String {
    let zone = command_word(zone, "ZONE");
    format!(
        "firewall-cmd --permanent --zone={zone} --add-interface={POD_DEVICE_PREFIX}+; firewall-cmd --reload"
    )
}

/// Each rule in words, with its fix.
fn in_iptables(program: &str, listing: &[String]) -> Vec<(String, String)> {
    let new = format!("{POD_DEVICE_PREFIX}+");
    let mut chains = BTreeMap::<_, Vec<_>>::new();
    for rule in listing.iter().filter(|line| line.starts_with("-A ")) {
        let chain = rule.split(' ').nth(1).unwrap_or_default();
        chains.entry(chain).or_default().push(rule);
    }
    chains.retain(|name, rules| {
        !name.starts_with("cali-") && !rules.iter().any(|rule| rule.contains(&new))
    });
    let mut found = Vec::new();
    for (chain, rules) in chains {
        for (place, rule) in rules.iter().enumerate() {
            let words = Vec::from_iter(rule.split(' '));
            let is_old =
                |pair: &&[&str]| ["-i", "-o"].contains(&pair[0]) && OLD_DEVICES.contains(&pair[1]);
            let Some(&[side, old]) = words.windows(2).find(is_old) else {
                continue;
            };
            let changes_nothing = listing.contains(&format!("-P {chain} ACCEPT"))
                && rules[place..]
                    .iter()
                    .all(|rule| rule.ends_with("-j ACCEPT"));
            if changes_nothing {
                continue;
            }
            let way = if side == "-i" { "in" } else { "out" };
            let target = words.last().copied().unwrap_or_default();
            let fix = match (chain, target.strip_prefix("IN_")) {
                (_, Some(zone)) => firewalld(zone),
                _ if chain.starts_with("ufw") && words.len() == 6 && target == "ACCEPT" => {
                    let route = if chain.ends_with("forward") {
                        "route "
                    } else {
                        ""
                    };
                    format!("ufw {route}allow {way} on {new}")
                }
                _ => {
                    let words = without_comment(&words[2..]).into_iter();
                    let words = words.map(|word| {
                        if word == old {
                            new.clone()
                        } else {
                            shell_word(word)
                        }
                    });
                    let (chain, rest) = (
                        command_word(chain, "CHAIN"),
                        Vec::from_iter(words).join(" "),
                    );
                    format!("{program} -I {chain} {} {rest}", place + 1)
                }
            };
            found.push((format!("the {program} rule `{rule}`"), fix));
        }
    }
    found
}

/// Anything that a shell would act on becomes a placeholder.
fn shell_word(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:,+!".contains(c);
    (if word.chars().all(is_plain) {
        word
    } else {
        "TEXT"
    })
    .into()
}

fn without_comment<'a>(words: &[&'a str]) -> Vec<&'a str> {
    let Some(start) = words.windows(2).position(|pair| pair == ["-m", "comment"]) else {
        return words.into();
    };
    let text = words.get(start + 3..).unwrap_or_default();
    let length = match text.first() {
        Some(first) if first.starts_with('"') => text.iter().position(|word| word.ends_with('"')),
        _ => Some(0),
    };
    let rest = length.and_then(|last| text.get(last + 1..));
    [&words[..start], rest.unwrap_or_default()].concat()
}

fn in_nftables(name: &str) -> Vec<(String, String)> {
    let Ok((table, rules)) = Table::named(name).and_then(|table| {
        let rules = table.rules(None)?;
        Ok((table, rules))
    }) else {
        return Vec::new();
    };
    let with_new = rules
        .iter()
        .filter(|rule| rule.mentions(POD_DEVICE_PREFIX, &table));
    let mended = Vec::from_iter(with_new.map(|rule| rule.chain()));
    let mut found = Vec::new();
    for rule in rules.iter().filter(|rule| !mended.contains(&rule.chain())) {
        let Some(old) = ["cni", "cali"]
            .into_iter()
            .find(|old| rule.mentions(old, &table))
        else {
            continue;
        };
        let zone = rule
            .target()
            .and_then(|chain| chain.strip_prefix("filter_IN_"));
        let (family, table_name) = name.split_once(' ').unwrap_or_default();
        let chain = command_word(rule.chain(), "CHAIN");
        let fix = match zone {
            Some(zone) if !zone.starts_with("policy_") => firewalld(zone),
            // The zone's own rule stands for all of firewalld's.
            _ if name == "inet firewalld" => continue,
            _ => format!(
                "repeat each rule that names {old}* with \"{POD_DEVICE_PREFIX}*\", as in `nft insert rule {family} {} {chain} iifname '\"{POD_DEVICE_PREFIX}*\"' accept`",
                command_word(table_name, "TABLE")
            ),
        };
        found.push((
            format!("a rule in nftables table {name}, chain {},", rule.chain()),
            fix,
        ));
    }
    found
}

/// Destinations that the host, or ip-masq-agent, spares masquerade, and overlay does not.
pub fn masquerade_exceptions(pod_networks: &[Subnet], spared: &[Subnet]) -> Option<Finding> {
    let listings = iptables("nat", &["POSTROUTING", "IP-MASQ", "IP-MASQ-AGENT"]).into_iter();
    let is_known = |range: &Subnet| {
        let multicast = [range.family().multicast()];
        (pod_networks.iter().chain(spared).chain(&multicast)).any(|known| known.covers(*range))
    };
    let rules = listings.flat_map(|(_, rules)| rules);
    let rules = rules.filter_map(|rule| Some((exception(&rule, pod_networks)?, rule)));
    let (ranges, rules): (Vec<_>, Vec<_>) = rules.filter(|(range, _)| !is_known(range)).unzip();
    let all = Subnet::union(spared.iter().chain(&ranges).copied());
    let problem = Code::MasqueradeExceptionIgnored.warning(
        format!(
            "iptables leaves {} out of masquerade, but overlay masquerades in a table of its own",
            listed(Subnet::union(ranges))
        ),
        format!(
            "give the agent --non-masquerade-cidrs {}",
            listed(all).replace(' ', "")
        ),
    );
    Some(problem.shown_by(format!("the nat table has the rule `{}`", rules.first()?)))
}

/// The destination, if the rule leaves pods' packets to it untranslated.
fn exception(rule: &str, pod_networks: &[Subnet]) -> Option<Subnet> {
    let all = Vec::from_iter(rule.split(' '));
    let range = |word: &str| word.parse::<Subnet>().ok();
    let may_be_pods = |source: Subnet| {
        pod_networks.is_empty() || pod_networks.iter().any(|pods| pods.overlaps(source))
    };
    let destination = match without_comment(&all)[..] {
        ["-A", _, "-d", to, "-j", "ACCEPT" | "RETURN"] => range(to),
        ["-A", _, "-s", from, "-d", to, "-j", "ACCEPT" | "RETURN"] => {
            range(to).filter(|&to| range(from).is_some_and(|from| may_be_pods(from) && from != to))
        }
        _ => None,
    };
    destination.filter(|_| !rule.contains("flanneld"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixes(listing: &str) -> Vec<String> {
        let lines = Vec::from_iter(listing.lines().map(|line| line.trim().to_owned()));
        in_iptables("iptables", &lines)
            .into_iter()
            .map(|(_, fix)| fix)
            .collect()
    }

    #[test]
    fn f3_each_firewall_gets_the_fix_in_its_own_commands() {
        for (listing, expected) in [
            (
                "-P INPUT DROP\n-A INPUT -i lo -j ACCEPT\n-A INPUT -i cni0 -j ACCEPT",
                &["iptables -I INPUT 2 -i ovl+ -j ACCEPT"][..],
            ),
            (
                "-A FORWARD -d 169.254.169.254/32 -i cni+ -m comment --comment \"no $(id) here\" -j DROP",
                &["iptables -I FORWARD 1 -d 169.254.169.254/32 -i ovl+ -j DROP"],
            ),
            (
                "-A INPUT -i cni0 -j LOG --log-prefix \"`id`\"",
                &["iptables -I INPUT 1 -i ovl+ -j LOG --log-prefix TEXT"],
            ),
            (
                "-A ufw-user-input -i cni0 -j ACCEPT",
                &["ufw allow in on ovl+"],
            ),
            (
                "-A ufw-user-forward -o cali+ -j ACCEPT",
                &["ufw route allow out on ovl+"],
            ),
            (
                "-A INPUT_ZONES -i cni0 -g IN_trusted",
                &[
                    "firewall-cmd --permanent --zone=trusted --add-interface=ovl+; firewall-cmd --reload",
                ],
            ),
            (
                "-P INPUT DROP\n-A INPUT -i cni0 -j ACCEPT\n-A INPUT -i ovl+ -j ACCEPT",
                &[],
            ),
            (
                "-P FORWARD ACCEPT\n-A FORWARD -i cni0 -j ACCEPT\n-A FORWARD -o cni0 -j ACCEPT",
                &[],
            ),
            ("-A cali-INPUT -i cali+ -g cali-wl-to-host", &[]),
        ] {
            assert_eq!(fixes(listing), expected, "{listing}");
        }
    }

    #[test]
    fn f5_only_a_plain_exception_that_can_match_pods_counts() {
        let pods = ["10.244.0.0/16".parse().unwrap()];
        for (rule, expected) in [
            (
                "-A POSTROUTING -d 192.0.2.0/24 -j ACCEPT",
                Some("192.0.2.0/24"),
            ),
            (
                "-A POSTROUTING -s 10.244.0.0/16 -d 192.0.2.9/32 -j RETURN",
                Some("192.0.2.9/32"),
            ),
            (
                "-A IP-MASQ -d 10.0.0.0/8 -m comment --comment \"local traffic\" -j RETURN",
                Some("10.0.0.0/8"),
            ),
            (
                "-A POSTROUTING -s 192.168.122.0/24 -d 255.255.255.255/32 -j RETURN",
                None,
            ),
            ("-A POSTROUTING ! -d 192.0.2.0/24 -j RETURN", None),
            ("-A POSTROUTING -d 192.0.2.0/24 -j MASQUERADE", None),
            ("-A POSTROUTING -d 192.0.2.0/24 -m comment", None),
        ] {
            assert_eq!(
                exception(rule, &pods),
                expected.map(|range| range.parse().unwrap()),
                "{rule}"
            );
        }
    }
}
