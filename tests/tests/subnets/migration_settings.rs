//! flanneld's command line, variables, net-conf.json and annotations, given to our agent.

use std::fs;
use std::io::{self, Write};
use std::net::TcpStream;

use overlay_tests::checks::live::wait_for_ready_status;
use overlay_tests::{
    Connection, Daemon, EchoServer, Fabric, NIC, NODES_FILE, Node, NodeSpec, Protocol,
    product_binary, seen_as, wait_for,
};
use serde_json::{Value, json};

use crate::cluster::{Cluster, poll_until};
use crate::node_list::{FLANNEL, NO_EBPF, annotated, without_pod_cidr};
use crate::observe::{PATIENCE, Report, assert_mentions, report, wait_for_problem};
use crate::saved_files::encodings;

const NET_CONF: &str = "/etc/kube-flannel/net-conf.json";

type Variables<'a> = &'a [(&'a str, &'a str)];

/// alder, with a second NIC.
fn alder(fabric: &Fabric) -> Node {
    let node = fabric.add_node(&NodeSpec::alder());
    node.sh(
        "ip link add storage up type veth peer name far; ip link set far up
             ip address add 203.0.113.11/24 dev storage; mkdir /etc/kube-flannel",
    );
    node
}

fn spawn(node: &Node, flags: &[&str], variables: Variables) -> Daemon {
    node.write_nodes_file([node.spec.to_json()]);
    let mut command = node.command(product_binary("overlay-agent"));
    command
        .args(["--nodes-file", NODES_FILE, NO_EBPF])
        .args(flags);
    command.envs(variables.iter().copied());
    Daemon::spawn("overlay-agent", command)
}

fn start(node: &Node, flags: &[&str], variables: Variables) -> Daemon {
    // An earlier agent's status would pass for this one's.
    node.sh("rm -f /var/lib/overlay/status.json");
    let mut agent = spawn(node, flags, variables);
    wait_for_ready_status(node, &mut agent);
    agent
}

fn outcome(node: &Node, flags: &[&str], variables: Variables) -> Report {
    let _agent = start(node, flags, variables);
    report(node)
}

fn refusal(node: &Node, flags: &[&str], variables: Variables) -> String {
    let mut agent = spawn(node, flags, variables);
    let status = wait_for(
        &format!("a refusal of {flags:?} {variables:?}"),
        PATIENCE,
        || agent.exit_status().ok_or("the agent runs"),
    );
    assert!(
        matches!(status.code(), Some(1 | 2)),
        "{status}: {}",
        agent.log()
    );
    agent.log()
}

#[test]
fn net_conf_is_read_in_any_case_and_encoding_and_flags_win() {
    let fabric = Fabric::new();
    let node = alder(&fabric);
    let text = "{\n \"network\": \" 10.71.0.9/16\", \"EnableNFTables\": false, \"Unknown\": 1,\n \
                \"BACKEND\": {\"type\": \"vxlan\", \"vni\": 7, \"pORT\": 4790, \"mtu\": 1400}\n}\n";
    for (form, bytes) in encodings(text) {
        node.run(|| fs::write(NET_CONF, bytes)).unwrap();
        let read = outcome(&node, &[], &[]);
        assert_eq!(
            (read.vni, read.port, read.mtu),
            (Some(7), Some(4790), Some(1350)),
            "{form}"
        );
        assert_eq!(
            read.pod_network,
            ["10.71.0.0/16".parse().unwrap()],
            "{form}"
        );
    }
    let read = outcome(&node, &["--vni=9"], &[]);
    assert_eq!((read.vni, read.port), (Some(9), Some(4790)));

    node.write(
        "/run/other.json",
        r#"{"Network": "10.71.0.0/16", "Backend": {"Type": "vxlan", "Port": 0}}"#,
    );
    let read = outcome(&node, &["--net-config-path", "/run/other.json"], &[]);
    assert_eq!(
        (read.vni, read.port, read.mtu),
        (Some(1), Some(8472), Some(1450))
    );
}

#[test]
fn net_conf_gives_allocate_its_pool_and_block_size() {
    let cluster = Cluster::borrow();
    let [node] = cluster.register([without_pod_cidr(NodeSpec::alder())]);
    node.write(
        NET_CONF,
        r#"{"Network": "10.73.0.0/16", "SubnetLen": 26, "Backend": {"Type": "vxlan"}}"#,
    );
    let _agent = cluster.start_agents([&node], &["--subnet-source=allocate", NO_EBPF]);
    assert_eq!(report(&node).subnets, ["10.73.0.0/26".parse().unwrap()]);
}

#[test]
fn an_unsupported_or_wrong_net_conf_is_refused_with_the_key_and_the_fix() {
    let fabric = Fabric::new();
    let node = alder(&fabric);
    let with_backend =
        |backend: Value| json!({ "Network": "10.71.0.0/16", "Backend": backend }).to_string();
    let vxlan = |key: &str, value: Value| with_backend(json!({ "Type": "vxlan", key: value }));
    let cases: [(String, &[&str]); 10] = [
        (
            with_backend(json!({ "Type": "wireguard" })),
            &["wireguard", "--encryption wireguard"],
        ),
        (with_backend(json!({ "Type": "ipip" })), &["ipip", "vxlan"]),
        (
            with_backend(Value::Null),
            &["no Backend.Type", "udp", "vxlan"],
        ),
        (vxlan("gbp", true.into()), &["GBP", "remove"]),
        (vxlan("Learning", true.into()), &["Learning", "remove"]),
        (vxlan("Port", 70_000.into()), &["Port", "70000", "65535"]),
        (vxlan("VNI", "7".into()), &["VNI", "\"7\"", "number"]),
        (
            vxlan("VNI", 1.into()).replace("/16", ""),
            &["Network", "10.71.0.0", "CIDR"],
        ),
        (
            json!({ "Backend": { "Type": "vxlan" } }).to_string(),
            &["no Network", "add"],
        ),
        (
            "{\n\"Network\": \"10.71.0.0/16\",\n}".into(),
            &["JSON", "line 3"],
        ),
    ];
    for (text, words) in cases {
        node.write(NET_CONF, &text);
        assert_mentions(&refusal(&node, &[], &[]), &[&[NET_CONF], words].concat());
    }
    let missing = refusal(&node, &["--net-config-path=/run/missing.json"], &[]);
    assert_mentions(&missing, &["/run/missing.json", "No such file"]);
    assert!(!node.sh("ip link").contains("flannel"));
}

#[test]
fn a_wrong_preshared_key_is_refused_and_not_quoted() {
    const CUT_SHORT: &str = "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25";
    let fabric = Fabric::new();
    let node = alder(&fabric);
    let backend = json!({ "Type": "wireguard", "PSK": CUT_SHORT });
    node.write("/run/key", CUT_SHORT);
    node.write(
        NET_CONF,
        &json!({ "Network": "10.71.0.0/16", "Backend": backend }).to_string(),
    );
    for (flag, named) in [
        ("--preshared-key-file=/run/key", "/run/key"),
        ("--encryption=wireguard", "Backend.PSK"),
    ] {
        let complaint = refusal(&node, &[flag], &[]);
        assert_mentions(&complaint, &[named, "wg genpsk"]);
        assert!(!complaint.contains(CUT_SHORT));
    }
}

#[test]
fn flannels_stock_arguments_start_the_agent_and_move_the_health_port() {
    let fabric = Fabric::new();
    let node = alder(&fabric);
    let stock = [
        "--ip-masq",
        "--kube-subnet-mgr",
        "--healthz-port=8081",
        "-v=1",
        "--iptables-resync",
        "5",
    ];
    let pod_variables = [
        ("POD_NAME", "kube-flannel-ds-1"),
        ("EVENT_QUEUE_DEPTH", "5000"),
    ];
    let _agent = start(&node, &stock, &pod_variables);
    for path in ["/healthz", "/readyz"] {
        // As the kubelet's probes do, to the node's own address.
        let mut stream = fabric.run(|| TcpStream::connect(node.at(8081))).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        assert_mentions(&io::read_to_string(stream).unwrap(), &["200 OK"]);
    }
}

#[test]
fn flannels_interface_flags_and_variables_choose_the_nic() {
    let fabric = Fabric::new();
    let node = alder(&fabric);
    let cases: [(&[&str], Variables, &str); 9] = [
        (&["-iface=storage"], &[], "storage"),
        (
            &["--iface", "absent", "--iface", "203.0.113.11"],
            &[],
            "storage",
        ),
        (&["--public-ip=203.0.113.11"], &[], "storage"),
        (&[], &[("FLANNELD_IFACE", "storage")], "storage"),
        (&[], &[("FLANNELD_IFACE_REGEX", r"^203\.")], "storage"),
        (
            &[],
            &[("FLANNELD_IFACE_CAN_REACH", "203.0.113.1")],
            "storage",
        ),
        (&[], &[("FLANNELD_IFACE", "")], NIC),
        (
            &[],
            &[("FLANNELD_IFACE", "storage"), ("OVERLAY_IFACE", NIC)],
            NIC,
        ),
        (&["--iface", NIC], &[("FLANNELD_IFACE", "storage")], NIC),
    ];
    for (flags, variables, nic) in cases {
        let chosen = outcome(&node, flags, variables).interface;
        assert_eq!(chosen.as_deref(), Some(nic), "{flags:?} {variables:?}");
    }
}

#[test]
fn flannels_masquerade_settings_decide_what_the_outside_sees() {
    let fabric = Fabric::new();
    let (node, visitor) = (alder(&fabric), fabric.add_visitor());
    visitor.sh("ip route add 10.71.1.0/24 via 192.0.2.11");
    let server = EchoServer::start(&visitor, 0);
    let agent = start(&node, &["--ip-masq-fully-random-disable"], &[]);
    let pod = node.add_pod("pa");
    let connection = Connection::open(Protocol::Tcp, &pod, server.address).unwrap();
    assert_eq!(
        connection.seen_as().unwrap(),
        node.at(connection.local_address().port())
    );
    drop(agent);
    let _agent = start(&node, &[], &[("FLANNELD_IP_MASQ", "false")]);
    assert_eq!(
        seen_as(Protocol::Tcp, &pod, server.address).unwrap(),
        pod.address
    );
}

#[test]
fn a_flannel_flag_or_variable_that_is_not_supported_is_refused_by_name() {
    let fabric = Fabric::new();
    let node = alder(&fabric);
    for flag in [
        "--kube-subnet-mgr=false",
        "--set-node-network-unavailable=false",
        "--kube-annotation-prefix=example.com",
        "--subnet-file=/run/flannel/subnet.env",
        "--etcd-endpoints=http://127.0.0.1:2379",
        "-etcd-prefix=/coreos.com/network",
    ] {
        let name = flag.trim_start_matches('-').split('=').next().unwrap();
        assert_mentions(
            &refusal(&node, &[flag], &[]),
            &[name, "does not support", "remove it"],
        );
    }
    let variable = ("FLANNELD_ETCD_PREFIX", "/coreos.com/network");
    assert_mentions(&refusal(&node, &[], &[variable]), &[variable.0, "unset it"]);
}

#[test]
fn flannels_address_annotations_choose_the_nic_and_the_published_address() {
    let cluster = Cluster::borrow();
    let node = alder(&cluster.fabric);
    let local = json!({ format!("{FLANNEL}/node-public-ip"): "203.0.113.11" });
    cluster.plane.create(&annotated(node.spec.to_json(), local));
    let _agent = cluster.start_agents([&node], &[NO_EBPF]);
    let wait_for_published = |address: &str| {
        poll_until(&format!("public-ip to be {address}"), || {
            let object = cluster.plane.get("node/alder");
            object["metadata"]["annotations"][format!("{FLANNEL}/public-ip")] == address
        });
    };
    let annotate = |setting: &str| {
        cluster.plane.kubectl(&[
            "annotate",
            "--overwrite",
            "node/alder",
            &format!("{FLANNEL}/{setting}"),
        ]);
    };
    wait_for_published("203.0.113.11");
    annotate("public-ip-overwrite=198.51.100.200");
    wait_for_published("198.51.100.200");
    assert_eq!(report(&node).interface.as_deref(), Some("storage"));

    annotate("node-public-ip=203.0.113.99");
    wait_for_problem(
        &node,
        "NoInterface",
        None,
        &["203.0.113.99", "node-public-ip", "storage"],
    );
}
