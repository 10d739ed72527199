//! The SubnetClaim resource.

use kube::api::DynamicObject;
use kube::{Api, Client, ResourceExt};

use super::api::dynamic;
use crate::model::cluster::Claim;

pub const API_VERSION: &str = "overlay.internal/v1";

pub fn api(client: &Client) -> Api<DynamicObject> {
    dynamic(client, API_VERSION, "subnetclaims")
}

pub fn read(object: DynamicObject) -> Option<Claim> {
    let spec = &object.data["spec"];
    let subnet = spec["subnet"].as_str()?.parse().ok()?;
    // Claims are deleted by this name, and one that was made under another is not ours to judge.
    (object.name_any() == Claim::name_for(subnet)).then_some(())?;
    Some(Claim {
        uid: object.uid()?,
        node: spec["node"].as_str()?.to_owned(),
        node_uid: spec["nodeUID"].as_str()?.to_owned(),
        subnet,
        confirmed: spec["confirmed"] == true,
    })
}
