#!/bin/sh
# Stands in for calico-ipam, after its ipam_plugin.go and the CNI library's skel.go. It gives out
# the addresses listed in `free`, in order, and lists those of each handle in a file under `held`.
# The test writes the IPAMBlocks to match. While `lose-answers` exists, ADD allocates and then fails.
set -eu
cd /var/lib/calico-ipam
fail() {
    echo "{\"cniVersion\":\"0.3.1\",\"code\":$1,\"msg\":\"$2\"}"
    exit 1
}
config=$(cat)
echo "$config" > last-config
setting() { echo "$config" | sed -n "s/.*\"$1\":\"\([^\"]*\)\".*/\1/p"; }

[ "$CNI_COMMAND" = DEL ] || [ -n "${CNI_NETNS:-}" ] || fail 4 "CNI_NETNS is missing"
echo "$CNI_CONTAINERID" | grep -qx '[a-zA-Z0-9][a-zA-Z0-9_.-]*' || fail 4 "bad containerID"
kubeconfig=$(setting kubeconfig)
if [ -n "$kubeconfig" ]; then
    kubectl --kubeconfig "$kubeconfig" get --raw /api > /dev/null || fail 999 "Unauthorized"
fi

held="held/$(setting name).$CNI_CONTAINERID"
case $CNI_COMMAND in
ADD)
    mkdir -p /var/run/calico/cni && touch /var/run/calico/cni/ipam_upgraded ||
        fail 999 "cannot write the IPAM upgrade marker"
    [ -s free ] || fail 999 "no more free addresses"
    # Whatever the handle holds already.
    address=$(head -n 1 free)
    echo "$address" >> "$held"
    sed -i 1d free
    [ ! -e lose-answers ] || fail 999 "context deadline exceeded"
    echo "{\"cniVersion\":\"0.3.1\",\"ips\":[{\"version\":\"4\",\"address\":\"$address/32\"}]}"
    ;;
DEL)
    rm -f "$held"
    ;;
esac

# The library checks this only when the work is done, and its result printed.
case ${CNI_NETNS_OVERRIDE:-} in
1 | [Tt][Rr][Uu][Ee]) ;;
*) [ ! "${CNI_NETNS:-}" -ef /proc/self/ns/net ] || fail 8 "CNI_NETNS is the plugin's own" ;;
esac
