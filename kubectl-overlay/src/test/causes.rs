//! Why a check failed, judged by which others passed, and by what the agents know.

use std::collections::BTreeMap;

use overlay_agent::desk::trial::Trial;

use super::checks::{Check, Kind, Sender};
use super::site::Station;
use crate::answers::{Path, Route};
use crate::fleet::Fleet;

/// By the two nodes.
type Obstacles = BTreeMap<(String, String), String>;

pub async fn find(fleet: &Fleet, stations: &[Station<'_>], checks: &mut [Check]) {
    let mut obstacles = Obstacles::new();
    for (from, to) in stations
        .iter()
        .flat_map(|from| stations.iter().map(move |to| (from, to)))
    {
        let pair = (from.member.name.clone(), to.member.name.clone());
        if checks.iter().any(|it| {
            (&it.from, &it.to) == (&pair.0, &pair.1) && it.kind == Kind::Pod && it.failure.is_some()
        }) {
            let route = fleet
                .ask::<Route>(
                    from.member,
                    &[
                        "route",
                        &from.open[0].to_string(),
                        &to.guarded[0].to_string(),
                    ],
                )
                .await;
            let last_step = route
                .ok()
                .filter(|it| it.path == Path::None)
                .and_then(|mut it| it.steps.pop());
            obstacles.extend(last_step.map(|step| (pair, step)));
        }
    }
    let causes = Vec::from_iter(
        checks
            .iter()
            .map(|it| it.failure.as_ref().map(|_| cause(it, checks, &obstacles))),
    );
    for (check, cause) in checks.iter_mut().zip(causes) {
        check.cause = cause;
    }
}

fn cause(failed: &Check, all: &[Check], obstacles: &Obstacles) -> String {
    let (from, to) = (&failed.from, &failed.to);
    let small_ones_fail = |kind| {
        let same_way = all
            .iter()
            .filter(|it| (it.kind, &it.from, &it.to) == (kind, from, to));
        same_way
            .filter(|it| !it.full_sized)
            .any(|it| it.failure.is_some())
    };
    let text = match failed.kind {
        _ if matches!(failed.trial, Some(Trial::Denied(_))) => "a NetworkPolicy is not enforced. Fix: `kubectl overlay doctor` shows why; a ClusterNetworkPolicy that accepts the traffic does this too",
        Kind::Encryption => "the nodes do not use WireGuard with each other. Fix: finish the change of --encryption; `kubectl overlay doctor` names a blocked port or a wrong key",
        _ if small_ones_fail(Kind::Pod) => obstacles.get(&(from.clone(), to.clone())).map_or(
            "pods cannot reach each other. Fix: run `kubectl overlay doctor`, and check the firewalls between the nodes and any cluster-wide policy",
            String::as_str,
        ),
        kind if !small_ones_fail(kind) => "small packets pass and full-sized ones do not, so some link has a smaller MTU. Fix: raise it, or give the agents a lower --mtu",
        Kind::Node if failed.sender == Sender::Pod => "a pod cannot reach its own node. Fix: let the host's firewall accept packets from the pod network",
        Kind::Pod | Kind::Node => "pods can be reached from pods, but not from the node. Fix: let the hosts' firewalls send to and forward for the pod network",
        Kind::Service | Kind::NodePort if small_ones_fail(Kind::Service) => "the pod can be reached, but not through its Service. Fix: check that kube-proxy runs, and read its log",
        Kind::Service | Kind::NodePort => "the ClusterIP works, but not the NodePort. Fix: check that kube-proxy runs and that its nodePortAddresses has the node's address, and open the NodePort range between the nodes",
        Kind::Dns => "the cluster's DNS gives no right answer. Fix: check its pods, and `kubectl overlay explain POD svc/kube-system/kube-dns:53 --protocol udp`",
        Kind::Policy => "a connection that policy allows is dropped. Fix: `kubectl overlay doctor` shows why; a ClusterNetworkPolicy may deny it too",
    };
    text.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cause of the last failure, where these kinds fail with these sizes.
    fn blame(failing: &[(Kind, usize)], obstacles: &Obstacles) -> String {
        let mut checks = Vec::new();
        for (kind, size) in Kind::ALL
            .into_iter()
            .flat_map(|kind| [(kind, 8), (kind, 1400)])
        {
            let mut check = Check::new(
                kind,
                ["a", "b"],
                Sender::Pod,
                Trial::Udp(([10, 0, 0, 1], 1).into(), size),
            );
            check.failure = failing.contains(&(kind, size)).then(|| "no answer".into());
            checks.push(check);
        }
        cause(
            checks.iter().rfind(|it| it.failure.is_some()).unwrap(),
            &checks,
            obstacles,
        )
    }

    #[test]
    fn a_failure_is_blamed_on_the_lowest_layer_that_fails() {
        let none = Obstacles::new();
        for (failing, words) in [
            (
                &[(Kind::Pod, 8), (Kind::Service, 8)][..],
                "pods cannot reach each other",
            ),
            (&[(Kind::Pod, 1400), (Kind::NodePort, 1400)], "smaller MTU"),
            (
                &[(Kind::Service, 8), (Kind::NodePort, 8)],
                "not through its Service",
            ),
            (
                &[(Kind::NodePort, 8), (Kind::NodePort, 1400)],
                "not the NodePort",
            ),
            (&[(Kind::Policy, 8)], "policy allows"),
        ] {
            assert!(blame(failing, &none).contains(words), "{failing:?}");
        }
        let known = Obstacles::from([(("a".into(), "b".into()), "UDP 8472 is blocked".into())]);
        assert_eq!(
            blame(&[(Kind::Pod, 8), (Kind::Policy, 8)], &known),
            "UDP 8472 is blocked"
        );
    }
}
