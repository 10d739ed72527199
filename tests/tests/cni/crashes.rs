//! No crash, of the plugin or of the pods, gives an address out twice or loses one for good.

use std::collections::BTreeSet;
use std::io::{Seek, Write};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use overlay_tests::{PluginCall, Verb, ping, wait_for};

use crate::site::{Added, GATEWAY, PATIENCE, SMALL_CAPACITY, Site, assert_fails, code, lease_path};

/// Adds pods until the subnet is full, and checks that it then holds each address once.
fn fill(site: &Site, survivors: &[Added]) -> Vec<Added> {
    let pods: Vec<_> = (survivors.len()..SMALL_CAPACITY)
        .map(|_| site.add())
        .collect();
    let addresses: BTreeSet<_> = pods
        .iter()
        .chain(survivors)
        .map(|pod| pod.address)
        .collect();
    assert_eq!(
        addresses.len(),
        SMALL_CAPACITY,
        "an address was given twice"
    );
    assert_fails(site.try_add(site.sandbox()), code::SUBNET_FULL, "in use");
    let traces = site.traces();
    assert_eq!(
        (&traces.leases, &traces.map_entries),
        (&addresses, &addresses)
    );
    pods
}

/// Sends the plugin SIGKILL after `delay`. False if it had finished by then.
fn kill_after(site: &Site, call: &PluginCall, delay: Duration) -> bool {
    let mut config = tempfile::tempfile().expect("a file for the configuration");
    write!(config, "{}", call.config)
        .and_then(|()| config.rewind())
        .expect("it is written");
    let mut command = site.node.command(format!("/opt/cni/bin/{}", call.plugin));
    let command = command.envs(&call.env).stdin(config).stdout(Stdio::null());
    let mut plugin = command.spawn().expect("the plugin starts");
    thread::sleep(delay);
    plugin.kill().expect("the plugin is our child");
    plugin.wait().expect("it ends").code().is_none()
}

/// Homes in on the moments at which a verb is at work, however loaded the machine is.
struct Aim {
    /// About as long as the verb takes.
    span: Duration,
    rounds: u32,
    /// Kills that left the verb's work half done.
    hits: u32,
}

impl Aim {
    fn timing(verb: impl FnOnce()) -> Self {
        let began = Instant::now();
        verb();
        Self {
            span: began.elapsed(),
            rounds: 0,
            hits: 0,
        }
    }

    /// Steps of the golden ratio spread evenly over the span, and are the same in each run.
    fn kill(&mut self, site: &Site, call: &PluginCall) {
        self.rounds += 1;
        let delay = self
            .span
            .mul_f64((f64::from(self.rounds) * 0.618_034).fract());
        let before = site.traces();
        if !kill_after(site, call, delay) {
            self.span = self.span.mul_f64(0.8);
        } else if site.traces() == before {
            self.span = self.span.mul_f64(1.1);
        } else {
            self.hits += 1;
        }
    }
}

#[test]
fn killed_plugins_cause_no_duplicate_address_and_no_lasting_leak() {
    const HITS: u32 = 15;
    let mut site = Site::small();
    let survivors = [site.add(), site.add()];
    let before = site.traces();
    let sandbox = site.sandbox();
    let timed =
        |verb| Aim::timing(|| drop(site.call(verb).on(&sandbox).run().expect("a whole run")));
    let (mut add, mut del) = (timed(Verb::Add), timed(Verb::Del));

    let mut round = 0;
    while add.hits < HITS || del.hits < HITS {
        round += 1;
        assert!(
            round < 400,
            "only {} and {} kills came midway",
            add.hits,
            del.hits
        );
        let sandbox = site.sandbox();
        add.kill(&site, &site.call(Verb::Add).on(&sandbox));
        let neighbour = site.add();
        let held = sandbox.namespace.sh("ip -4 address");
        assert!(
            !held.contains(&format!(" {}/", neighbour.address)),
            "given twice: {held}"
        );
        assert!(survivors.iter().all(|pod| pod.address != neighbour.address));
        del.kill(&site, &site.call(Verb::Del).on(&neighbour.sandbox));
        // A runtime sends DEL after a failed call, unless it has crashed too.
        if round % 3 != 0 {
            site.delete(&sandbox);
            site.delete(&neighbour.sandbox);
        }
        drop((sandbox, neighbour));
        site.wait_for_veths(survivors.len());
    }
    println!(
        "{round} rounds: {} ADDs and {} DELs were killed midway",
        add.hits, del.hits
    );

    for pod in fill(&site, &survivors) {
        site.delete(&pod.sandbox);
    }
    // A DEL that dies between the veth and its pins leaves those to the agent.
    site.agent.restart();
    wait_for("the leaks to go", PATIENCE, || {
        let traces = site.traces();
        (traces == before)
            .then_some(())
            .ok_or(format!("{traces:#?}"))
    });
    for pod in &survivors {
        site.check(pod).expect("a survivor is whole");
    }
}

#[test]
fn a_small_subnet_refills_each_time_its_pods_vanish_without_del() {
    let mut site = Site::small();
    let survivors = [site.add()];
    let pins_when_full = site.traces().pins.len() + 2 * (SMALL_CAPACITY - 1);
    let mut pods = fill(&site, &survivors);
    for round in 1..=6 {
        if round == 2 {
            for pod in [&pods[3], &survivors[0]] {
                site.node
                    .sh(&format!("truncate -s 10 {}", lease_path(pod.address)));
            }
        }
        drop(pods);
        site.wait_for_veths(survivors.len());
        if round % 3 == 0 {
            reboot(&mut site, round);
        }
        pods = fill(&site, &survivors);
        assert_eq!(site.traces().pins.len(), pins_when_full, "in round {round}");
        ping(&pods[0].sandbox.namespace, survivors[0].address).expect("new and old pods work");
    }
    ping(&survivors[0].sandbox.namespace, GATEWAY).expect("the survivor still works");
}

/// Shows the node's programs another boot id, by a mount that only they see.
fn reboot(site: &mut Site, number: u32) {
    let file = format!("/run/boot-{number}");
    site.node
        .write(&file, &format!("00000000-0000-4000-8000-{number:012}\n"));
    site.node.sh(&format!(
        "mount --bind {file} /proc/sys/kernel/random/boot_id"
    ));
    assert_fails(
        site.try_add(site.sandbox()),
        code::TRY_AGAIN_LATER,
        "booted",
    );
    site.agent.restart();
    site.agent.kill();
}
