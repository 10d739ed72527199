//! The marks that output chains may give tunnel packets.

use crate::compile::marks::steering_marks;
use crate::model::family::Family;
use crate::model::steering::{MarkRule, Marker, Rule, Steering, Step, TunnelPacket};

const STEERS: u32 = 0x40;

/// On a host with `ip rule add fwmark 0x40/0x60`.
fn marks(chains: Vec<Vec<Rule>>, port: Option<u16>) -> Vec<u32> {
    let (family, value, mask) = (Family::V4, STEERS, 0x60);
    let steering = Steering {
        rules: vec![MarkRule {
            family,
            value,
            mask,
        }],
        markers: vec![Marker {
            name: "output".into(),
            family: None,
            chains,
        }],
    };
    let [source, destination] = [1, 2].map(|host| [192, 0, 2, host].into());
    let packet = port.map(|port| TunnelPacket {
        source,
        destination,
        port,
    });
    let found = steering_marks(&steering, family, packet);
    found.into_iter().map(|(mark, _)| mark).collect()
}

fn set(mark: u32) -> Rule {
    Step::set_xmark(mark, u32::MAX)
}

#[test]
fn m7c_a_mark_counts_if_some_way_through_the_chains_ends_with_it() {
    use Step::{Finish, Jump, Maybe, Never, Return};
    let when = |step, rule: Rule| [vec![step], rule].concat();
    for (chains, steers) in [
        (vec![vec![set(STEERS)]], true),
        (vec![vec![set(0x60)]], false),
        (vec![vec![set(STEERS), set(0)]], false),
        (vec![vec![set(STEERS), when(Maybe, set(0))]], true),
        (vec![vec![when(Never, set(STEERS))]], false),
        (vec![vec![vec![Maybe, Finish], set(STEERS)]], true),
        (
            vec![vec![vec![Jump(1)], set(STEERS)], vec![vec![Return]]],
            true,
        ),
        (
            vec![vec![vec![Jump(1)], set(STEERS)], vec![vec![Finish]]],
            false,
        ),
        (
            vec![vec![vec![Jump(1), Return], set(STEERS)], vec![]],
            false,
        ),
        (
            vec![vec![
                set(1),
                [Step::mark_is(1, 1, false), set(STEERS)].concat(),
            ]],
            true,
        ),
        (vec![vec![Step::set_unknown_mark()]], true),
    ] {
        let wanted = Vec::from_iter(steers.then_some(STEERS));
        assert_eq!(marks(chains.clone(), Some(8472)), wanted, "{chains:?}");
    }
}

#[test]
fn m7c_with_no_plan_any_port_may_be_the_tunnels() {
    let chains = || vec![vec![[Step::port_in(53..=53, false), set(STEERS)].concat()]];
    assert_eq!(marks(chains(), Some(8472)), [0; 0]);
    assert_eq!(marks(chains(), None), [STEERS]);
}

#[test]
fn m7c_chains_with_too_many_ways_through_them_may_give_any_mark() {
    let doubtful = |bit: u32| [vec![Step::Maybe], Step::set_xmark(1 << bit, 0)].concat();
    assert_eq!(
        marks(vec![(7..32).map(doubtful).collect()], Some(8472)),
        [STEERS]
    );
    assert_eq!(marks(vec![vec![vec![Step::Jump(0)]]], Some(8472)), [STEERS]);
}
