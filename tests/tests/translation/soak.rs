//! Seeded chaos for Services: the mode, the datapath and the backends change under flows of both
//! families whose every byte is checked. No connection may be reset.

use std::thread;
use std::time::{Duration, Instant};

use overlay_tests::Datapath::{Kernel, Tc, Xdp};
use overlay_tests::checks::services::{ECHO_PORT, NatMaps, Site};
use overlay_tests::checks::soak::{self, Flow, STALL_LIMIT};
use overlay_tests::checks::{Layout, PATIENCE};
use overlay_tests::{Dice, Family, Protocol, ProxyMode, Service, wait_until};

use crate::site::{expose_backends, set_mode, start};

const MOST_FLOWS: usize = 32;

/// Does one thing, and returns what it did.
fn step(site: &mut Site, services: &[Service], flows: &mut Vec<Flow>, dice: &mut Dice) -> String {
    let service = &services[dice.below(services.len())];
    match dice.below(12) {
        0..=3 => {
            while flows.len() >= MOST_FLOWS {
                flows.swap_remove(dice.below(flows.len()));
            }
            let to = service.cluster_address;
            flows.extend(
                Protocol::BOTH.map(|how| Flow::to_address(how, &site.client, to, dice.roll())),
            );
            format!("open flows to {to}")
        }
        4..=5 => {
            let all = site.backends();
            let backends = dice.pick(&[&all[..1], &all[1..], &all[..]]);
            site.plane().set_backends(service, backends);
            format!("give {} {} backends", service.name, backends.len())
        }
        6..=9 => {
            let (mode, datapath) = (
                dice.pick(&["auto", "auto", "off"]),
                dice.pick(&[Tc, Tc, Xdp, Xdp, Kernel]),
            );
            let (agent, is_gentle) = (&mut site.agents[0], dice.below(2) == 0);
            if is_gentle {
                assert!(agent.process.terminate().success());
            }
            agent.set_flag("--services", mode);
            agent.switch_to(datapath);
            let how = if is_gentle { "stop" } else { "kill" };
            format!("{how} the agent, and start it with {datapath} and --services {mode}")
        }
        10 => {
            let datapath = dice.pick(&[Tc, Xdp, Kernel]);
            site.agents[1].switch_to(datapath);
            format!("give the backend's node {datapath}")
        }
        _ => {
            let script = dice.pick(&[
                "nft delete table inet overlay",
                "ip link del flannel.1",
                "ip neighbour flush all",
            ]);
            // It may be gone already.
            let _ = site.near.try_sh(script);
            script.to_owned()
        }
    }
}

#[test]
fn chaos_resets_no_connection_to_a_service() {
    let (seed, seconds) = soak::seed_and_seconds();
    let (mut dice, mut flows) = (Dice(seed), Vec::new());
    let mode = dice.pick(&[ProxyMode::Iptables, ProxyMode::Nftables]);
    let mut site = start(Layout::DUAL, Tc, mode);
    let services = Family::BOTH.map(|family| {
        site.use_family(family);
        expose_backends(&mut site, ECHO_PORT)
    });
    let services = services.concat();
    for service in &services {
        let start = |how| Flow::to_address(how, &site.client, service.cluster_address, dice.roll());
        flows.extend(Protocol::BOTH.map(start));
    }

    let began = Instant::now();
    while began.elapsed().as_secs() < seconds {
        let at = began.elapsed().as_secs_f32();
        println!(
            "{at:7.1} s  {}",
            step(&mut site, &services, &mut flows, &mut dice)
        );
        flows.iter_mut().for_each(|flow| _ = flow.verified_bytes());
        thread::sleep(Duration::from_millis(dice.below(600) as u64));
    }

    site.agents[0].set_flag("--datapath", "tc");
    set_mode(&mut site, "auto");
    site.near.wait_for_ebpf(&services);
    for flow in &mut flows {
        let (name, before) = (flow.name.clone(), flow.verified_bytes());
        wait_until(&name, STALL_LIMIT, || flow.verified_bytes() > before);
    }
    drop(flows);
    site.client.delete().unwrap();
    let maps = NatMaps::open(&site.near);
    wait_until("every flow to go", PATIENCE, || maps.is_empty());
    for map in ["nat_replies_v4", "nat_replies_v6"] {
        let dump = site.near.sh(&format!(
            "bpftool -j map dump pinned {}/{map}",
            NatMaps::directory()
        ));
        assert_eq!(dump.trim(), "[]", "{map}");
    }
}
