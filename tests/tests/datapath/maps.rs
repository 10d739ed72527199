//! The pinned maps: what the tests read from them, and the states that they put them in.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use aya::Pod;
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError, PerCpuArray};
use aya_obj::generated::{bpf_attr, bpf_cmd};
use ipnetwork::IpNetwork;
use overlay_common::abi::{FLOWS_VERSION, MAX_STACK_FLOWS, TABLES_VERSION};
use overlay_common::address::{Address, Ipv4, Ipv6};
use overlay_common::flows::{FlowKey, spill_slot};
use overlay_common::outcome::Outcome;
use overlay_common::tables::{Count, Peer, Settings};
use overlay_tests::Family;

pub fn tables_directory() -> PathBuf {
    format!("/sys/fs/bpf/overlay/tables-v{TABLES_VERSION}").into()
}

pub fn flows_directory() -> PathBuf {
    format!("/sys/fs/bpf/overlay/flows-v{FLOWS_VERSION}").into()
}

pub fn open<M: TryFrom<Map, Error = MapError>>(directory: &Path, name: &str) -> M {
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
pub fn give_subnet(subnet: IpNetwork, like: IpAddr) {
    fn insert<const N: usize>(map: &str, subnet: [u8; N], prefix: u8, like: [u8; N]) {
        let mut peers: LpmTrie<_, [u8; N], Peer> = open(&tables_directory(), map);
        let peer = peers.get(&Key::new(N as u32 * 8, like), 0).expect("a peer");
        let inserted = peers.insert(&Key::new(prefix.into(), subnet), peer, 0);
        inserted.expect("room for a subnet");
    }
    let prefix = subnet.prefix();
    match (subnet.ip(), like) {
        (IpAddr::V4(start), IpAddr::V4(like)) => {
            insert("peers_v4", start.octets(), prefix, like.octets())
        }
        (IpAddr::V6(start), IpAddr::V6(like)) => {
            insert("peers_v6", start.octets(), prefix, like.octets())
        }
        _ => panic!("{subnet} and {like} are of two families"),
    }
}

/// What a sweep does where conntrack is empty: forgets all flows, and lets `pods` go fast again.
pub fn forget_flows(pods: impl Iterator<Item = IpAddr>) {
    empty_flow_map::<Ipv4>();
    empty_flow_map::<Ipv6>();
    let mut spills: Array<_, u64> = open(&flows_directory(), "spills");
    for pod in pods {
        let slot = match pod {
            IpAddr::V4(pod) => spill_slot(Ipv4::from(pod)),
            IpAddr::V6(pod) => spill_slot(Ipv6::from(pod)),
        };
        spills.set(slot, 0, 0).expect("a slot");
    }
}

pub fn flow_map<A: Address>() -> &'static str {
    if A::IS_V6 {
        "stack_flows_v6"
    } else {
        "stack_flows_v4"
    }
}

fn empty_flow_map<A: Address>()
where
    FlowKey<A>: Pod,
{
    let mut flows: HashMap<_, FlowKey<A>, u64> = open(&flows_directory(), flow_map::<A>());
    if flows.get(&filler(0), 0).is_ok() {
        for_all_fillers::<A>(bpf_cmd::BPF_MAP_DELETE_BATCH);
    }
    for key in flows.keys().flatten().collect::<Vec<_>>() {
        flows.remove(&key).expect("a listed flow");
    }
}

/// Fills an empty map of translated flows to the brim.
pub fn fill_flows(family: Family) {
    match family {
        Family::V4 => for_all_fillers::<Ipv4>(bpf_cmd::BPF_MAP_UPDATE_BATCH),
        Family::V6 => for_all_fillers::<Ipv6>(bpf_cmd::BPF_MAP_UPDATE_BATCH),
    }
}

fn filler<A: Address>(index: usize) -> FlowKey<A> {
    FlowKey {
        one: A::default(),
        other: A::default(),
        one_port: index as u16,
        other_port: (index >> 16) as u16,
        protocol: 0,
    }
}

/// aya has no batch calls, and an emulated kernel is too slow for a call per entry.
fn for_all_fillers<A: Address>(command: bpf_cmd) {
    let map = MapData::from_pin(flows_directory().join(flow_map::<A>())).expect("the flow map");
    let keys: Vec<_> = (0..MAX_STACK_FLOWS).map(filler::<A>).collect();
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
