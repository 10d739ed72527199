//! `overlayctl drops`: what overlay dropped, on either path, and the flows that policy denied.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use overlay_common::outcome::Action;
use overlay_common::policy::Refusal;
use serde::Serialize;

use super::counters::{self, Meaning};
use super::far_pods::FarPods;
use super::names::Names;
use super::render::{View, table};
use super::tapped::protocol_name;
use crate::kernel::nft;
use crate::model::paths::StateDir;
use crate::model::policy::mode::Mode;
use crate::resource::policy::denials;
use crate::resource::ruleset::{TABLE, UNENCRYPTED};

/// The latest so many are shown as text.
const FLOWS_SHOWN: usize = 50;

#[derive(Serialize)]
pub struct Drops(Vec<Row>);

#[derive(Serialize)]
struct Row {
    reason: &'static str,
    packets: u64,
    bytes: u64,
    /// How many of `packets` the nftables rules dropped.
    kernel_path_packets: u64,
    meaning: &'static str,
    /// For policy, the latest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    flows: Vec<DeniedFlow>,
}

#[derive(Serialize)]
struct DeniedFlow {
    source: IpAddr,
    source_name: Option<String>,
    destination: IpAddr,
    destination_name: Option<String>,
    protocol: String,
    port: Option<u16>,
    seconds_ago: u64,
    /// It passed, since this node only audits.
    audited: bool,
}

impl Drops {
    pub fn read(state: &StateDir) -> Result<Self> {
        let pins = super::saved_status(state)?.pin_dir;
        let by_programs = super::status::counters(&pins)?;
        let by_rules = BTreeMap::from_iter(nft::counters(TABLE).unwrap_or_default());
        let mut flows = (super::policy_mode(state).map(|mode| denied_flows(state, mode)))
            .transpose()?
            .unwrap_or_default();
        let row = |counter: Meaning| {
            let fast = &by_programs[counter.name];
            let kernel = by_rules.get(counter.name).copied().unwrap_or_default();
            Row {
                reason: counter.name,
                packets: fast.packets + kernel.packets,
                bytes: fast.bytes + kernel.bytes,
                kernel_path_packets: kernel.packets,
                meaning: counter.help,
                flows: match counter.name == Refusal::Denied.name() {
                    true => std::mem::take(&mut flows),
                    false => Vec::new(),
                },
            }
        };
        let drops = counters::all().filter(|counter| counter.action == Action::Drop);
        let in_clear = by_rules.get(UNENCRYPTED).map(|count| Row {
            reason: UNENCRYPTED,
            packets: count.packets,
            bytes: count.bytes,
            kernel_path_packets: count.packets,
            meaning: "came in VXLAN, or would have left in clear, where only WireGuard is allowed",
            flows: Vec::new(),
        });
        Ok(Self(drops.map(row).chain(in_clear).collect()))
    }
}

fn denied_flows(state: &StateDir, mode: Mode) -> Result<Vec<DeniedFlow>> {
    let (names, mut far_pods) = (Names::read(state)?, FarPods::new(state));
    let mut all = Vec::from_iter(denials::of_both_paths(&names.status.pin_dir, mode));
    all.sort_by_key(|&(_, age)| age);
    let flows = all.into_iter().map(|(denial, age)| DeniedFlow {
        source: denial.source,
        source_name: far_pods.describe(denial.source, &names),
        destination: denial.destination,
        destination_name: far_pods.describe(denial.destination, &names),
        protocol: protocol_name(denial.protocol.into()),
        port: denial.port,
        seconds_ago: age.as_secs(),
        audited: mode == Mode::Audit,
    });
    Ok(flows.collect())
}

impl View for Drops {
    fn text(&self) -> String {
        let rows = self.0.iter().map(|row| {
            let [packets, bytes, kernel] =
                [row.packets, row.bytes, row.kernel_path_packets].map(|n| n.to_string());
            [
                row.reason.into(),
                packets,
                bytes,
                kernel,
                row.meaning.into(),
            ]
        });
        let counts = table(
            &["REASON", "PACKETS", "BYTES", "BY NFTABLES", "MEANING"],
            rows,
        );
        let flows = Vec::from_iter(self.0.iter().flat_map(|row| &row.flows));
        let title = match flows.first() {
            None => return counts,
            Some(flow) if flow.audited => "Policy would drop these flows, if it were enforced:",
            Some(_) => "Policy dropped these flows:",
        };
        let named = |address: String, name: &Option<String>| match name {
            Some(name) => format!("{name} ({address})"),
            None => address,
        };
        let rows = flows.iter().take(FLOWS_SHOWN).map(|flow| {
            let to = flow.port.map_or(flow.destination.to_string(), |port| {
                SocketAddr::new(flow.destination, port).to_string()
            });
            [
                named(flow.source.to_string(), &flow.source_name),
                named(to, &flow.destination_name),
                flow.protocol.clone(),
                format!("{} s ago", flow.seconds_ago),
            ]
        });
        let more = match flows.len().saturating_sub(FLOWS_SHOWN) {
            0 => String::new(),
            more => format!("\nand {more} more, which --output json lists"),
        };
        format!(
            "{counts}\n\n{title}\n{}{more}",
            table(&["FROM", "TO", "PROTOCOL", "LAST SEEN"], rows)
        )
    }
}
