{{- $components := include "kvrelay.components" . | fromJson }}
{{- $gateway := $components.gateway }}
{{- $tls := not (empty .Values.secrets.tls.name) }}
apiVersion: v1
kind: Service
{{ include "kvrelay.metadata" (list . (merge (pick $gateway "name" "labels") (pick .Values.service "annotations"))) }}
spec:
  {{- range $key, $value := omit .Values.service "ports" "annotations" }}
  {{- if $value }}{{ dict $key $value | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  selector: {{- toYaml $gateway.selector | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.ports.http }}
      targetPort: http
      appProtocol: {{ $tls | ternary "https" "http" }}
    - name: grpc
      port: {{ .Values.service.ports.grpc }}
      targetPort: grpc
      appProtocol: {{ $tls | ternary "https" "kubernetes.io/h2c" }}

{{- range omit $components "gateway" }}
---
apiVersion: v1
kind: Service
{{ include "kvrelay.metadata" (list $ (pick . "name" "labels")) }}
spec:
  clusterIP: None
  # Gateways hear a worker's state from the worker. Listed early, it gets work the moment that it is
  # ready, however stale DNS is.
  publishNotReadyAddresses: true
  selector: {{- toYaml .selector | nindent 4 }}
    {{- if .isGroup }}
    # Only the leader takes calls and has metrics.
    leaderworkerset.sigs.k8s.io/worker-index: "0"
    {{- end }}
  ports:
    - {name: grpc, port: {{ .ports.grpc }}, targetPort: grpc}
    - {name: metrics, port: {{ .ports.metrics }}, targetPort: metrics}
{{- end }}
