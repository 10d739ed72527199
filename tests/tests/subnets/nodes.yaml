apiVersion: v1
items:
- apiVersion: v1
  kind: Node
  metadata:
    annotations:
      node.alpha.kubernetes.io/ttl: "0"
    creationTimestamp: "2026-03-02T09:14:07Z"
    labels:
      kubernetes.io/os: linux
    name: alder
    resourceVersion: "5120"
  spec:
    podCIDR: 10.71.1.0/24
    podCIDRs:
    - 10.71.1.0/24
  status:
    addresses:
    - address: 192.0.2.11
      type: InternalIP
    - address: alder
      type: Hostname
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: "2026-03-02T09:15:31Z"
    labels:
      kubernetes.io/os: linux
    name: birch
    resourceVersion: "5188"
  spec:
    podCIDR: 10.71.2.0/24
  status:
    addresses:
    - address: 192.0.2.12
      type: InternalIP
kind: List
metadata:
  resourceVersion: ""
