# Rendered from deploy/chart by `cargo xtask manifests`. See docs/install.md.
---
apiVersion: v1
kind: Namespace
metadata:
  name: overlay-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: overlay
  namespace: overlay-system
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: subnetclaims.overlay.internal
spec:
  group: overlay.internal
  scope: Cluster
  names:
    kind: SubnetClaim
    plural: subnetclaims
    singular: subnetclaim
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A node's claim to a block of the pod network. Agents make and release these.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [node, nodeUID, subnet]
              properties:
                node:
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: cannot be changed; delete the claim instead
                nodeUID:
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: cannot be changed; delete the claim instead
                subnet:
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: cannot be changed; delete the claim instead
                confirmed:
                  type: boolean
      additionalPrinterColumns:
        - { name: Node, type: string, jsonPath: .spec.node }
        - { name: Subnet, type: string, jsonPath: .spec.subnet }
        - { name: Confirmed, type: boolean, jsonPath: .spec.confirmed }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: overlay
rules:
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
  # To renew the token that Calico left on each node for calico-ipam.
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [calico-cni-plugin]
    verbs: [create]
---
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
kind: ClusterRoleBinding
metadata:
  name: overlay
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: overlay
subjects:
  - kind: ServiceAccount
    name: overlay
    namespace: overlay-system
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
  # A WebSocket is opened with `get`, and SPDY with `create`.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # This grants nothing. The admission policy `overlay-viewer` knows this role's holders by it.
  - apiGroups: [overlay.internal]
    resources: [agents]
    verbs: [exec-read-only]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: overlay
  namespace: overlay-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: overlay
subjects:
  - kind: ServiceAccount
    name: overlay
    namespace: overlay-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: overlay
  namespace: default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: overlay
subjects:
  - kind: ServiceAccount
    name: overlay
    namespace: overlay-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: overlay
  namespace: overlay-system
  labels:
    app.kubernetes.io/name: overlay
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: overlay
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: overlay
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      serviceAccountName: overlay
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      volumes:
        - name: cni-conf
          hostPath:
            path: /etc/cni/net.d
            type: DirectoryOrCreate
        - name: cni-bin
          hostPath:
            path: /opt/cni/bin
            type: DirectoryOrCreate
        - name: sysctl
          hostPath:
            path: /proc/sys/net
            type: Directory
        - name: state
          hostPath:
            path: /var/lib/overlay
            type: DirectoryOrCreate
        - name: flannel-leases
          hostPath:
            path: /var/lib/cni
            type: DirectoryOrCreate
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        - name: xtables-lock
          hostPath:
            path: /run/xtables.lock
            type: FileOrCreate
        # calico-ipam fails unless it can write there.
        - name: calico-ipam
          emptyDir: {}
      terminationGracePeriodSeconds: 10
      initContainers:
        - name: mount-bpffs
          image: overlay:0.1.0
          imagePullPolicy: IfNotPresent
          command: [overlayctl, mount-bpffs]
          # Kubernetes lets only a privileged container's mounts reach the host.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: Bidirectional
      containers:
        - name: agent
          image: overlay:0.1.0
          imagePullPolicy: IfNotPresent
          command: [overlay-agent]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: OVERLAY_HTTP_ADDRESS
              value: "127.0.0.1:9473"
            - name: OVERLAY_CNI_CONF_DIR
              value: /etc/cni/net.d
            - name: OVERLAY_CNI_BIN_DIR
              value: /opt/cni/bin
            - name: OVERLAY_SYSCTL_DIR
              value: /host/sysctl
            - name: OVERLAY_STATE_DIR
              value: /var/lib/overlay
          ports:
            - name: metrics
              containerPort: 9473
              protocol: TCP
          readinessProbe:
            httpGet:
              host: "127.0.0.1"
              port: 9473
              path: /readyz
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              host: "127.0.0.1"
              port: 9473
              path: /healthz
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - NET_ADMIN # devices, routes, nftables and attaching programs
                - NET_RAW # iptables-legacy, and the doctor's test of pods' paths
                - BPF # maps and programs
                - PERFMON # the verifier allows pointer arithmetic only with it
                - DAC_OVERRIDE # some installers give the CNI directories to another user
            # The runtime's default profiles forbid writing under /sys/fs/bpf and to the host's directories.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - name: cni-conf
              mountPath: /etc/cni/net.d
            - name: cni-bin
              mountPath: /opt/cni/bin
            - name: sysctl
              mountPath: /host/sysctl
            - name: state
              mountPath: /var/lib/overlay
            - name: flannel-leases
              mountPath: /var/lib/cni
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: HostToContainer
            - name: xtables-lock
              mountPath: /run/xtables.lock
            - name: calico-ipam
              mountPath: /var/run/calico
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: overlay-own-node
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes/status]
        operations: [UPDATE]
      - apiGroups: [overlay.internal]
        apiVersions: ["*"]
        resources: [subnetclaims]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-an-agent-in-a-pod
      expression: >-
        request.userInfo.username == "system:serviceaccount:overlay-system:overlay" &&
        has(request.userInfo.extra) && "authentication.kubernetes.io/node-name" in request.userInfo.extra
  variables:
    - name: node
      expression: request.userInfo.extra["authentication.kubernetes.io/node-name"][0]
    - name: target
      expression: "oldObject != null ? oldObject : object"
    - name: owner
      expression: >-
        request.kind.kind == "Node" ? variables.target.metadata.name : variables.target.spec.node
    # The garbage collector deletes the others when their Node goes.
    - name: removesUnownedClaim
      expression: request.operation == "DELETE" && !has(oldObject.metadata.ownerReferences)
  validations:
    - expression: variables.owner == variables.node || variables.removesUnownedClaim
      messageExpression: >-
        "the agent on " + variables.node + " may not change what belongs to " +
        string(variables.owner) + "; if it should be that node's agent, correct its --node-name"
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
  name: overlay-own-node
spec:
  policyName: overlay-own-node
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: overlay-viewer
spec:
  policyName: overlay-viewer
  validationActions: [Deny]
