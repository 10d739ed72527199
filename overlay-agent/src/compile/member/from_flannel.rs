//! Reads the tunnel endpoints that a Node announces in flannel's annotations.

use super::{annotated_address, bad_annotation, mismatch, not_ready};
use crate::compile::transports::Abilities;
use crate::model::code::Code;
use crate::model::config::Vni;
use crate::model::family::Family;
use crate::model::flannel::{self, BackendData};
use crate::model::mac::Mac;
use crate::model::node::Node;
use crate::model::plan::End;
use crate::model::problem::Problem;
use crate::model::wireguard;

pub(super) fn announced_ends(
    node: &Node,
    vni: Vni,
    abilities: Abilities,
) -> Result<Vec<End>, Problem> {
    let is_announced = |family| {
        let keys = flannel::keys(family);
        let mut values = [keys.public_ip, keys.backend_data]
            .into_iter()
            .filter_map(|key| node.annotation(key));
        values.any(|value| !["", "null"].contains(&value))
    };
    let has_v6 = is_announced(Family::V6);
    let families = Family::ALL
        .into_iter()
        .filter(|&family| family.pick(is_announced(family) || !has_v6, has_v6));
    families
        .map(|family| announcement(node, family, vni, abilities))
        .collect()
}

fn announcement(
    node: &Node,
    family: Family,
    vni: Vni,
    abilities: Abilities,
) -> Result<End, Problem> {
    let (name, keys) = (&node.name, flannel::keys(family));
    let text = |key| node.annotation(key).unwrap_or_default();
    let backend = text(flannel::BACKEND_TYPE);
    let has_vxlan = match backend {
        flannel::VXLAN => true,
        // overlay keeps a VXLAN device, whatever it calls itself for flannel's sake. On the way back,
        // flanneld takes the device's data away before it sets the Node's condition.
        flannel::HOST_GW if node.runs_overlay && text(keys.backend_data) != "null" => true,
        flannel::HOST_GW if abilities.is_host_gw => false,
        wireguard::BACKEND if abilities.knows_all_transports => false,
        _ => {
            let own = if abilities.is_host_gw {
                flannel::HOST_GW
            } else {
                flannel::VXLAN
            };
            return Err(Code::BadAnnotation.error(format!(
                    "node {name} uses the flannel backend {backend:?}, but this node uses {own:?} (annotation {})",
                    flannel::BACKEND_TYPE
                ),
                format!("run overlay, or flannel with the {own} backend, on {name}"),
            ));
        }
    };
    let endpoint = annotated_address(
        node,
        keys.public_ip,
        node.annotation(keys.public_ip),
        family,
    )?;
    if !has_vxlan {
        return Ok(End::new(endpoint, Mac::for_node(name)));
    }
    let data = BackendData::parse(text(keys.backend_data))
        .map_err(|why| bad_annotation(node, keys.backend_data, &why))?;
    if let Some(theirs) = data.vni.filter(|&theirs| theirs != u64::from(vni.get())) {
        return Err(mismatch(node, Code::VniMismatch, theirs, vni.get().into()));
    }
    Ok(End::new(
        endpoint,
        data.vtep_mac.ok_or_else(|| not_ready(name))?,
    ))
}
