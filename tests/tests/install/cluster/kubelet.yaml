apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# The lab's API server has no client certificate, and nothing outside the lab can connect.
authentication:
  anonymous: { enabled: true }
  webhook: { enabled: false }
authorization: { mode: AlwaysAllow }
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: 4096
resolvConf: ""
clusterDomain: cluster.local
clusterDNS: [10.96.0.10]
volumePluginDir: /run/node/volume-plugins
# The machine's free memory and disk are no business of these nodes.
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: { memory.available: "0%" }
nodeStatusUpdateFrequency: 2s
