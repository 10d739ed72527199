//! kube-proxy masquerades a flow to any port at random, even one that a tunnel listens on.

use std::net::SocketAddr;

use crate::Node;

/// Masquerades the node's next UDP flow to `backend` as if kube-proxy had drawn `port` for it.
pub fn draw_port(node: &Node, backend: SocketAddr, port: u16) {
    let ip = if backend.is_ipv4() { "ip" } else { "ip6" };
    let flows = format!("{ip} daddr {} udp dport {}", backend.ip(), backend.port());
    node.sh(&format!(
        "nft 'add table inet draw
              add chain inet draw first {{ type nat hook postrouting priority 95; }}
              flush chain inet draw first
              add rule inet draw first {flows} masquerade to :{port}'"
    ));
}
