//! Carries a pod's packet to the pod that it is addressed to, or to a Service's backend.

use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::services::Reply;
use overlay_common::tables::{Pod, Route};
use overlay_common::wire::Ethernet;

use crate::maps::Family;
use crate::packet::Skb;
use crate::policy::{self, Ruling};
use crate::services::{self, replies, requests};
use crate::shared::Shared;
use crate::transport::Flow;
use crate::{Verdict, dials, encap, kernel, route, stack_flows};

/// What is left to do for a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rest {
    /// It took the fast path, or policy refused it.
    Carried,
    Nothing,
    /// Its source address is not its sender's.
    OtherSource,
    /// It may begin a flow to a Service.
    NotToPod,
    /// The same, but its length or TTL needs the kernel path.
    UnfitAndNotToPod,
    /// It is of a Service flow whose copy in conntrack must see it.
    ForConntrack,
    /// It has its backend's address by now.
    Translated,
    /// It looks like one of a Service flow on the wire.
    Twin,
    /// It is no plain TCP, UDP or ping.
    Irregular,
}

/// Where the fast path takes a packet.
#[derive(Clone, Copy)]
enum Destination<A: 'static> {
    Pod(&'static Shared<Pod>),
    Node(&'static Shared<Route<A>>),
}

impl<A: Family> Destination<A> {
    /// With no look at the peer table.
    #[inline(always)]
    fn near(address: &A, now: u64) -> Option<Self> {
        (route::cached(address, now).map(Self::Node)).or_else(|| address.pod().map(Self::Pod))
    }

    #[inline(always)]
    fn far(address: &A, now: u64) -> Option<Self> {
        route::start(address, now).ok().map(Self::Node)
    }
}

/// What became of a packet.
#[derive(Clone, Copy)]
pub struct Passed {
    pub outcome: Outcome,
    pub code: i32,
    pub rest: Rest,
}

impl Passed {
    #[inline(always)]
    fn set(&mut self, result: Result<Verdict, Outcome>) {
        match result {
            Ok(Verdict { outcome, code }) => {
                (self.outcome, self.code, self.rest) = (outcome, code, Rest::Carried);
            }
            Err(outcome) => self.outcome = outcome,
        }
    }
}

/// Where a packet goes. It is no enum, since the verifier refuses to copy the unset part of one.
struct Way<A: 'static> {
    /// At most one of these two is set. With neither, the packet takes the kernel path.
    route: Option<&'static Shared<Route<A>>>,
    neighbour: Option<&'static Shared<Pod>>,
    /// If it is from a Service's backend on this node.
    reply: Option<&'static Shared<Reply>>,
}

/// `is_opened` is true if the packet has just been given a Service flow.
#[inline(always)]
pub fn pass<A: Family>(skb: &mut Skb, is_opened: bool) -> Passed {
    let passed = &mut Passed {
        outcome: Outcome::NotToPod,
        code: 0,
        rest: Rest::Nothing,
    };
    let way = &mut Way::<A> {
        route: None,
        neighbour: None,
        reply: None,
    };
    decide(skb, is_opened, way, passed);
    // Testing both pointers at once would OR them, which older verifiers refuse.
    if let Some(route) = way.route {
        if is_allowed::<A>(skb, false, passed) {
            to_other_node(skb, route, passed);
        }
    } else if let Some(neighbour) = way.neighbour
        && is_allowed::<A>(skb, true, passed)
    {
        passed.set(to_same_node::<A>(skb, neighbour, way.reply));
    }
    *passed
}

#[inline(always)]
fn is_allowed<A: Family>(skb: &Skb, is_for_this_node: bool, passed: &mut Passed) -> bool {
    match policy::judge_sent::<A>(skb, is_for_this_node) {
        Ruling::Allowed => return true,
        Ruling::ForTheRules => passed.set(Err(Outcome::UntrackedDial)),
        Ruling::Denied | Ruling::NoRoom => passed.set(Ok(Verdict::REFUSED)),
    }
    false
}

/// Translates the packet, if it is for a Service.
#[inline(never)]
fn decide<A: Family>(skb: &mut Skb, is_opened: bool, way: &mut Way<A>, passed: &mut Passed) {
    if let Err(outcome) = find_way(skb, is_opened, way, &mut passed.rest) {
        passed.outcome = outcome;
    }
}

/// `None` unless the source address is the sender's own.
#[inline(always)]
pub fn sender<A: Family>(skb: &Skb) -> Option<&'static Shared<Pod>> {
    let pod = skb.bytes().at::<A::Header>(Ethernet::LEN)?.source().pod();
    pod.filter(|pod| pod.get().ifindex == skb.ifindex())
}

#[inline(always)]
fn find_way<A: Family>(
    skb: &mut Skb,
    is_opened: bool,
    way: &mut Way<A>,
    rest: &mut Rest,
) -> Result<(), Outcome> {
    let Some(pod) = sender::<A>(skb) else {
        *rest = Rest::OtherSource;
        return Err(Outcome::SpoofedSource);
    };
    let (bytes, now) = (skb.bytes(), kernel::now());
    let ip: &A::Header = bytes.at(Ethernet::LEN).ok_or(Outcome::NotIp)?;
    let mut flow = Flow::<A>::of_plain_packet(bytes, Ethernet::LEN, ip)
        .inspect_err(|_| *rest = Rest::Irregular)?;
    let fitness = fitness(ip, skb.length());

    // The cheapest lookups come first, and the trie last.
    let mut destination = Destination::near(&flow.tuple.destination, now);
    let entry = (destination
        .is_none()
        .then(|| requests::find(&flow, is_opened)))
    .flatten();
    if let Some(entry) = entry {
        if !requests::follow(entry, &flow, now) {
            *rest = Rest::ForConntrack;
            return Err(Outcome::NotToPod);
        }
        if !requests::translate(skb, &mut flow, entry) {
            return Err(Outcome::RewriteFailed);
        }
        *rest = Rest::Translated;
        destination = Destination::near(&flow.tuple.destination, now);
    }
    let Some(destination) = destination.or_else(|| Destination::far(&flow.tuple.destination, now))
    else {
        *rest = match (*rest, fitness) {
            (Rest::Translated, _) => Rest::Translated,
            (_, Ok(())) => Rest::NotToPod,
            (_, Err(_)) => Rest::UnfitAndNotToPod,
        };
        return Err(Outcome::NotToPod);
    };

    let reply = match destination {
        Destination::Pod(_) if entry.is_none() => replies::follow(&flow, now),
        _ => None,
    };
    if entry.is_none() && reply.is_none() {
        admit_direct(skb, &flow, pod, now, rest)?;
    }
    stack_flows::check_pod(flow.tuple.source, pod).and(fitness)?;
    match destination {
        Destination::Node(route) => way.route = Some(route),
        Destination::Pod(neighbour) => {
            stack_flows::check_pod(flow.tuple.destination, neighbour)?;
            (way.neighbour, way.reply) = (Some(neighbour), reply);
        }
    }
    Ok(())
}

#[inline(never)]
fn to_other_node<A: Family>(skb: &mut Skb, route: &Shared<Route<A>>, passed: &mut Passed) {
    let flow = Flow::of_frame(skb.bytes()).ok_or(Outcome::Malformed);
    passed.set(flow.and_then(|flow| encap::send(skb, &flow, route)));
}

#[inline(always)]
fn fitness(ip: &impl IpHeader, frame_length: u32) -> Result<(), Outcome> {
    if ip.length() + Ethernet::LEN as u32 != frame_length {
        return Err(Outcome::Malformed);
    }
    if ip.ttl() <= 1 {
        return Err(Outcome::TtlExpired);
    }
    Ok(())
}

/// The checks on a packet that is of no flow that we translate.
#[inline(always)]
fn admit_direct<A: Family>(
    skb: &Skb,
    flow: &Flow<A>,
    pod: &Shared<Pod>,
    now: u64,
    rest: &mut Rest,
) -> Result<(), Outcome> {
    if services::port_is_used(flow.source()) && requests::is_twin(flow) {
        *rest = Rest::Twin;
        return Err(Outcome::Translated);
    }
    if stack_flows::contains(flow) {
        return Err(Outcome::Translated);
    }
    (dials::record_direct(skb, flow, pod, now).then_some(())).ok_or(Outcome::UntrackedDial)
}

#[inline(always)]
fn to_same_node<A: Family>(
    skb: &mut Skb,
    neighbour: &Shared<Pod>,
    reply: Option<&Shared<Reply>>,
) -> Result<Verdict, Outcome> {
    if reply.is_some_and(|reply| !replies::undo::<A>(skb, reply)) {
        return Err(Outcome::RewriteFailed);
    }
    let (mut bytes, neighbour) = (skb.bytes_mut(), neighbour.get());
    let ip: &mut A::Header = bytes.at(Ethernet::LEN).ok_or(Outcome::Malformed)?;
    ip.decrement_ttl();
    *bytes.at(0).ok_or(Outcome::Malformed)? =
        Ethernet::carrying::<A>(neighbour.host_mac, neighbour.mac);
    Ok(Verdict {
        outcome: Outcome::Local,
        code: kernel::deliver(neighbour.ifindex),
    })
}
