//! A small API server, for the failures that a real one cannot be made to have on demand.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use serde_json::{Value, json};
use socket2::SockRef;

use super::api::plural;
use crate::checks::PATIENCE;
use crate::{Fabric, Namespace, NodeSpec, wait_for};

const KUBECONFIG: &str = "/etc/overlay/kubeconfig";

/// How the mock treats requests for one kind.
#[derive(Clone, Copy, Debug, Default)]
pub enum Answer {
    #[default]
    Normal,
    Status(u16),
    /// Closes the connection at once.
    Close,
    /// Keeps the connection open, and sends nothing.
    Silence,
}

/// Serves lists and silent watches of [`Self::KINDS`], and of other kinds once it has been given some.
/// Anything else is not found.
pub struct MockApi {
    address: SocketAddr,
    listener: TcpListener,
    kinds: Arc<Mutex<Kinds>>,
}

type Kinds = BTreeMap<String, Kind>;

#[derive(Default)]
struct Kind {
    items: Vec<Value>,
    answer: Answer,
    lists: usize,
    open: Vec<TcpStream>,
}

impl MockApi {
    pub const KINDS: [&str; 3] = ["nodes", "networkpolicies", "pods"];

    pub fn start(fabric: &Fabric, nodes: &[NodeSpec]) -> Self {
        Self::start_at(fabric, fabric.at(8080), nodes)
    }

    /// For that node's own programs alone.
    pub fn start_on(node: &Namespace, nodes: &[NodeSpec]) -> Self {
        Self::start_at(node, ([127, 0, 0, 1], 6443).into(), nodes)
    }

    fn start_at(machine: &Namespace, address: SocketAddr, nodes: &[NodeSpec]) -> Self {
        let listener = machine.run(|| TcpListener::bind(address)).unwrap();
        let kinds = Self::KINDS.map(|name| (name.to_owned(), Kind::default()));
        let api = Self {
            address,
            listener: listener.try_clone().unwrap(),
            kinds: Arc::new(Mutex::new(kinds.into())),
        };
        api.set_nodes(nodes);
        let kinds = api.kinds.clone();
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let _ = serve(stream, &kinds);
            }
        });
        api
    }

    /// Returns its path on that machine.
    pub fn install_kubeconfig(&self, machine: &Namespace) -> &'static str {
        let server = format!("http://{}", self.address);
        let config = json!({
            "current-context": "mock",
            "contexts": [{ "name": "mock", "context": { "cluster": "mock" } }],
            "clusters": [{ "name": "mock", "cluster": { "server": server } }],
        });
        machine.write(KUBECONFIG, &config.to_string());
        KUBECONFIG
    }

    /// Changes later lists, and sends no event.
    pub fn set_nodes(&self, nodes: &[NodeSpec]) {
        self.with("nodes", |kind| {
            kind.items = nodes.iter().map(NodeSpec::to_json).collect();
        });
    }

    /// As [`Self::set_nodes`]. Each Service comes with its EndpointSlice.
    pub fn set_services(&self, services: impl IntoIterator<Item = [Value; 2]>) {
        let lists: (Vec<_>, Vec<_>) = services
            .into_iter()
            .map(|[service, slice]| (service, slice))
            .unzip();
        for (name, items) in [("services", lists.0), ("endpointslices", lists.1)] {
            lock(&self.kinds).entry(name.into()).or_default().items = items;
        }
    }

    /// As [`Self::set_nodes`], for any kinds.
    pub fn add(&self, objects: &[Value]) {
        for object in objects {
            lock(&self.kinds)
                .entry(plural(object))
                .or_default()
                .items
                .push(object.clone());
        }
    }

    /// Also closes the open requests for those kinds.
    pub fn set_answer(&self, names: &[&str], answer: Answer) {
        let mut kinds = lock(&self.kinds);
        for name in names {
            let kind = kinds.get_mut(*name).expect("a kind that the mock serves");
            kind.answer = answer;
            kind.open.clear();
        }
    }

    /// How many lists of a kind it has served.
    pub fn lists(&self, name: &str) -> usize {
        self.with(name, |kind| kind.lists)
    }

    /// Waits for a watch of that kind, and sends it an event.
    pub fn send(&self, name: &str, event_type: &str, object: &Value) {
        let event = json!({ "type": event_type, "object": object });
        wait_for(&format!("a watch of {name}"), PATIENCE, || {
            self.with(name, |kind| match kind.open.last_mut() {
                Some(watch) => writeln!(watch, "{event}"),
                None => Err(io::ErrorKind::NotConnected.into()),
            })
        });
    }

    pub fn expire_watch(&self, name: &str) {
        self.send(name, "ERROR", &failure(410));
    }

    fn with<T>(&self, name: &str, work: impl FnOnce(&mut Kind) -> T) -> T {
        work((lock(&self.kinds).get_mut(name)).expect("a kind that the mock serves"))
    }
}

/// Ends the server's thread.
impl Drop for MockApi {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Read);
    }
}

fn lock(kinds: &Mutex<Kinds>) -> MutexGuard<'_, Kinds> {
    kinds.lock().unwrap_or_else(PoisonError::into_inner)
}

fn serve(mut stream: TcpStream, kinds: &Mutex<Kinds>) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    let head = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
    let request = head.first().map_or("", String::as_str);
    let start = |code| {
        format!("HTTP/1.1 {code} \r\nContent-Type: application/json\r\nConnection: close\r\n\r\n")
    };
    let refusal = |code| format!("{}{}", start(code), failure(code));
    let mut kinds = lock(kinds);
    let after = |start: &str| request.split_once(start)?.1.split(['/', '&', ' ']).next();
    let (namespace, node) = (after("/namespaces/"), after("spec.nodeName%3D"));
    let prefix = namespace.map_or("/v1".into(), |name| format!("/v1/namespaces/{name}"));
    let found = (kinds.iter_mut()).find(|(name, _)| request.contains(&format!("{prefix}/{name}")));
    let Some((name, kind)) = found else {
        return stream.write_all(refusal(404).as_bytes());
    };
    let is_collection = request.contains(&format!("/{name}?"));
    match kind.answer {
        Answer::Close => {}
        Answer::Silence => kind.open.push(stream),
        Answer::Status(code) => stream.write_all(refusal(code).as_bytes())?,
        Answer::Normal if !is_collection => stream.write_all(refusal(404).as_bytes())?,
        Answer::Normal if request.contains("watch=true") => {
            stream.write_all(start(200).as_bytes())?;
            kind.open.push(stream);
        }
        Answer::Normal => {
            kind.lists += 1;
            let items = Vec::from_iter(kind.items.iter().filter(|item| {
                namespace.is_none_or(|name| item["metadata"]["namespace"] == name)
                    && node.is_none_or(|name| item["spec"]["nodeName"] == name)
            }));
            let mut list = json!({ "metadata": { "resourceVersion": "1" }, "items": items });
            // kube-proxy needs to be told what it asked for.
            if let Some(first) = kind.items.first() {
                list["kind"] = format!("{}List", first["kind"].as_str().unwrap_or_default()).into();
                list["apiVersion"] = first["apiVersion"].clone();
            }
            stream.write_all(format!("{}{list}", start(200)).as_bytes())?;
        }
    }
    Ok(())
}

fn failure(code: u16) -> Value {
    json!({ "kind": "Status", "status": "Failure", "code": code, "message": "the mock says no" })
}
