{{- with .Values.serviceAccount }}
{{- if .create }}
apiVersion: v1
kind: ServiceAccount
{{ include "kvrelay.metadata" (list $ (pick . "name" "annotations")) }}
{{- else if .annotations }}
  {{- fail "serviceAccount.annotations go only on an account that the chart makes: set serviceAccount.create" }}
{{- end }}
{{- end }}
