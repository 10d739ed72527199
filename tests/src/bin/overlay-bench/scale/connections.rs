//! One pod holds many connections through a Service, and opens more all the while. No kube-proxy
//! runs, so a flow that eBPF did not take fails.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Barrier;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use overlay_tests::{Agent, Host, MockApi, Node, NodeSpec, Protocol, Stack, service_objects};

use super::{map_mebibytes, peak_rss_mebibytes};
use crate::options::{Options, Section};
use crate::pins::proc_field;
use crate::report::{Bound, Figure, Report, Table};
use crate::workload::{Listener, exchange};

/// Through one port of the Service. Both ends of so many fit a usual limit on descriptors.
const SHARE: u32 = 8000;
const RATE: u32 = 5000;
const FIRST_PORT: u16 = 1000;
const CLUSTER_IP: [u8; 4] = [10, 96, 0, 10];
/// One of these takes seconds, so a run that has them stops early.
const MOST_FAILURES: u32 = 5;

struct Pods {
    client: Host,
    server: Host,
}

pub fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let (count, seconds) = (options.scale.connections, options.scale.churn_seconds);
    eprintln!("opening {count} connections through a Service");
    let specs = NodeSpec::standard([Stack::IPV4; 2]);
    let [near, far] = Node::back_to_back(specs.each_ref());
    let _far_agent = Agent::start_on_nodes_file(&far, &specs, overlay_tests::Datapath::Tc);
    let server = far.add_pod("server");
    let shares = Vec::from_iter(
        (0..count)
            .step_by(SHARE as usize)
            .map(|first| SHARE.min(count - first)),
    );
    let ports = Vec::from_iter(
        (FIRST_PORT..)
            .take(shares.len() + 1)
            .map(|port| (Protocol::Tcp, port, port)),
    );
    let api = MockApi::start_on(&near, &specs);
    api.set_services([service_objects(
        "many",
        CLUSTER_IP.into(),
        &ports,
        &[server.address],
    )]);
    let mut agent = Agent::start(&near, &["--kubeconfig", api.install_kubeconfig(&near)]);
    let client = near.add_pod("client");
    near.wait_for_owner(CLUSTER_IP.into(), None);
    let pods = Pods {
        client: Host::clone(&client),
        server: Host::clone(&server),
    };

    let barrier = Barrier::new(shares.len() + 1);
    let mut figures = Vec::new();
    let failures = thread::scope(|scope| {
        let (pods, barrier) = (&pods, &barrier);
        let hold = |(port, &share)| scope.spawn(move || pods.hold(port, share, barrier));
        let holders = Vec::from_iter((FIRST_PORT + 1..).zip(&shares).map(hold));
        barrier.wait();
        let mut meanwhile = || {
            let cpu_before = cpu_seconds(&agent)?;
            let (rate, failures) = pods.churn(seconds)?;
            let copies = near.read("/proc/sys/net/netfilter/nf_conntrack_count")?;
            figures.extend([
                ("new connections a second", rate),
                (
                    "the agent's CPU meanwhile (cores)",
                    (cpu_seconds(&agent)? - cpu_before) / f64::from(seconds),
                ),
                (
                    "the agent's peak RSS (MiB)",
                    peak_rss_mebibytes(&agent.process)?,
                ),
                ("map memory (MiB)", map_mebibytes(&near)?),
                ("copies in conntrack", copies.trim().parse()?),
            ]);
            let asked = Instant::now();
            ensure!(agent.process.terminate().success());
            figures.push((
                "the agent's exit, which checks every copy (s)",
                asked.elapsed().as_secs_f64(),
            ));
            Ok(failures)
        };
        let churned = meanwhile();
        barrier.wait();
        let held = holders
            .into_iter()
            .map(|holder| holder.join().expect("no panic"));
        held.chain([churned]).sum::<Result<u32>>()
    })?;

    let title = format!("One pod with {count} connections through a Service");
    let mut table = Table::new(Section::Connections, &title, ["measured"]);
    figures
        .iter()
        .for_each(|&(name, value)| table.line(name, [Figure::Number(value)]));
    report.tables.push(table);
    let (rate, least) = (figures[0], Bound::AtLeast(f64::from(RATE)));
    report.target(
        Section::Connections,
        format!("{title}: {} for {seconds} s", rate.0),
        rate.1,
        least,
    );
    report.target(
        Section::Connections,
        format!("{title}: failures"),
        failures.into(),
        Bound::AtMost(0.0),
    );
    Ok(())
}

fn cpu_seconds(agent: &Agent) -> Result<f64> {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", agent.process.pid()))?.flatten();
    let on_cpu = |task: std::fs::DirEntry| {
        proc_field(&format!("{}/schedstat", task.file_name().display()), "").unwrap_or(0)
    };
    Ok(tasks.map(on_cpu).sum::<u64>() as f64 / 1e9)
}

impl Pods {
    fn listen(&self, port: u16) -> io::Result<Listener> {
        let service = SocketAddr::new(IpAddr::from(CLUSTER_IP), port);
        Listener::at(&self.server, port, Some(service))
    }

    /// Uses each connection before and after the two turns at `barrier`. Returns the failures.
    fn hold(&self, port: u16, count: u32, barrier: &Barrier) -> Result<u32> {
        self.client.run(|| {
            let open = || {
                // The limit on descriptors is for each table of them.
                unshare(CloneFlags::CLONE_FILES)?;
                let (listener, mut held) = (self.listen(port)?, Vec::new());
                let mut failures = 0;
                for _ in 0..count {
                    match use_new(&listener) {
                        Ok(ends) => held.push(ends),
                        Err(_) if failures < MOST_FAILURES => failures += 1,
                        Err(error) => return Err(error).context("too many connections fail"),
                    }
                }
                Ok(held)
            };
            let held = open();
            barrier.wait();
            barrier.wait();
            let held = held?;
            let is_broken = |(near, far): &&(TcpStream, TcpStream)| exchange(near, far).is_err();
            let broken = held
                .iter()
                .filter(is_broken)
                .take(MOST_FAILURES as usize)
                .count();
            Ok(count - (held.len() - broken) as u32)
        })
    }

    /// Returns the rate that it reached, and the failures.
    fn churn(&self, seconds: u32) -> Result<(f64, u32)> {
        self.client.run(|| {
            let (listener, start, mut failures) = (self.listen(FIRST_PORT)?, Instant::now(), 0);
            // A little faster, so that the last one's own time does not count against it.
            let interval = Duration::from_secs(1) / (RATE + RATE / 100);
            for turn in 0..RATE * seconds {
                sleep((interval * turn).saturating_sub(start.elapsed()));
                // The server closes first, so TIME_WAIT does not use up the client's ports.
                failures += u32::from(use_new(&listener).map(|(_near, far)| drop(far)).is_err());
                ensure!(failures <= MOST_FAILURES, "too many connections fail");
            }
            Ok((
                f64::from(RATE * seconds) / start.elapsed().as_secs_f64(),
                failures,
            ))
        })
    }
}

fn use_new(listener: &Listener) -> io::Result<(TcpStream, TcpStream)> {
    let (near, far) = listener.connect()?;
    exchange(&near, &far).map(|_| (near, far))
}
