//! The fast path. Entry points are named by where a packet comes from, and only they turn an
//! [`Outcome`] into a verdict for the kernel.

#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]

mod any_packet;
mod decap;
mod deliver;
mod dials;
mod direct;
mod encap;
mod features;
mod forward;
mod from_pod;
mod from_stack;
mod ip_tunnel;
mod kernel;
mod maps;
mod marks;
mod packet;
mod policy;
mod report;
mod route;
mod services;
mod shared;
mod stack_flows;
mod sweep;
mod transport;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use overlay_common::address::{Ipv4, Ipv6};
use overlay_common::outcome::{Action, Outcome};
use overlay_common::sweep::DONE;
use overlay_common::tables::Settings;
use overlay_common::tap::TapEvent;
use overlay_common::wire::{ETHERTYPE_IPV4, ETHERTYPE_IPV6};

use crate::maps::Family;
use crate::packet::{Skb, XdpBuffer};
use crate::report::Report;
use crate::shared::Shared;

/// `TC_ACT_UNSPEC`. Unlike `TC_ACT_OK`, it lets the next program on the hook see the packet.
const NEXT: i32 = -1;
const SHOT: i32 = 2;

/// What a path did with a packet that is ours.
struct Verdict {
    outcome: Outcome,
    code: i32,
}

impl Verdict {
    /// A drop by policy, which has no outcome and is reported already.
    const REFUSED: Self = Self {
        outcome: Outcome::Malformed,
        code: i32::MAX,
    };

    /// `came_as` is the packet's framing when it arrived.
    #[inline(always)]
    fn conclude(self, skb: &Skb, length: u32, came_as: u32) -> i32 {
        if self.code == Self::REFUSED.code {
            return SHOT;
        }
        let (outcome, length_now) = (self.outcome, || skb.length());
        let framing = || match outcome {
            Outcome::Encap if skb.tc_index() != from_stack::NOT_FROM_STACK => TapEvent::IN_VXLAN,
            _ if outcome.action() == Action::Fast => TapEvent::FRAME,
            _ => came_as,
        };
        Report {
            outcome,
            length,
            length_now,
            framing,
        }
        .send(skb);
        self.code
    }
}

impl From<Outcome> for Verdict {
    /// For a packet that leaves the fast path.
    #[inline(always)]
    fn from(outcome: Outcome) -> Self {
        let code = match outcome.action() {
            Action::Drop => SHOT,
            _ => NEXT,
        };
        Self { outcome, code }
    }
}

/// TC ingress of a pod's veth.
#[classifier]
#[inline(always)]
pub fn overlay_pod(context: TcContext) -> i32 {
    let mut skb = Skb::new(context);
    let length = skb.length();
    let verdict = from_pod::handle(&mut skb).unwrap_or_else(Verdict::from);
    verdict.conclude(&skb, length, TapEvent::FRAME)
}

/// TC ingress of the NIC.
#[classifier]
#[inline(always)]
pub fn overlay_wire(context: TcContext) -> i32 {
    let mut skb = Skb::new(context);
    let Some(settings) = maps::node_settings().filter(|_| skb.is_for_this_device()) else {
        return NEXT;
    };
    let length = skb.length();
    let arrival = match skb.ethertype() {
        ETHERTYPE_IPV4 => from_wire::<Ipv4>(&mut skb, settings),
        ETHERTYPE_IPV6 => from_wire::<Ipv6>(&mut skb, settings),
        _ => return NEXT,
    };
    let (result, came_as) = match arrival {
        Arrival::Uncounted(code) => return code,
        Arrival::Tunnelled(result) => (result, TapEvent::IN_VXLAN),
        Arrival::Direct(result) => (result, TapEvent::FRAME),
    };
    arrive(&skb, result, length, came_as)
}

/// TC ingress of the WireGuard and IPIP devices.
#[classifier]
pub fn overlay_ip_in(context: TcContext) -> i32 {
    let mut skb = Skb::new(context);
    let length = skb.length();
    let result = match skb.ethertype() {
        ETHERTYPE_IPV4 => ip_tunnel::receive::<Ipv4>(&mut skb),
        ETHERTYPE_IPV6 => ip_tunnel::receive::<Ipv6>(&mut skb),
        _ => return NEXT,
    };
    arrive(&skb, result, length, TapEvent::BARE_IP)
}

#[inline(always)]
fn arrive(skb: &Skb, result: Result<Verdict, Outcome>, length: u32, came_as: u32) -> i32 {
    let result = result.inspect_err(|&outcome| stack_flows::mark_hand_off(skb, outcome));
    result
        .unwrap_or_else(Verdict::from)
        .conclude(skb, length, came_as)
}

enum Arrival {
    Tunnelled(Result<Verdict, Outcome>),
    Direct(Result<Verdict, Outcome>),
    /// Not ours, or counted by XDP.
    Uncounted(i32),
}

#[inline(always)]
fn from_wire<A: Family>(skb: &mut Skb, settings: &Shared<Settings>) -> Arrival {
    if let Some(code) = decap::deliver_from_xdp::<A>(skb, settings) {
        Arrival::Uncounted(code)
    } else if let Some(result) = decap::by_tc::<A>(skb, settings) {
        Arrival::Tunnelled(result)
    } else if settings.get().direct_routing != 0
        && let Some(result) = direct::receive::<A>(skb)
    {
        Arrival::Direct(result)
    } else {
        Arrival::Uncounted(NEXT)
    }
}

/// Native XDP on the NIC. What it does not strip or drop goes on to [`overlay_wire`], which counts it.
#[xdp(frags)]
pub fn overlay_xdp(context: XdpContext) -> u32 {
    let mut buffer = XdpBuffer::new(context);
    let length = buffer.length();
    let (outcome, code) = match decap::by_xdp(&mut buffer) {
        Some(Ok(())) => (Outcome::DecapXdp, XDP_PASS),
        Some(Err(outcome)) if outcome.action() == Action::Drop => (outcome, XDP_DROP),
        _ => return XDP_PASS,
    };
    let length_now = || buffer.length();
    let framing = || match outcome {
        Outcome::DecapXdp => TapEvent::FRAME,
        _ => TapEvent::IN_VXLAN,
    };
    Report {
        outcome,
        length,
        length_now,
        framing,
    }
    .send(&buffer);
    code
}

/// TC egress of the VXLAN devices and of each pod's veth: records NATed flows as they leave the
/// host stack, and judges what nftables has not.
#[classifier]
pub fn overlay_stack(context: TcContext) -> i32 {
    let mut skb = Skb::new(context);
    if !policy::lets_out_of_stack(&mut skb) {
        return SHOT;
    }
    let result = from_stack::at_own_device(&mut skb);
    leave_stack(&skb, result, TapEvent::FRAME)
}

/// TC egress of the NIC, where they also leave it with direct routing.
#[classifier]
pub fn overlay_direct(context: TcContext) -> i32 {
    let mut skb = Skb::new(context);
    let result = from_stack::at_nic(&mut skb);
    leave_stack(&skb, result, TapEvent::FRAME)
}

/// TC egress of the WireGuard and IPIP devices, likewise.
#[classifier]
pub fn overlay_ip_out(context: TcContext) -> i32 {
    let mut skb = Skb::new(context);
    let result = from_stack::at_ip_tunnel(&mut skb);
    leave_stack(&skb, result, TapEvent::BARE_IP)
}

#[inline(always)]
fn leave_stack(skb: &Skb, result: Result<(), Outcome>, came_as: u32) -> i32 {
    match result {
        Ok(()) => NEXT,
        Err(outcome) => Verdict::from(outcome).conclude(skb, skb.length(), came_as),
    }
}

/// Attached nowhere: the agent runs it on a request, in place of a packet.
#[classifier]
pub fn overlay_sweep(context: TcContext) -> i32 {
    sweep::serve(&Skb::new(context)).map_or(SHOT, |()| DONE as i32)
}

/// The same for the flows of Services.
#[classifier]
pub fn overlay_nat(context: TcContext) -> i32 {
    services::upkeep::serve(&Skb::new(context)) as i32
}

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that could panic does not load.
    loop {}
}

/// `bpf_fib_lookup` is offered only to programs with a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
