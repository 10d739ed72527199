{{- if .Values.uninstall }}
{{ include "overlay.daemonSet" . }}
      terminationGracePeriodSeconds: 1
      # The init container does the work, so a pod that is ready means a host that is clean.
      initContainers:
        - name: uninstall
          command: [overlayctl, uninstall]
          {{- include "overlay.uninstaller" . | nindent 10 }}
      containers:
        - name: done
          command: [overlayctl, uninstall, --stay]
          {{- include "overlay.uninstaller" . | nindent 10 }}
{{- end }}

{{- define "overlay.uninstaller" -}}
{{ include "overlay.image" . }}
env:
  {{- include "overlay.nodeName" . | nindent 2 }}
  {{- with .Values.apiServer }}
  - name: OVERLAY_API_SERVER
    value: {{ quote . }}
  {{- end }}
  {{- include "overlay.directories" . | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{ include "overlay.securityContext" . }}
{{ include "overlay.mounts" . }}
{{- end }}
