//! Finds programs of ours that are attached although no pin leads to them, as when a second BPF file
//! system hides the first. They would go on forwarding by maps that nobody updates.

use std::collections::BTreeMap;

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_links, loaded_programs};
use nix::net::if_::if_nameindex;

use super::bpf;
use super::hooks::{Hook, Role, end_link, has_tcx};
use crate::model::paths::PinDir;

/// Does nothing while a link is pinned in `pins`, or without CAP_SYS_ADMIN, which opening a program
/// by its id needs. Classic filters need none of this: attaching replaces them.
pub fn detach_unpinned(pins: &PinDir) {
    if !has_tcx() || !Hook::pinned(pins).is_ok_and(|hooks| hooks.is_empty()) {
        return;
    }
    let programs = attached_programs();
    if programs.is_empty() {
        return;
    }
    let links = loaded_links().flatten();
    let mut links = Vec::from_iter(
        links.filter_map(|link| Some((*programs.get(&link.program_id())?, link.id()))),
    );
    links.sort_by_key(|(role, _)| role.removal_order());
    for (role, id) in &links {
        if let Some(link) = bpf::open(bpf::LINK_GET_FD_BY_ID, (*id).into()) {
            end_link(*role, &link);
        }
    }
    tracing::warn!(
        "detached {} eBPF programs whose pins are hidden or gone; mount nothing over {}",
        links.len(),
        pins.root().display()
    );
}

/// Ours in this network namespace, by id.
fn attached_programs() -> BTreeMap<u32, Role> {
    let is = |program: &ProgramInfo, name: &str| program.name() == name.as_bytes();
    let by_name = [
        &Role::TC.map(|role| (role, role.program()))[..],
        &Role::ON_IP_DEVICES,
    ]
    .concat();
    let maps_of = |program: &ProgramInfo| program.map_ids().ok().flatten().unwrap_or_default();
    let (mut found, mut maps) = (BTreeMap::new(), Vec::new());
    for device in if_nameindex().iter().flatten() {
        for direction in [TcAttachType::Ingress, TcAttachType::Egress] {
            let listed = SchedClassifier::query_tcx(&device.name().to_string_lossy(), direction);
            for program in listed.iter().flat_map(|(_, programs)| programs) {
                if let Some(&(role, _)) = by_name.iter().find(|(_, name)| is(program, name))
                    && found.insert(program.id(), role).is_none()
                {
                    maps.extend(maps_of(program));
                }
            }
        }
    }
    if !maps.is_empty() {
        // Other namespaces may run an XDP program of that name. Ours shares these maps.
        let xdp = loaded_programs().flatten().filter(|program| {
            is(program, Role::Xdp.program())
                && maps_of(program).iter().any(|map| maps.contains(map))
        });
        found.extend(xdp.map(|program| (program.id(), Role::Xdp)));
    }
    found
}
