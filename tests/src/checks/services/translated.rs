//! Waits for eBPF to translate a Service, and proves that it did.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::ensure;
use serde::Deserialize;

use crate::checks::{Counts, PATIENCE};
use crate::{Connection, Node, Pod, Service, wait_for};

/// A row of `overlayctl services`.
#[derive(Clone, Debug, Deserialize)]
pub struct Frontend {
    pub service: String,
    pub address: IpAddr,
    pub port: u16,
    pub protocol: String,
    pub backends: Vec<SocketAddr>,
    pub translated_by: String,
    pub reason: Option<String>,
}

impl Node {
    pub fn frontends(&self) -> Vec<Frontend> {
        #[derive(Deserialize)]
        struct View {
            frontends: Vec<Frontend>,
        }
        self.overlayctl_json::<View>("services").frontends
    }

    /// Waits until each frontend at that address is left to kube-proxy for `reason`, or with `None`
    /// is translated by eBPF.
    pub fn wait_for_owner(&self, address: IpAddr, reason: Option<&str>) -> Vec<Frontend> {
        wait_for(&format!("{address} to be {reason:?}"), PATIENCE, || {
            let mut rows = self.frontends();
            rows.retain(|row| row.address == address);
            let is_right = |row: &Frontend| row.reason.as_deref() == reason;
            ensure!(!rows.is_empty() && rows.iter().all(is_right), "{rows:?}");
            Ok(rows)
        })
    }

    pub fn wait_for_ebpf<'a>(&self, services: impl IntoIterator<Item = &'a Service>) {
        for service in services {
            self.wait_for_owner(service.cluster_address.ip(), None);
        }
    }

    /// Waits until eBPF gives new flows to these pods and no others.
    pub fn wait_for_backends(&self, service: &Service, pods: &[&Pod]) {
        let wanted =
            BTreeSet::from_iter(pods.iter().map(|pod| pod.using(service.family()).address));
        wait_for("the backends in the maps", PATIENCE, || {
            let rows = self.wait_for_owner(service.cluster_address.ip(), None);
            let has_them =
                |row: &Frontend| wanted == row.backends.iter().map(SocketAddr::ip).collect();
            ensure!(rows.iter().all(has_them), "{rows:?}");
            Ok(())
        });
    }

    /// Whether the programs translate both ways, while the host forwards nothing. No other traffic
    /// may run meanwhile.
    pub fn translates(&self, connection: &Connection) -> bool {
        const ROUND_TRIPS: u64 = 10;
        let (counts, before) = (Counts::read(self), self.status());
        for _ in 0..ROUND_TRIPS {
            (connection.echo(100)).unwrap_or_else(|error| panic!("{connection}: {error}"));
        }
        let after = self.status();
        let rose = |counter| after.packets(counter) - before.packets(counter) >= ROUND_TRIPS;
        rose("service_sent")
            && rose("service_replied")
            && Counts::read(self).since(&counts).forwarded == 0
    }
}
