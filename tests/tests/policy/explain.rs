//! `overlayctl explain` on saved files, with no cluster.

use overlay_tests::checks::assert_mentions;
use overlay_tests::{Namespace, product_binary};

const MANIFESTS: &str = include_str!("shop.yaml");

/// Its exit code, and all that it printed.
pub fn run(machine: &Namespace, arguments: &str) -> (i32, String) {
    let mut command = machine.command(product_binary("overlayctl"));
    let output = command
        .arg("explain")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

fn desk() -> Namespace {
    let desk = Namespace::new("desk");
    desk.write("/run/app/shop.yaml", MANIFESTS);
    desk
}

#[test]
fn each_verdict_names_its_rule_or_the_nearest_that_missed() {
    let desk = desk();
    let cases: [(&str, i32, &[&str]); 13] = [
        (
            "shop/web shop/db:5432",
            0,
            &[
                "Allowed",
                "no rule denies it",
                "allowed by NetworkPolicy shop/db, ingress rule 2",
            ],
        ),
        ("web db:sql -n shop", 0, &["port 5432/TCP"]),
        (
            "shop/web svc/shop/db:15432",
            0,
            &["-> shop/db, port 5432/TCP"],
        ),
        (
            "shop/web shop/db:5433",
            1,
            &[
                "Isolated by NetworkPolicy shop/db",
                "ingress rule 2",
                "does not match this port",
            ],
        ),
        ("shop/web shop/db:5432 --protocol UDP", 1, &["5432/UDP"]),
        (
            "shop/report shop/db:5432",
            1,
            &[
                "Nearest rule",
                "does not match shop/report, which has app=report",
            ],
        ),
        (
            "198.51.100.7 shop/db:9187",
            0,
            &["198.51.100.0/24 except 198.51.100.128/25"],
        ),
        (
            "198.51.100.200 shop/db:9187",
            1,
            &["does not match 198.51.100.200"],
        ),
        (
            "shop/web [2001:db8::1]:25",
            1,
            &["denied by ClusterNetworkPolicy no-mail, egress rule 2 (smtp)"],
        ),
        (
            "shop/web shop/report:25",
            0,
            &["Passed on by ClusterNetworkPolicy no-mail, egress rule 1"],
        ),
        ("shop/we shop/db:80", 2, &["no pod shop/we", "shop/web"]),
        ("shop/web shop/db", 2, &["has no port"]),
        ("shop/web svc/shop/db:80", 2, &["15432/TCP"]),
    ];
    for (question, expected, words) in cases {
        let (code, text) = run(&desk, &format!("{question} --file /run/app"));
        assert_eq!(code, expected, "{question}: {text}");
        assert_mentions(&text, words);
    }
    let (_, json) = run(&desk, "shop/report shop/db:5432 -f /run/app --output json");
    let json: serde_json::Value = json.parse().unwrap();
    assert_eq!(
        (
            &json["allowed"],
            &json["connections"][0]["ingress"]["nearest"]["rule"]
        ),
        (&false.into(), &2.into())
    );
}

#[test]
fn a_file_reads_alike_however_it_was_saved_and_a_mistake_is_named() {
    let desk = desk();
    let ask = |file: &str| run(&desk, &format!("shop/web shop/db:5432 -f {file}"));
    let clean = ask("/run/app/shop.yaml");
    for filter in [
        "sed 's/$/\\r/'",
        "iconv -t UTF-16",
        "sed '1s/^/\\xef\\xbb\\xbf/'",
        "sed '1i# caf\\xe9'",
    ] {
        desk.sh(&format!("{filter} </run/app/shop.yaml >/run/saved"));
        assert_eq!(ask("/run/saved"), clean, "{filter}");
    }
    let overlayctl = product_binary("overlayctl");
    let piped = desk.sh(&format!(
        "cat /run/app/shop.yaml | '{}' explain shop/web shop/db:5432 -f -",
        overlayctl.display()
    ));
    assert_eq!(piped, clean.1);

    let doubling =
        String::from_iter((1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)));
    let with_blocks = |count: u16, except: &str| {
        let block = |n: u16| {
            format!(
                "\n        - ipBlock: {{cidr: 10.{}.{}.0/24, except: [{}]}}",
                n / 256,
                n % 256,
                except.replace('N', &n.to_string())
            )
        };
        let selector = "- podSelector: {matchLabels: {app: web}}";
        MANIFESTS.replace(
            selector,
            &format!("{selector}{}", String::from_iter((0..count).map(block))),
        )
    };
    for (text, expected, words) in [
        (with_blocks(99, "10.0.N.1/32"), 0, "Allowed"),
        (
            with_blocks(100, "10.0.N.1/32"),
            1,
            "101 ipBlocks with `except`, and the limit is 100",
        ),
        (
            with_blocks(5000, ""),
            1,
            "5002 CIDRs, and the limit is 5000",
        ),
        (
            MANIFESTS.replace("kind: Deployment", "kind: deployment"),
            2,
            "write its kind as Deployment",
        ),
        (
            MANIFESTS.replace("kind: NetworkPolicy", "kind: Networkpolicy"),
            0,
            "write its kind as NetworkPolicy",
        ),
        (
            MANIFESTS.replace(
                "- podSelector: {matchLabels: {app: web}}",
                "- podselector: {}",
            ),
            1,
            "no field \"podselector\"",
        ),
        (
            MANIFESTS.replace("port: sql", "port: \"5432\""),
            1,
            "is in quotes",
        ),
        (
            MANIFESTS.replace("labels: {app: web}", "labels: {app: 1}"),
            2,
            "no pod shop/web",
        ),
        (
            MANIFESTS
                .replace("name: no-mail", "name: \"\\e[2J\"")
                .replace("tier: Admin", "tier: Top"),
            1,
            "\\u{1b}[2J",
        ),
        (
            MANIFESTS.replace("\n  name: db\n", "\n\tname: db\n"),
            2,
            "line",
        ),
        (format!("a0: &a0 x\n{doubling}"), 2, "limit"),
        (
            "NAME READY STATUS\nweb 1/1 Running".into(),
            2,
            "no Kubernetes object",
        ),
    ] {
        desk.write("/run/saved", &text);
        let (code, printed) = ask("/run/saved");
        assert_eq!(code, expected, "{printed}");
        assert_mentions(&printed, &[words]);
    }
    assert_mentions(
        &ask("/run/none.yaml").1,
        &["/run/none.yaml", "No such file"],
    );
}
