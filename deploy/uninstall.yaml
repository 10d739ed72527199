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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: overlay
rules:
  # To take overlay's annotations and condition off the Node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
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
      maxUnavailable: 100%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: overlay
      annotations:
        kubectl.kubernetes.io/default-container: done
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
            path: /var/lib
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
      terminationGracePeriodSeconds: 1
      # The init container does the work, so a pod that is ready means a host that is clean.
      initContainers:
        - name: uninstall
          command: [overlayctl, uninstall]
          image: overlay:0.1.0
          imagePullPolicy: IfNotPresent
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: OVERLAY_CNI_CONF_DIR
              value: /etc/cni/net.d
            - name: OVERLAY_CNI_BIN_DIR
              value: /opt/cni/bin
            - name: OVERLAY_SYSCTL_DIR
              value: /host/sysctl
            - name: OVERLAY_STATE_DIR
              value: /var/lib/overlay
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
              mountPath: /var/lib
            - name: flannel-leases
              mountPath: /var/lib/cni
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: HostToContainer
            - name: xtables-lock
              mountPath: /run/xtables.lock
      containers:
        - name: done
          command: [overlayctl, uninstall, --stay]
          image: overlay:0.1.0
          imagePullPolicy: IfNotPresent
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: OVERLAY_CNI_CONF_DIR
              value: /etc/cni/net.d
            - name: OVERLAY_CNI_BIN_DIR
              value: /opt/cni/bin
            - name: OVERLAY_SYSCTL_DIR
              value: /host/sysctl
            - name: OVERLAY_STATE_DIR
              value: /var/lib/overlay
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
              mountPath: /var/lib
            - name: flannel-leases
              mountPath: /var/lib/cni
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: HostToContainer
            - name: xtables-lock
              mountPath: /run/xtables.lock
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
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: overlay-own-node
spec:
  policyName: overlay-own-node
  validationActions: [Deny]
