//! All that overlay could leave on a host.

use std::collections::BTreeSet;

use overlay_tests::Node;

/// The rules of kube-proxy, the kubelet and portmap come and go by themselves, and are left out.
const SURVEY: &str = r"
    ip -o link | sed 's/^/link /'
    ip -o -4 address | sed 's/^/address /'
    ip -4 route show table all | sed 's/^/route /'
    ip -o -6 address show scope global | sed 's/^/address /'
    ip -6 route | sed 's/^/route /'
    { ip -4 rule; ip -6 rule; } | sed 's/^/rule /'
    ip neighbour show nud permanent | sed 's/^/neighbour /'
    nft list tables | grep -vE ' (filter|nat|mangle|kube-proxy)$' || true
    { iptables-save; ip6tables-save; } | grep -E '^(-A|:[^ ]+ -)' | grep -vE 'KUBE-|CNI-' || true
    find /sys/fs/bpf /var/lib/overlay 2>/dev/null | grep overlay || true
    find /etc/cni /opt/cni -type f -exec sha256sum {} +
    cd /proc/sys/net
    grep . ipv4/ip_forward netfilter/nf_conntrack_tcp_be_liberal netfilter/nf_conntrack_tcp_loose
    grep . ipv6/conf/*/forwarding ipv6/conf/*/accept_ra
";

pub struct Footprint(BTreeSet<String>);

impl Footprint {
    pub fn of(node: &Node) -> Self {
        Self(node.sh(SURVEY).lines().map(str::to_owned).collect())
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.0.iter().any(|line| line.contains(text))
    }

    #[track_caller]
    pub fn assert_same_as(&self, earlier: &Self) {
        let left: Vec<_> = self.0.difference(&earlier.0).collect();
        let lost: Vec<_> = earlier.0.difference(&self.0).collect();
        assert!(
            left.is_empty() && lost.is_empty(),
            "left behind: {left:#?}\nlost: {lost:#?}"
        );
    }
}
