//! What `overlayctl plan` adds on a node.

use crate::compile::preview::Preview;
pub use crate::desk::plan::preview;
use crate::doctor::old_rules;
use crate::model::problem::Problem;
use crate::model::subnet::Subnet;

/// Adds what the firewall of the host that this runs on would do differently under overlay. Only
/// root can read it.
pub fn add_host_problems(preview: &mut Preview) {
    let subnets = preview.nodes.iter().flat_map(|node| &node.subnets);
    let pods = Subnet::union(subnets.chain(&preview.networks.pods).copied());
    let found = (old_rules::naming_old_devices().into_iter())
        .chain(old_rules::masquerade_exceptions(&pods, &[]));
    preview.problems.extend(found.map(|found| Problem {
        message: format!("on this host, {}", found.problem.message),
        ..found.problem
    }));
}
