{{- if and (.Values.podMonitor).enabled (not .Values.uninstall) }}
{{- if not (has .Values.http.host (list "0.0.0.0" "::")) }}
{{- fail (printf "podMonitor.enabled is set, but Prometheus cannot reach http.host=%s; also set http.host=0.0.0.0" .Values.http.host) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: overlay
  namespace: overlay-system
  {{- with .Values.podMonitor.labels }}
  labels:
    {{- range $key, $value := . }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
  {{- end }}
spec:
  # The alerts expect the job `overlay`, and each node's name as its instance.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: overlay
  podMetricsEndpoints:
    - port: metrics
      {{- with .Values.podMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
{{- end }}
