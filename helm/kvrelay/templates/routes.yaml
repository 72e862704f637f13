{{- $service := printf "%s-gateway" (include "kvrelay.fullname" .) }}
{{- /* Not /metrics, which needs no key, nor /status and /update_weights_from_disk, which are for operators. */}}
{{- $paths := list "/v1" "/tokenize" "/detokenize" }}

{{- with $ingress := .Values.ingress }}
{{- $hosts := dict "http" (.hosts | default list) }}
{{- if or .host (not .hosts) }}{{ $_ := set $hosts "http" (prepend $hosts.http (dict "host" .host)) }}{{ end }}
{{- with .grpcHost }}{{ $_ := set $hosts "grpc" (list (dict "host" . "paths" (list (dict "path" "/")))) }}{{ end }}
{{- $usualPaths := list }}
{{- range $paths }}{{ $usualPaths = append $usualPaths (dict "path" .) }}{{ end }}
{{- range $api, $rules := $hosts }}
{{- if $ingress.enabled }}
{{- $tls := $ingress.tls | default list }}
{{- with $ingress.tlsSecretName }}
  {{- $names := list }}
  {{- range $rules }}{{ $names = append $names .host }}{{ end }}
  {{- $tls = append $tls (dict "secretName" . "hosts" (compact $names)) }}
{{- end }}
{{- $annotations := dict }}
{{- range $key, $value := dict
  "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-body-size" "64m"
  "proxy-read-timeout" "3600" "proxy-send-timeout" "3600"
  "backend-protocol" (print (upper $api) (empty $.Values.secrets.tls.name | ternary "" "S")) }}
  {{- $_ := set $annotations (print "nginx.ingress.kubernetes.io/" $key) $value }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "kvrelay.metadata" (list $ (dict "name" (print $service "-" $api) "annotations" (mergeOverwrite $annotations $ingress.annotations))) }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $tls }}
  tls: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range $rules }}
    - host: {{ .host | default "" | quote }}
      http:
        paths:
          {{- range .paths | default $usualPaths }}
          - path: {{ quote .path }}
            pathType: {{ .pathType | default "Prefix" }}
            backend: {service: {name: {{ $service }}, port: {name: {{ $api }}}}}
          {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- with .Values.httpRoute }}
{{- if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "kvrelay.metadata" (list $ (pick . "annotations")) }}
spec:
  parentRefs: {{- .parentRefs | default nil | required "httpRoute.parentRefs is empty: name a Gateway" | toYaml | nindent 4 }}
  hostnames: {{ toJson .hostnames }}
  rules:
    {{- /* gRPC goes here too, since a GRPCRoute cannot turn a proxy's default timeout off. */}}
    {{- $methods := list "/kvrelay.v1.Inference" "/inference.GRPCInferenceService" "/grpc.health.v1.Health" "/grpc.reflection.v1alpha.ServerReflection" }}
    {{- range $api, $prefixes := dict "http" $paths "grpc" $methods }}
    - backendRefs: [{name: {{ $service }}, port: {{ get $.Values.service.ports $api }}}]
      timeouts: {request: 0s}
      matches:
        {{- range $prefixes }}
        - path: {type: PathPrefix, value: {{ . }}}
        {{- end }}
    {{- end }}
{{- end }}
{{- end }}
