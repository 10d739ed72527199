{{- if not .Values.uninstall }}
{{ include "overlay.daemonSet" . }}
      terminationGracePeriodSeconds: 10
      initContainers:
        - name: mount-bpffs
          {{- include "overlay.image" . | nindent 10 }}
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
          {{- include "overlay.image" . | nindent 10 }}
          command: [overlay-agent]
          {{- /* A flag, so that an image without encryption stops, and does not send in clear. */}}
          {{- $encryption := include "overlay.encryption" . }}
          {{- with concat (ternary (list) (list (print "--encryption=" $encryption)) (empty $encryption)) (.Values.extraArgs | default (list)) }}
          args:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            {{- include "overlay.nodeName" . | nindent 12 }}
            {{- with include "overlay.release" . }}
            - name: OVERLAY_HELM_RELEASE
              value: {{ quote . }}
            {{- end }}
            {{- range list "datapath" "services" "networkPolicy" }}
            {{- /* YAML reads an unquoted off as false, and values kept from an earlier release lack some. */}}
            {{- $mode := get $.Values . }}
            {{- $mode = ternary "off" ($mode | default "auto") (eq (toString $mode) "false") }}
            {{- /* `kubectl apply` would undo a `kubectl set env` of a variable that the manifest has. */}}
            {{- if ne $mode "auto" }}
            - name: OVERLAY_{{ snakecase . | upper }}
              value: {{ quote $mode }}
            {{- end }}
            {{- end }}
            - name: OVERLAY_HTTP_ADDRESS
              value: {{ printf (ternary "[%s]:%v" "%s:%v" (contains ":" .Values.http.host)) .Values.http.host .Values.http.port | quote }}
            {{- range list "apiServer" "podNetwork" "subnetSource" "iface" "vni" "port" "mtu" "directRouting" "nonMasqueradeCidrs" "multicast" "markMask" "wireguardPort" }}
            {{- $name := snakecase . | upper }}
            {{- with get $.Values . }}
            - name: OVERLAY_{{ $name }}
              {{- /* A values file's numbers are floats, and large ones would print with an exponent. */}}
              value: {{ ternary (int64 .) . (kindIs "float64" .) | join "," | quote }}
            {{- end }}
            {{- end }}
            {{- if and $encryption .Values.presharedKeySecret }}
            - name: OVERLAY_PRESHARED_KEY_FILE
              value: /etc/overlay/preshared/key
            {{- end }}
            {{- include "overlay.directories" . | nindent 12 }}
          {{- /* On the host's network this is also a hostPort, so the update strategy must not surge. */}}
          ports:
            - name: metrics
              containerPort: {{ .Values.http.port }}
              protocol: TCP
          {{- /* Without a host, the kubelet asks the node's address. */}}
          {{- $host := ternary "" .Values.http.host (has .Values.http.host (list "0.0.0.0" "::")) }}
          readinessProbe:
            httpGet:
              host: {{ quote $host }}
              port: {{ .Values.http.port }}
              path: /readyz
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              host: {{ quote $host }}
              port: {{ .Values.http.port }}
              path: /healthz
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "overlay.securityContext" . | nindent 10 }}
          {{- include "overlay.mounts" . | nindent 10 }}
{{- end }}
