{{/* How a worker's ranks are laid out, and the LeaderWorkerSet of a pool whose workers have several pods. */}}

{{/* Takes a pool. Sets `podRanks`, `lastUcxPort`, `isGroup`, and `layout`, which names its values in errors. */}}
{{- define "kvrelay.resolveRanks" -}}
{{- $c := . }}
{{- $count := dict }}
{{- $named := list }}
{{- range list "tensorParallel" "expertParallel" "pipelineParallel" "nodes" }}
  {{- $_ := set $count . (get $c . | default 1 | int) }}
  {{- if gt (get $count .) 1 }}{{ $named = append $named (printf "%s %d" . (get $count .)) }}{{ end }}
{{- end }}
{{- $_ := set $c "layout" (join ", " $named | default "tensorParallel 1") }}
{{- $stage := max $count.tensorParallel $count.expertParallel }}
{{- if mod $stage (min $count.tensorParallel $count.expertParallel) }}
  {{- fail (printf "%s has tensorParallel %d and expertParallel %d, but one must divide the other" $c.pool $count.tensorParallel $count.expertParallel) }}
{{- end }}
{{- $ranks := mul $stage $count.pipelineParallel }}
{{- if mod $ranks $count.nodes }}
  {{- fail (printf "%s has %s, but nodes must divide a worker's ranks: max(tensorParallel, expertParallel) * pipelineParallel is %d" $c.pool $c.layout $ranks) }}
{{- end }}
{{- $_ = set $c "podRanks" (div $ranks $count.nodes) }}
{{- $_ = set $c "isGroup" (gt $count.nodes 1) }}
{{- $_ = set $c "ports" ($c.isGroup | ternary (merge $c.ports (dict "dist" 8102)) (omit $c.ports "dist")) }}

{{- /* Each rank has a UCX agent, which listens on every network device. */}}
{{- $_ = set $c "lastUcxPort" (mul 32 $c.podRanks | add $c.ports.ucx -1) }}
{{- $ucx := printf "%s has ports.ucx %v, and UCX takes 32 ports for each rank of a pod, up to %d" $c.pool $c.ports.ucx $c.lastUcxPort }}
{{- if gt $c.lastUcxPort 65535 }}{{ fail (print $ucx ", which is past 65535") }}{{ end }}
{{- range $name, $port := omit $c.ports "ucx" }}
  {{- if and (gt $ranks 1) (ge (int $port) (int $c.ports.ucx)) (le (int $port) $c.lastUcxPort) }}
    {{- fail (printf "%s, which includes its ports.%s %v" $ucx $name $port) }}
  {{- end }}
  {{- if and $c.isGroup (ne $name "dist") (eq (int $port) (int $c.ports.dist)) }}
    {{- fail (printf "%s has %v as both ports.dist and ports.%s" $c.pool $port $name) }}
  {{- end }}
{{- end }}
{{- if $c.isGroup }}{{ include "kvrelay.fitToGroup" $c }}{{ end }}
{{- end }}

{{/* Takes a pool of several nodes. Restates what a LeaderWorkerSet takes in another form, and refuses what it cannot do. */}}
{{- define "kvrelay.fitToGroup" -}}
{{- $c := . }}
{{- $has := printf "%s has nodes %v" $c.pool $c.nodes }}
{{- if hasKey $c.given "KVRELAY_DIST_PORT" }}
  {{- fail (print $has ", and sets KVRELAY_DIST_PORT in its args or env: set the value ports.dist instead") }}
{{- end }}
{{- if eq ($c.strategy.type | default "") "Recreate" }}
  {{- fail (print $has ", so its strategy.type cannot be Recreate: give strategy.rollingUpdate {maxSurge: 0, maxUnavailable: 1}") }}
{{- end }}

{{- /* A budget counts pods, and each eviction may stop another worker. Only a count of evictions bounds that. */}}
{{- if dig "disruptionBudget" "enabled" false $c }}
  {{- range $key, $value := pick $c.disruptionBudget "minAvailable" "maxUnavailable" }}
    {{- if or (eq $key "minAvailable") (kindIs "string" $value) }}
      {{- fail (printf "%s, so disruptionBudget.%s %v would count pods, not workers: give only maxUnavailable, as a whole number" $has $key $value) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* It has no minReadySeconds, so the probe must pass for that long. Gateways do not wait for the probe. */}}
{{- $period := $c.readinessProbe.periodSeconds | default 10 }}
{{- $_ := set $c.readinessProbe "successThreshold" (divf $c.minReadySeconds $period | ceil | add1) }}

{{- /* Its schema takes a quantity such as 0.5 only as a string. */}}
{{- range append ($c.initContainers | default list) $c }}
  {{- range $amounts := pick (.resources | default dict) "limits" "requests" }}
    {{- range $name, $amount := $amounts }}
      {{- if and (kindIs "float64" $amount) (ne $amount (floor $amount)) }}{{ $_ := set $amounts $name (toJson $amount) }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
Takes (list COMPONENTS POOL). Gives the name of its LeaderWorkerSet. The controller makes a Service of that
name over all the pods, so it must be no pool's. A label of 63 characters holds it, a worker's index of up
to 3 digits, and a hash of 10.
*/}}
{{- define "kvrelay.groupName" -}}
{{- $c := last . }}
{{- $name := print $c.name "-group" }}
{{- if or (gt (len $name) 48) (hasKey (first .) (print $c.pool "-group")) }}
  {{- $name = printf "%.39s-%.8s" $name (sha256sum $name) }}
{{- end }}
{{- $name }}
{{- end }}

{{/* Takes (list ROOT POOL). Gives the spec of its LeaderWorkerSet, but for the replicas. */}}
{{- define "kvrelay.groupSpec" -}}
{{- $c := last . -}}
# No pod is ready until all have loaded, so the others cannot wait for the leader.
startupPolicy: LeaderCreated
networkConfig: {subdomainPolicy: Shared}
rolloutStrategy:
  type: RollingUpdate
  {{- with $c.strategy.rollingUpdate }}
  rollingUpdateConfiguration: {{- toYaml . | nindent 4 }}
  {{- end }}
leaderWorkerTemplate:
  size: {{ $c.nodes }}
  restartPolicy: RecreateGroupOnPodRestart
  # The leader's too.
  workerTemplate: {{- include "kvrelay.podTemplate" . | nindent 4 }}
{{- end }}
