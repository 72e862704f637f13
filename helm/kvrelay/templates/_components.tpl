{{/* Short enough that a pool's name of 20 characters still fits in a Service's 63. */}}
{{- define "kvrelay.fullname" -}}
{{- $usual := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) }}
{{- .Values.fullnameOverride | default $usual | replace "." "-" | trunc 42 | trimAll "-" }}
{{- end }}

{{- define "kvrelay.selector" -}}
{{- dict "app.kubernetes.io/name" .Chart.Name "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- end }}

{{/* Takes (list ROOT OPTIONS), where OPTIONS may have name, labels and annotations. */}}
{{- define "kvrelay.metadata" -}}
{{- $root := first . }}
{{- $options := last . }}
{{- $labels := include "kvrelay.selector" $root | fromJson }}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion }}
{{- $_ = set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
metadata:
  name: {{ $options.name | default (include "kvrelay.fullname" $root) | quote }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- merge $labels ($options.labels | default dict) | toYaml | nindent 4 }}
  {{- with $options.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* The gateway and each pool, by name, with their layers of values resolved. In JSON. */}}
{{- define "kvrelay.components" -}}
{{- $shared := list (pick .Values "image") .Values.common }}
{{- $layers := dict "gateway" (concat $shared (list .Values.gateway (dict "role" "gateway"))) }}
{{- $roles := list }}
{{- range $name, $pool := .Values.pools | default (dict "prefill" (dict "role" "prefill") "decode" (dict "role" "decode")) }}
  {{- $_ := set $layers $name (concat $shared (list $.Values.workers $pool)) }}
  {{- $roles = append $roles $pool.role }}
{{- end }}
{{- if not (has "decode" $roles) }}
  {{- fail "pools has none whose role is decode: naming any pool replaces both default ones" }}
{{- end }}

{{- $components := dict }}
{{- range $name, $each := $layers }}
  {{- $c := dict "name" (printf "%s-%s" (include "kvrelay.fullname" $) $name) "pool" $name }}
  {{- range $layer := deepCopy $each }}
    {{- range $key, $value := $layer }}
      {{- if kindIs "slice" $value }}
        {{- $value = concat (get $c $key | default list) $value }}
      {{- else if and (kindIs "map" $value) (not (has $key (list "resources" "affinity" "strategy" "modelCache"))) }}
        {{- $value = mergeOverwrite (get $c $key | default dict) $value }}
      {{- end }}
      {{- $_ := set $c $key $value }}
    {{- end }}
  {{- end }}
  {{- $selector := set (include "kvrelay.selector" $ | fromJson) "kvrelay/pool" $name }}
  {{- $_ := set $c "selector" $selector }}
  {{- $_ = set $c "labels" (merge (dict "app.kubernetes.io/component" $c.role) $selector ($c.labels | default dict)) }}
  {{- with $c.ports.ucx }}{{ $_ = set $c "lastUcxPort" (add . 31) }}{{ end }}
  {{- include "kvrelay.refuseOverrides" $c }}
  {{- $gpus := dig "resources" "limits" "nvidia.com/gpu" 0 $c | int }}
  {{- if and $gpus (lt $gpus (int $c.tensorParallel)) }}
    {{- fail (printf "%s has tensorParallel %v, but its nvidia.com/gpu limit is %d" $name $c.tensorParallel $gpus) }}
  {{- end }}
  {{- $_ = set $components $name $c }}
{{- end }}
{{- toJson $components }}
{{- end }}

{{/* Probes, Services, checks and the grace period follow these values, and would not follow a flag. */}}
{{- define "kvrelay.refuseOverrides" -}}
{{- $owners := dict
  "KVRELAY_PORT" "ports.grpc" "KVRELAY_GRPC_PORT" "ports.grpc" "KVRELAY_HTTP_PORT" "ports.http"
  "KVRELAY_METRICS_PORT" "ports.metrics" "UCX_TCP_PORT_RANGE" "ports.ucx" "KVRELAY_TLS_CERT" "secrets.tls"
  "KVRELAY_DRAIN_SECONDS" "drainSeconds" "KVRELAY_PRE_STOP_SECONDS" "preStopSeconds"
  "KVRELAY_TENSOR_PARALLEL" "tensorParallel" }}
{{- $given := dict }}
{{- range .env }}{{ $_ := set $given .name .name }}{{ end }}
{{- range .args }}
  {{- $flag := toString . | splitList "=" | first }}
  {{- $_ := set $given $flag ($flag | replace "--" "KVRELAY_" | replace "-" "_" | upper) }}
{{- end }}
{{- range $written, $variable := $given }}
  {{- with get $owners $variable }}{{ fail (printf "%s sets %s: set the value %s instead" $.pool $written .) }}{{ end }}
{{- end }}
{{- end }}

{{/* Fills in a file of PromQL, whose RELEASE stands for this release's label matchers. */}}
{{- define "kvrelay.queries" -}}
{{- $root := first . }}
{{- $matchers := printf "namespace='%s', job='%s'" $root.Release.Namespace (include "kvrelay.fullname" $root) }}
{{- tpl ($root.Files.Get (last .)) $root | replace "RELEASE" $matchers }}
{{- end }}
