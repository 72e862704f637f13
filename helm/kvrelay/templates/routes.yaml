{{- $service := printf "%s-gateway" (include "kvrelay.fullname" .) }}
{{- /* Not /metrics, which needs no key, nor /status and /update_weights_from_disk, which are for operators. */}}
{{- $paths := list "/v1" "/tokenize" "/detokenize" }}

{{- with $ingress := .Values.ingress }}
{{- range $api, $host := dict "http" .host "grpc" .grpcHost }}
{{- if and $ingress.enabled (or $host (eq $api "http")) }}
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
  {{- with $ingress.tlsSecretName }}
  tls:
    - secretName: {{ quote . }}
      hosts: {{ list $host | compact | toJson }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- range eq $api "http" | ternary $paths (list "/") }}
          - path: {{ . }}
            pathType: Prefix
            backend: {service: {name: {{ $service }}, port: {name: {{ $api }}}}}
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
