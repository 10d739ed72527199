image:
  # `cargo xtask dist` builds this image. Import it on each node, or push it and name it here.
  repository: overlay
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The API server's own URL, such as https://192.0.2.1:6443. Empty means its Service address, which
# needs a kube-proxy that runs without the pod network.
apiServer: ""

# The ranges that pods' addresses come from. Empty means that they are discovered.
podNetwork: []

# Where each node's subnets come from: node, allocate or calico. Empty means auto.
subnetSource: ""

# The NICs to choose from, by name, address or CIDR. Empty means the one with the Node's InternalIP.
iface: []

# The tunnel's VXLAN identifier and UDP port. Empty means those of the network that ran before, else
# 1 and 8472. Changing either cuts traffic between nodes until every agent has restarted.
vni: ""
port: ""

# The MTU between nodes. Empty means the NIC's.
mtu: ""

# Reach nodes on the same link with no tunnel. Give every node the same value.
directRouting: false

# auto, tc, xdp or kernel.
datapath: auto

# auto translates pods' traffic to Services in eBPF, and off leaves it all to kube-proxy. kube-proxy
# must run in either case.
services: auto

# auto, enforce, audit or off. auto is decided once for the cluster: it audits if a policy that nobody
# enforced already selects running pods, and otherwise enforces.
networkPolicy: auto

# off, migrate or wireguard. Change a running cluster by way of migrate. See docs/encryption.md.
encryption: "off"

# WireGuard's UDP port; over IPv6 it takes the next. Empty means flannel's, else 51820.
wireguardPort: ""

# A Secret in overlay-system whose `key` is a preshared key for WireGuard. Empty means none.
presharedKeySecret: ""

# Let each agent write only its own Node and SubnetClaims, and the role overlay-viewer run only
# read-only commands in the agents' pods. Without it that role runs none. See docs/security.md.
admissionPolicy: true

# Destinations that are not masqueraded, and so see pods' own addresses.
nonMasqueradeCidrs: []

# Copy a pod's multicast and broadcast packets to the other pods of its node.
multicast: false

# The two bits of the packet mark (fwmark) that overlay may use. Empty means 0x18.
markMask: ""

# Further flags of overlay-agent, such as --log-level=debug.
extraArgs: []

# Directories on the host.
cniConfDir: /etc/cni/net.d
cniBinDir: /opt/cni/bin
stateDir: /var/lib/overlay

# Where each agent serves /healthz, /readyz and /metrics, on its host. To let Prometheus scrape it,
# set the host to 0.0.0.0; the port has no authentication.
http:
  host: 127.0.0.1
  port: 9473

# A PodMonitor for the Prometheus Operator. It needs http.host=0.0.0.0.
podMonitor:
  enabled: false
  # Those that your Prometheus selects PodMonitors by.
  labels: {}
  # Empty means Prometheus's own.
  interval: ""

# The kernel charges the eBPF maps to the agent, and they grow with connections. Set no memory limit.
resources:
  requests:
    cpu: 50m
    memory: 128Mi

# To remove a label from an installed release, set it to false.
nodeSelector:
  kubernetes.io/os: linux

tolerations:
  - operator: Exists

priorityClassName: system-node-critical

# How many agents an upgrade replaces at once. Pods keep their traffic meanwhile.
maxUnavailable: 1

# Where Helm finds this chart, for the `helm upgrade` commands that the agents print as fixes.
chartRef: deploy/chart

# Replaces the agents with pods that take overlay off each host. See docs/install.md.
uninstall: false
