{{- if .Values.networkPolicy.enabled }}
{{- $release := include "kvrelay.selector" . }}
{{- $anyPod := .Values.serviceMonitor.enabled | ternary (list (dict "namespaceSelector" dict)) list }}
{{- $pools := omit (include "kvrelay.components" . | fromJson) "gateway" }}
{{- /* An encode worker calls no one by gRPC. UCX opens its own connections, so all workers get those ports. */}}
{{- $ucxPeers := "prefill, decode" }}
{{- range $pools }}{{ if eq .role "encode" }}{{ $ucxPeers = "encode, prefill, decode" }}{{ end }}{{ end }}
{{- range $c := $pools }}
{{- if not $c.isCopy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvrelay.metadata" (list $ (pick $c "name" "labels")) }}
spec:
  podSelector:
    matchLabels: {{ $release }}
    # A pool's copy has no policy of its own, which would be deleted while its pods still drain.
    matchExpressions:
      - {key: kvrelay/pool, operator: In, values: {{ list $c.pool $c.copy | toJson }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ $c.ports.grpc }}}]
      from:
        - podSelector:
            matchLabels: {{ $release }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [gateway, prefill, decode]}
    # UCX gives whoever connects the worker's memory, so not even gateways may.
    - ports: [{port: {{ $c.ports.ucx }}, endPort: {{ $c.lastUcxPort }}}]
      from:
        - podSelector:
            matchLabels: {{ $release }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [{{ $ucxPeers }}]}
    {{- if $c.isGroup }}
    # A worker's ranks listen for each other on any port.
    - from:
        - podSelector:
            matchLabels: {{ $release }}
            matchExpressions:
              - {key: kvrelay/pool, operator: In, values: {{ list $c.pool $c.copy | toJson }}}
    {{- end }}
    {{- with $.Values.networkPolicy.metricsFrom | default $anyPod }}
    - ports: [{port: {{ $c.ports.metrics }}}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with $.Values.networkPolicy.extraIngress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
