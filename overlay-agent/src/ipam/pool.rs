//! The order in which addresses are offered.

use std::net::IpAddr;

use crate::model::subnet::Subnet;

/// The index of the first pod address in a subnet: after the tunnel's and the gateway's.
const FIRST: u128 = 2;

/// Every pod address once, starting after `last`. Going round keeps a freed address unused for as
/// long as possible, while conntrack and Endpoints may still remember it.
pub fn candidates(subnets: &[Subnet], last: Option<IpAddr>) -> impl Iterator<Item = IpAddr> + '_ {
    let place = |(position, subnet): (usize, &Subnet)| Some((position, subnet.index_of(last?)?));
    let resume = subnets.iter().enumerate().find_map(place);
    let (position, split) = resume.map_or((0, FIRST), |(at, index)| (at, (index + 1).max(FIRST)));
    let span = |subnet: &Subnet, from: u128, to: u128| {
        let subnet = *subnet;
        (from..to.min(FIRST + subnet.pod_capacity())).map(move |index| subnet.nth(index))
    };
    let (before, rest) = subnets.split_at(position);
    let (current, after) = rest.split_at(rest.len().min(1));
    let others = after.iter().chain(before);
    (current.iter().flat_map(move |s| span(s, split, u128::MAX)))
        .chain(others.flat_map(move |s| span(s, FIRST, u128::MAX)))
        .chain(current.iter().flat_map(move |s| span(s, FIRST, split)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_pod_address_is_offered_once_and_the_last_one_last(
            prefixes in prop::collection::vec(26..=30u8, 0..4),
            last in prop::option::of((0..5u8, 0..70u8)),
        ) {
            let address = |third, host| IpAddr::from([10, 71, third, host]);
            let subnets: Vec<_> = (0..).zip(&prefixes)
                .filter_map(|(third, &prefix)| Subnet::around(address(third, 0), prefix))
                .collect();
            let expected: Vec<_> = (0..).zip(&prefixes)
                .flat_map(|(third, prefix)| (2..(1 << (32 - prefix)) - 1).map(move |host| address(third, host)))
                .collect();
            let last = last.map(|(third, host)| address(third, host));
            let mut offered: Vec<_> = candidates(&subnets, last).collect();
            if last.is_some_and(|last| expected.contains(&last)) {
                prop_assert_eq!(offered.last().copied(), last);
            }
            offered.sort();
            prop_assert_eq!(offered, expected);
        }
    }
}
