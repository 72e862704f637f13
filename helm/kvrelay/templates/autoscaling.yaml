{{- $loads := dict
  "encode" (list "kvrelay_queued_tokens" 4096)
  "prefill" (list "kvrelay_queued_tokens" 2048)
  "decode" (list "kvrelay_kv_usage_ratio" 0.7)
  "gateway" (list "kvrelay_requests_open" 256) }}
{{- $recorded := "kvrelay_pool_workers_needed" }}
{{- $rules := list }}
{{- range $c := include "kvrelay.components" . | fromJson }}
{{- $scaling := $c.autoscaling }}
{{- $load := get $loads $c.role | first }}
{{- $target := eq $c.follows "need" | ternary 1 (($scaling).target | default (get $loads $c.role | last)) | toJson }}

{{- if eq $c.scaler "hpa" }}
{{- /* Helm makes a ScaledObject before it deletes the HPA that this replaces, which KEDA would otherwise refuse. */}}
{{- $annotations := dict "validations.keda.sh/hpa-ownership" "false" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "kvrelay.metadata" (list $ (set (pick $c "name" "labels") "annotations" $annotations)) }}
spec:
  scaleTargetRef: {{ toJson $c.workload }}
  minReplicas: {{ $c.fewest }}
  maxReplicas: {{ $scaling.maxReplicas }}
  {{- with $scaling.behavior }}
  behavior: {{- toYaml . | nindent 4 }}
  {{- end }}
  metrics:
    {{- if eq $c.follows "metrics" }}
    {{- toYaml $scaling.metrics | nindent 4 }}
    {{- else if eq $c.follows "load" }}
    - type: Pods
      pods:
        metric: {name: {{ $load }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- else }}
    {{- /* prometheus-adapter's default rules serve a series with these labels as a metric of that Service. */}}
    {{- $labels := dict "namespace" $.Release.Namespace "service" $c.name }}
    {{- $rules = append $rules (dict "record" $recorded "expr" (include "kvrelay.needQuery" (list $ $c)) "labels" $labels) }}
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Service, name: {{ $c.name }}}
        metric: {name: {{ $recorded }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}

{{- else if eq $c.scaler "keda" }}
{{- $keda := $.Values.keda }}
{{- $query := include "kvrelay.loadQuery" (list $ $c $load $target) }}
{{- if eq $c.follows "need" }}{{ $query = include "kvrelay.needQuery" (list $ $c) }}{{ end }}
{{- /* By default KEDA reads an empty result as 0. As an error, it leaves the replicas as they are. */}}
{{- $trigger := dict "serverAddress" (trimSuffix "/" $keda.prometheusAddress) "query" $query "threshold" $target "ignoreNullValues" "false" }}
{{- $hpaName := print "keda-hpa-" $c.name }}
{{- if gt (len $hpaName) 63 }}{{ $hpaName = printf "%.54s-%.8s" $hpaName (sha256sum $hpaName) }}{{ end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "kvrelay.metadata" (list $ (pick $c "name" "labels")) }}
spec:
  scaleTargetRef: {{ toJson $c.workload }}
  minReplicaCount: {{ $c.fewest }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  {{- if $c.sleeps }}
  pollingInterval: 5
  cooldownPeriod: {{ dig "behavior" "scaleDown" "stabilizationWindowSeconds" 300 $scaling }}
  # A new pool starts with one worker, which may load before any request comes.
  initialCooldownPeriod: {{ $c.startSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ $hpaName }}
      {{- with $scaling.behavior }}
      behavior: {{- toYaml . | nindent 8 }}
      {{- end }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata: {{- merge $trigger ($keda.triggerMetadata | default dict) | toYaml | nindent 8 }}
      {{- with $keda.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}

{{- with $rules }}
{{- $name := print (include "kvrelay.fullname" $) "-autoscaling" }}
{{- /* Prometheus picks rules by their labels, and usually picks ServiceMonitors by the same ones. */}}
{{- $labels := merge dict ($.Values.alerts.labels | default dict) ($.Values.serviceMonitor.labels | default dict) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "kvrelay.metadata" (list $ (dict "name" $name "labels" $labels)) }}
spec:
  groups:
    - name: {{ $name }}
      interval: {{ $.Values.serviceMonitor.interval }}
      rules: {{- toYaml . | nindent 8 }}
{{- end }}
