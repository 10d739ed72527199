//! Reports each kind of object that the agent cannot follow, and what that means for pods.

use super::other_policies;
use crate::model::cluster::{Cluster, Failure, Listing};
use crate::model::code::Code;
use crate::model::installation::Setting;
use crate::model::problem::Problem;
use crate::model::subnet::listed;

pub const KERNEL_PATH: &str = "all pods on this node use the slower kernel path";

struct Kind<'a> {
    /// As in RBAC rules.
    name: &'static str,
    is_listed: bool,
    failure: &'a Failure,
}

/// Nodes come first.
fn failing_kinds(cluster: &Cluster) -> impl Iterator<Item = Kind<'_>> {
    fn kind<'a, T>(name: &'static str, listing: &'a Listing<T>) -> Option<Kind<'a>> {
        Some(Kind {
            name,
            is_listed: listing.items.is_some(),
            failure: listing.failure.as_ref()?,
        })
    }
    let kinds = [
        kind("nodes", &cluster.nodes),
        kind("networkpolicies", &cluster.policies),
        kind("pods", &cluster.opted_out_pods),
        kind("configmaps", &cluster.added_networks),
        kind("subnetclaims", &cluster.claims),
        kind("ipamblocks", &cluster.calico_blocks),
        kind("blockaffinities", &cluster.calico_affinities),
        kind("ippools", &cluster.calico_pools),
    ];
    kinds.into_iter().flatten()
}

pub fn find(cluster: &Cluster) -> Vec<Problem> {
    let mut problems = Vec::from_iter(unavailable(cluster));
    if cluster.is_complete() {
        problems.extend(failing_kinds(cluster).filter_map(missing_permission));
        problems.extend(policies_unknown(cluster));
        problems.extend(other_policies::problems(cluster));
    }
    problems
}

fn unavailable(cluster: &Cluster) -> Option<Problem> {
    let stale = failing_kinds(cluster).filter_map(|kind| match (kind.name, kind.failure) {
        (name, Failure::Unavailable(why)) | (name @ "nodes", Failure::Forbidden(why)) => {
            Some((name, why.as_str()))
        }
        ("nodes", Failure::NotInstalled) => Some(("nodes", "the server is not a Kubernetes API")),
        _ => None,
    });
    let (names, reasons): (Vec<_>, Vec<_>) = stale.unzip();
    let message = format!("cannot watch {}: {}", listed(names), reasons.first()?);
    let fix = format!(
        "check that this node can reach the API server, and that the agent's ServiceAccount may \
         list and watch them. To bypass kube-proxy with the server's own URL, {}",
        Setting::ApiServer.fix("URL")
    );
    Some(match cluster.is_complete() {
        true => Code::ApiUnavailable.warning(message + "; changes to them are not applied", fix),
        false => Code::ApiUnavailable.error(message, fix),
    })
}

fn missing_permission(kind: Kind) -> Option<Problem> {
    let name = kind.name;
    let effect = match name {
        _ if !matches!(kind.failure, Failure::Forbidden(_)) => return None,
        "nodes" => return None,
        "networkpolicies" => KERNEL_PATH,
        "pods" => "new overlay.internal/datapath annotations on pods are ignored",
        _ if kind.is_listed => "changes to them are not applied",
        // Optional, unless the subnet source needs it, which then reports it.
        _ => return None,
    };
    Some(Code::MissingPermission.warning(
        format!("the agent may not list or watch {name}, so {effect}"),
        format!(
            "grant its ServiceAccount list and watch on {name}: apply deploy/overlay.yaml or the \
             chart again"
        ),
    ))
}

fn policies_unknown(cluster: &Cluster) -> Option<Problem> {
    let Some(Failure::Unavailable(why)) = &cluster.policies.failure else {
        return None;
    };
    cluster.policies.items.is_none().then(|| {
        Code::PoliciesUnknown.warning(
            format!("cannot read networkpolicies ({why}), so {KERNEL_PATH}"),
            "check the agent's credentials and the API server's log; pods return to the fast path \
             once the watch works",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compile::local::opt_outs;

    fn healthy() -> Cluster {
        Cluster {
            nodes: Listing::empty(),
            policies: Listing::of([("shop/deny".into(), "shop".into())].into()),
            ..Cluster::offline()
        }
    }

    fn only_problem(cluster: &Cluster) -> (String, String) {
        let [problem] = find(cluster).try_into().expect("one problem");
        (problem.code, problem.message)
    }

    #[test]
    fn each_stale_kind_is_reported_by_name() {
        type Field = fn(&mut Cluster) -> &mut Option<Failure>;
        let kinds: [(&str, Field); 8] = [
            ("nodes", |c| &mut c.nodes.failure),
            ("networkpolicies", |c| &mut c.policies.failure),
            ("pods", |c| &mut c.opted_out_pods.failure),
            ("configmaps", |c| &mut c.added_networks.failure),
            ("subnetclaims", |c| &mut c.claims.failure),
            ("ipamblocks", |c| &mut c.calico_blocks.failure),
            ("blockaffinities", |c| &mut c.calico_affinities.failure),
            ("ippools", |c| &mut c.calico_pools.failure),
        ];
        let mut all_down = healthy();
        assert_eq!(find(&all_down), []);
        for (name, field) in kinds {
            for failure in [Failure::Forbidden, Failure::Unavailable] {
                let mut cluster = healthy();
                *field(&mut cluster) = Some(failure("why".into()));
                let (_, message) = only_problem(&cluster);
                assert!(message.contains(&format!("watch {name}")), "{message}");
            }
            *field(&mut all_down) = Some(Failure::Unavailable("why".into()));
        }
        let (code, message) = only_problem(&all_down);
        assert_eq!(code, "ApiUnavailable");
        assert!(message.contains(&listed(kinds.map(|(name, _)| name))));
        assert!(!opt_outs(&all_down).policies_unknown);
    }

    #[test]
    fn a_restored_list_that_was_forbidden_is_not_trusted() {
        let (mut saved, mut cluster) = (healthy(), Cluster::default());
        saved.policies.failure = Some(Failure::Forbidden("why".into()));
        cluster.restore(saved);
        assert!(opt_outs(&cluster).policies_unknown);
    }

    #[test]
    fn unknown_policies_are_reported_and_do_not_stop_the_node() {
        let (mut saved, mut restored) = (healthy(), Cluster::default());
        saved.policies.items = None;
        saved.policies.failure = Some(Failure::Unavailable("why".into()));
        restored.restore(saved.clone());
        for cluster in [saved, restored] {
            assert!(cluster.is_complete() && opt_outs(&cluster).policies_unknown);
            let codes = Vec::from_iter(find(&cluster).into_iter().map(|problem| problem.code));
            assert_eq!(codes, ["ApiUnavailable", "PoliciesUnknown"]);
        }
    }
}
