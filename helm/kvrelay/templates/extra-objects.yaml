{{- range $index, $entry := .Values.extraObjects }}
{{- $text := tpl (kindIs "string" $entry | ternary $entry (toYaml $entry)) $ }}
{{- /* A string may give several objects, or none. */}}
{{- range regexSplit "(?m)^---( .*)?$" $text -1 }}
{{- with fromYaml . }}
{{- if not (and .kind (kindIs "map" .metadata)) }}
  {{- fail (printf "extraObjects[%d] is not an object: %s" $index (.Error | default "it needs a kind and metadata")) }}
{{- end }}
{{- if $.Values.commonLabels }}
  {{- $_ := set .metadata "labels" (mergeOverwrite dict $.Values.commonLabels (.metadata.labels | default dict)) }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}
