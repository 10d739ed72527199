//! Times how long a Node's new address takes to reach an agent's map.

use std::cell::Cell;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use overlay_tests::{Api, Node};
use serde_json::json;

use super::PATIENCE;
use crate::statistics::Distribution;
use crate::{made_up, pins};

const PAUSE_BETWEEN_CHANGES: Duration = Duration::from_millis(50);
/// Changes that meet their target all fit in this. Slower ones must not hold up the run.
const TIME_FOR_CHANGES: Duration = Duration::from_secs(30);

/// Moves one made-up Node after another to its spare address, and on the next lap back.
pub struct Mover<'a> {
    api: &'a Api,
    pub peers: u32,
    moves: Cell<u32>,
}

impl<'a> Mover<'a> {
    pub fn new(api: &'a Api, peers: u32) -> Self {
        let moves = Cell::new(0);
        Self { api, peers, moves }
    }

    /// The milliseconds from each request's start to its answer, and to its effect on `node`'s map.
    pub fn time(&self, node: &Node, count: u32) -> Result<[Distribution; 2]> {
        let map = node.run(pins::Peers::open)?;
        let (mut answers, mut delays) = (Vec::new(), Vec::new());
        let deadline = Instant::now() + TIME_FOR_CHANGES;
        for _ in (0..count).take_while(|_| Instant::now() < deadline) {
            let turn = self.moves.replace(self.moves.get() + 1);
            let index = turn % self.peers;
            let address = made_up::address((self.peers + turn) % (2 * self.peers));
            let patch = json!({ "metadata": { "annotations": { made_up::PUBLIC_IP: address } } });
            let pod = made_up::in_subnet(index, 2);
            let (earlier, start) = (map.owner_of(pod), Instant::now());
            self.api.patch_node(&made_up::node(index).name, &patch)?;
            answers.push(start.elapsed().as_secs_f64() * 1e3);
            while [earlier, None].contains(&map.owner_of(pod)) {
                ensure!(start.elapsed() < PATIENCE, "a change never reached the map");
                sleep(Duration::from_micros(250));
            }
            delays.push(start.elapsed().as_secs_f64() * 1e3);
            sleep(PAUSE_BETWEEN_CHANGES);
        }
        Ok([answers, delays].map(Distribution::of))
    }
}
