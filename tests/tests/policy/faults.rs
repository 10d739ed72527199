//! Enforcement goes on, and new policies take effect, whatever else is wrong on a node.

use std::fs::File;

use overlay_tests::Datapath::Tc;
use overlay_tests::checks::live::{problem, wait_for_problem};
use overlay_tests::checks::policy::{cluster_policy, pods_with};
use overlay_tests::checks::{Layout, PATIENCE, assert_mentions};
use overlay_tests::{Agent, Host, intercept, wait_until};
use serde_json::json;

use crate::site::{Member, Site, has_policy_rules, wait_until_fast};

/// One node, whose server takes one port at a time from a pod and from a machine outside.
struct Rig {
    client: Member,
    server: Member,
    visitor: Host,
    port: u16,
    site: Site,
}

impl Rig {
    fn start() -> Self {
        let mut site = Site::start(Layout::IPV4, &[Tc]);
        let [client, server] = ["bank/client", "shop/server"].map(|name| site.add_pod(0, name));
        let (visitor, alder) = (site.fabric.add_visitor(), &site.nodes[0]);
        visitor.sh(&format!(
            "ip route add {} via {}",
            server.address, alder.address
        ));
        let mut rig = Self {
            client,
            server,
            visitor,
            port: 81,
            site,
        };
        rig.assert_a_change_takes_effect("the first policy");
        wait_until_fast(&rig.site.nodes[0]);
        rig
    }

    fn cases(&self) -> Vec<(&Host, &Host, u16, bool)> {
        let senders = [&**self.client, &self.visitor].into_iter();
        senders
            .flat_map(|from| [80, 81].map(|port| (from, &**self.server, port, port == self.port)))
            .collect()
    }

    fn change_policy(&mut self) {
        self.port = if self.port == 80 { 81 } else { 80 };
        let ports =
            ["TCP", "UDP"].map(|protocol| json!({ "protocol": protocol, "port": self.port }));
        self.site
            .policy("shop/in", json!({ "ingress": [{ "ports": ports }] }));
    }

    #[track_caller]
    fn assert_a_change_takes_effect(&mut self, what: &str) {
        self.change_policy();
        self.site.wait_for(what, &self.cases());
    }

    #[track_caller]
    fn assert_in_force(&self, what: &str) {
        self.site.assert(what, &self.cases());
    }
}

#[test]
fn s2_a_policy_takes_effect_on_a_node_with_another_fault() {
    let mut rig = Rig::start();
    let alder = rig.site.nodes[0].clone();

    alder.sh("mount -o bind,ro /var/lib/overlay /var/lib/overlay");
    let elsewhere = rig
        .site
        .policy("bank/out", json!({ "policyTypes": ["Egress"] }));
    rig.site.wait_for(
        "a read-only state directory",
        &[(&rig.client, &rig.server, rig.port, false)],
    );
    rig.site.api.delete(&elsewhere);
    rig.assert_a_change_takes_effect("a read-only state directory");
    alder.sh("mount -o remount,bind,rw /var/lib/overlay");

    let locks = ["turn", "busy"].map(|name| {
        alder
            .run(|| File::open(format!("/var/lib/overlay/leases/{name}.lock")))
            .unwrap()
    });
    locks.iter().for_each(|lock| lock.lock().unwrap());
    rig.assert_a_change_takes_effect("the plugin's lock");
    drop(locks);

    // The agent's only tool is iptables, which now hangs as nft does.
    for tool in ["nft", "iptables-nft"] {
        alder.write(format!("/run/hanging/{tool}"), "#!/bin/sh\nexec sleep 30");
    }
    alder.sh("chmod +x /run/hanging/*; iptables-nft -P FORWARD ACCEPT");
    rig.site.agents[0].kill();
    let flags = [
        "--kubeconfig",
        rig.site.plane.install_agent_kubeconfig(&alder),
    ];
    let path = format!(
        "/run/hanging:{}",
        overlay_tests::tools::search_path().display()
    );
    let hanging = Agent::spawn_with(&alder, &flags, |command| _ = command.env("PATH", path));
    rig.assert_a_change_takes_effect("tools that hang");
    drop(hanging);
    rig.site.agents[0].restart();

    alder.sh("mount -t bpf second /sys/fs/bpf");
    rig.assert_a_change_takes_effect("a second bpffs");
    wait_until_fast(&alder);
    rig.assert_in_force("new maps");

    // A watch that is open outlasts its right, so the agent must start without it.
    let role = rig.site.plane.get("clusterrole/overlay");
    let mut rules = role["rules"].as_array().unwrap().clone();
    rules.retain(|rule| rule["resources"] != json!(["networkpolicies"]));
    rig.site
        .plane
        .patch("clusterrole/overlay", &json!({ "rules": rules }));
    wait_until("the refusal", PATIENCE, || {
        !rig.site.plane.agent_may("list networkpolicies")
    });
    rig.site.agents[0].restart();
    assert_mentions(
        &wait_for_problem(&alder, "MissingPermission").0,
        &["networkpolicies"],
    );
    rig.assert_in_force("policies that answer 403");
    let late = rig.site.add_pod(0, "shop/late");
    rig.site.assert(
        "a pod that starts meanwhile",
        &[(&rig.client, &late, rig.port, false)],
    );
    rig.change_policy();
    rig.site
        .plane
        .patch("clusterrole/overlay", &json!({ "rules": role["rules"] }));
    rig.site.wait_for("the right's return", &rig.cases());
}

#[test]
fn enforcement_outlasts_the_agent_the_api_the_rules_and_the_programs() {
    let mut rig = Rig::start();
    let alder = rig.site.nodes[0].clone();
    rig.site.agents[0].kill();
    rig.assert_in_force("no agent");

    let listed = alder.sh("nft --stateless list ruleset | grep -v expires");
    alder.sh("nft list ruleset >/run/saved; nft flush ruleset");
    rig.assert_in_force("no agent and no rules");
    let doctor = alder.try_overlayctl(&["doctor"]).unwrap_err();
    assert_mentions(
        &format!("{doctor:#}"),
        &["the nftables rules for policy are gone"],
    );
    let refusal = alder
        .try_add_pod(crate::site::spec_of("shop/unguarded"))
        .err()
        .unwrap();
    assert_eq!(refusal.code, 11, "{refusal}");
    alder.sh("nft -f /run/saved");
    assert_eq!(
        alder
            .sh("nft --stateless list ruleset | grep -v expires")
            .len(),
        listed.len()
    );
    rig.assert_in_force("rules that nft saved and loaded");

    // The saved cluster may be older than the policy.
    let mut saved = alder.json("cat /var/lib/overlay/cluster.json");
    saved["policies"]["items"] = json!({});
    alder.write("/var/lib/overlay/cluster.json", &saved.to_string());
    alder.sh("ip route add prohibit 192.0.2.1");
    rig.site.agents[0].restart();
    rig.assert_in_force("a start without the API");
    alder.sh("ip route delete prohibit 192.0.2.1");
    rig.assert_a_change_takes_effect("the API's return");

    for damage in [
        "nft flush ruleset",
        "nft flush chain inet overlay policy_onward",
        "nft flush set inet overlay policy_pods_v4",
        "rm /sys/fs/bpf/overlay/flows-v1-policy/policy_grants",
    ] {
        alder.sh(damage);
        wait_until(damage, PATIENCE, || {
            alder.try_sh("nft list set inet overlay policy_by_ebpf_v4 | grep elements
                nft list set inet overlay policy_pods_v4 | grep elements
                nft list chain inet overlay policy_onward | grep goto
                ls /sys/fs/bpf/overlay/flows-v1-policy/policy_grants /sys/fs/bpf/overlay/flows-v1-policy/permits_v4").is_ok()
        });
        rig.assert_in_force(damage);
        wait_until_fast(&alder);
        rig.assert_a_change_takes_effect(damage);
    }

    rig.site.agents[0].kill();
    alder.sh("rm -r /sys/fs/bpf/overlay");
    rig.assert_in_force("no agent and no programs");
    let flags = [
        "--kubeconfig",
        rig.site.plane.install_agent_kubeconfig(&alder),
    ];
    let start = || Agent::spawn(&alder, &flags);
    let mut agent = intercept(&[libc::SYS_bpf], &[], |_| Some(libc::EPERM), start);
    agent.wait_ready();
    wait_for_problem(&alder, "FastPathUnavailable");
    rig.assert_a_change_takes_effect("a failed load");
}

#[test]
fn a_bad_or_huge_policy_fails_closed_and_stops_no_other() {
    let mut rig = Rig::start();
    let [other, spare] = ["mail/other", "mail/spare"].map(|name| rig.site.add_pod(0, name));
    let alder = rig.site.nodes[0].clone();
    let subject = json!({ "pods": { "namespaceSelector": {}, "podSelector": pods_with("app", "other")["podSelector"] } });
    let egress = json!([{ "action": "Pass", "to": [{ "serviceAccounts": { "name": "new" } }] }]);
    let unknown = cluster_policy(
        "newer",
        json!({ "tier": "Admin", "priority": 1, "subject": subject, "egress": egress }),
    );
    rig.site.api.apply(&unknown);
    rig.site.wait_for(
        "an unknown peer",
        &[(&other, &spare, 80, false), (&spare, &other, 80, true)],
    );
    assert_mentions(
        &wait_for_problem(&alder, "BadPolicy").0,
        &["ClusterNetworkPolicy newer", "serviceAccounts"],
    );
    assert!(problem(&alder, "OtherPolicyKind").is_none());
    rig.site.api.delete(&unknown);

    // Each rule gives one address a list of ports of its own, with about 90 rows.
    let rules = (0..700_u16).map(|number| {
        let block = json!({ "ipBlock": { "cidr": format!("198.18.{}.{}/32", number / 256, number % 256) } });
        let ports = ["TCP", "UDP"].map(|it| json!({ "protocol": it, "port": 1 + number, "endPort": 65_534 }));
        json!({ "from": [block], "ports": ports })
    });
    let mut spec = pods_with("app", "other");
    spec["ingress"] = rules
        .chain([json!({ "from": [pods_with("app", "spare")] })])
        .collect();
    let huge = rig.site.policy("mail/huge", spec);
    assert_mentions(
        &wait_for_problem(&alder, "PodsClosed").0,
        &["mail/other", "50000 rows"],
    );
    rig.site.assert(
        "too many rows",
        &[(&spare, &other, 80, false), (&other, &spare, 80, true)],
    );
    rig.assert_a_change_takes_effect("beside it");

    rig.site.api.delete(&huge);
    rig.site
        .plane
        .kubectl(&["delete", "networkpolicy", "in", "--namespace", "shop"]);
    wait_until("no rules", PATIENCE, || !has_policy_rules(&alder));
    assert!(!alder.exists("/sys/fs/bpf/overlay/flows-v1-policy/permits_v4"));
    rig.site.assert(
        "no policy",
        &[
            (&spare, &other, 80, true),
            (&rig.visitor, &rig.server, 4500, true),
        ],
    );
}
