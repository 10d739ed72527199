apiVersion: v1
kind: ServiceAccount
metadata:
  name: overlay
  namespace: overlay-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: overlay
rules:
  {{- if .Values.uninstall }}
  # To take overlay's annotations and condition off the Node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- else }}
  # The peers, and what policy needs.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  # To translate Services.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # Other kinds of policy, and which of them the cluster has.
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies, adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [globalnetworkpolicies, networkpolicies]
    verbs: [list, watch]
  - nonResourceURLs: [/apis, /apis/*]
    verbs: [get]
  # The node's tunnel annotations and its NetworkUnavailable condition.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # To discover the pod network and the Service network.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeadm-config, kube-proxy, kube-flannel-cfg]
    verbs: [get]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  # Subnets that the agents allocate, or that Calico has.
  - apiGroups: [overlay.internal]
    resources: [subnetclaims]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [ipamblocks, blockaffinities, ippools]
    verbs: [list, watch]
  {{- if has (.Values.subnetSource | default "auto") (list "auto" "calico") }}
  # To renew the token that Calico left on each node for calico-ipam.
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [calico-cni-plugin]
    verbs: [create]
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: overlay
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: overlay
{{ include "overlay.subjects" . }}
{{- if not .Values.uninstall }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: overlay
  namespace: overlay-system
rules:
  # The optional ConfigMap `overlay`, and `overlay-network-policy`, which the first agent creates.
  # An agent with no pod also answers `kubectl overlay` through ConfigMaps.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create]
---
{{ include "overlay.roleBinding" "overlay-system" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: overlay
  namespace: default
rules:
  # Events about Nodes live in this namespace.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
{{ include "overlay.roleBinding" "default" }}
{{- end }}
