//! A small API server, for the failures that a real one cannot be made to have on demand.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use serde_json::{Value, json};
use socket2::SockRef;

use super::api::plural;
use crate::checks::PATIENCE;
use crate::{Fabric, Host, Namespace, NodeSpec, wait_for};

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
    /// It takes patches, and tells every watch.
    is_live: bool,
    /// The last event of each object.
    events: BTreeMap<String, String>,
}

impl Kind {
    fn announce(&mut self, event_type: &str, mut object: Value) {
        object["metadata"]["resourceVersion"] = json!("2");
        let line = format!("{}\n", json!({ "type": event_type, "object": object }));
        self.open
            .retain(|mut watch| watch.write_all(line.as_bytes()).is_ok());
        self.events
            .insert(object["metadata"]["name"].to_string(), line);
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        (self.items.iter()).position(|item| item["metadata"]["name"] == name)
    }

    fn patch(&mut self, name: &str, patch: &Value) -> Option<Value> {
        let place = self.place_of(name)?;
        merge(&mut self.items[place], patch);
        self.announce("MODIFIED", self.items[place].clone());
        Some(self.items[place].clone())
    }
}

fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else {
        return *target = patch.clone();
    };
    for (key, value) in fields {
        match (value, target.as_object_mut()) {
            (Value::Null, Some(held)) => drop(held.remove(key)),
            (Value::Null, None) => {}
            _ => merge(&mut target[key], value),
        }
    }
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

    /// One through which agents announce themselves to each other, where a real one is too slow.
    pub fn start_live(machine: &Host, nodes: impl IntoIterator<Item = Value>) -> Self {
        let api = Self::start_at(machine, machine.at(8080), &[]);
        api.with("nodes", |kind| {
            (kind.items, kind.is_live) = (nodes.into_iter().collect(), true);
        });
        api
    }

    pub fn node(&self, name: &str) -> Value {
        self.with("nodes", |kind| {
            kind.items[kind.place_of(name).expect(name)].clone()
        })
    }

    pub fn create_node(&self, node: Value) {
        self.with("nodes", |kind| {
            kind.items.push(node.clone());
            kind.announce("ADDED", node);
        });
    }

    /// As a JSON merge patch.
    pub fn patch_node(&self, name: &str, patch: &Value) {
        self.with("nodes", |kind| kind.patch(name, patch))
            .expect(name);
    }

    pub fn delete_node(&self, name: &str) {
        self.with("nodes", |kind| {
            let node = kind.items.remove(kind.place_of(name).expect(name));
            kind.announce("DELETED", node);
        });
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
            // Or each client would first parse all of the machine's certificates.
            "clusters": [{ "name": "mock", "cluster": { "server": server, "certificate-authority-data": "Cg==" } }],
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
    let mut reader = BufReader::new(&stream);
    let head = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
    let length = (head.iter()).find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = io::read_to_string(reader.take(length.unwrap_or(0)))?;
    let request = head.first().map_or("", String::as_str);
    let start = |code| {
        format!("HTTP/1.1 {code} \r\nContent-Type: application/json\r\nConnection: close\r\n\r\n")
    };
    let refusal = |code| format!("{}{}", start(code), failure(code));
    let mut kinds = lock(kinds);
    let after = |start: &str| request.split_once(start)?.1.split(['/', '&', ' ']).next();
    if let Some(nodes) = (kinds.get_mut("nodes")).filter(|it| it.is_live && !body.is_empty()) {
        let sent = body.parse()?;
        let stored = after("PATCH /api/v1/nodes/").and_then(|name| nodes.patch(name, &sent));
        return stream.write_all(format!("{}{}", start(200), stored.unwrap_or(sent)).as_bytes());
    }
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
            // These may have come since the list.
            (kind.events.values()).try_for_each(|line| stream.write_all(line.as_bytes()))?;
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
