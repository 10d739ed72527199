//! `kubectl overlay subnets`

use anyhow::Result;
use clap::Args;
use overlay_agent::compile::networks;
use overlay_agent::desk::render::{View, printable, table};
use overlay_agent::desk::subnets::{Owned, Row, Subnets};
use overlay_agent::model::family::Family;
use overlay_agent::model::subnet::{Subnet, counted, number};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::api::Connection;
use crate::plan;
use crate::screen::{self, Judged, shortened, some};

/// A range is drawn in at most 2^8 cells.
const CELL_BITS: u8 = 8;
const CELLS_PER_LINE: usize = 64;
const BAR: usize = 20;
const MOST_ROWS: usize = 30;
const NEARLY_FULL: u128 = 90;

#[derive(Args)]
pub struct Options {
    /// List every subnet, and not only the 30 fullest
    #[arg(long)]
    pub all: bool,
}

#[derive(Serialize)]
pub struct Division {
    /// Where the cluster names none, the least range around the nodes' subnets.
    pod_network: Vec<Subnet>,
    origin: String,
    problems: Vec<String>,
    #[serde(serialize_with = "with_fullness")]
    nodes: Vec<Row>,
    #[serde(skip)]
    shows_all: bool,
}

fn with_fullness<S: Serializer>(rows: &[Row], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(rows.iter().map(|row| {
        let mut value = json!(row);
        for (place, part) in row.subnets.iter().enumerate() {
            // An IPv6 subnet can hold more than a JSON number.
            value["subnets"][place]["capacity"] =
                u64::try_from(part.capacity).unwrap_or(u64::MAX).into();
            value["subnets"][place]["pods"] = part.pods.into();
        }
        value
    }))
}

pub async fn read(connection: &Connection, options: &Options) -> Result<Division> {
    screen::progress("Reading Nodes, then Pods", 0, 2);
    let (survey, addressing) = plan::survey(connection).await?;
    screen::progress("Reading Nodes, then Pods", 1, 2);
    let nodes = Subnets::of_cluster(&survey, &addressing).await?.into_rows();
    let mut ignored = Vec::new();
    let networks = networks::resolve(&addressing, &survey.cluster, &mut ignored);
    let mut division = Division {
        pod_network: networks.pods,
        origin: networks.origin,
        problems: ignored.iter().map(ToString::to_string).collect(),
        nodes,
        shows_all: options.all,
    };
    if division.pod_network.is_empty() {
        let all = Vec::from_iter(division.parts().map(|(_, part)| part.subnet));
        division.pod_network = Family::ALL
            .iter()
            .filter_map(|&it| around(&Subnet::only(it, &all)))
            .collect();
    }
    division.problems.extend(problems(&division));
    Ok(division)
}

fn around(subnets: &[Subnet]) -> Option<Subnet> {
    let first = subnets.first()?;
    let mut wider = (0..=first.prefix())
        .rev()
        .filter_map(|prefix| Subnet::around(first.first(), prefix));
    wider.find(|range| subnets.iter().all(|&it| range.covers(it)))
}

fn percent(part: &Owned) -> Option<u128> {
    Some(
        (100 * u128::from(part.pods?))
            .checked_div(part.capacity)
            .unwrap_or(100),
    )
}

fn problems(division: &Division) -> Vec<String> {
    let names = |holds: fn(&Row) -> bool| {
        Vec::from_iter(
            division
                .nodes
                .iter()
                .filter(|it| holds(it))
                .map(|it| &it.node),
        )
    };
    // A node with several subnets of a family goes on to the next.
    let is_full = |row: &Row| {
        let of = |family| {
            row.subnets
                .iter()
                .filter(move |it| it.subnet.family() == family)
        };
        (Family::ALL.into_iter()).any(|family| of(family).map(percent).min().flatten() >= Some(100))
    };
    let stranded = division.nodes.iter().flat_map(|row| &row.pods_outside);
    let stranded = Vec::from_iter(stranded.map(|pod| format!("{}/{}", pod.namespace, pod.name)));
    let mut parts = Vec::from_iter(division.parts());
    parts.sort_by_key(|(_, part)| part.subnet);
    // Calico lends single addresses out of a block.
    parts.retain(|(_, part)| part.subnet.host_bits() > 0);
    let overlaps = parts
        .windows(2)
        .filter(|pair| pair[0].1.subnet.overlaps(pair[1].1.subnet));
    let overlaps = Vec::from_iter(overlaps.map(|pair| {
        format!(
            "{} of {} with {} of {}",
            pair[0].1.subnet, pair[0].0, pair[1].1.subnet, pair[1].0
        )
    }));
    let groups = [
        (
            some(&names(|it| it.problem.is_some()), 5),
            "Nodes without a subnet",
            "`kubectl overlay plan` shows why, and the commands that give them one",
        ),
        (
            some(&overlaps, 3),
            "Subnets overlap",
            "`kubectl overlay doctor` names the Node that must register again",
        ),
        (
            some(&names(is_full), 5),
            "Nodes with no free address",
            "run fewer pods there, or give nodes larger subnets",
        ),
        (
            some(&stranded, 5),
            "Pods outside their node's subnets",
            "delete them, so that they get new addresses",
        ),
    ];
    let found = groups.into_iter().filter(|(which, ..)| !which.is_empty());
    found
        .map(|(which, what, fix)| format!("{what}: {which}. Fix: {fix}"))
        .collect()
}

impl Division {
    fn parts(&self) -> impl Iterator<Item = (&String, &Owned)> {
        self.nodes
            .iter()
            .flat_map(|row| row.subnets.iter().map(move |part| (&row.node, part)))
    }

    /// Each cell shows the fullest subnet in it.
    fn drawing(&self, range: Subnet) -> String {
        let inside = Vec::from_iter(
            self.parts()
                .map(|(_, part)| part)
                .filter(|it| range.covers(it.subnet) && it.subnet.host_bits() > 0),
        );
        let finest = inside
            .iter()
            .map(|it| it.subnet.prefix())
            .max()
            .unwrap_or(range.prefix());
        let prefix = finest.min(range.prefix().saturating_add(CELL_BITS));
        let shift = u32::from(range.family().bits() - prefix);
        let cell = |address| {
            (number(address) - number(range.first()))
                .checked_shr(shift)
                .unwrap_or(0) as usize
        };
        let mut fullness = vec![None; range.room_for(prefix) as usize];
        for part in &inside {
            for held in &mut fullness[cell(part.subnet.first())..=cell(part.subnet.last())] {
                *held = percent(part).or(Some(0)).max(*held);
            }
        }
        let mark = |fullness: &Option<u128>| match fullness {
            None => '.',
            Some(NEARLY_FULL..) => '#',
            Some(50..) => '=',
            Some(_) => 'o',
        };
        let lines = fullness
            .chunks(CELLS_PER_LINE)
            .enumerate()
            .map(|(line, cells)| {
                let first = range.nth(
                    ((line * CELLS_PER_LINE) as u128)
                        .checked_shl(shift)
                        .unwrap_or(0),
                );
                [format!("  {first}"), cells.iter().map(mark).collect()]
            });
        let used: u128 = Subnet::union(inside.iter().map(|it| it.subnet))
            .iter()
            .map(|it| it.room_for(finest))
            .sum();
        let room = counted(range.room_for(finest), &format!("/{finest} subnet"));
        format!(
            "{range}, from {}: {used} of {room} in use; a cell is a /{prefix}\n{}",
            self.origin,
            table(&[], lines)
        )
    }
}

impl View for Division {
    fn text(&self) -> String {
        let problems = self
            .problems
            .iter()
            .map(|it| format!("Error: {}", printable(it).replacen(". Fix:", "\n  Fix:", 1)));
        let mut sections =
            Vec::from_iter(problems.chain(self.pod_network.iter().map(|&it| self.drawing(it))));
        sections.extend(
            self.pod_network
                .first()
                .map(|_| "  . free   o under half full   = half full   # 90% full".into()),
        );
        let mut parts = Vec::from_iter(self.parts());
        let hidden = if self.shows_all {
            0
        } else {
            parts.len().saturating_sub(MOST_ROWS)
        };
        if hidden > 0 {
            parts.sort_by_key(|(_, part)| std::cmp::Reverse(percent(part)));
            parts.truncate(MOST_ROWS);
        }
        let rows = parts.into_iter().map(|(node, part)| {
            let filled = percent(part).map_or(0, |it| {
                (it as usize * BAR)
                    .div_ceil(100)
                    .clamp(usize::from(part.pods > Some(0)), BAR)
            });
            let pods = part.pods.map_or("?".into(), |it| it.to_string());
            let bar = format!("[{}{}]", "#".repeat(filled), ".".repeat(BAR - filled));
            [
                shortened(node, 28),
                part.subnet.to_string(),
                format!("{pods}/{}", part.capacity),
                bar,
            ]
        });
        let rest = (hidden > 0)
            .then(|| format!("\n... and {hidden} more, none fuller; --all lists them."));
        sections.push(table(&["NODE", "SUBNET", "PODS", "FULL"], rows) + &rest.unwrap_or_default());
        sections.join("\n\n")
    }
}

impl Judged for Division {
    fn is_well(&self) -> bool {
        self.problems.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn division(parts: &[(&str, &str, u32)]) -> Division {
        let row = |&(node, subnet, pods): &(&str, &str, u32)| Row {
            node: node.into(),
            subnets: vec![Owned {
                subnet: subnet.parse().unwrap(),
                origin: "",
                pods: Some(pods),
                capacity: 100,
            }],
            ..Row::default()
        };
        Division {
            pod_network: Vec::new(),
            origin: "X".into(),
            problems: Vec::new(),
            nodes: parts.iter().map(row).collect(),
            shows_all: false,
        }
    }

    #[test]
    fn a_range_is_drawn_by_its_smallest_subnet_and_a_large_one_in_256_cells() {
        let parts = division(&[
            ("a", "10.0.0.0/24", 1),
            ("b", "10.0.2.0/23", 50),
            ("c", "10.0.7.0/24", 90),
            ("d", "fd00:0:0:1::/64", 0),
        ]);
        let draw = |range: &str| parts.drawing(range.parse().unwrap());
        assert_eq!(
            draw("10.0.0.0/21"),
            "10.0.0.0/21, from X: 4 of 8 /24 subnets in use; a cell is a /24\n  10.0.0.0  o.==...#"
        );
        assert!(draw("10.0.0.0/8").contains("a cell is a /16\n  10.0.0.0    #...."));
        assert_eq!(
            ["fd00::/48", "::/0", "10.9.0.0/16"].map(|it| draw(it).lines().count()),
            [5, 5, 2]
        );
    }

    #[test]
    fn overlaps_and_full_nodes_are_problems() {
        assert_eq!(
            problems(&division(&[
                ("a", "10.0.0.0/24", 99),
                ("b", "10.0.1.0/24", 0)
            ])),
            [""; 0]
        );
        let found = problems(&division(&[
            ("a", "10.0.0.0/24", 100),
            ("b", "10.0.0.128/25", 0),
        ]));
        assert!(found[0].starts_with("Subnets overlap: 10.0.0.0/24 of a with 10.0.0.128/25 of b."));
        assert!(found[1].starts_with("Nodes with no free address: a."));
    }
}
