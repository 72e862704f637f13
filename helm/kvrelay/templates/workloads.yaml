{{- range $c := include "kvrelay.components" . | fromJson }}
{{- $metadata := deepCopy (pick $c "name" "labels" "annotations") }}
{{- if eq $c.role "gateway" }}
  {{- /* upgrade-check.yaml reads this at the next upgrade. */}}
  {{- $metadata = merge (dict "annotations" (dict "kvrelay/tls-step" (include "kvrelay.tlsStep" $))) $metadata }}
{{- end }}
{{- $_ := set $metadata "name" $c.workload.name }}
---
apiVersion: {{ $c.workload.apiVersion }}
kind: {{ $c.workload.kind }}
{{ include "kvrelay.metadata" (list $ $metadata) }}
spec:
  {{- if not $c.scaler }}
  replicas: {{ $c.replicas }}
  {{- end }}
  {{- if $c.isGroup }}
  {{- include "kvrelay.groupSpec" (list $ $c) | nindent 2 }}
  {{- else }}
  minReadySeconds: {{ $c.minReadySeconds }}
  # A slow start is no failed rollout.
  progressDeadlineSeconds: {{ add $c.startSeconds $c.minReadySeconds }}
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
{{- end }}
