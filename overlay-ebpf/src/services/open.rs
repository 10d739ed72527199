//! Gives each new flow to a frontend its owner, and if that is us, its backend.

use overlay_common::flows::Dial;
use overlay_common::services::{BackendKey, Event, Reply, Translation, Tuple, flag, gate, widen};
use overlay_common::tables::Pod;
use overlay_common::wire::{Ethernet, PROTOCOL_TCP, PROTOCOL_UDP};

use super::flows::{self, Entry};
use crate::kernel::{self, Connection};
use crate::maps::{self, Family, Insertion};
use crate::packet::Skb;
use crate::shared::Shared;
use crate::transport::Flow;
use crate::{dials, forward, report, stack_flows};

/// A packet that may begin a flow, and the entry that it would get.
#[derive(Default)]
struct Opening<A> {
    key: Tuple<A>,
    new: Translation,
    is_syn: bool,
}

/// Whether the flow of a plain packet that is for no pod is ours, or becomes ours now.
#[inline(never)]
pub fn open<A: Family>(skb: &Skb, is_fit: bool) -> bool {
    let opening = &mut Opening::<A>::default();
    let choose = |opening: &mut Opening<A>| match forward::sender::<A>(skb) {
        Some(pod) if is_fit && stack_flows::check_pod(opening.key.source, pod).is_ok() => {
            choose(skb, opening, pod)
        }
        _ => Event::KernelPath,
    };
    read_plain(skb, opening) && settle(skb, opening, choose).is_some()
}

/// The entry of a packet that cannot make a flow ours, if it is ours already. Its transport header is at `transport`.
#[inline(never)]
pub fn find_or_leave<A: Family>(
    skb: &Skb,
    flow: &Flow<A>,
    transport: usize,
) -> Option<&'static Entry> {
    let opening = &mut Opening::<A>::default();
    read(skb, flow, transport, opening)?;
    settle(skb, opening, |_| Event::KernelPath)
}

#[inline(never)]
fn read_plain<A: Family>(skb: &Skb, opening: &mut Opening<A>) -> bool {
    let transport = Ethernet::LEN + size_of::<A::Header>();
    Flow::of_frame(skb.bytes()).is_some_and(|flow| read(skb, &flow, transport, opening).is_some())
}

#[inline(always)]
fn read<A: Family>(
    skb: &Skb,
    flow: &Flow<A>,
    transport: usize,
    into: &mut Opening<A>,
) -> Option<()> {
    const SEQUENCE: usize = 4;
    (into.key, into.is_syn) = (flow.tuple, flow.opens_connection);
    into.new.seen = kernel::now();
    if into.is_syn {
        into.new.sequence = u32::from_be_bytes(skb.copy_at(transport + SEQUENCE)?);
    }
    Some(())
}

#[inline(always)]
fn settle<A: Family>(
    skb: &Skb,
    opening: &mut Opening<A>,
    choose: impl FnOnce(&mut Opening<A>) -> Event,
) -> Option<&'static Entry> {
    let may_begin = opening.is_syn || opening.key.protocol == PROTOCOL_UDP.into();
    if let Some(entry) = A::nat_flow(&opening.key) {
        let (state, sequence) = (entry.state().load(), entry.get().sequence);
        let is_ours = state & flag::KUBE_PROXY == 0;
        let is_replaced = match opening.is_syn {
            true if is_ours => sequence != opening.new.sequence || flag::is_closed(state),
            true => sequence != opening.new.sequence && sequence != 0,
            // Only a SYN could make us take kube-proxy's connection, and none follows this packet.
            false => !is_ours && !may_begin,
        };
        if !is_replaced {
            entry.seen().set(opening.new.seen);
            return is_ours.then_some(entry);
        }
        opening.new.state = state & flag::MAY_HAVE_COPY;
        flows::remove(&opening.key, entry, state);
    }
    may_begin.then_some(())?;
    let since = maps::frontend(&opening.key.frontend())?.get().since;
    opening.new.state |= kernel::exact_now() & !flag::ALL;
    let event = if opening.new.seen >= maps::gate(gate::OPEN_UNTIL) {
        Event::Paused
    } else if since.max(maps::gate(gate::MISSED_AT)) >= maps::gate(gate::SEEDED_AT) {
        Event::Unseeded
    } else {
        choose(opening)
    };
    record(skb, opening, event)
}

/// With no agent nothing would remove the entry, so the next seeding makes it instead.
#[inline(never)]
fn record<A: Family>(
    skb: &Skb,
    Opening { key, new, .. }: &mut Opening<A>,
    mut event: Event,
) -> Option<&'static Entry> {
    if event != Event::Opened {
        new.state = new.state & !flag::ALL | flag::KUBE_PROXY;
    }
    let insertion = match event {
        Event::Paused => Insertion::Refused,
        _ => A::insert_nat_flow(key, new),
    };
    if insertion != Insertion::Done && event == Event::Opened {
        flows::remove_reply(key, new);
        event = Event::MapFull;
    }
    // Otherwise another CPU has just begun the flow, or is removing it.
    if insertion != Insertion::KeyExists {
        report::service_event(skb, event);
    }
    let entry = A::nat_flow(key).filter(|entry| entry.state().load() & flag::REMOVING == 0);
    if entry.is_none() {
        maps::note_missed_flow(new.seen);
    }
    entry.filter(|entry| entry.state().load() & flag::KUBE_PROXY == 0)
}

/// Picks a backend at random, and claims a way to it. Anything but `Opened` says why not.
#[inline(always)]
fn choose<A: Family>(skb: &Skb, opening: &mut Opening<A>, pod: &Shared<Pod>) -> Event {
    const PORTS_TRIED: usize = 3;
    const FIRST_PORT: u32 = 1024;
    // The agent deletes a list right after it has switched the frontend to the next.
    let event = match pick_backend(opening) {
        Event::Unseeded => pick_backend(opening),
        event => event,
    };
    if event != Event::Opened {
        return event;
    }
    opening.new.source_port = opening.key.source_port;
    for _ in 0..PORTS_TRIED {
        match claim(skb, opening, pod) {
            Insertion::Done => return Event::Opened,
            Insertion::Refused => return Event::MapFull,
            Insertion::KeyExists => {}
        }
        opening.new.source_port = (FIRST_PORT + kernel::random() % (0x1_0000 - FIRST_PORT)) as u16;
    }
    Event::NoPort
}

#[inline(never)]
fn pick_backend<A: Family>(Opening { key, new, .. }: &mut Opening<A>) -> Event {
    let backend = maps::frontend(&key.frontend()).and_then(|frontend| {
        let (list, count) = (frontend.get().list, frontend.get().count);
        let index = u64::from(kernel::random()).wrapping_mul(count) >> 32;
        maps::backend(&BackendKey { list, index })
    });
    let Some(backend) = backend.map(Shared::get) else {
        return Event::Unseeded;
    };
    (new.backend, new.backend_port) = (backend.address, backend.port as u16);
    let address = new.on_wire(key).destination;
    let is_fast = match address.pod() {
        Some(_) if address.matches(&key.source) => return Event::Hairpin,
        Some(neighbour) => stack_flows::check_pod(address, neighbour).is_ok(),
        None => (address.peer()).is_some_and(|peer| peer.get().has_fast_path()),
    };
    match is_fast {
        true => Event::Opened,
        false => Event::KernelPath,
    }
}

/// `KeyExists` if any other flow looks the same on the wire: kube-proxy's, a direct one or ours.
#[inline(never)]
fn claim<A: Family>(skb: &Skb, opening: &Opening<A>, pod: &Shared<Pod>) -> Insertion {
    let Opening { key, new, .. } = opening;
    let reply_key = &new.on_wire(key).reversed();
    let is_direct = match key.protocol as u8 {
        PROTOCOL_TCP => has_socket(skb, reply_key, pod),
        _ => dials::udp_port_is_in_direct_use(reply_key.to(), new.seen),
    };
    if is_direct || is_on_kernel_path(reply_key) {
        return Insertion::KeyExists;
    }
    match add_reply(reply_key, key, new.seen) {
        Insertion::KeyExists if flows::remove_if_closed(reply_key) => {
            add_reply(reply_key, key, new.seen)
        }
        insertion => insertion,
    }
}

#[inline(never)]
fn add_reply<A: Family>(reply_key: &Tuple<A>, key: &Tuple<A>, now: u64) -> Insertion {
    let reply = Reply {
        seen: now,
        frontend: widen(key.destination),
        frontend_port: key.destination_port,
        pod_port: key.source_port,
        has_twin: 0,
    };
    flows::add_reply(reply_key, &reply)
}

#[inline(never)]
fn is_on_kernel_path<A: Family>(flow: &Tuple<A>) -> bool {
    A::stack_flow(&flow.undirected()).is_some()
}

#[inline(never)]
fn has_socket<A: Family>(skb: &Skb, reply: &Tuple<A>, pod: &Shared<Pod>) -> bool {
    let dial = Dial {
        pod: reply.destination,
        remote: reply.source,
        pod_port: reply.destination_port,
        remote_port: reply.source_port,
        netns_id: pod.get().netns_id,
    };
    kernel::connection(skb, &dial) != Connection::Absent
}
