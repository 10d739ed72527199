//! NetworkPolicy.

use overlay_tests::Family;
use overlay_tests::checks::policy::Transport::{self, Sctp, Tcp, Udp};
use overlay_tests::checks::policy::{network_policy, pods_with};
use serde_json::{Value, json};

use super::{Grid, Try};

fn label(key: &str, value: &str) -> Value {
    json!({ "matchLabels": { key: value } })
}

fn term(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({ "matchExpressions": [{ "key": key, "operator": operator, "values": values }] })
}

fn of_x_a(name: &str, direction: &str, rules: Value) -> Value {
    let spec = json!({ "podSelector": label("pod", "a"), "policyTypes": [direction], direction.to_lowercase(): rules });
    network_policy(&format!("x/{name}"), spec)
}

fn in_x(name: &str, types: &[&str]) -> Value {
    network_policy(&format!("x/{name}"), json!({ "policyTypes": types }))
}

impl Grid<'_> {
    /// x/a has one rule for ingress, which lets in just what `is_allowed` says.
    #[track_caller]
    fn ingress(&mut self, case: &str, rule: Value, is_allowed: impl Fn(Try) -> bool) {
        self.check(case, vec![of_x_a("in", "Ingress", json!([rule]))], |it| {
            !it.is_to("x/a") || is_allowed(it)
        });
    }

    #[track_caller]
    fn egress(&mut self, case: &str, rule: Value, is_allowed: impl Fn(Try) -> bool) {
        self.check(case, vec![of_x_a("out", "Egress", json!([rule]))], |it| {
            !it.is_from("x/a") || is_allowed(it)
        });
    }
}

pub fn check(grid: &mut Grid) {
    defaults(grid);
    selectors(grid);
    ports(grid);
    both_ends(grid);
    blocks(grid);
    changes(grid);
}

fn defaults(grid: &mut Grid) {
    let [no_ingress, no_egress] = [in_x("no-in", &["Ingress"]), in_x("no-out", &["Egress"])];
    grid.check("default-deny ingress", vec![no_ingress.clone()], |it| {
        !it.is_to("x")
    });
    grid.check("default-deny egress", vec![no_egress.clone()], |it| {
        !it.is_from("x")
    });
    grid.check(
        "default-deny of both",
        vec![in_x("none", &["Ingress", "Egress"])],
        |it| !it.is_to("x") && !it.is_from("x"),
    );
    grid.check("policies that were deleted", vec![], |_| true);
    grid.check(
        "allow-all",
        vec![network_policy("x/all", json!({ "ingress": [{}] }))],
        |_| true,
    );
    let [all_in, all_out] = [
        of_x_a("in", "Ingress", json!([{}])),
        of_x_a("out", "Egress", json!([{}])),
    ];
    grid.check(
        "allow-all ingress beside a default-deny",
        vec![no_ingress, all_in],
        |it| !it.is_to("x") || it.is_to("x/a"),
    );
    grid.check(
        "allow-all egress beside a default-deny",
        vec![no_egress, all_out],
        |it| !it.is_from("x") || it.is_from("x/a"),
    );
    grid.check(
        "no egress for one pod",
        vec![of_x_a("out", "Egress", json!([]))],
        |it| !it.is_from("x/a"),
    );
    let own = network_policy(
        "x/own",
        json!({ "ingress": [{ "from": [{ "podSelector": {} }] }] }),
    );
    grid.check("only the namespace's own pods", vec![own], |it| {
        !it.is_to("x") || it.is_from("x")
    });
}

fn selectors(grid: &mut Grid) {
    const NAME: &str = "kubernetes.io/metadata.name";
    let from = |peers: Value| json!({ "from": peers });
    let namespaces = |selector: Value| json!({ "namespaceSelector": selector });
    let both = |namespaces: Value, pods: Value| json!([{ "namespaceSelector": namespaces, "podSelector": pods }]);
    let not_x = || term("ns", "NotIn", &["x"]);
    grid.ingress(
        "a pod selector",
        from(json!([pods_with("pod", "b")])),
        |it| it.is_from("x/b"),
    );
    grid.ingress(
        "a pod expression",
        from(json!([{ "podSelector": term("pod", "In", &["b"]) }])),
        |it| it.is_from("x/b"),
    );
    grid.ingress(
        "either of two pod selectors",
        from(json!([pods_with("pod", "b"), pods_with("pod", "c")])),
        |it| it.is_from("x"),
    );
    grid.ingress(
        "all namespaces",
        from(json!([namespaces(json!({}))])),
        |_| true,
    );
    grid.ingress(
        "a namespace selector",
        from(json!([namespaces(label("ns", "y"))])),
        |it| it.is_from("y"),
    );
    grid.ingress(
        "a namespace expression",
        from(json!([namespaces(term("ns", "In", &["y"]))])),
        |it| it.is_from("y"),
    );
    grid.ingress(
        "a namespace's name",
        from(json!([namespaces(label(NAME, "y"))])),
        |it| it.is_from("y"),
    );
    grid.egress(
        "all names but one",
        json!({ "to": [namespaces(term(NAME, "NotIn", &["y"]))] }),
        |it| !it.is_to("y"),
    );
    grid.ingress(
        "namespaces or pods",
        from(json!([namespaces(not_x()), pods_with("pod", "b")])),
        |it| !it.is_from("x/c"),
    );
    grid.ingress(
        "namespaces and pods",
        from(both(not_x(), label("pod", "b"))),
        |it| !it.is_from("x") && it.is_from("/b"),
    );
    grid.ingress(
        "several of each",
        from(both(not_x(), term("pod", "In", &["b", "c"]))),
        |it| !it.is_from("x") && !it.is_from("/a"),
    );
    grid.ingress(
        "one pod of another namespace",
        from(both(label("ns", "y"), label("pod", "a"))),
        |it| it.is_from("y/a"),
    );
    grid.egress(
        "to one pod of another namespace",
        json!({ "to": both(label("ns", "y"), label("pod", "a")) }),
        |it| it.is_to("y/a"),
    );
}

fn ports(grid: &mut Grid) {
    let from_y = json!([{ "namespaceSelector": label("ns", "y") }]);
    let port =
        |transport: Transport, port: Value| json!([{ "protocol": transport.name(), "port": port }]);
    for transport in Transport::ALL {
        let rule = json!({ "from": from_y, "ports": port(transport, 81.into()) });
        grid.ingress(&format!("one {transport:?} port"), rule, |it| {
            it.is_from("y") && it.is_on(transport, 81)
        });
    }
    let [first, second] = [80, 81].map(|it| {
        of_x_a(
            &format!("port-{it}"),
            "Ingress",
            json!([{ "from": from_y, "ports": port(Tcp, it.into()) }]),
        )
    });
    grid.check("stacked policies", vec![first, second], |it| {
        !it.is_to("x/a") || it.is_from("y") && it.transport == Tcp
    });
    grid.ingress(
        "a named port",
        json!({ "ports": port(Tcp, "tcp-81".into()) }),
        |it| it.is_on(Tcp, 81),
    );
    let rule = json!({ "from": from_y, "ports": port(Udp, "udp-80".into()) });
    grid.ingress("a named port and a namespace", rule, |it| {
        it.is_from("y") && it.is_on(Udp, 80)
    });
    grid.egress(
        "a named port of the peer",
        json!({ "ports": port(Tcp, "tcp-80".into()) }),
        |it| it.is_on(Tcp, 80),
    );
    grid.ingress(
        "a name of another protocol",
        json!({ "ports": port(Sctp, "tcp-80".into()) }),
        |_| false,
    );
    grid.ingress(
        "all of UDP",
        json!({ "ports": [{ "protocol": "UDP" }] }),
        |it| it.transport == Udp,
    );
    grid.egress(
        "a range",
        json!({ "ports": [{ "port": 70, "endPort": 80 }] }),
        |it| it.is_on(Tcp, 80),
    );
}

fn both_ends(grid: &mut Grid) {
    let ingress = of_x_a(
        "in",
        "Ingress",
        json!([{ "from": [pods_with("pod", "b")] }]),
    );
    let egress = of_x_a("out", "Egress", json!([{ "ports": [{ "port": 80 }] }]));
    grid.check("ingress and egress together", vec![ingress, egress], |it| {
        (!it.is_to("x/a") || it.is_from("x/b")) && (!it.is_from("x/a") || it.is_on(Tcp, 80))
    });
    let peer = |namespace| json!([{ "namespaceSelector": label("ns", namespace), "podSelector": label("pod", "a") }]);
    let client = of_x_a("out", "Egress", json!([{ "to": peer("y") }]));
    let server = network_policy("y/in", json!({ "ingress": [{ "from": peer("x") }] }));
    grid.check(
        "a server that allows what its client does not",
        vec![client, server],
        |it| match it.is_from("x/a") {
            true => it.is_to("y/a"),
            false => !it.is_to("y"),
        },
    );
}

fn blocks(grid: &mut Grid) {
    let just = |cidrs: Vec<String>| {
        Value::from_iter(
            cidrs
                .into_iter()
                .map(|cidr| json!({ "ipBlock": { "cidr": cidr } })),
        )
    };
    let (y_b, x_b) = (just(grid.cidrs("y/b")), just(grid.cidrs("x/b")));
    grid.egress("a block", json!({ "to": y_b }), |it| it.is_to("y/b"));
    grid.ingress("a block for ingress", json!({ "from": y_b }), |it| {
        it.is_from("y/b")
    });
    let all_but = (grid.addresses("x/b").into_iter().zip(grid.cidrs("x/b")))
        .map(|(address, cidr)| json!({ "ipBlock": { "cidr": Family::of(address).pod_network(), "except": [cidr] } }));
    let all_but = json!({ "to": Value::from_iter(all_but) });
    grid.egress("an exception", all_but.clone(), |it| !it.is_to("x/b"));
    let both = vec![
        of_x_a("out", "Egress", json!([all_but])),
        of_x_a("again", "Egress", json!([{ "to": x_b }])),
    ];
    grid.check("an exception that another policy allows", both, |_| true);
}

fn changes(grid: &mut Grid) {
    let to_others = |it: Try| !it.is_to("x/a");
    grid.ingress("before an update", json!({}), |_| true);
    grid.ingress(
        "an updated policy",
        json!({ "from": [{ "namespaceSelector": label("new", "yes") }] }),
        |_| false,
    );
    grid.relabel("an updated namespace", "y", json!({ "new": "yes" }), |it| {
        to_others(it) || it.is_from("y")
    });
    grid.ingress(
        "before a label",
        json!({ "from": [pods_with("new", "yes")] }),
        |_| false,
    );
    grid.relabel(
        "an updated client",
        "x/pods/b",
        json!({ "new": "yes" }),
        |it| to_others(it) || it.is_from("x/b"),
    );
    grid.check(
        "before isolation",
        vec![network_policy("x/late", pods_with("late", "yes"))],
        |_| true,
    );
    grid.relabel(
        "an updated server",
        "x/pods/a",
        json!({ "late": "yes" }),
        to_others,
    );
}
