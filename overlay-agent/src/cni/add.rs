//! ADD: leases an address and connects the pod, or leaves nothing behind.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::net::if_::if_nametoindex;
use rscni_plugin::error::Error;
use rscni_plugin::types::{CNIResult, Interface, IpConfig, Route};

use super::Fault;
use super::request::Request;
use crate::apply::pod::{self, Sandbox, Veth};
use crate::apply::pods;
use crate::ipam::store::Shared;
use crate::model::lease::{Lease, PodAddress, PodSetup};
use crate::model::mac::Mac;
use crate::model::subnet::{Subnet, listed};

pub const SETTLE_PATIENCE: Duration = Duration::from_secs(30);

pub async fn add(request: &Request) -> Result<CNIResult> {
    let lease = request.lease()?;
    let sandbox = request.sandbox()?;
    let ifname = &lease.attachment.ifname;
    if sandbox.netlink.device(ifname).await?.is_some() {
        bail!(Fault::InterfaceExists.error(
            format!("the pod already has an interface {ifname}"),
            "call DEL before another ADD, or choose another CNI_IFNAME",
        ));
    }
    let (_lock, setup, address) = allocate(request, &lease).await?;
    let mut subnets = setup.subnets.iter();
    let subnet = subnets.find(|subnet| subnet.contains(address.0));
    let veth = Veth {
        address,
        gateway: subnet.context("the address is in no subnet")?.gateway(),
        mtu: setup.mtu,
        attachment: &lease.attachment,
    };
    let connected = connect(request, &veth, &sandbox, &lease, &setup).await;
    if connected.is_err() {
        // If this fails too, the lease stays, and the runtime's DEL finishes the job.
        let _ = pod::remove(address, &request.host, &request.store, &setup.pin_dir).await;
    }
    connected?;
    result(request, &veth)
}

async fn allocate(request: &Request, lease: &Lease) -> Result<(Shared, PodSetup, PodAddress)> {
    let Request { store, host, .. } = request;
    let has_veth = |address: PodAddress| if_nametoindex(address.host_device().as_str()).is_ok();
    let mut may_reclaim = true;
    loop {
        let mut lock = store.share()?;
        let setup = request.setup().map_err(Error::TryAgainLater)?;
        if let Some(address) = store.allocate(&mut lock, &setup.subnets, lease, has_veth)? {
            return Ok((lock, setup, address));
        }
        drop(lock);
        if !std::mem::take(&mut may_reclaim) {
            let capacity: u128 = setup.subnets.iter().map(|s| s.pod_capacity()).sum();
            bail!(Fault::SubnetFull.error(
                format!(
                    "all {capacity} addresses of {} are in use",
                    listed(&setup.subnets)
                ),
                format!(
                    "set the kubelet's maxPods to {capacity}, or give the node a larger subnet"
                ),
            ));
        }
        pods::settle(
            host,
            store,
            &store.exclude(SETTLE_PATIENCE)?,
            &setup.pin_dir,
        )
        .await?;
    }
}

async fn connect(
    request: &Request,
    veth: &Veth<'_>,
    sandbox: &Sandbox,
    lease: &Lease,
    setup: &PodSetup,
) -> Result<()> {
    let device = veth.create(&request.host, sandbox).await?;
    // With no pins, the node is on the kernel path. The hooks go on while the veth is still down,
    // so the pod's first packet meets them.
    if setup.pin_dir.tables().exists() {
        pod::hook_up(veth.address, &device, lease, &setup.pin_dir)?;
    }
    veth.connect(&request.host, &device, sandbox).await
}

fn result(request: &Request, veth: &Veth) -> Result<CNIResult> {
    let config = request.args.config();
    let mut result = config.prev_result.clone().unwrap_or_default();
    let interface = |name, mac: Mac, sandbox| Interface {
        name,
        mac: mac.to_string(),
        mtu: Some(veth.mtu),
        sandbox,
        socket_path: None,
        pci_id: None,
    };
    let (address, netns) = (veth.address, request.args.netns());
    let netns = netns.map(|path| path.display().to_string());
    // The bandwidth plugin looks for the host's end here.
    result.interfaces.extend([
        interface(address.host_device(), address.host_mac(), None),
        interface(veth.attachment.ifname.clone(), address.pod_mac(), netns),
    ]);
    result.ips.push(IpConfig {
        interface: Some(result.interfaces.len() as u32 - 1),
        address: Subnet::single(address.0).to_string().parse()?,
        gateway: Some(veth.gateway),
    });
    result.routes.push(Route {
        dst: Subnet::EVERYTHING_V4.to_string().parse()?,
        gw: Some(veth.gateway),
        mtu: None,
        advmss: None,
        priority: None,
        table: None,
        scope: None,
    });
    result.dns = config.dns.clone().or(result.dns);
    Ok(result)
}
