{{- define "overlay.image" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Empty if the agent does not encrypt. YAML reads an unquoted off as false. */}}
{{- define "overlay.encryption" -}}
{{- $mode := .Values.encryption | default "off" | toString }}
{{- if and (ne $mode "off") (not .Values.uninstall) }}{{ $mode }}{{ end }}
{{- end }}

{{/* Empty if not. Values kept from an earlier release lack it. */}}
{{- define "overlay.hasAdmissionPolicy" -}}
{{- if ne (toString .Values.admissionPolicy) "false" }}true{{ end }}
{{- end }}

{{- define "overlay.placement" -}}
hostNetwork: true
priorityClassName: {{ .Values.priorityClassName }}
{{- /* `--reuse-values` brings back a key that is set to null, so false removes one too. */}}
{{- $selector := dict }}
{{- range $label, $value := .Values.nodeSelector }}
{{- if not (or (kindIs "invalid" $value) (and (kindIs "bool" $value) (not $value))) }}
{{- $_ := set $selector $label $value }}
{{- end }}
{{- end }}
nodeSelector:
  {{- toYaml $selector | nindent 2 }}
tolerations:
  {{- toYaml .Values.tolerations | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "overlay.securityContext" -}}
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
{{- end }}

{{- define "overlay.nodeName" -}}
- name: NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- end }}

{{/*
The arguments of `helm upgrade` for the fixes that the agent prints. Without them it prints kubectl
commands, which suits `helm template` (it looks nothing up) and a release that is another chart's.
*/}}
{{- define "overlay.release" -}}
{{- if and (not (contains "/charts/" .Template.BasePath)) (lookup "v1" "Namespace" "" "kube-system") }}
{{- $chart := .Values.chartRef | default "deploy/chart" }}
{{- .Release.Name }} {{ $chart }} -n {{ .Release.Namespace }}
{{- if ne $chart "deploy/chart" }} --version {{ .Chart.Version }}{{ end }}
{{- end }}
{{- end }}

{{/* Variables rather than flags, so that `kubectl exec ... overlayctl` finds the directories too. */}}
{{- define "overlay.directories" -}}
- name: OVERLAY_CNI_CONF_DIR
  value: {{ clean .Values.cniConfDir }}
- name: OVERLAY_CNI_BIN_DIR
  value: {{ clean .Values.cniBinDir }}
- name: OVERLAY_SYSCTL_DIR
  value: /host/sysctl
- name: OVERLAY_STATE_DIR
  value: {{ clean .Values.stateDir }}
{{- end }}

{{/* The plugin, Calico's configuration and the doctor's findings name host paths, so they are kept. */}}
{{- define "overlay.mounts" -}}
volumeMounts:
  - name: cni-conf
    mountPath: {{ clean .Values.cniConfDir }}
  - name: cni-bin
    mountPath: {{ clean .Values.cniBinDir }}
  - name: sysctl
    mountPath: /host/sysctl
  - name: state
    mountPath: {{ include "overlay.stateMount" . }}
  - name: flannel-leases
    mountPath: /var/lib/cni
  - name: bpffs
    mountPath: /sys/fs/bpf
    mountPropagation: HostToContainer
  - name: xtables-lock
    mountPath: /run/xtables.lock
  {{- if not .Values.uninstall }}
  - name: calico-ipam
    mountPath: /var/run/calico
  {{- end }}
  {{- if include "overlay.encryption" . }}
  - name: flannel-key
    mountPath: /run/flannel
    readOnly: true
  {{- if .Values.presharedKeySecret }}
  - name: preshared-key
    mountPath: /etc/overlay/preshared
    readOnly: true
  {{- end }}
  {{- end }}
{{- end }}

{{/* A mount point cannot be removed, so the uninstaller mounts the directory above. */}}
{{- define "overlay.stateMount" -}}
{{ ternary (dir (clean .Values.stateDir)) (clean .Values.stateDir) .Values.uninstall }}
{{- end }}

{{- define "overlay.volumes" -}}
volumes:
  - name: cni-conf
    hostPath:
      path: {{ .Values.cniConfDir }}
      type: DirectoryOrCreate
  - name: cni-bin
    hostPath:
      path: {{ .Values.cniBinDir }}
      type: DirectoryOrCreate
  - name: sysctl
    hostPath:
      path: /proc/sys/net
      type: Directory
  - name: state
    hostPath:
      path: {{ include "overlay.stateMount" . }}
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
  {{- if not .Values.uninstall }}
  # calico-ipam fails unless it can write there.
  - name: calico-ipam
    emptyDir: {}
  {{- end }}
  {{- if include "overlay.encryption" . }}
  - name: flannel-key
    hostPath:
      path: /run/flannel
      type: DirectoryOrCreate
  {{- with .Values.presharedKeySecret }}
  - name: preshared-key
    secret:
      secretName: {{ quote . }}
      defaultMode: 0400
  {{- end }}
  {{- end }}
{{- end }}

{{- define "overlay.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: overlay
    namespace: overlay-system
{{- end }}

{{/* Takes the namespace of the Role. */}}
{{- define "overlay.roleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: overlay
  namespace: {{ . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: overlay
{{ include "overlay.subjects" . }}
{{- end }}

{{/* The agent and the uninstaller are one DaemonSet, so that they never run side by side. */}}
{{- define "overlay.daemonSet" -}}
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
      maxUnavailable: {{ ternary "100%" .Values.maxUnavailable .Values.uninstall }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: overlay
      annotations:
        kubectl.kubernetes.io/default-container: {{ ternary "done" "agent" .Values.uninstall }}
    spec:
      serviceAccountName: overlay
      {{- include "overlay.placement" . | nindent 6 }}
      {{- include "overlay.volumes" . | nindent 6 }}
{{- end }}
