{{- /* Helm cannot own the namespace that it keeps the release in. */ -}}
{{- if ne .Release.Namespace "overlay-system" }}
apiVersion: v1
kind: Namespace
metadata:
  name: overlay-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
