{{- $name := include "kvrelay.fullname" . }}

{{- with .Values.serviceMonitor }}
{{- if .enabled }}
{{- /* Gateways show tenants' usage only to an admin. Without tenants, every API key is one. */}}
{{- $key := include "kvrelay.adminKey" $ | fromJson }}
{{- $keys := (include "kvrelay.credentials" (list $ (include "kvrelay.components" $ | fromJson).gateway) | fromJson).apiKeys }}
{{- if and (not $key.name) $keys.required }}{{ $key = pick $keys "name" "key" }}{{ end }}
{{- /* A key is never sent to a server whose certificate is not checked. */}}
{{- if and $.Values.secrets.tls.name (not .tlsConfig) }}{{ $key = dict }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "kvrelay.metadata" (list $ (pick . "labels")) }}
spec:
  selector:
    matchLabels: {{ include "kvrelay.selector" $ }}
  endpoints:
    {{- range list "http" "metrics" }}
    - port: {{ . }}
      interval: {{ $.Values.serviceMonitor.interval }}
      {{- if and (eq . "http") $.Values.secrets.tls.name }}
      scheme: https
      tlsConfig: {{ $.Values.serviceMonitor.tlsConfig | default (dict "insecureSkipVerify" true) | toJson }}
      {{- end }}
      {{- if and (eq . "http") $key.name }}
      authorization: {type: Bearer, credentials: {{ toJson $key }}}
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $name }}}
        - {action: replace, targetLabel: pool, sourceLabels: [__meta_kubernetes_service_label_kvrelay_pool]}
    {{- end }}
{{- end }}
{{- end }}

{{- with .Values.alerts }}
{{- if .enabled }}
{{- $rules := include "kvrelay.queries" (list $ "files/alerts.yaml") | fromYaml }}
{{- range .disabled }}
  {{- if not (hasKey $rules .) }}{{ fail (printf "alerts.disabled has %s, which is not one of %s" . (keys $rules | sortAlpha)) }}{{ end }}
  {{- $_ := unset $rules . }}
{{- end }}
{{- $components := include "kvrelay.components" $ | fromJson }}
{{- $hasPrefill := false }}
{{- $prefillStart := 0 }}
{{- $startMinutes := 30 }}
{{- range $components }}
  {{- if and (eq .role "prefill") (or .fewest .sleeps) }}
    {{- $hasPrefill = true }}
    {{- $prefillStart = max $prefillStart .startSeconds }}
  {{- end }}
  {{- if .isGroup }}
    {{- $startMinutes = divf (mul .startupProbe.periodSeconds .startupProbe.failureThreshold) 60 | ceil | max $startMinutes }}
  {{- end }}
{{- end }}
{{- /* Gateways see a worker as down while it waits for its hosts and loads. */}}
{{- with $rules.KvrelayWorkerDown }}{{ $_ := set . "for" (printf "%dm" $startMinutes) }}{{ end }}
{{- if not $hasPrefill }}{{ $_ := unset $rules "KvrelayNoPrefill" }}{{ end }}
{{- /* A role at zero is missing only once requests have wanted it for as long as a start may take. */}}
{{- with and (include "kvrelay.roleSleeps" (list $components "prefill")) $rules.KvrelayNoPrefill }}
  {{- $unwanted := printf "max(kvrelay_workers_needed{%s, role='prefill'}) == 0" (include "kvrelay.matchers" $) }}
  {{- $_ := set . "expr" (printf "(%s) unless %s" .expr $unwanted) }}
  {{- $_ = set . "for" (printf "%ds" $prefillStart) }}
{{- end }}
{{- if not (include "kvrelay.roleSleeps" (list $components "decode")) }}{{ $_ := unset $rules "KvrelayNoDecode" }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "kvrelay.metadata" (list $ (pick . "labels")) }}
spec:
  groups:
    - name: {{ $name }}
      rules:
        {{- range $alert, $rule := $rules }}
        - alert: {{ $alert }}
          expr: {{ quote .expr }}
          for: {{ .for }}
          labels: {severity: {{ .severity }}, namespace: {{ quote $.Release.Namespace }}, job: {{ $name }}}
          annotations:
            summary: {{ quote .summary }}
            runbook_url: {{ printf "%s#%s" $.Values.alerts.runbookUrl (lower $alert) | quote }}
        {{- end }}
{{- end }}
{{- end }}

{{- with .Values.dashboard }}
{{- if .enabled }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $index, $panel := include "kvrelay.queries" (list $ "files/panels.yaml") | fromYamlArray }}
  {{- $targets := list }}
  {{- range $legend, $expr := .queries }}
    {{- $format := regexReplaceAll "<(\\w+)>" $legend "{{$1}}" }}
    {{- $targets = append $targets (dict "refId" (printf "%c" (len $targets | add 65)) "expr" $expr "legendFormat" $format) }}
  {{- end }}
  {{- $panels = append $panels (dict
    "id" (add1 $index) "type" "timeseries" "title" .title "datasource" $source "targets" $targets
    "gridPos" (dict "w" 8 "h" 8 "x" (mod $index 3 | mul 8) "y" (div $index 3 | mul 8))
    "fieldConfig" (dict "defaults" (dict "unit" .unit "min" 0) "overrides" list)) }}
{{- end }}
{{- $title := printf "%s/%s" $.Release.Namespace $name }}
---
apiVersion: v1
kind: ConfigMap
{{ include "kvrelay.metadata" (list $ (merge (dict "name" (print $name "-dashboard")) .)) }}
data:
  {{ $.Release.Namespace }}-{{ $name }}.json: |
    {{- dict
      "title" (print "kvrelay: " $title) "uid" (sha256sum $title | trunc 16) "schemaVersion" 39
      "refresh" "30s" "time" (dict "from" "now-1h" "to" "now") "graphTooltip" 1 "panels" $panels
      "templating" (dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")))
      | toPrettyJson | nindent 4 }}
{{- end }}
{{- end }}
