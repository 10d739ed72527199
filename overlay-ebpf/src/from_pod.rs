//! Checks the source of each packet that a pod sends, and readies those that take the kernel path.

use overlay_common::address::{Ipv4, Ipv6, Mac};
use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::wire::{ETHERTYPE_ARP, ETHERTYPE_IPV4, ETHERTYPE_IPV6, Ethernet, Tcp};

use crate::forward::{self, Rest};
use crate::maps::Family;
use crate::packet::Skb;
use crate::services::{self, irregular, requests};
use crate::transport::Flow;
use crate::{Verdict, dials, features, kernel, marks, policy, route, stack_flows};

#[inline(always)]
pub fn handle(skb: &mut Skb) -> Result<Verdict, Outcome> {
    match skb.ethertype() {
        // The tag would end up on the outer frame, and let the pod choose the underlay's VLAN.
        _ if skb.has_vlan_tag() => Err(Outcome::NotIp),
        ETHERTYPE_IPV4 => handle_ip::<Ipv4>(skb),
        ETHERTYPE_IPV6 => handle_ip::<Ipv6>(skb),
        ETHERTYPE_ARP => {
            const SENDER_ADDRESS: usize = Ethernet::LEN + 14;
            if let Some(sender) = skb.copy_at::<Ipv4>(SENDER_ADDRESS) {
                learn_mac(skb, &sender);
            }
            Err(Outcome::OtherProtocol)
        }
        // Handing these on would let stacked VLAN tags carry a forged source past the check.
        _ => Err(Outcome::NotIp),
    }
}

/// A pod may change its MAC, or hand its address to a virtual machine behind a bridge.
#[inline(always)]
fn learn_mac(skb: &Skb, address: &impl Family) {
    const SOURCE_MAC: usize = 6;
    if let Some(pod) = address.pod()
        && pod.get().ifindex == skb.ifindex()
        && let Some(mac) = skb.copy_at::<Mac>(SOURCE_MAC)
    {
        pod.mac().set(mac);
    }
}

/// An administrator lets a pod send from other addresses by routing them to it. The kernel path has
/// the same rule.
#[inline(never)]
fn from_other_address<A: Family>(skb: &Skb) -> Outcome {
    let Some(source) = &header::<A>(skb).map(IpHeader::source) else {
        return Outcome::NotIp;
    };
    if is_link_local_or_unspecified(source) {
        Outcome::OtherProtocol
    } else if source.pod().is_none() && kernel::is_behind_sender(skb, source) {
        Outcome::NotFromPod
    } else {
        Outcome::SpoofedSource
    }
}

/// Neighbour discovery comes from such addresses, and the host forwards nothing that does.
#[inline(always)]
fn is_link_local_or_unspecified<A: Family>(source: &A) -> bool {
    A::IS_V6
        && (u32::from_be(source.words()[0]) >> 22 == 0xfe80 >> 6 || source.matches(&A::default()))
}

/// A chain of calls may use 512 bytes of stack, so the steps run one after the other.
#[inline(always)]
fn handle_ip<A: Family>(skb: &mut Skb) -> Result<Verdict, Outcome> {
    skb.pull(Ethernet::LEN + A::Header::LEN + Tcp::LEN);
    if !features::has_pods::<A>() {
        return Err(from_other_address::<A>(skb));
    }
    let mut passed = forward::pass::<A>(skb, false);
    let is_worth_another = match passed.rest {
        Rest::NotToPod | Rest::UnfitAndNotToPod => {
            let is_fit = passed.rest == Rest::NotToPod && !policy::is_being_updated();
            services::open::<A>(skb, is_fit)
        }
        Rest::Twin => !move_if_twin::<A>(skb),
        _ => false,
    };
    if is_worth_another {
        passed = forward::pass::<A>(skb, true);
    }
    let mut outcome = passed.outcome;
    match passed.rest {
        Rest::Carried => {
            let code = passed.code;
            return Ok(Verdict { outcome, code });
        }
        Rest::OtherSource => return Err(from_other_address::<A>(skb)),
        Rest::Nothing | Rest::Twin => {}
        Rest::NotToPod | Rest::UnfitAndNotToPod | Rest::ForConntrack => protect_ports::<A>(skb),
        Rest::Translated => requests::hand_off::<A>(skb),
        Rest::Irregular => {
            let is_for_pod = is_for_pod::<A>(skb);
            if irregular::from_pod::<A>(skb, is_for_pod) {
                outcome = Outcome::Translated;
            } else if !is_for_pod {
                outcome = Outcome::NotToPod;
            }
        }
    }
    stack_flows::mark_hand_off(skb, outcome);
    match policy::lets_hand_off::<A>(skb) {
        true => Err(outcome),
        false => Ok(Verdict::REFUSED),
    }
}

#[inline(always)]
fn header<A: Family>(skb: &Skb) -> Option<&A::Header> {
    skb.bytes().at(Ethernet::LEN)
}

#[inline(never)]
fn is_for_pod<A: Family>(skb: &Skb) -> bool {
    // Where a pod solicits its gateway.
    const SOLICITED_NODES: u32 = 0xff02_0000;
    header::<A>(skb).is_some_and(|ip| {
        let destination = ip.destination();
        if A::IS_V6 && destination.words()[0] == SOLICITED_NODES.to_be() {
            learn_mac(skb, &ip.source());
        }
        destination.pod().is_some() || route::to(&destination, kernel::now()).is_ok()
    })
}

#[inline(never)]
fn move_if_twin<A: Family>(skb: &Skb) -> bool {
    Flow::<A>::of_frame(skb.bytes()).is_some_and(|flow| requests::move_if_twin(skb, &flow))
}

/// Conntrack knows neither direct flows nor our new ones, and must keep kube-proxy's off their ports.
#[inline(never)]
fn protect_ports<A: Family>(skb: &Skb) {
    if let Some(pod) = forward::sender::<A>(skb)
        && let Some(flow) = Flow::<A>::of_frame(skb.bytes())
        && (services::port_is_used(flow.source())
            || dials::source_port_is_in_direct_use(skb, &flow, pod, kernel::now()))
    {
        skb.set_mark(skb.mark() | marks::remap_port());
    }
}
