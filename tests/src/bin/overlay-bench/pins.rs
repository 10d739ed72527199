//! Reads what an agent has pinned. Call these inside its node.

use std::fs;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use anyhow::{Context, Result};
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData};
use overlay_common::abi::{FLOWS_VERSION, TABLES_VERSION};
use overlay_common::address::Ipv4;
use overlay_common::services::{Frontend, FrontendKey, gate, widen};
use overlay_common::tables::Peer;
use overlay_common::wire::PROTOCOL_TCP;
use overlay_tests::checks::services::NatMaps;

const ROOT: &str = "/sys/fs/bpf/overlay";

/// Holds the programs too.
pub fn tables() -> PathBuf {
    format!("{ROOT}/tables-v{TABLES_VERSION}").into()
}

/// What the kernel charges for all the maps. Before Linux 6.4 that is an estimate for full ones.
pub fn map_bytes() -> Result<u64> {
    let mut total = 0;
    let flows = format!("{ROOT}/flows-v{FLOWS_VERSION}");
    for directory in [
        tables(),
        flows.into(),
        NatMaps::directory().into(),
        policy(),
    ] {
        for pin in fs::read_dir(directory)? {
            let pin = pin?;
            if !pin.file_name().to_string_lossy().starts_with("overlay_") {
                let map = MapData::from_pin(pin.path())?;
                let descriptor = map.fd().as_fd().as_raw_fd();
                total += proc_field(&format!("self/fdinfo/{descriptor}"), "memlock:")?;
            }
        }
    }
    Ok(total)
}

/// The number after `name` in a file under `/proc`.
pub fn proc_field(file: &str, name: &str) -> Result<u64> {
    let text = fs::read_to_string(format!("/proc/{file}"))?;
    let rest = text.lines().find_map(|line| line.strip_prefix(name));
    let number = rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok());
    number.with_context(|| format!("no {name} in /proc/{file}"))
}

pub struct Peers(LpmTrie<MapData, [u8; 4], Peer>);

impl Peers {
    pub fn open() -> Result<Self> {
        let map = Map::from_map_data(MapData::from_pin(tables().join("peers_v4"))?)?;
        Ok(Self(map.try_into()?))
    }

    pub fn owner_of(&self, pod: Ipv4Addr) -> Option<Peer> {
        self.0.get(&Key::new(32, pod.octets()), 0).ok()
    }
}

pub struct Frontends {
    rows: HashMap<MapData, FrontendKey, Frontend>,
    gate: Array<MapData, u64>,
}

impl Frontends {
    pub fn open() -> Result<Self> {
        let open = |name| MapData::from_pin(format!("{}/{name}", NatMaps::directory()));
        Ok(Self {
            rows: Map::from_map_data(open("frontends")?)?.try_into()?,
            gate: Map::from_map_data(open("service_gate")?)?.try_into()?,
        })
    }

    /// Of TCP port 80.
    pub fn get(&self, address: Ipv4Addr) -> Option<Frontend> {
        let key = FrontendKey {
            address: widen(Ipv4::from(address)),
            port: 80,
            protocol: PROTOCOL_TCP.into(),
        };
        self.rows.get(&key, 0).ok()
    }

    /// Whether the programs take a new flow to it.
    pub fn is_taken(&self, address: Ipv4Addr) -> bool {
        let slot = |slot| self.gate.get(&slot, 0).unwrap_or(0);
        let is_seeded =
            |row: Frontend| row.since.max(slot(gate::MISSED_AT)) < slot(gate::SEEDED_AT);
        slot(gate::OPEN_UNTIL) != 0 && self.get(address).is_some_and(is_seeded)
    }
}

pub fn policy() -> PathBuf {
    format!("{ROOT}/flows-v{}-policy", overlay_common::policy::VERSION).into()
}
