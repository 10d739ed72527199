//! The pinned maps: what the tests read from them, and the states that they put them in.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use aya::maps::lpm_trie::Key;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError, PerCpuArray};
use aya_obj::generated::{bpf_attr, bpf_cmd};
use overlay_common::abi::{FLOWS_VERSION, MAX_STACK_FLOWS, TABLES_VERSION};
use overlay_common::flows::{FlowKey, spill_slot};
use overlay_common::outcome::Outcome;
use overlay_common::tables::{Count, Peer, Settings};

pub fn tables_directory() -> PathBuf {
    format!("/sys/fs/bpf/overlay/tables-v{TABLES_VERSION}").into()
}

pub fn flows_directory() -> PathBuf {
    format!("/sys/fs/bpf/overlay/flows-v{FLOWS_VERSION}").into()
}

fn open<M: TryFrom<Map, Error = MapError>>(directory: &Path, name: &str) -> M {
    MapData::from_pin(directory.join(name))
        .and_then(Map::from_map_data)
        .and_then(M::try_from)
        .unwrap_or_else(|error| panic!("cannot open the map {name}: {error}"))
}

pub struct Counters(PerCpuArray<MapData, Count>);

impl Counters {
    pub fn open() -> Self {
        Self(open(&tables_directory(), "counters"))
    }

    /// Runs `work`, and returns with its result how much each counter that moved did so.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<(Outcome, Count)>) {
        let before = self.read();
        let result = work();
        let moved = (Outcome::ALL.iter().zip(before).zip(self.read()))
            .filter(|((_, before), after)| before != after)
            .map(|((&outcome, before), after)| {
                let (packets, bytes) = (after.packets - before.packets, after.bytes - before.bytes);
                (outcome, Count { packets, bytes })
            });
        (result, moved.collect())
    }

    pub fn packets(&self) -> u64 {
        self.read().iter().map(|count| count.packets).sum()
    }

    fn read(&self) -> Vec<Count> {
        let total = |&outcome: &Outcome| {
            let counts = self.0.get(&(outcome as u32), 0).expect("a counter");
            Count {
                packets: counts.iter().map(|count| count.packets).sum(),
                bytes: counts.iter().map(|count| count.bytes).sum(),
            }
        };
        Outcome::ALL.iter().map(total).collect()
    }
}

pub fn settings() -> Settings {
    let settings: Array<_, Settings> = open(&tables_directory(), "settings");
    settings.get(&0, 0).expect("the settings")
}

/// Gives a subnet to the node that owns the address `like`. No agent would, if it overlaps another.
pub fn give_subnet(subnet: Ipv4Addr, prefix: u32, like: Ipv4Addr) {
    let mut peers: LpmTrie<_, [u8; 4], Peer> = open(&tables_directory(), "peers_v4");
    let peer = peers.get(&Key::new(32, like.octets()), 0).expect("a peer");
    let inserted = peers.insert(&Key::new(prefix, subnet.octets()), peer, 0);
    inserted.expect("room for a subnet");
}

/// What a sweep does where conntrack is empty: forgets all flows, and lets `pods` go fast again.
pub fn forget_flows(pods: &[Ipv4Addr]) {
    let mut flows: HashMap<_, FlowKey, u64> = open(&flows_directory(), "stack_flows_v4");
    if flows.get(&filler(0), 0).is_ok() {
        for_all_fillers(bpf_cmd::BPF_MAP_DELETE_BATCH);
    }
    for key in flows.keys().flatten().collect::<Vec<_>>() {
        flows.remove(&key).expect("a listed flow");
    }
    let mut spills: Array<_, u64> = open(&flows_directory(), "spills");
    for &pod in pods {
        spills.set(spill_slot(pod.into()), 0, 0).expect("a slot");
    }
}

/// Fills the empty map of translated flows to the brim.
pub fn fill_flows() {
    for_all_fillers(bpf_cmd::BPF_MAP_UPDATE_BATCH);
}

fn filler(index: usize) -> FlowKey {
    FlowKey {
        one: Ipv4Addr::from_bits(index as u32).into(),
        other: Ipv4Addr::UNSPECIFIED.into(),
        one_port: 1,
        other_port: 1,
        protocol: 0,
    }
}

/// aya has no batch calls, and an emulated kernel is too slow for a call per entry.
fn for_all_fillers(command: bpf_cmd) {
    let map = MapData::from_pin(flows_directory().join("stack_flows_v4")).expect("the flow map");
    let keys: Vec<_> = (0..MAX_STACK_FLOWS).map(filler).collect();
    let values = vec![0_u64; keys.len()];
    // SAFETY: the union is made of integers. Both arrays outlive the call, and hold `count` entries
    // of the sizes that opening the map as a `HashMap` has checked.
    let result = unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        attributes.batch.map_fd = map.fd().as_fd().as_raw_fd().cast_unsigned();
        attributes.batch.keys = keys.as_ptr() as u64;
        attributes.batch.values = values.as_ptr() as u64;
        attributes.batch.count = keys.len() as u32;
        let size = size_of::<bpf_attr>();
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size)
    };
    assert_eq!(result, 0, "{command:?}: {}", io::Error::last_os_error());
}
