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
  labels: {{- mergeOverwrite dict ($root.Values.commonLabels | default dict) ($options.labels | default dict) $labels | toYaml | nindent 4 }}
  {{- with $options.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* The gateway and each pool, by name, with their layers of values resolved. In JSON. */}}
{{- define "kvrelay.components" -}}
{{- $shared := list (pick .Values "image") .Values.common }}
{{- $layers := dict "gateway" (concat $shared (list .Values.gateway (dict "role" "gateway"))) }}
{{- $pools := dict "prefill" (dict "role" "prefill") "decode" (dict "role" "decode") }}
{{- range .Values.pools }}{{ if ne .role "encode" }}{{ $pools = dict }}{{ end }}{{ end }}
{{- $roles := list }}
{{- range $name, $pool := mergeOverwrite $pools (.Values.pools | default dict) }}
  {{- $_ := set $layers $name (concat $shared (list $.Values.workers $pool)) }}
  {{- $roles = append $roles $pool.role }}
{{- end }}
{{- if not (has "decode" $roles) }}
  {{- fail "pools has none whose role is decode: naming a prefill or decode pool replaces both default ones" }}
{{- end }}

{{- $step := include "kvrelay.tlsStep" . | int }}
{{- $components := dict }}
{{- range $name, $each := $layers }}
  {{- $c := dict }}
  {{- range $layer := deepCopy $each }}
    {{- range $key, $value := $layer }}
      {{- if has $key (list "resources" "affinity" "strategy" "modelCache" "command" "lifecycle") }}
        {{- /* It replaces an earlier one whole. */}}
      {{- else if kindIs "slice" $value }}
        {{- $value = concat (get $c $key | default list) $value }}
      {{- else if kindIs "map" $value }}
        {{- $value = mergeOverwrite (get $c $key | default dict) $value }}
      {{- end }}
      {{- $_ := set $c $key $value }}
    {{- end }}
  {{- end }}
  {{- $_ := set $c "pool" $name }}
  {{- if eq $c.role "encode" }}{{ include "kvrelay.fitToEncode" (list $c (last $each)) }}{{ end }}
  {{- $_ = set $c "given" (include "kvrelay.given" $c | fromJson) }}
  {{- include "kvrelay.refuseOverrides" $c }}
  {{- include "kvrelay.resolveScaling" (list $ $c) }}
  {{- /* The longest start: what the probe allows, and ten minutes to find a node and pull the image. */}}
  {{- $_ = set $c "startSeconds" (mul $c.startupProbe.periodSeconds $c.startupProbe.failureThreshold | add 600) }}
  {{- $_ = set $components $name $c }}
  {{- if ne $name "gateway" }}
    {{- /* A pool's copy keeps this name, so that it has the pool's size before it gets the pool's work. */}}
    {{- $_ = set $c "workerPool" $name }}
    {{- include "kvrelay.resolveRanks" $c }}
    {{- include "kvrelay.resolveDevices" $c }}
    {{- $_ = set $c "maxDrainSeconds" (dig "maxDrainSeconds" 86400 $c | max $c.drainSeconds) }}
    {{- $copy := print $name "-tls" }}
    {{- if or (gt (len $copy) 20) (hasKey $layers $copy) }}{{ $copy = printf "%.8s-tls" (sha256sum $name) }}{{ end }}
    {{- if has $step (list 1 2 3) }}
      {{- $_ = set $components $copy (merge (dict "pool" $copy "isCopy" true) (deepCopy $c)) }}
    {{- end }}
    {{- $_ = set $c "copy" $copy }}
  {{- end }}
{{- end }}

{{- $tls := (include "kvrelay.credentials" (list . $components.gateway) | fromJson).clusterTls }}
{{- $account := (.Values.serviceAccount).name | default "" }}
{{- if (.Values.serviceAccount).create }}{{ $account = $account | default (include "kvrelay.fullname" .) }}{{ end }}
{{- range $name, $c := $components }}
  {{- $selector := set (include "kvrelay.selector" $ | fromJson) "kvrelay/pool" $name }}
  {{- $_ := set $c "name" (printf "%s-%s" (include "kvrelay.fullname" $) $name) }}
  {{- $_ = set $c "selector" $selector }}
  {{- $_ = set $c "workload" (dict "apiVersion" "apps/v1" "kind" "Deployment" "name" $c.name) }}
  {{- if $c.isGroup }}
    {{- $_ = set $c "groupName" (include "kvrelay.groupName" (list $components $c)) }}
    {{- $_ = set $c "workload" (dict "apiVersion" "leaderworkerset.x-k8s.io/v1" "kind" "LeaderWorkerSet" "name" $c.groupName) }}
  {{- end }}
  {{- $_ = set $c "labels" (mergeOverwrite dict ($.Values.commonLabels | default dict) ($c.labels | default dict) $selector (dict "app.kubernetes.io/component" $c.role)) }}
  {{- $_ = set $c "serviceAccountName" ($c.serviceAccountName | default $account) }}
  {{- $hasTls := or $c.isCopy (ge $step (eq $name "gateway" | ternary 2 3)) }}
  {{- $_ = set $c "clusterTls" ($hasTls | ternary $tls dict) }}
{{- end }}
{{- toJson $components }}
{{- end }}

{{/* Takes a pool. Sets its `devices`, the resources that it asks for, and `cuda`, whether it computes on a GPU. */}}
{{- define "kvrelay.resolveDevices" -}}
{{- $c := . }}
{{- $resources := $c.resources | default dict }}
{{- $devices := dict }}
{{- range $name, $amount := merge dict ($resources.limits | default dict) ($resources.requests | default dict) }}
  {{- if and $amount (ne (toString $amount) "0") }}{{ $_ := set $devices $name $amount }}{{ end }}
{{- end }}
{{- $device := "cpu" }}
{{- range $name, $amount := $devices }}
  {{- /* Whole, time-sliced and MIG devices, and the shares that other schedulers hand out. */}}
  {{- if regexMatch "^nvidia\\.com/(.*gpu|mig-)|^(aliyun\\.com|volcano\\.sh)/v?gpu" $name }}{{ $device = "cuda" }}{{ end }}
  {{- if and (regexMatch "^nvidia\\.com/gpu(\\.shared)?$" $name) (lt (int $amount) $c.podRanks) }}
    {{- fail (printf "%s has %s, but its %s limit is %v: each pod needs %d" $c.pool $c.layout $name $amount $c.podRanks) }}
  {{- end }}
{{- end }}
{{- $_ := set $c "devices" $devices }}
{{- $_ = set $c "cuda" (get $c.given "KVRELAY_DEVICE" | default $device | hasPrefix "cuda") }}
{{- end }}

{{/* Probes, Services, checks and the grace period follow these values, and would not follow a flag. */}}
{{- define "kvrelay.refuseOverrides" -}}
{{- $owners := dict
  "KVRELAY_PORT" "ports.grpc" "KVRELAY_GRPC_PORT" "ports.grpc" "KVRELAY_HTTP_PORT" "ports.http"
  "KVRELAY_METRICS_PORT" "ports.metrics" "UCX_TCP_PORT_RANGE" "ports.ucx" "KVRELAY_TLS_CERT" "secrets.tls"
  "KVRELAY_DRAIN_SECONDS" "drainSeconds" "KVRELAY_MAX_DRAIN_SECONDS" "maxDrainSeconds"
  "KVRELAY_PRE_STOP_SECONDS" "preStopSeconds" "KVRELAY_TENSOR_PARALLEL" "tensorParallel"
  "KVRELAY_PIPELINE_PARALLEL" "pipelineParallel" "KVRELAY_EXPERT_PARALLEL" "expertParallel"
  "KVRELAY_NNODES" "nodes" "KVRELAY_NODE_RANK" "nodes" "KVRELAY_DIST_ADDRESS" "nodes"
  "KVRELAY_TENANTS_FILE" "secrets.tenants" "KVRELAY_POOL" "pools.NAME"
  "KVRELAY_TRUSTED_NETWORK" (eq .role "gateway" | ternary "secrets.apiKeys.required" "trustedNetwork") }}
{{- range $variable, $_ := .given }}
  {{- with get $owners $variable }}
    {{- fail (printf "%s sets %s in its args or env: set the value %s instead" $.pool $variable .) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The label matchers that pick this release's series. */}}
{{- define "kvrelay.matchers" -}}
{{- printf "namespace='%s', job='%s'" .Release.Namespace (include "kvrelay.fullname" .) }}
{{- end }}

{{/* Fills in a file of PromQL, whose RELEASE stands for this release's label matchers. */}}
{{- define "kvrelay.queries" -}}
{{- $root := first . }}
{{- tpl ($root.Files.Get (last .)) $root | replace "RELEASE" (include "kvrelay.matchers" $root) }}
{{- end }}
