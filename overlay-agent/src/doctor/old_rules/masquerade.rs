//! Exceptions from masquerade that only iptables' nat table knows of.

use super::{iptables, without_comment};
use crate::doctor::Finding;
use crate::model::code::Code;
use crate::model::installation::{self, Setting};
use crate::model::subnet::{Subnet, listed};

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
        Setting::NonMasqueradeCidrs.fix(installation::ranges(&all)),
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
