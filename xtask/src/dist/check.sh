#!/busybox sh
# The first process of `cargo xtask dist --check`. Two namespaces are nodes that run the tarball's
# agent, and each has a pod.
set -eu
/busybox mkdir -p /bin /sbin /proc /sys /dev /tmp /run /etc/cni /opt /var/lib /ns
/busybox --install -s /bin
ln -s /busybox /sbin/modprobe
release=$(echo /tarball/*)
export PATH="/bin:$release"
mount -t proc proc /proc
mount -t devtmpfs dev /dev
trap '[ $? = 0 ] || tail -n 40 /tmp/*.log; poweroff -f' EXIT
uname -srm

fail() { echo "FAILED: $*"; exit 1; }

within_a_minute() {
    for _ in $(seq 60); do "$@" > /tmp/last.log 2>&1 && return; sleep 1; done
    fail "$*"
}

# A process holds the namespaces, and /ns/NAME names it.
new_machine() {
    unshare -n -m -u sh -c "hostname $1; echo \$\$ > /ns/$1; exec sleep 1d" &
    within_a_minute test -s "/ns/$1"
}

on() {
    machine=$(cat "/ns/$1")
    shift
    nsenter -t "$machine" -n -m -u "$@"
}

node() {
    echo "{\"apiVersion\": \"v1\", \"kind\": \"Node\", \"metadata\": {\"name\": \"$1\"},
        \"spec\": {\"podCIDR\": \"10.71.$2.0/24\"},
        \"status\": {\"addresses\": [{\"type\": \"InternalIP\", \"address\": \"192.0.2.$2\"}]}}"
}

start_node() {
    new_machine "$1"
    ip link set "$3" netns "$(cat "/ns/$1")"
    on "$1" sh -ec "
        for directory in /run /etc/cni /opt /var/lib; do mount -t tmpfs tmpfs \$directory; done
        mount -t sysfs sys /sys
        mount -t bpf bpf /sys/fs/bpf
        ip link set lo up
        ip address add 192.0.2.$2/24 dev $3
        ip link set $3 up"
    on "$1" overlay-agent --nodes-file /etc/nodes.json --datapath tc > "/tmp/$1.log" 2>&1 &
}

status() { on "$1" overlayctl status --output json | tr -d ' \n'; }

is_ready() { status "$1" | grep '"ready":true'; }

# Calls a plugin that the agent has installed, as a runtime would.
cni_add() {
    echo "{\"cniVersion\": \"0.4.0\", \"name\": \"overlay\", \"type\": \"$2\"}" |
        on "$1" env CNI_COMMAND=ADD CNI_PATH=/opt/cni/bin CNI_CONTAINERID="$1" CNI_IFNAME=eth0 \
            CNI_NETNS="/proc/$(cat "/ns/$1-pod")/ns/net" "/opt/cni/bin/$2" > /tmp/cni.log ||
        fail "$2 on $1"
}

address() { on "$1" ip -4 -o address show eth0 | sed 's/.* inet \([0-9.]*\).*/\1/'; }

echo "{\"apiVersion\": \"v1\", \"kind\": \"List\", \"items\": [$(node alder 1), $(node birch 2)]}" \
    > /etc/nodes.json
ip link add type veth
start_node alder 1 veth0
start_node birch 2 veth1
for name in alder birch; do
    within_a_minute is_ready $name
    new_machine $name-pod
    cni_add $name loopback
    cni_add $name overlay-cni
done
for plugin in bandwidth portmap; do
    echo '{}' | on alder env CNI_COMMAND=VERSION /opt/cni/bin/$plugin | grep -q supportedVersions ||
        fail $plugin
done

far=$(address birch-pod)
within_a_minute on alder-pod ping -c 1 "$far"
head -c 1000000 /dev/urandom > /tmp/sent
on birch-pod httpd -f -h /tmp &
within_a_minute on alder-pod wget -O /tmp/received "http://$far/sent"
cmp /tmp/sent /tmp/received
echo "A megabyte crossed between two pods, unchanged."

# The kernel path would carry it too, so the programs must have counted it.
counted() { status "$1" | sed -n "s/.*\"$2\":{[^}]*\"bytes\":\([0-9]*\).*/\1/p"; }
sent=$(counted birch encap) received=$(counted alder decap)
echo "eBPF added tunnel headers to $sent bytes, and removed them from $received."
[ "${sent:-0}" -gt 1000000 ] && [ "${received:-0}" -gt 1000000 ] || fail "$(status alder)"

# The name resolves only if the host's modules are ignored. Nothing listens at its address.
echo 'hosts: myhostname' > /etc/nsswitch.conf
echo '127.0.0.1 api.test' > /etc/hosts
cat > /tmp/kubeconfig <<END
current-context: test
contexts: [{name: test, context: {cluster: test}}]
clusters: [{name: test, cluster: {server: "http://api.test:1", certificate-authority-data: Cg==}}]
END
on alder overlayctl subnets --kubeconfig /tmp/kubeconfig > /tmp/lookup.log 2>&1 || true
grep -qi 'refused' /tmp/lookup.log || fail "looking a name up"
[ ! -e "$release/kubectl-overlay" ] || kubectl-overlay --version

# The manifest mounts the lock there.
mkdir -p /image/run
modprobe iptable_filter
for kind in nft legacy; do
    on alder chroot /image /usr/sbin/xtables-$kind-multi iptables -w -A FORWARD -m comment --comment check
done
chroot /image /usr/local/bin/overlay-agent --version
echo "The release works."
