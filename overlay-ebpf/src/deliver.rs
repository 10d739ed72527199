//! The last steps of a packet from another node, however it came.

use overlay_common::checksum::{fold, halves};
use overlay_common::ip::IpHeader;
use overlay_common::outcome::Outcome;
use overlay_common::services::Reply;
use overlay_common::tables::Pod;
use overlay_common::wire::Ethernet;

use crate::maps::Family;
use crate::packet::{Bytes, BytesMut, Skb};
use crate::services::replies;
use crate::shared::Shared;
use crate::transport::Flow;
use crate::{Verdict, kernel, policy, stack_flows};

/// A packet that may go straight to a pod.
pub struct Accepted {
    pub pod: &'static Shared<Pod>,
    /// The packet's TOS byte, with any congestion mark of the underlay.
    pub tos: u8,
    /// If it is from a Service's backend.
    pub reply: Option<&'static Shared<Reply>>,
}

/// Whether the packet, whose IP header is at `offset`, may skip the host stack on its way to `pod`.
#[inline(always)]
pub fn admit<A: Family>(
    bytes: Bytes,
    offset: usize,
    ip: &A::Header,
    pod: &Shared<Pod>,
    now: u64,
) -> Result<Option<&'static Shared<Reply>>, Outcome> {
    let flow = Flow::<A>::of_plain_packet(bytes, offset, ip)?;
    let reply = replies::follow(&flow, now);
    if reply.is_none() && stack_flows::contains(&flow) {
        return Err(Outcome::Translated);
    }
    if policy::needs_the_rules(&flow) {
        return Err(Outcome::UntrackedDial);
    }
    stack_flows::check_pod(flow.tuple.destination, pod)?;
    if ip.ttl() <= 1 {
        return Err(Outcome::TtlExpired);
    }
    Ok(reply)
}

impl Accepted {
    /// Makes the bare packet look as if the host had routed it.
    #[inline(always)]
    pub fn forward<A: Family>(
        &self,
        bytes: &mut BytesMut,
        ethernet: Ethernet,
    ) -> Result<(), Outcome> {
        let ip: &mut A::Header = bytes.at(Ethernet::LEN).ok_or(Outcome::RewriteFailed)?;
        ip.decrement_ttl();
        ip.set_tos(self.tos);
        *bytes.at(0).ok_or(Outcome::RewriteFailed)? = ethernet;
        Ok(())
    }

    #[inline(always)]
    pub fn deliver<A: Family>(&self, skb: &mut Skb, outcome: Outcome) -> Result<Verdict, Outcome> {
        let (pod, mut bytes) = (self.pod.get(), skb.bytes_mut());
        let sum_of_start = |bytes: Bytes| {
            bytes
                .at::<[u32; 2]>(Ethernet::LEN)
                .map_or(0, |words| fold(halves(words[0]) + halves(words[1])))
        };
        let before = sum_of_start(bytes.as_bytes());
        self.forward::<A>(&mut bytes, Ethernet::carrying::<A>(pod.host_mac, pod.mac))?;
        // An IPv4 header's own checksum makes up for the change.
        if A::IS_V6 {
            let after = sum_of_start(bytes.as_bytes());
            skb.add_to_nic_checksum(u32::from(!before) + u32::from(after));
        }
        if !policy::lets_in::<A>(skb) {
            return Ok(Verdict::REFUSED);
        }
        if (self.reply).is_some_and(|reply| !replies::undo::<A>(skb, reply)) {
            return Err(Outcome::RewriteFailed);
        }
        let code = kernel::deliver(self.pod.get().ifindex);
        Ok(Verdict { outcome, code })
    }
}
