{{- $signals := dict
  "encode" (list "kvrelay_queued_tokens" 4096)
  "prefill" (list "kvrelay_queued_tokens" 2048)
  "decode" (list "kvrelay_kv_usage_ratio" 0.7)
  "gateway" (list "kvrelay_requests_open" 256) }}
{{- range $c := include "kvrelay.components" . | fromJson }}
{{- $metadata := deepCopy (pick $c "name" "labels" "annotations") }}
{{- if eq $c.role "gateway" }}
  {{- /* upgrade-check.yaml reads this at the next upgrade. */}}
  {{- $metadata = merge (dict "annotations" (dict "kvrelay/tls-step" (include "kvrelay.tlsStep" $))) $metadata }}
{{- end }}
{{- $workload := dict "apiVersion" "apps/v1" "kind" "Deployment" "name" $c.name }}
{{- if $c.isGroup }}
  {{- $workload = dict "apiVersion" "leaderworkerset.x-k8s.io/v1" "kind" "LeaderWorkerSet" "name" $c.groupName }}
{{- end }}
{{- $_ := set $metadata "name" $workload.name }}
---
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
{{ include "kvrelay.metadata" (list $ $metadata) }}
spec:
  {{- if not $c.autoscaling.enabled }}
  replicas: {{ $c.replicas }}
  {{- end }}
  {{- if $c.isGroup }}
  {{- include "kvrelay.groupSpec" (list $ $c) | nindent 2 }}
  {{- else }}
  minReadySeconds: {{ $c.minReadySeconds }}
  # A slow start that the probe allows is no failed rollout, nor is pulling the image.
  progressDeadlineSeconds: {{ mul $c.startupProbe.periodSeconds $c.startupProbe.failureThreshold | add $c.minReadySeconds 600 }}
  strategy: {{- eq ($c.strategy.type | default "") "Recreate" | ternary (pick $c.strategy "type") $c.strategy | toYaml | nindent 4 }}
  selector:
    matchLabels: {{- toYaml $c.selector | nindent 6 }}
  template: {{- include "kvrelay.podTemplate" (list $ $c) | nindent 4 }}
  {{- end }}

{{- with $c.disruptionBudget }}
{{- if .enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "kvrelay.metadata" (list $ (pick $c "name" "labels")) }}
spec:
  {{- pick . "minAvailable" | default (pick . "maxUnavailable") | toYaml | nindent 2 }}
  # A pod that never became ready must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $c.selector | nindent 6 }}
{{- end }}
{{- end }}

{{- with $c.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "kvrelay.metadata" (list $ (pick $c "name" "labels")) }}
spec:
  scaleTargetRef: {apiVersion: {{ $workload.apiVersion }}, kind: {{ $workload.kind }}, name: {{ $workload.name }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  {{- with .behavior }}
  behavior: {{- toYaml . | nindent 4 }}
  {{- end }}
  metrics:
    {{- if .metrics }}
    {{- toYaml .metrics | nindent 4 }}
    {{- else }}
    - type: Pods
      pods:
        metric: {name: {{ get $signals $c.role | first }}}
        target: {type: AverageValue, averageValue: {{ .target | default (get $signals $c.role | last) | toJson | quote }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
