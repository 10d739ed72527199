//! Nodes move from Calico with an IPIP pool and back. The kernel's own device, with the routes and the
//! filter that Felix gives it, stands in for Calico.

use overlay_tests::Datapath::{Kernel, Tc};
use overlay_tests::calico::{add_pod, block, install_ipam, pool};
use overlay_tests::checks::{wait_for_peer, while_echoing};
use overlay_tests::{Datapath, Host, NIC, Node, NodeSpec, wait_until};
use serde_json::{Value, json};

use super::lab::{Lab, connect, wait_for_echo, wait_for_transport};
use super::underlay::Underlay;
use crate::site::{PATIENCE, assert_exchange};

struct Calico {
    node: Node,
    pod: Host,
    /// Its block is 10.71.`number`.0/26.
    number: u8,
}

fn condition(reason: &str) -> Value {
    json!({ "status": { "conditions": [{ "type": "NetworkUnavailable", "status": "False", "reason": reason }] } })
}

impl Calico {
    fn install(lab: &Lab, spec: &NodeSpec, number: u8) -> Self {
        let node = lab.register(spec);
        let annotations = json!({
            "projectcalico.org/IPv4Address": format!("{}/24", node.address),
            "projectcalico.org/IPv4IPIPTunnelAddr": format!("10.71.{number}.1"),
        });
        lab.api.patch_node(
            node.name(),
            &json!({ "metadata": { "annotations": annotations } }),
        );
        lab.api
            .add(&[block(&format!("10.71.{number}.0/26"), node.name())]);
        install_ipam(
            &node,
            &[3, 4, 5]
                .map(|host| format!("10.71.{number}.{host}"))
                .each_ref()
                .map(String::as_str),
        );
        Self {
            pod: add_pod(&node, [10, 71, number, 2].into(), 1480),
            node,
            number,
        }
    }

    /// As calico-node does when it starts.
    fn start(&self, lab: &Lab, all: &[Self], mode: &str) {
        let number = self.number;
        let mut script = format!(
            "ip link add tunl0 type ipip 2> /dev/null || true
             ip link set tunl0 up mtu 1480
             ip address replace 10.71.{number}.1/32 dev tunl0
             ip route replace blackhole 10.71.{number}.0/26 proto 80\n"
        );
        let others = Vec::from_iter(all.iter().filter(|other| other.number != number));
        for Self { node, number, .. } in &others {
            let is_near = [node, &self.node].iter().all(|it| it.name() != "cedar");
            let device = if mode == "CrossSubnet" && is_near {
                NIC
            } else {
                "tunl0"
            };
            script += &format!(
                "ip route replace 10.71.{number}.0/26 via {} dev {device} proto 80 onlink\n",
                node.address
            );
        }
        let hosts =
            Vec::from_iter(others.iter().map(|other| other.node.address.to_string())).join(", ");
        self.node.sh(&format!(
            "{script} nft 'table ip calico {{ chain input {{
                 type filter hook input priority 0; meta l4proto 4 ip saddr != {{ {hosts} }} drop;
             }}; }}'"
        ));
        lab.api
            .patch_node(self.node.name(), &condition("CalicoIsUp"));
    }
}

#[test]
#[ignore = "runs in a guest"]
fn nodes_move_one_by_one_from_ipip_always_and_back() {
    move_and_move_back("Always", Tc, ["ipip", "vxlan"]);
}

#[test]
#[ignore = "runs in a guest"]
fn nodes_move_one_by_one_from_ipip_cross_subnet_and_back() {
    move_and_move_back("CrossSubnet", Kernel, ["direct", "direct"]);
}

/// alder has `datapath`. It reaches birch by `before` while that runs Calico, and then by `after`.
fn move_and_move_back(mode: &str, datapath: Datapath, [before, after]: [&str; 2]) {
    let lab = Lab::new();
    let mut addresses = pool("10.71.0.0/16", "ipipMode");
    addresses["spec"]["ipipMode"] = json!(mode);
    lab.api.add(&[addresses]);
    let all = [
        (NodeSpec::alder(), 56),
        (NodeSpec::birch(), 57),
        (NodeSpec::cedar(), 58),
    ]
    .map(|(spec, number)| Calico::install(&lab, &spec, number));
    all.iter().for_each(|calico| calico.start(&lab, &all, mode));
    let [alder, birch, cedar] = &all;
    let connections = [
        (alder, birch),
        (birch, alder),
        (alder, cedar),
        (cedar, birch),
    ]
    .map(|(from, to)| connect(&from.pod, &to.pod));
    let underlay = Underlay::tap(&lab.fabric);

    while_echoing(&connections, || {
        let mut first = lab.start(&alder.node, datapath, "off", &[]);
        wait_for_peer(&alder.node, "birch", "transport", before);
        wait_for_peer(&alder.node, "cedar", "transport", "ipip");
        let new = alder.node.add_pod("new");
        for other in [birch, cedar] {
            assert_exchange(&new, &other.pod);
            assert_exchange(&other.pod, &new);
            wait_for_echo(&alder.node, &other.pod);
            wait_for_echo(&other.node, &new);
        }
        assert_eq!(alder.node.status().packets("decap") > 0, datapath == Tc);
        let seen = underlay.take();
        assert!(seen.ipip > 0 && seen.vxlan == 0, "{seen:?}");
        assert_eq!(seen.bare > 0, mode == "CrossSubnet", "{seen:?}");

        let mut second = lab.start(&birch.node, Kernel, "off", &[]);
        wait_for_transport(&alder.node, &birch.node, after);
        assert_exchange(&new, &birch.pod);
        assert_exchange(&birch.pod, &cedar.pod);
        assert_eq!(underlay.take().vxlan > 0, after == "vxlan");

        let mut third = lab.start(&cedar.node, Kernel, "off", &[]);
        wait_until("the IPIP devices to go down", PATIENCE, || {
            all.iter()
                .all(|it| it.node.sh("ip link show tunl0 up").is_empty())
        });
        assert_exchange(&cedar.pod, &new);

        for (calico, agent) in [
            (cedar, &mut third),
            (birch, &mut second),
            (alder, &mut first),
        ] {
            assert!(agent.process.terminate().success());
            calico.node.overlayctl(&["uninstall"]);
            calico.start(&lab, &all, mode);
            wait_for_echo(&birch.pod, &new);
            wait_for_echo(&cedar.pod, &new);
            assert_exchange(&new, &birch.pod);
            assert_exchange(&cedar.pod, &new);
        }
    });
}
