//! The leases that flannel, Canal and others keep through the host-local plugin. Where they exist,
//! overlay honours them and writes its own beside them, so that either network can follow the other
//! without giving an address out twice.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde_json::json;

use crate::input;
use crate::kernel::files::{self, Durability};
use crate::model::family::Family;
use crate::model::lease::{Attachment, Lease, NETWORK_NAME, PodAddress};
use crate::model::limits;
use crate::model::subnet::Subnet;

/// Holds a directory for each network.
const NETWORKS: &str = "/var/lib/cni/networks";
/// What flannel's plugin replays on DEL, by container.
const FLANNEL_RECORDS: &str = "/var/lib/cni/flannel";

pub struct HostLocal {
    directory: PathBuf,
}

impl HostLocal {
    fn at_its_place() -> Self {
        let directory = Path::new(NETWORKS).join(NETWORK_NAME);
        Self { directory }
    }

    /// `None` on a node that flannel never ran a pod on.
    pub fn find() -> Option<Self> {
        Some(Self::at_its_place()).filter(|leases| leases.directory.is_dir())
    }

    /// Every network that has leased an address on this host.
    pub(crate) fn all() -> Result<Vec<Self>> {
        let paths = files::list(Path::new(NETWORKS))?.into_iter();
        let networks = paths.map(|(_, directory)| Self { directory });
        Ok(networks.filter(|found| found.directory.is_dir()).collect())
    }

    pub(crate) fn is_flannels(&self) -> bool {
        self.directory.ends_with(NETWORK_NAME)
    }

    /// Whether it would give out addresses of these subnets if it ran again.
    pub(crate) fn draws_on(&self, subnets: &[Subnet]) -> bool {
        let is_inside = |cursor: &str| {
            let text = input::read_text(&self.directory.join(cursor), limits::LEASE_FILE);
            let last = text.ok().and_then(|text| text.trim().parse().ok());
            last.is_some_and(|last| subnets.iter().any(|subnet| subnet.contains(last)))
        };
        // host-local has a cursor for each family.
        self.is_flannels() || is_inside("last_reserved_ip.0") || is_inside("last_reserved_ip.1")
    }

    pub(crate) fn leased_before(&self, time: SystemTime) -> Result<Vec<IpAddr>> {
        let if_older = |(name, path): (String, PathBuf)| {
            let written = path.metadata().ok()?.modified().ok()?;
            name.parse().ok().filter(|_| written < time)
        };
        let entries = files::list(&self.directory)?.into_iter();
        Ok(entries.filter_map(if_older).collect())
    }

    pub fn create() -> Result<Self> {
        let leases = Self::at_its_place();
        fs::create_dir_all(&leases.directory)
            .with_context(|| format!("cannot create {}", leases.directory.display()))?;
        Ok(leases)
    }

    /// Each address with its container and interface. Old files name no interface.
    pub fn leases(&self) -> Result<Vec<(PodAddress, Attachment)>> {
        let read = |(name, path): (String, PathBuf)| {
            let address = PodAddress(name.parse().ok()?);
            let text = input::read_text(&path, limits::LEASE_FILE).ok()?;
            let mut lines = text.lines().map(|line| line.trim().to_owned());
            let (container_id, ifname) = (lines.next().unwrap_or_default(), lines.next());
            let ifname = ifname.unwrap_or_default();
            Some((
                address,
                Attachment {
                    container_id,
                    ifname,
                },
            ))
        };
        Ok(files::list(&self.directory)?
            .into_iter()
            .filter_map(read)
            .collect())
    }

    pub fn holds(&self, address: PodAddress) -> bool {
        self.path(address).exists()
    }

    /// Writes a pod's lease as that network would have, so that its DEL can free it.
    pub fn mirror(&self, first: PodAddress, lease: &Lease, subnets: &[Subnet]) -> Result<()> {
        let Attachment {
            container_id,
            ifname,
        } = &lease.attachment;
        for address in lease.addresses(first) {
            let path = self.path(PodAddress(address));
            // A file that is there already is from before a reboot, or the address was not free.
            files::remove(&path)?;
            fs::write(&path, format!("{container_id}\r\n{ifname}"))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        if !self.is_flannels() {
            return Ok(());
        }
        let ranges_like = |address| {
            let subnets = Subnet::only(Family::of(address), subnets).into_iter();
            Vec::from_iter(subnets.map(|subnet| json!({"subnet": subnet})))
        };
        let ranges: Vec<_> = lease.addresses(first).map(ranges_like).collect();
        let record = json!({
            "cniVersion": "0.3.1",
            "name": NETWORK_NAME,
            "type": "bridge",
            "ipam": {"type": "host-local", "ranges": ranges},
        });
        let path = Path::new(FLANNEL_RECORDS).join(container_id);
        files::replace(
            &path,
            record.to_string().as_bytes(),
            0o600,
            Durability::ThisBoot,
        )
        .map(drop)
    }

    /// Frees whatever the attachment holds. True if it held anything.
    pub fn release(&self, attachment: &Attachment) -> Result<bool> {
        let mut leases = self.leases()?;
        leases.retain(|(_, holder)| {
            holder.container_id == attachment.container_id
                && (holder.ifname.is_empty() || holder.ifname == attachment.ifname)
        });
        for &(address, _) in &leases {
            self.free(address)?;
        }
        // The id is a file name here, and an empty one would name the directory.
        if self.is_flannels() && !leases.is_empty() && !attachment.container_id.is_empty() {
            files::remove(&Path::new(FLANNEL_RECORDS).join(&attachment.container_id))?;
        }
        Ok(!leases.is_empty())
    }

    /// The same in every network. It goes on after a failure, and returns the first.
    pub(crate) fn release_everywhere(attachment: &Attachment) -> Result<bool> {
        let outcomes = Vec::from_iter(Self::all()?.iter().map(|all| all.release(attachment)));
        (outcomes.into_iter()).try_fold(false, |held, outcome| Ok(held | outcome?))
    }

    pub(crate) fn free(&self, address: PodAddress) -> Result<()> {
        files::remove(&self.path(address))
    }

    fn path(&self, address: PodAddress) -> PathBuf {
        self.directory.join(address.0.to_string())
    }
}
