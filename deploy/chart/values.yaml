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

# auto, tc, xdp or kernel.
datapath: auto

# Further flags of overlay-agent, such as --iface=bond0.
extraArgs: []

# Directories on the host.
cniConfDir: /etc/cni/net.d
cniBinDir: /opt/cni/bin
stateDir: /var/lib/overlay

# Where each agent serves /healthz and /readyz, on its host.
http:
  host: 127.0.0.1
  port: 9473

resources:
  requests:
    cpu: 50m
    memory: 64Mi

nodeSelector:
  kubernetes.io/os: linux

tolerations:
  - operator: Exists

priorityClassName: system-node-critical

# How many agents an upgrade replaces at once. Pods keep their traffic meanwhile.
maxUnavailable: 1

# Replaces the agents with pods that take overlay off each host. See docs/install.md.
uninstall: false
