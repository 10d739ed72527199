{{/* Takes the root and "port" or "vni". Gives "port from 8472 to 4789", or nothing if it stays. */}}
{{- define "overlay.tunnelChange" -}}
{{- $root := first . }}
{{- $name := last . }}
{{- $daemonSet := lookup "apps/v1" "DaemonSet" "overlay-system" "overlay" }}
{{- range dig "spec" "template" "spec" "containers" (list) $daemonSet }}
{{- if eq .name "agent" }}
{{- $before := "" }}
{{- range .env }}
{{- if eq .name (print "OVERLAY_" (upper $name)) }}{{ $before = .value }}{{ end }}
{{- end }}
{{- $before = include "overlay.numberOfFlag" (list .args $name) | default $before }}
{{- $after := get $root.Values $name | int64 | default "" | toString }}
{{- $after = include "overlay.numberOfFlag" (list $root.Values.extraArgs $name) | default $after }}
{{- if ne $before $after }}
{{- $before = $before | default (include "overlay.announcedByNodes" $name) }}
{{- $after = $after | default (ternary "8472" "1" (eq $name "port")) }}
{{- if and $before (ne $before $after) }}{{ $name }} from {{ $before }} to {{ $after }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list of arguments and a flag's name. */}}
{{- define "overlay.numberOfFlag" -}}
{{- first . | default (list) | join " " | regexFind (printf "(^| )--?%s[= ][0-9]+" (last .)) | regexFind "[0-9]+" }}
{{- end }}

{{/* With no value set, the agents may have kept an earlier network's. Calico's VNI is not announced. */}}
{{- define "overlay.announcedByNodes" -}}
{{- $found := "" }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- $annotations := .metadata.annotations | default (dict) }}
{{- with get $annotations "overlay.internal/port" }}
{{- $vni := get $annotations "flannel.alpha.coreos.com/backend-data" | regexFind "VNI\":[0-9]+" | regexFind "[0-9]+" }}
{{- $found = ternary . $vni (eq $ "port") }}
{{- end }}
{{- end }}
{{- $found }}
{{- end }}
