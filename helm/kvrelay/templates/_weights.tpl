{{/* The volume of adapters and new weights, at /weights. Each takes (list ROOT COMPONENT). */}}

{{/* Gives its source in JSON, which is empty if these pods do not mount it. */}}
{{- define "kvrelay.weightsVolume" -}}
{{- $v := (first .).Values }}
{{- $source := ($v.weights).volume | default dict | deepCopy }}
{{- /* Otherwise the kubelet may give a trainer's files to the pods' fsGroup. */}}
{{- with $source.persistentVolumeClaim }}{{ $_ := set . "readOnly" (dig "readOnly" true .) }}{{ end }}
{{- $holdsModel := print $v.model.name "/" | hasPrefix "/weights/" }}
{{- ternary $source dict (or (ne (last .).role "encode") $holdsModel) | toJson }}
{{- end }}

{{/* Gives the gateway's --lora-modules. */}}
{{- define "kvrelay.loraModules" -}}
{{- $weights := (first .).Values.weights | default dict }}
{{- $modules := list }}
{{- range $name, $folder := $weights.adapters }}
  {{- if and $folder (not (isAbs $folder)) }}
    {{- if not $weights.volume }}
      {{- fail (printf "weights.adapters has %s in the folder %s, but there is no weights.volume: give one, or an absolute path" $name $folder) }}
    {{- end }}
    {{- $folder = print "/weights/" $folder }}
  {{- end }}
  {{- with $folder }}{{ $modules = append $modules (print $name "=" .) }}{{ end }}
{{- end }}
{{- if and $modules (hasKey (last .).given "KVRELAY_LORA_MODULES") }}
  {{- fail "gateway sets KVRELAY_LORA_MODULES in its args or env, which would hide weights.adapters: list them all there" }}
{{- end }}
{{- /* A comma is an empty list, which drops the adapters that an earlier revision listed. */}}
{{- /* It would hide a list in envFrom, which the chart cannot read, so there it needs weights.volume. */}}
{{- $own := or (hasKey (last .).given "KVRELAY_LORA_MODULES") (and (last .).envFrom (not $weights.volume)) }}
{{- if not (or $modules $own) }},{{ end }}
{{- join "," $modules }}
{{- end }}
