//! Says which other kinds of policy keep pods on the kernel path.

use std::collections::BTreeSet;

use super::api_problems::KERNEL_PATH;
use crate::model::cluster::{Cluster, Failure};
use crate::model::code::Code;
use crate::model::other_policy::{ALL_NAMESPACES, OtherPolicy, PolicyKind};
use crate::model::problem::Problem;

/// One for each kind, however many objects it has.
pub fn problems(cluster: &Cluster) -> BTreeSet<Problem> {
    let policies = Vec::from_iter(OtherPolicy::all_in(&cluster.policies));
    let problem = |policy: &OtherPolicy| match policy {
        OtherPolicy::Covers(kind, _) => {
            let everywhere = OtherPolicy::Covers(*kind, ALL_NAMESPACES.into());
            covering(*kind, policies.contains(&everywhere))
        }
        OtherPolicy::Unreadable(kind, failure) => {
            let resource = kind.resource();
            unreadable(&resource, failure, &format!("list and watch on {resource}"))
        }
        OtherPolicy::Undiscovered(failure) => unreadable(
            "which kinds of policy the cluster has",
            failure,
            "get on /apis and /apis/*",
        ),
    };
    policies.iter().map(problem).collect()
}

/// Whether it says of ClusterNetworkPolicies that overlay does not enforce them.
pub fn is_of_enforced_kind(problem: &Problem) -> bool {
    problem.code == Code::OtherPolicyKind.name()
        && [true, false]
            .map(|all| covering(PolicyKind::Cluster, all))
            .contains(problem)
}

fn covering(kind: PolicyKind, covers_all: bool) -> Problem {
    let effect = match covers_all {
        true => KERNEL_PATH,
        false => "pods in the namespaces that it covers use the slower kernel path",
    };
    let advice = match kind.is_calicos() {
        true => {
            "Calico enforces these only on pods that it started: rewrite them as NetworkPolicies, \
             then delete them"
        }
        false => "none needed if an enforcer such as kube-network-policies runs",
    };
    let (name, resource) = (kind.name(), kind.resource());
    Code::OtherPolicyKind.warning(
        format!("the cluster has {name}, which overlay does not enforce, so {effect}"),
        format!("{advice}. `kubectl get -A {resource}` lists them"),
    )
}

fn unreadable(what: &str, failure: &Failure, right: &str) -> Problem {
    match failure {
        Failure::Unavailable(why) => Code::PoliciesUnknown.warning(
            format!("cannot read {what} ({why}), so {KERNEL_PATH}"),
            "check the API server's log and `kubectl get apiservices`; pods return to the fast \
             path once it answers",
        ),
        _ => Code::MissingPermission.warning(
            format!("the agent may not read {what}, so {KERNEL_PATH}"),
            format!(
                "grant its ServiceAccount {right}: apply deploy/overlay.yaml or the chart again"
            ),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compile::local::opt_outs;
    use crate::model::lease::Lease;

    fn cluster(policies: &[OtherPolicy]) -> Cluster {
        let mut cluster = Cluster::offline();
        cluster.policies.items = Some([("bank/deny".into(), "bank".into())].into());
        OtherPolicy::replace_all(&mut cluster.policies, policies);
        cluster
    }

    fn reason(cluster: &Cluster, namespace: &str) -> Option<&'static str> {
        opt_outs(cluster).reason(&Lease {
            pod_namespace: namespace.into(),
            ..Lease::default()
        })
    }

    #[test]
    fn m10_each_kind_is_named_for_the_pods_that_it_may_cover() {
        for kind in PolicyKind::ALL {
            let covers = |namespace: &str| OtherPolicy::Covers(kind, namespace.into());
            let mut narrow = cluster(&[covers("shop"), covers("mall")]);
            assert_eq!(reason(&narrow, "shop"), Some(kind.reason()));
            assert_eq!(reason(&narrow, "other"), None);
            assert!(reason(&narrow, "").is_some());

            let wide = cluster(&[covers("shop"), covers(ALL_NAMESPACES)]);
            assert_eq!(reason(&wide, "other"), Some(kind.reason()));
            for cluster in [&narrow, &wide] {
                let [problem] = Vec::from_iter(problems(cluster)).try_into().unwrap();
                assert!(problem.message.contains(kind.name()), "{problem:?}");
            }
            assert!(OtherPolicy::replace_all(&mut narrow.policies, &[]));
            assert_eq!(narrow, cluster(&[]));
        }
    }

    #[test]
    fn m10_what_cannot_be_read_covers_every_pod() {
        for (failure, code) in [
            (Failure::Forbidden("why".into()), "MissingPermission"),
            (Failure::Unavailable("why".into()), "PoliciesUnknown"),
        ] {
            let of_kind = OtherPolicy::Unreadable(PolicyKind::Admin, failure.clone());
            for policy in [of_kind, OtherPolicy::Undiscovered(failure)] {
                let cluster = cluster(&[policy]);
                assert!(reason(&cluster, "other").is_some());
                assert!(problems(&cluster).iter().map(|p| &p.code).eq([code]));
            }
        }
    }
}
