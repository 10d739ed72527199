//! Thousands of requests to the API, through `kubectl proxy`; a kubectl for each would take too
//! long, and blur the timing.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{ControlPlane, Daemon, Fabric, Namespace};

const PATIENCE: Duration = Duration::from_secs(300);
/// On the fabric's own loopback device.
const PORT: u16 = 8001;
const ETCD_PORT: u16 = 2379;
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

pub struct Api {
    namespace: Namespace,
    _proxy: Daemon,
}

impl Api {
    pub fn open(fabric: &Fabric, plane: &ControlPlane) -> Self {
        Self::open_as(fabric, plane.install_admin_kubeconfig(fabric))
    }

    pub fn open_as(fabric: &Fabric, kubeconfig: &str) -> Self {
        let mut command = fabric.command("kubectl");
        command.args(["--kubeconfig", kubeconfig]);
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

    /// Creates or updates an object, and a Pod's status too.
    #[track_caller]
    pub fn apply(&self, object: &Value) {
        let has_status = object["kind"] == "Pod" && object["status"].is_object();
        for part in ["", "/status"]
            .into_iter()
            .take(1 + usize::from(has_status))
        {
            let request = format!("PATCH {}{part}?fieldManager=lab&force=true", path(object));
            self.request(&request, "apply-patch+yaml", &object.to_string())
                .expect("the API takes it");
        }
    }

    /// It may be gone already.
    #[track_caller]
    pub fn delete(&self, object: &Value) {
        let deleted = self.request(
            &format!("DELETE {}?gracePeriodSeconds=0", path(object)),
            "json",
            "",
        );
        if let Err(error) = deleted {
            assert!(error.to_string().contains("NotFound"), "{error}");
        }
    }

    /// Puts objects straight into etcd, which is a hundred times quicker. Nothing validates them.
    pub fn store(&self, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        const PER_TRANSACTION: usize = 100;
        let mut puts = objects.into_iter().map(|object| {
            let [namespace, name] = ["namespace", "name"].map(|it| object["metadata"][it].as_str());
            let key = [Some("/registry"), Some(&plural(&object)), namespace, name]
                .map(|it| it.map(String::from));
            let key = Vec::from_iter(key.into_iter().flatten()).join("/");
            let [key, value] = [key, object.to_string()].map(|text| BASE64_STANDARD.encode(text));
            json!({ "requestPut": { "key": key, "value": value } })
        });
        loop {
            let batch = Vec::from_iter(puts.by_ref().take(PER_TRANSACTION));
            if batch.is_empty() {
                return Ok(());
            }
            self.request_at(
                ETCD_PORT,
                "POST /v3/kv/txn",
                "json",
                &json!({ "success": batch }).to_string(),
            )?;
        }
    }

    pub fn request(&self, request: &str, format: &str, body: &str) -> Result<String> {
        self.request_at(PORT, request, format, body)
    }

    fn request_at(&self, port: u16, request: &str, format: &str, body: &str) -> Result<String> {
        let mut stream = (self.namespace).run(|| TcpStream::connect(("127.0.0.1", port)))?;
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

pub(super) fn plural(object: &Value) -> String {
    let kind = object["kind"].as_str().expect("a kind").to_lowercase();
    format!("{kind}s").replace("policys", "policies")
}

fn path(object: &Value) -> String {
    let (version, metadata) = (
        object["apiVersion"].as_str().expect("a version"),
        &object["metadata"],
    );
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = (metadata["namespace"].as_str()).map(|name| format!("/namespaces/{name}"));
    let name = metadata["name"].as_str().expect("a name");
    format!(
        "/{root}/{version}{}/{}/{name}",
        namespace.unwrap_or_default(),
        plural(object)
    )
}
