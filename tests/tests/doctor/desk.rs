//! Runs the real `kubectl overlay doctor` on one node of the lab. A stand-in for the API server and
//! the kubelet lists that node, and runs the real `overlayctl` there. The `install` suite has real ones.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Output;
use std::sync::OnceLock;
use std::thread;

use overlay_tests::{Desk, Node, Ran, product_binary};
use serde_json::{Value, json};
use socket2::SockRef;
use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::{Role, WebSocket};

const KUBECONFIG: &str = "/run/desk.kubeconfig";

/// What the plugin printed, and what the node's own doctor told it.
pub fn doctor(node: &Node) -> (Ran, Output) {
    let listener = node.run(|| TcpListener::bind("127.0.0.1:0")).unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    let config = json!({
        "current-context": "lab",
        "contexts": [{ "name": "lab", "context": { "cluster": "lab" } }],
        "clusters": [{ "name": "lab", "cluster": { "server": server, "certificate-authority-data": "Cg==" } }],
    });
    node.write(KUBECONFIG, &config.to_string());
    let (desk, answer) = (Desk::new(node, KUBECONFIG), OnceLock::new());
    let ran = thread::scope(|scope| {
        scope.spawn(|| {
            for stream in listener.incoming().map_while(Result::ok) {
                scope.spawn(|| serve(stream, node, &answer));
            }
        });
        let ran = desk.run("doctor");
        SockRef::from(&listener).shutdown(Shutdown::Read).unwrap();
        ran
    });
    let answer = answer.into_inner();
    let answer = answer.unwrap_or_else(|| panic!("the node was not asked: {ran:?}"));
    (ran, answer)
}

fn serve(mut stream: TcpStream, node: &Node, doctors_answer: &OnceLock<Output>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let target = head[0].split(' ').nth(1).expect("a request line");
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let (code, body) = match path.rsplit('/').next() {
        Some("nodes") => (200, table([("Name", node.name()), ("Status", "Ready")])),
        Some("pods") => {
            let cells = [
                ("Name", "overlay-x7k2p"),
                ("Ready", "1/1"),
                ("Status", "Running"),
                ("Node", node.name()),
            ];
            (200, table(cells))
        }
        Some("exec") => {
            let words = query
                .split('&')
                .filter_map(|it| it.strip_prefix("command="));
            let words = Vec::from_iter(words.map(|word| word.replace("%3D", "=")));
            let mut command = node.command(product_binary(&words[0]));
            let output = command.args(&words[1..]).output().unwrap();
            relay(stream, &head, &output);
            if words.ends_with(&["doctor".into()]) {
                doctors_answer.set(output).expect("one question");
            }
            return;
        }
        _ => {
            let status = json!({ "status": "Failure", "reason": "NotFound", "code": 404 });
            (404, status)
        }
    };
    write!(
        stream,
        "HTTP/1.1 {code} \r\nConnection: close\r\n\r\n{body}"
    )
    .unwrap();
}

fn table<const N: usize>(cells: [(&str, &str); N]) -> Value {
    json!({
        "columnDefinitions": cells.map(|(name, _)| json!({ "name": name })).as_slice(),
        "rows": [{ "cells": cells.map(|(_, cell)| cell).as_slice() }],
    })
}

/// In Kubernetes' protocol, each message begins with the number of its stream.
fn relay(mut stream: TcpStream, head: &[String], output: &Output) {
    let key = (head.iter()).find_map(|line| line.strip_prefix("sec-websocket-key: "));
    write!(
        stream,
        "HTTP/1.1 101 \r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Protocol: v5.channel.k8s.io\r\nSec-WebSocket-Accept: {}\r\n\r\n",
        derive_accept_key(key.expect("a WebSocket").as_bytes())
    )
    .unwrap();
    let status = match output.status.success() {
        true => json!({ "status": "Success" }),
        false => json!({ "status": "Failure", "reason": "NonZeroExitCode" }),
    };
    let status = status.to_string().into_bytes();
    let mut socket = WebSocket::from_raw_socket(stream, Role::Server, None);
    for (number, bytes) in [(1, &output.stdout), (2, &output.stderr), (3, &status)] {
        socket
            .send([&[number], &bytes[..]].concat().into())
            .unwrap();
    }
    // The plugin may hang up as soon as it has the status.
    let _ = socket.close(None);
    while socket.read().is_ok() {}
}
