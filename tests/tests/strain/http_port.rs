//! The HTTP port under many connections, long requests, and a broken `nft`.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use overlay_tests::Datapath::Kernel;
use overlay_tests::checks::{PATIENCE, assert_mentions};
use overlay_tests::{Agent, Fabric, Node, NodeSpec, tools};

const MAX_CONNECTIONS: usize = 256;
const FLOOD: usize = 1500;
/// The agent's memory may grow by this much.
const HEADROOM_KIB: u64 = 32 << 10;

fn start(fabric: &Fabric) -> (Node, Agent) {
    let node = fabric.add_node(&NodeSpec::alder());
    let agent = Agent::start_on_nodes_file(&node, &[NodeSpec::alder()], Kernel);
    (node, agent)
}

/// Sends a request with a header of that length, and does not end it.
fn begin_request(node: &Node, header_length: usize) -> TcpStream {
    let mut stream = node.run(|| TcpStream::connect("127.0.0.1:9473")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    let head = format!("GET /healthz HTTP/1.1\r\nX: {}", "x".repeat(header_length));
    // The agent may close the connection first.
    let _ = stream.write_all(head.as_bytes());
    stream
}

fn status_line(node: &Node, header_length: usize) -> String {
    let mut stream = begin_request(node, header_length);
    let _ = stream.write_all(b"\r\n\r\n");
    let mut line = [0; 12];
    stream.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line).into_owned()
}

fn is_open(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    (stream.read(&mut [0])).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

fn memory_kib(agent: &Agent, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", agent.process.pid())).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    let value = value.and_then(|value| value.split_whitespace().nth(1)?.parse().ok());
    value.expect("the agent still runs")
}

#[test]
fn s5_health_checks_answer_and_memory_stays_bounded_under_idle_connections_and_long_requests() {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let fabric = Fabric::new();
    let (node, agent) = start(&fabric);
    let cap = (memory_kib(&agent, "VmData") + HEADROOM_KIB) << 10;
    let pid = agent.process.pid();
    node.sh(&format!("prlimit --pid {pid} --data={cap} --nofile=1024"));
    let resident = memory_kib(&agent, "VmRSS");

    // Far over the limit, hardly begun, and just under the limit.
    for header_length in [300_000, 0, 16_000] {
        let mut held = Vec::new();
        for count in 1..=FLOOD {
            held.push(begin_request(&node, header_length));
            if count % 100 == 0 {
                for path in ["/healthz", "/readyz"] {
                    let answer = agent.get(path).map_err(|error| error.to_string());
                    assert_eq!(answer, Ok((200, "ok\n".into())), "{path} beside {count}");
                }
            }
        }
        let open = || held.iter().filter(|stream| is_open(stream)).count();
        assert!(open() <= MAX_CONNECTIONS, "{} are open", open());
        assert_eq!(agent.get("/metrics").unwrap().0, 200);
        println!("{resident} KiB before, {} now", memory_kib(&agent, "VmRSS"));
    }

    assert_eq!(status_line(&node, 16_000), "HTTP/1.1 200");
    assert_eq!(status_line(&node, 17_000), "HTTP/1.1 431");
    let unfinished = begin_request(&node, 0).read(&mut [0]);
    assert_eq!(unfinished.unwrap(), 0, "the agent closes it in time");
}

#[test]
fn a_scrape_gets_the_counts_of_the_rules_without_running_nft() {
    const SERIES: &str = r#"overlay_kernel_path_drops_total{reason="wrong_node"} 0"#;
    let fabric = Fabric::new();
    let (node, agent) = start(&fabric);
    let nft = tools::find_program("nft").expect("nft is installed");
    // The node has its own mounts.
    node.sh(&format!("mount --bind /bin/false {}", nft.display()));
    assert_mentions(&agent.get("/metrics").unwrap().1, &[SERIES]);
}
