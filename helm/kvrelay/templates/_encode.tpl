{{/* An encode worker runs only a vision tower, so it lacks the settings of a language model and its KV. */}}

{{/* Takes a list of arguments. Gives them in JSON, without the flags that `kvrelay encode` lacks and their values. */}}
{{- define "kvrelay.encodeArgs" -}}
{{- $lacking := list
  "--block-size" "--chunk-tokens" "--decode-interleave-every" "--dist-port" "--gpu-memory-utilization"
  "--kv-disk-dir" "--kv-disk-gib" "--kv-dtype" "--kv-host-gib" "--kv-tokens" "--long-prefill-token-threshold"
  "--lora" "--max-model-len" "--max-num-seqs" "--mixed-prefill" "--no-prefix-cache" "--pace-ms" "--speculate"
  "--speculate-tokens" "--target-gap-ms" "--weights-cache" "--tensor-parallel"
  "--dist-address" "--expert-parallel" "--nnodes" "--node-rank" "--pipeline-parallel"
  "--adapter-cache-gib" "--weights-root" }}
{{- $kept := list }}
{{- $keeping := true }}
{{- range . }}
  {{- $word := toString . }}
  {{- if hasPrefix "--" $word }}{{ $keeping = not (has (splitList "=" $word | first) $lacking) }}{{ end }}
  {{- if $keeping }}{{ $kept = append $kept . }}{{ end }}
{{- end }}
{{- toJson $kept }}
{{- end }}

{{/* Takes (list POOL OWN_VALUES). Drops those settings where an encode pool inherits them, and refuses its own. */}}
{{- define "kvrelay.fitToEncode" -}}
{{- $c := first . }}
{{- $own := (last .).args | default list }}
{{- $usable := include "kvrelay.encodeArgs" $own | fromJsonArray }}
{{- range $own }}
  {{- if and (hasPrefix "--" (toString .)) (not (has . $usable)) }}
    {{- fail (printf "%s is an encode pool, and kvrelay encode has no flag %s" $c.pool .) }}
  {{- end }}
{{- end }}
{{- $values := last . }}
{{- range $key := list "nodes" "tensorParallel" "pipelineParallel" "expertParallel" }}
  {{- if gt (get $values $key | int) 1 }}
    {{- fail (printf "%s is an encode pool, so its %s must be 1, not %v: raise its replicas instead" $c.pool $key (get $values $key)) }}
  {{- end }}
  {{- $_ := unset $c $key }}
{{- end }}
{{- $_ := set $c "args" (include "kvrelay.encodeArgs" $c.args | fromJsonArray) }}
{{- end }}
