//! A packet of either IP family, and the ways to bend one.

use etherparse::{
    EtherType, IpDscp, IpEcn, IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header,
};
use overlay_tests::Family;

pub fn ether_type(family: Family) -> EtherType {
    family.pick(EtherType::IPV4, EtherType::IPV6)
}

/// Without options or extension headers.
pub fn header_length(family: Family) -> usize {
    family.pick(Ipv4Header::MIN_LEN, Ipv6Header::LEN)
}

#[derive(Clone, Debug)]
enum Header {
    V4(Ipv4Header),
    V6(Ipv6Header),
}

/// An IPv4 header's checksum is computed anew as the packet is written.
#[derive(Clone, Debug)]
pub struct Packet {
    ip: Header,
    /// It begins with any IPv6 extension headers.
    pub body: Vec<u8>,
}

impl Packet {
    pub fn parse(family: Family, bytes: &[u8]) -> Option<Self> {
        let (ip, body) = match family {
            Family::V4 => {
                (Ipv4Header::from_slice(bytes).ok()).map(|(ip, rest)| (Header::V4(ip), rest))
            }
            Family::V6 => {
                (Ipv6Header::from_slice(bytes).ok()).map(|(ip, rest)| (Header::V6(ip), rest))
            }
        }?;
        let body = body.to_vec();
        Some(Self { ip, body })
    }

    pub fn bytes(&self) -> Vec<u8> {
        match self.ip.clone() {
            Header::V4(mut ip) => {
                ip.header_checksum = ip.calc_header_checksum();
                [&ip.to_bytes()[..], &self.body].concat()
            }
            Header::V6(ip) => [&ip.to_bytes()[..], &self.body].concat(),
        }
    }

    fn read<T>(&self, v4: impl FnOnce(&Ipv4Header) -> T, v6: impl FnOnce(&Ipv6Header) -> T) -> T {
        match &self.ip {
            Header::V4(ip) => v4(ip),
            Header::V6(ip) => v6(ip),
        }
    }

    pub fn family(&self) -> Family {
        self.read(|_| Family::V4, |_| Family::V6)
    }

    pub fn protocol(&self) -> IpNumber {
        self.read(|ip| ip.protocol, |ip| ip.next_header)
    }

    pub fn ttl(&self) -> u8 {
        self.read(|ip| ip.time_to_live, |ip| ip.hop_limit)
    }

    pub fn ecn(&self) -> IpEcn {
        self.read(|ip| ip.ecn, Ipv6Header::ecn)
    }

    /// Zero in IPv6, which has none.
    pub fn id(&self) -> u16 {
        self.read(|ip| ip.identification, |_| 0)
    }

    /// Of the whole packet, as its header has it.
    pub fn stated_length(&self) -> usize {
        self.read(
            |ip| ip.total_len.into(),
            |ip| Ipv6Header::LEN + usize::from(ip.payload_length),
        )
    }

    /// Whether the header of [`Self::protocol`] comes right after a header of the usual length.
    pub fn has_protocol_next(&self) -> bool {
        self.read(
            |ip| ip.options.is_empty() && ip.fragment_offset.value() == 0,
            |_| true,
        )
    }

    pub fn has_more_fragments(&self) -> bool {
        self.read(|ip| ip.more_fragments, |_| false)
    }

    pub fn with_either(
        &self,
        v4: impl FnOnce(&mut Ipv4Header),
        v6: impl FnOnce(&mut Ipv6Header),
    ) -> Self {
        let mut packet = self.clone();
        match &mut packet.ip {
            Header::V4(ip) => v4(ip),
            Header::V6(ip) => v6(ip),
        }
        packet
    }

    /// For what only IPv4 has.
    pub fn with(&self, change: impl FnOnce(&mut Ipv4Header)) -> Self {
        self.with_either(change, |ip| panic!("{ip:?} is no IPv4 header"))
    }

    /// As it leaves a router.
    pub fn routed(&self) -> Self {
        self.with_ttl(self.ttl() - 1)
    }

    pub fn with_ttl(&self, ttl: u8) -> Self {
        self.with_either(|ip| ip.time_to_live = ttl, |ip| ip.hop_limit = ttl)
    }

    pub fn with_protocol(&self, protocol: IpNumber) -> Self {
        self.with_either(|ip| ip.protocol = protocol, |ip| ip.next_header = protocol)
    }

    /// Also sets a DSCP, which no ECN rule may disturb.
    pub fn with_ecn(&self, ecn: IpEcn) -> Self {
        let dscp = IpDscp::try_new(46).expect("six bits");
        self.with_either(
            |ip| (ip.dscp, ip.ecn) = (dscp, ecn),
            |ip| ip.traffic_class = dscp.value() << 2 | ecn.value(),
        )
    }

    /// Changes the length in the header, and nothing else.
    pub fn with_length_off_by(&self, bytes: i16) -> Self {
        self.with_either(
            |ip| ip.total_len = ip.total_len.strict_add_signed(bytes),
            |ip| ip.payload_length = ip.payload_length.strict_add_signed(bytes),
        )
    }

    /// In IPv6, destination options.
    pub fn with_options(&self) -> Self {
        const NO_OPERATION: u8 = 1;
        match self.family() {
            Family::V4 => {
                (self.with(|ip| ip.options = [NO_OPERATION; 4].into())).with_length_off_by(4)
            }
            Family::V6 => self.with_extension(IpNumber::IPV6_DESTINATION_OPTIONS, 8),
        }
    }

    /// Puts an IPv6 extension header of `length` bytes, all padding, before any others.
    pub fn with_extension(&self, kind: IpNumber, length: usize) -> Self {
        let mut header = vec![0; length];
        (header[0], header[1]) = (self.protocol().0, (length / 8 - 1) as u8);
        self.behind(kind, &header)
    }

    fn behind(&self, kind: IpNumber, header: &[u8]) -> Self {
        let mut packet = self
            .with_protocol(kind)
            .with_length_off_by(header.len() as i16);
        packet.body = [header, &self.body].concat();
        packet
    }

    pub fn first_fragment(&self) -> Self {
        self.fragment(0, true)
    }

    pub fn last_fragment(&self) -> Self {
        self.fragment_at(800)
    }

    /// The last fragment of a packet, of whose body `offset` bytes came before.
    pub fn fragment_at(&self, offset: usize) -> Self {
        self.fragment(offset, false)
    }

    fn fragment(&self, offset: usize, has_more: bool) -> Self {
        let offset = IpFragOffset::try_new((offset / 8) as u16).expect("thirteen bits");
        match self.family() {
            Family::V4 => self.with(|ip| {
                (ip.dont_fragment, ip.more_fragments) = (false, has_more);
                ip.fragment_offset = offset;
            }),
            Family::V6 => {
                let header = Ipv6FragmentHeader::new(self.protocol(), offset, has_more, 7);
                self.behind(IpNumber::IPV6_FRAGMENTATION_HEADER, &header.to_bytes())
            }
        }
    }

    /// Keeps `length` bytes after the IP header, which says so.
    pub fn cut_to(&self, length: usize) -> Self {
        let mut packet = self.with_length_off_by(length as i16 - self.body.len() as i16);
        packet.body.truncate(length);
        packet
    }
}
