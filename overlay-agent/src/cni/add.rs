//! ADD: leases an address and connects the pod, or leaves nothing behind.

use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ipnetwork::IpNetwork;
use nix::net::if_::if_nametoindex;
use rscni_plugin::error::Error;
use rscni_plugin::types::{CNIResult, Interface, IpConfig, Route};

use super::request::Request;
use super::{Fault, is_timeout, policy};
use crate::ipam::foreign::ForeignPods;
use crate::ipam::host_local::HostLocal;
use crate::ipam::store::{LOCK_DEADLINE, Shared};
use crate::kernel::occupancy::Destination;
use crate::model::calico;
use crate::model::family::Family;
use crate::model::lease::{Delegate, Lease, PodAddress, PodSetup};
use crate::model::mac::Mac;
use crate::model::options::SavedSettings;
use crate::model::policy::mode::UidTag;
use crate::model::subnet::{Subnet, listed};
use crate::resource::pod::{self, Assigned, Sandbox, Veth};
use crate::resource::{leases, pinned, pods};

/// How long a full node waits for its agent to claim another block.
const GROWTH_PATIENCE: Duration = Duration::from_secs(10);

pub async fn add(request: &Request) -> Result<CNIResult> {
    let mut lease = request.lease()?;
    let sandbox = request.sandbox()?;
    let ifname = &lease.attachment.ifname;
    if sandbox.netlink.device(ifname).await?.is_some() {
        bail!(Fault::InterfaceExists.error(
            format!("the pod already has an interface {ifname}"),
            "call DEL before another ADD, or choose another CNI_IFNAME",
        ));
    }
    let (lock, setup, address) = allocate(request, &mut lease).await?;
    let assign = |address: IpAddr| {
        let subnet = setup.subnets.iter().find(|subnet| subnet.contains(address));
        anyhow::Ok(match subnet.filter(|_| setup.delegate.is_none()) {
            Some(subnet) => Assigned {
                network: IpNetwork::new(address, subnet.prefix())?,
                gateway: subnet.gateway(),
            },
            None => Assigned {
                network: address.into(),
                gateway: calico::GATEWAY,
            },
        })
    };
    let veth = Veth {
        address,
        assigned: lease
            .addresses(address)
            .map(assign)
            .collect::<Result<_>>()?,
        mtu: setup.mtu,
        lease: &lease,
    };
    let connected = connect(request, &veth, &sandbox, &setup).await;
    if connected.is_err() {
        // If this fails too, the lease stays, and the runtime's DEL finishes the job.
        let _ = pod::remove(address, &request.host, &request.store, &setup.pin_dir).await;
        let _ = request.release_delegated(&lease.attachment);
    }
    let (routes, is_closed) = connected?;
    drop(lock);
    if is_closed {
        policy::wait_until_open(request, address).await;
    }
    result(request, &veth, &routes)
}

async fn allocate(request: &Request, lease: &mut Lease) -> Result<(Shared, PodSetup, PodAddress)> {
    let Request { store, host, .. } = request;
    let foreign = ForeignPods::on(host)?;
    let deadline = Instant::now() + GROWTH_PATIENCE;
    let mut has_reclaimed = false;
    loop {
        let mut lock = store.share()?;
        let setup = request.setup().map_err(Error::TryAgainLater)?;
        if let Some(delegate) = &setup.delegate {
            lock.yield_turn();
            let address = allocate_by(request, delegate, lease).await?;
            return Ok((lock, setup, address));
        }
        let on_veths = underived_addresses(request, &setup).await?;
        let in_use = async |address: PodAddress| {
            has_veth(address) || on_veths.contains(&address.0) || foreign.may_have(address).await
        };
        if let Some(address) = store
            .lease_next(&mut lock, &setup.subnets, lease, in_use)
            .await?
        {
            return Ok((lock, setup, address));
        }
        drop(lock);
        if !std::mem::replace(&mut has_reclaimed, true) {
            let abandoned = foreign.abandoned(&setup.subnets).await?;
            let alone = store.exclude(LOCK_DEADLINE)?;
            foreign.free(&abandoned, &alone)?;
            leases::settle(host, store, &alone, &setup.pin_dir).await?;
        } else if setup.can_grow && request.agent_is_running() && Instant::now() < deadline {
            sleep(Duration::from_millis(100));
        } else {
            bail!(full(&setup));
        }
    }
}

/// The IPv6 addresses of running pods, where those do not follow from their veths' names.
async fn underived_addresses(request: &Request, setup: &PodSetup) -> Result<Vec<IpAddr>> {
    let mut subnets = setup.subnets.iter();
    if !subnets.any(|subnet| subnet.family() == Family::V6 && !subnet.has_room_for_ipv4()) {
        return Ok(Vec::new());
    }
    let devices = pods::devices(&request.host).await?.into_values();
    Ok(devices
        .filter_map(|device| Some(Lease::from_alias(&device.alias?)?.ipv6?.into()))
        .collect())
}

fn has_veth(address: PodAddress) -> bool {
    if_nametoindex(address.host_device().as_str()).is_ok()
}

async fn allocate_by(request: &Request, delegate: &Delegate, lease: &Lease) -> Result<PodAddress> {
    let call = request.call(delegate, &lease.attachment);
    let leased = async {
        let address = PodAddress(call.add()?);
        let is_routed = request.host.destination(address.0).await == Destination::Host;
        let plugin = &delegate.plugin;
        ensure!(
            !has_veth(address) && !is_routed,
            "{plugin} gave out {}, which a running pod has",
            address.0
        );
        request.store.record(address, lease).map(|()| address)
    };
    leased.await.inspect_err(|error| {
        // One that has hung would again, and the runtime sends a DEL of its own.
        if !is_timeout(error) {
            let _ = call.del();
        }
    })
}

fn full(setup: &PodSetup) -> Error {
    let room = |subnets: &[Subnet]| {
        subnets
            .iter()
            .map(|s| s.pod_capacity())
            .fold(0, u128::saturating_add)
    };
    let by_family = Family::ALL
        .map(|family| Subnet::only(family, &setup.subnets))
        .into_iter();
    let scarcest = by_family
        .filter(|subnets| !subnets.is_empty())
        .min_by_key(|subnets| room(subnets));
    let subnets = scarcest.unwrap_or_default();
    let capacity = room(&subnets);
    Fault::SubnetFull.error(
        format!("all {capacity} addresses of {} are in use", listed(subnets)),
        match setup.can_grow {
            true => "`overlayctl status` says why the agent has not claimed another block".into(),
            false => {
                format!("set the kubelet's maxPods to {capacity}, or use --subnet-source allocate")
            }
        },
    )
}

/// Returns the routes that the pod got, and whether it is closed.
async fn connect(
    request: &Request,
    veth: &Veth<'_>,
    sandbox: &Sandbox,
    setup: &PodSetup,
) -> Result<(Vec<(Subnet, IpAddr)>, bool)> {
    let lease = veth.lease;
    for network in HostLocal::all()? {
        if setup.delegate.is_none() && network.draws_on(&setup.subnets) {
            network.mirror(veth.address, lease, &setup.subnets)?;
        }
    }
    let device = veth.create(&request.host, sandbox).await?;
    let (mut setup, is_closed) = (
        setup.clone(),
        policy::must_close(request, lease, setup).await?,
    );
    if is_closed {
        let tag = UidTag::of(&request.argument("K8S_POD_UID"));
        request.host.set_group(&device, tag.closed_group()).await?;
        (setup.opt_outs.namespaces_with_policy).insert(lease.pod_namespace.clone());
    }
    // With no pins, the node is on the kernel path. The hooks go on while the veth is still down,
    // so the pod's first packet meets them.
    if pinned::missing_pins(&setup.pin_dir).is_empty() {
        pod::hook_up(veth.address, &device, lease, &setup)?;
        // The agent does not wait for plugins when a policy comes. It writes the file, then the map.
        let is_now_covered = |now: &PodSetup| {
            now.opt_outs.reason(lease).is_some() && setup.opt_outs.reason(lease).is_none()
        };
        if let Some(now) = request.setup().ok().filter(is_now_covered) {
            pod::hook_up(veth.address, &device, lease, &now)?;
        }
    }
    let networks = SavedSettings::read(&request.state).pod_networks;
    let routes = veth.connect_to(&request.host, &device, sandbox, &networks);
    Ok((routes.await?, is_closed))
}

fn result(request: &Request, veth: &Veth, routes: &[(Subnet, IpAddr)]) -> Result<CNIResult> {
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
        interface(
            veth.lease.attachment.ifname.clone(),
            address.pod_mac(),
            netns,
        ),
    ]);
    for &Assigned { network, gateway } in &veth.assigned {
        result.ips.push(IpConfig {
            interface: Some(result.interfaces.len() as u32 - 1),
            address: network.to_string().parse()?,
            gateway: Some(gateway),
        });
    }
    for &(range, gateway) in routes {
        result.routes.push(Route {
            dst: range.to_string().parse()?,
            gw: Some(gateway),
            mtu: None,
            advmss: None,
            priority: None,
            table: None,
            scope: None,
        });
    }
    result.dns = config.dns.clone().or(result.dns);
    Ok(result)
}
