//! What the kernel should hold: compile's result, and every resource's input.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::config::Datapath;
use super::lease::Delegate;
use super::opt_out::OptOuts;
use super::plan::{Local, Peer};
use super::problem::Problem;
use super::tables::MANY_PEERS;
use super::transport::{Choice, Remote, SavedTransports, Transports};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Desired {
    /// `None` while this node cannot take part; `problems` says why, and what runs is left alone.
    pub local: Option<Local>,
    /// By name. One result shares those that did not change with the next.
    pub peers: Vec<Arc<Remote>>,
    pub transports: Transports,
    /// `None` until the policies are listed. They bind running pods even while `local` is `None`.
    pub opt_outs: Option<OptOuts>,
    pub features: BTreeSet<Feature>,
    /// The host's own rule that turns every feature off. It binds running programs even while
    /// `local` is `None`.
    pub overruled_by: Option<Problem>,
    /// All that `local` lacks is an address for the tunnel device, from the IPAM plugin.
    pub needs_tunnel_address: bool,
    /// The IPAM plugin, where addresses come from Calico's blocks.
    pub delegate: Option<Delegate>,
    pub problems: Vec<Problem>,
}

/// Something that the eBPF programs do. Each is turned on, and falls back, by itself: the programs
/// stay attached for as long as any feature is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    /// Carries packets between pods.
    Forwarding,
    /// Strips tunnel headers in the NIC's driver.
    Xdp,
}

impl Feature {
    /// Those that a datapath consists of. `None` asks for the fastest.
    pub fn of(datapath: Option<Datapath>) -> BTreeSet<Self> {
        match datapath {
            Some(Datapath::Kernel) => BTreeSet::new(),
            Some(Datapath::Xdp) => [Self::Forwarding, Self::Xdp].into(),
            Some(Datapath::Tc) | None => [Self::Forwarding].into(),
        }
    }
}

/// A part of [`Desired`] that changes often. Every resource follows the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Peers,
    OptOuts,
}

impl Desired {
    /// A node that runs `datapath`, as its status describes it.
    pub fn running(local: Local, peers: Vec<Peer>, datapath: Option<Datapath>) -> Self {
        Self {
            opt_outs: Some(local.opt_outs.clone()),
            local: Some(local),
            peers: peers.into_iter().map(Arc::from).collect(),
            features: Feature::of(datapath),
            ..Self::default()
        }
    }

    /// The same, reached as `saved` says.
    pub fn with_transports(mut self, saved: SavedTransports) -> Self {
        for remote in &mut self.peers {
            Arc::make_mut(remote).choice = saved.choice(&remote.name).clone();
        }
        self.transports = saved.own;
        self
    }

    pub fn saved_transports(&self) -> SavedTransports {
        let unusual = (self.peers.iter()).filter(|remote| remote.choice != Choice::default());
        SavedTransports {
            own: self.transports.clone(),
            peers: (unusual.map(|remote| (remote.name.clone(), remote.choice.clone()))).collect(),
        }
    }

    pub fn uses(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// This node's part, if any feature needs the programs.
    pub fn with_programs(&self) -> Option<&Local> {
        self.local.as_ref().filter(|_| !self.features.is_empty())
    }

    pub fn changed_inputs(&self, before: &Self) -> Vec<Input> {
        let peers = (self.peers != before.peers).then_some(Input::Peers);
        let opt_outs = (self.opt_outs != before.opt_outs).then_some(Input::OptOuts);
        peers.into_iter().chain(opt_outs).collect()
    }

    /// Whether there are many peers, and none shares an address or a subnet with another. Each can
    /// then be compiled and written by itself.
    pub fn has_independent_peers(&self) -> bool {
        self.peers.len() > MANY_PEERS && self.problems.iter().all(|problem| problem.peer.is_none())
    }

    /// The peers that differ, as they were and as they are, if nothing else needs writing.
    pub fn changed_peers(&self, before: &Self) -> Option<[Vec<Arc<Remote>>; 2]> {
        let is_comparable = self.has_independent_peers()
            && before.has_independent_peers()
            && self.is_same_node(before);
        is_comparable.then_some(())?;
        let (mut old, mut new) = (Vec::new(), Vec::new());
        let mut earlier = before.peers.iter().peekable();
        for peer in &self.peers {
            if earlier.next_if(|other| Arc::ptr_eq(other, peer)).is_some() {
                continue;
            }
            old.extend(
                std::iter::from_fn(|| earlier.next_if(|other| other.name < peer.name)).cloned(),
            );
            if earlier.next_if(|other| *other == peer).is_none() {
                new.push(peer.clone());
            }
        }
        old.extend(earlier.cloned());
        Some([old, new])
    }

    /// Whether all but the [`Input`]s is the same.
    pub fn is_same_node(&self, other: &Self) -> bool {
        (
            self.needs_tunnel_address,
            &self.delegate,
            &self.transports,
            self.overruled_by.is_some(),
            self.without_inputs(),
        ) == (
            other.needs_tunnel_address,
            &other.delegate,
            &other.transports,
            other.overruled_by.is_some(),
            other.without_inputs(),
        )
    }

    /// The same, but a NIC that was made again with a new index is the same NIC.
    pub fn is_same_setup(&self, other: &Self) -> bool {
        let without_ifindexes = |mut local: Local| {
            local.uplinks.clear();
            (local.tunnels.iter_mut()).for_each(|tunnel| tunnel.nic.index = 0);
            local
        };
        self.features == other.features
            && self.transports == other.transports
            && self.without_inputs().map(without_ifindexes)
                == other.without_inputs().map(without_ifindexes)
    }

    fn without_inputs(&self) -> Option<Local> {
        let opt_outs = OptOuts::default();
        (self.local.clone()).map(|local| Local { opt_outs, ..local })
    }
}
