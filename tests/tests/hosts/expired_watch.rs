//! A real API server lets a watch expire only after minutes, so a small mock plays that part.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Mutex;
use std::thread;

use overlay_tests::{Agent, Fabric, NodeSpec, wait_for};
use serde_json::{Value, json};
use socket2::SockRef;

use crate::checks::{PATIENCE, pair};

const KUBECONFIG: &str = "/etc/overlay/kubeconfig";

/// Lists Nodes, and keeps their watches open and silent. It has no other kind of object.
struct Api {
    listener: TcpListener,
    nodes: Mutex<Vec<Value>>,
    watches: Mutex<Vec<TcpStream>>,
}

impl Api {
    fn answer(&self, mut stream: TcpStream) -> io::Result<()> {
        let head = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
        let request = head.first().map_or("", String::as_str);
        let start = |code| format!("HTTP/1.1 {code} \r\nConnection: close\r\n\r\n");
        if !request.starts_with("GET /api/v1/nodes?") {
            return write!(stream, "{}{}", start(404), failure(404, "NotFound"));
        }
        stream.write_all(start(200).as_bytes())?;
        if request.contains("watch=true") {
            self.watches.lock().unwrap().push(stream);
            return Ok(());
        }
        let items = self.nodes.lock().unwrap().clone();
        let list = json!({ "metadata": { "resourceVersion": "1" }, "items": items });
        stream.write_all(list.to_string().as_bytes())
    }
}

fn failure(code: u16, reason: &str) -> Value {
    json!({ "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason })
}

/// Ends the server's thread, also when the test fails.
struct Closer<'a>(&'a TcpListener);

impl Drop for Closer<'_> {
    fn drop(&mut self) {
        let _ = SockRef::from(self.0).shutdown(Shutdown::Read);
    }
}

#[test]
fn an_expired_watch_lists_again_and_catches_up() {
    let fabric = Fabric::new();
    let node = fabric.add_node(&NodeSpec::alder());
    let api = Api {
        listener: fabric.run(|| TcpListener::bind(fabric.at(8080))).unwrap(),
        nodes: Mutex::new(pair().map(|spec| spec.to_json()).into()),
        watches: Mutex::default(),
    };
    let config = json!({
        "current-context": "mock",
        "contexts": [{ "name": "mock", "context": { "cluster": "mock" } }],
        "clusters": [{ "name": "mock", "cluster": { "server": format!("http://{}", fabric.at(8080)) } }],
    });
    node.write(KUBECONFIG, &config.to_string());
    thread::scope(|scope| {
        let _closer = Closer(&api.listener);
        scope.spawn(|| {
            api.listener
                .incoming()
                .map_while(Result::ok)
                .for_each(|stream| drop(api.answer(stream)))
        });
        let agent = Agent::start(&node, &["--kubeconfig", KUBECONFIG, "--datapath", "kernel"]);
        let routes = || node.sh("ip -4 route show dev flannel.1");
        assert!(routes().starts_with("10.71.2.0/24"));

        let mut watch = wait_for("a watch", PATIENCE, || {
            api.watches.lock().unwrap().pop().ok_or("none")
        });
        api.nodes.lock().unwrap()[1] = NodeSpec::cedar().to_json();
        writeln!(
            watch,
            "{}",
            json!({ "type": "ERROR", "object": failure(410, "Expired") })
        )
        .unwrap();
        wait_for("cedar in place of birch", PATIENCE, || {
            let routes = routes();
            (routes.starts_with("10.71.3.0/24") && routes.lines().count() == 1)
                .then_some(())
                .ok_or(routes)
        });
        assert!(!agent.log().contains("ApiUnavailable"), "{}", agent.log());
    });
}
