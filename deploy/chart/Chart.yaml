apiVersion: v2
name: overlay
description: An eBPF VXLAN pod network for Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release with securityContext.appArmorProfile.
kubeVersion: ">=1.30.0-0"
