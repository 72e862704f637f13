{{- $components := include "kvrelay.components" . | fromJson }}
{{- $gateway := $components.gateway }}
{{- $secrets := .Values.secrets }}
{{- $split := false }}
{{- range $components }}
  {{- if and (eq .role "prefill") .fewest }}{{ $split = true }}{{ end }}
{{- end }}
apiVersion: v1
kind: Pod
{{ include "kvrelay.metadata" (list . (dict
  "name" (print (include "kvrelay.fullname" .) "-test")
  "labels" (dict "app.kubernetes.io/component" "test")
  "annotations" (dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded"))) }}
spec:
  {{- include "kvrelay.placement" (list . $gateway) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "kvrelay.image" (list . $gateway) | quote }}
      imagePullPolicy: {{ $gateway.image.pullPolicy }}
      command:
        - python
        - -c
        - | {{- .Files.Get "files/smoke.py" | nindent 10 }}
      args:
        - {{ empty $secrets.tls.name | ternary "http" "https" }}://{{ $gateway.name }}.{{ .Release.Namespace }}.svc:{{ .Values.service.ports.http }}
        - {{ $split | ternary "split" "colocated" }}
        - {{ include "kvrelay.workerWaitSeconds" (list . $components) | add 120 | quote }}
      resources:
        limits: {cpu: 500m, memory: 128Mi}
      securityContext: {{- toYaml $gateway.securityContext | nindent 8 }}
      {{- $admin := include "kvrelay.adminKey" . | fromJson }}
      {{- $keys := include "kvrelay.keyFile" (list . $gateway) | fromJson }}
      {{- if $admin.name }}
      # Optional, so that without it the test fails and says why, instead of never starting.
      env: [{name: KVRELAY_API_KEY, valueFrom: {secretKeyRef: {{ set $admin "optional" true | toJson }}}}]
      {{- else if $keys.name }}
      env: [{name: KVRELAY_API_KEY, valueFrom: {secretKeyRef: {{ toJson $keys }}}}]
      {{- else }}
      {{- range include "kvrelay.env" (list . $gateway) | fromYamlArray }}
      {{- if eq .name "KVRELAY_API_KEY" }}
      env: [{{ toJson . }}]
      {{- end }}
      {{- end }}
      {{- end }}
  {{- with $secrets.tls.name }}
      volumeMounts:
        - {name: tls, mountPath: /secrets/tls, readOnly: true}
  volumes:
    - name: tls
      secret: {secretName: {{ quote . }}, items: [{key: tls.crt, path: tls.crt}]}
  {{- end }}
