#!/bin/sh
# Stands in for ADD of Calico's plugin as Canal runs it: the real host-local leases the address, and
# the pod hangs on a routed veth, behind a gateway that the host answers for by proxy ARP.
set -eu
address=$("$CNI_PATH/host-local" | sed -n 's/.*"address": *"\([0-9.]*\)\/.*/\1/p')
veth=cali$(echo "$CNI_CONTAINERID" | cut -c 1-11)
ip link add "$veth" address ee:ee:ee:ee:ee:ee mtu 1450 up type veth \
    peer name "$CNI_IFNAME" mtu 1450 netns "${CNI_NETNS##*/}"
echo 1 > "/proc/sys/net/ipv4/conf/$veth/proxy_arp"
echo 0 > "/proc/sys/net/ipv4/neigh/$veth/proxy_delay"
nsenter --net="$CNI_NETNS" ip -batch - <<COMMANDS
link set $CNI_IFNAME up
address add $address/32 dev $CNI_IFNAME
route add 169.254.1.1 dev $CNI_IFNAME
route add default via 169.254.1.1
COMMANDS
ip route add "$address" dev "$veth"
echo "{\"cniVersion\":\"0.3.1\",\"ips\":[{\"version\":\"4\",\"address\":\"$address/32\"}]}"
