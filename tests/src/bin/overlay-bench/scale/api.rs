//! Thousands of requests to the API, through `kubectl proxy`; a kubectl for each would take too
//! long, and blur the timing.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use overlay_tests::{ControlPlane, Daemon, Fabric, Namespace};
use serde_json::Value;

use super::PATIENCE;

/// On the fabric's own loopback device.
const PORT: u16 = 8001;
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

pub struct Api {
    namespace: Namespace,
    _proxy: Daemon,
}

impl Api {
    pub fn open(fabric: &Fabric, plane: &ControlPlane) -> Self {
        let mut command = fabric.command("kubectl");
        command.args(["--kubeconfig", plane.install_admin_kubeconfig(fabric)]);
        command.args(["proxy", &format!("--port={PORT}")]);
        let mut proxy = Daemon::spawn("kubectl proxy", command);
        proxy.wait_for_log("Starting to serve", PATIENCE);
        Self {
            namespace: fabric.namespace.clone(),
            _proxy: proxy,
        }
    }

    /// Returns the size of the stored object as JSON.
    pub fn create_node(&self, node: &Value) -> Result<usize> {
        let stored = self.request("POST /api/v1/nodes", "json", &node.to_string())?;
        Ok(stored.len())
    }

    pub fn create_service(&self, [service, slice]: &[Value; 2]) -> Result<()> {
        let services = "POST /api/v1/namespaces/default/services";
        self.request(services, "json", &service.to_string())?;
        (self.request(&format!("POST {SLICES}"), "json", &slice.to_string())).map(drop)
    }

    pub fn replace_slice(&self, slice: &Value) -> Result<()> {
        let name = slice["metadata"]["name"].as_str().context("no name")?;
        (self.request(&format!("PUT {SLICES}/{name}"), "json", &slice.to_string())).map(drop)
    }

    /// `path` is a Node's name, or that and `/status`.
    pub fn patch_node(&self, path: &str, patch: &Value) -> Result<()> {
        let request = format!("PATCH /api/v1/nodes/{path}");
        (self.request(&request, "merge-patch+json", &patch.to_string())).map(drop)
    }

    /// The writes that anyone has asked for, but for the lease that the server itself renews.
    pub fn writes(&self) -> Result<u64> {
        let is_write = |line: &&str| {
            let verbs = ["POST", "PUT", "PATCH", "APPLY", "DELETE"];
            line.starts_with("apiserver_request_total{")
                && (verbs.iter()).any(|verb| line.contains(&format!(r#"verb="{verb}""#)))
                && !line.contains(r#"resource="leases""#)
        };
        let metrics = self.request("GET /metrics", "json", "")?;
        let counts = metrics.lines().filter(is_write).map(|line| {
            let count = line.rsplit(' ').next().and_then(|n| n.parse::<u64>().ok());
            count.with_context(|| format!("no count in {line}"))
        });
        counts.sum()
    }

    fn request(&self, request: &str, format: &str, body: &str) -> Result<String> {
        let mut stream = (self.namespace).run(|| TcpStream::connect(("127.0.0.1", PORT)))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        // HTTP/1.0, so that the answer is not chunked and ends with the connection.
        let message = format!(
            "{request} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{format}\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(message.as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let (head, body) = response.split_once("\r\n\r\n").unwrap_or_default();
        ensure!(head.starts_with("HTTP/1.0 2"), "{request}: {response}");
        Ok(body.to_owned())
    }
}
