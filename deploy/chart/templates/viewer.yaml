{{- /* What `kubectl overlay` needs in order to look. Bound to nobody: see docs/security.md. */ -}}
{{- if not .Values.uninstall }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: overlay-viewer
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces, pods, services]
    verbs: [get, list, watch]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeadm-config, kube-proxy, kube-flannel-cfg]
    verbs: [get]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies, servicecidrs]
    verbs: [get, list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies, adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [get, list, watch]
  - apiGroups: [overlay.internal]
    resources: [subnetclaims]
    verbs: [get, list, watch]
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [globalnetworkpolicies, networkpolicies, ipamblocks, blockaffinities, ippools]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: overlay-viewer
  namespace: overlay-system
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
{{- if include "overlay.hasAdmissionPolicy" . }}
  # A WebSocket is opened with `get`, and SPDY with `create`.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # This grants nothing. The admission policy `overlay-viewer` knows this role's holders by it.
  - apiGroups: [overlay.internal]
    resources: [agents]
    verbs: [exec-read-only]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: overlay-viewer
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: overlay-system
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/exec]
        operations: [CONNECT]
  matchConditions:
    - name: is-a-viewer
      expression: >-
        authorizer.group("overlay.internal").resource("agents").namespace("overlay-system")
        .check("exec-read-only").allowed()
    # Each of these rights is root on the nodes already.
    - name: cannot-patch-the-daemonset
      expression: >-
        !authorizer.group("apps").resource("daemonsets").namespace("overlay-system").name("overlay")
        .check("patch").allowed()
    - name: cannot-create-pods
      expression: >-
        !authorizer.group("").resource("pods").namespace("overlay-system").check("create").allowed()
    - name: cannot-exec-in-every-namespace
      expression: >-
        !authorizer.group("").resource("pods").subresource("exec").check("create").allowed()
  variables:
    - name: argv
      expression: object.?command.orValue([])
    - name: subcommand
      expression: >-
        size(variables.argv) > 2 && variables.argv[0] == "overlayctl" &&
        variables.argv[1] == "--output=json" ? variables.argv[2] : ""
  validations:
    - expression: variables.subcommand != "capture"
      reason: Forbidden
      message: >-
        capture shows the contents of packets, which the role overlay-viewer does not allow; it needs
        the right to patch the DaemonSet overlay-system/overlay, or pods/exec in every namespace
    - expression: >-
        variables.subcommand in ["status", "peers", "pods", "services", "drops", "doctor", "route", "trace"]
      reason: Forbidden
      message: >-
        the role overlay-viewer may run only `overlayctl --output=json` with status, peers, pods,
        services, drops, doctor, route or trace; anything else needs the right to patch the DaemonSet
        overlay-system/overlay, or pods/exec in every namespace
    - expression: object.?container.orValue("") == "agent" && !object.?tty.orValue(false)
      reason: Forbidden
      message: the role overlay-viewer may run commands only in the container agent, and with no terminal
    - expression: >-
        variables.argv.all(word, !word.startsWith("-") ||
        word in ["--output=json", "--until-stdin-closes", "--drops"] ||
        ["--pod=", "--port=", "--count=", "--seconds=", "--reason="].exists(flag, word.startsWith(flag)))
      reason: Forbidden
      message: >-
        the role overlay-viewer may pass only the flags --until-stdin-closes, --drops, --pod=, --port=,
        --count=, --seconds= and --reason=
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: overlay-viewer
spec:
  policyName: overlay-viewer
  validationActions: [Deny]
{{- end }}
{{- end }}
