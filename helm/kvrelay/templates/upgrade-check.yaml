{{- /* Renders nothing. It stops an upgrade that would lock callers out, or cut gateways off from workers. */}}
{{- $namespace := .Release.Namespace }}
{{- $components := include "kvrelay.components" . | fromJson }}
{{- $gateway := $components.gateway }}

{{- /* Helm deletes a workload of the old kind at once, long before the new one's pods have loaded. */}}
{{- range $c := omit $components "gateway" }}
  {{- with lookup "v1" "Service" $namespace $c.name }}
    {{- $wasGroup := hasKey (.spec.selector | default dict) "leaderworkerset.sigs.k8s.io/worker-index" }}
    {{- $old := dict }}
    {{- if and $c.isGroup (not $wasGroup) }}
      {{- $old = lookup "apps/v1" "Deployment" $namespace $c.name }}
    {{- else if and $wasGroup (not $c.isGroup) }}
      {{- $old = lookup "leaderworkerset.x-k8s.io/v1" "LeaderWorkerSet" $namespace (include "kvrelay.groupName" (list $components $c)) }}
    {{- end }}
    {{- if dig "spec" "replicas" 0 $old }}
      {{- fail (printf "%s runs as a %s, and nodes %v would stop all its workers before a new one is ready, so nothing was changed. Add a pool of another name, and remove this one once that serves. Or scale this one to 0 first." $c.pool $old.kind ($c.nodes | default 1)) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- with $live := lookup "apps/v1" "Deployment" $namespace $gateway.name }}
{{- $running := dict }}
{{- range .spec.template.spec.containers }}
  {{- if eq .name "gateway" }}{{ $running = include "kvrelay.given" . | fromJson }}{{ end }}
{{- end }}
{{- $upgrade := printf "helm -n %s upgrade %s CHART --reset-then-reuse-values" $namespace $.Release.Name }}
{{- $problems := list }}

{{- $credentials := include "kvrelay.credentials" (list $ $gateway) | fromJson }}
{{- /* The keys that the chart mounts count as that variable. */}}
{{- if eq (get $running "KVRELAY_API_KEY_FILE") "/secrets/api-keys/keys" }}{{ $_ := set $running "KVRELAY_API_KEY" "" }}{{ end }}
{{- range $value, $variable := dict "apiKeys" "KVRELAY_API_KEY" "clusterTls" "KVRELAY_CLUSTER_CERT" }}
  {{- $secret := get $credentials $value }}
  {{- $inUse := toJson $live.spec.template | contains (quote $secret.name) }}
  {{- if and $secret.generated (hasKey $running $variable) (not $inUse) (not (lookup "v1" "Secret" $namespace $secret.name)) }}
    {{- $problems = append $problems (printf "The gateways have your own %s, which a new Secret would replace. Name yours in secrets.%s.name, or copy it to %s." $variable $value $secret.name) }}
  {{- end }}
{{- end }}

{{- $keys := $credentials.apiKeys }}
{{- $tenants := (include "kvrelay.tenants" $ | fromJson).name }}
{{- if and $keys.generated $keys.required (not $tenants) (not (pick $running "KVRELAY_API_KEY" "KVRELAY_API_KEY_FILE")) }}
  {{- if hasKey $running "KVRELAY_TENANTS_FILE" }}
    {{- $problems = append $problems "The gateways take only tenants' keys, and would refuse every caller. Keep secrets.tenants.name, or name a Secret that holds the callers' keys in secrets.apiKeys.name." }}
  {{- /* Callers can have the key only if the gateways already ran with `required` off. */}}
  {{- else if not (and (hasKey $running "KVRELAY_TRUSTED_NETWORK") (lookup "v1" "Secret" $namespace $keys.name)) }}
    {{- $problems = append $problems (printf `The gateways run with no API key, and would refuse every caller. Take these steps:
  1. %[1]s --set secrets.apiKeys.required=false
  2. Give every caller the key: %[2]s
  3. %[1]s --set secrets.apiKeys.required=true
If callers already send keys, name the Secret that holds them in secrets.apiKeys.name instead.`
      $upgrade (include "kvrelay.readKey" (list $ $keys))) }}
  {{- end }}
{{- end }}

{{- $from := dig "metadata" "annotations" "kvrelay/tls-step" (hasKey $running "KVRELAY_CLUSTER_CERT" | ternary 4 0) $live | int }}
{{- $to := include "kvrelay.tlsStep" $ | int }}
{{- $settings := list "enabled=false" "enabled=true,secrets.clusterTls.step=1" "step=2" "step=3" "step=0" }}
{{- if and (hasKey $gateway.given "KVRELAY_CLUSTER_CERT") (not $gateway.clusterTls.name) }}
  {{- /* The operator mounts certificates without the chart. */}}
{{- else if or (gt $to (add1 $from)) (lt $to (sub $from 1)) }}
  {{- $direction := gt $to $from | ternary 1 -1 }}
  {{- $lines := list (printf "Gateways and workers would lose each other while mutual TLS is turned %s. Take these steps, each once the last has rolled out:" (gt $to $from | ternary "on" "off")) }}
  {{- range $index, $step := untilStep (add $from $direction | int) (add $to $direction | int) $direction }}
    {{- $lines = append $lines (printf "  %d. %s --set secrets.clusterTls.%s" (add1 $index) $upgrade (index $settings $step)) }}
  {{- end }}
  {{- $problems = append $problems (join "\n" $lines) }}
{{- else if and $from (gt $to $from) }}
  {{- $unfinished := list }}
  {{- range $components }}
    {{- $workload := lookup "apps/v1" "Deployment" $namespace .name }}
    {{- if .isGroup }}{{ $workload = lookup "leaderworkerset.x-k8s.io/v1" "LeaderWorkerSet" $namespace .groupName }}{{ end }}
    {{- with $workload }}
      {{- $status := .status | default dict }}
      {{- $serving := eq .kind "Deployment" | ternary $status.availableReplicas $status.readyReplicas }}
      {{- $counts := list .spec.replicas $status.replicas $status.updatedReplicas $serving }}
      {{- /* Older LeaderWorkerSet controllers report no generation. */}}
      {{- $observed := $status.observedGeneration | default (eq .kind "Deployment" | ternary 0 .metadata.generation) }}
      {{- $distinct := dict }}
      {{- range $counts }}{{ $_ := set $distinct (int . | toString) true }}{{ end }}
      {{- if or (gt (len $distinct) 1) (lt (int $observed) (int .metadata.generation)) }}
        {{- $unfinished = append $unfinished (printf "%s/%s is still rolling out" (lower .kind) .metadata.name) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- /* A Deployment no longer counts a pod that is draining, but its streams still need their workers. */}}
  {{- range (lookup "v1" "Pod" $namespace "").items }}
    {{- $labels := pick (.metadata.labels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" "kvrelay/pool" }}
    {{- if and .metadata.deletionTimestamp (deepEqual $labels $gateway.selector) }}
      {{- $unfinished = append $unfinished (printf "pod/%s is still finishing its streams" .metadata.name) }}
    {{- end }}
  {{- end }}
  {{- with $unfinished }}
    {{- $problems = append $problems (printf "secrets.clusterTls.step %d has not finished: %s. Try again when it has." $from (join "; " .)) }}
  {{- end }}
{{- end }}

{{- with $problems }}
  {{- $both := gt (len .) 1 | ternary "Where there are two lists, give the first step of each in one command. " "" }}
  {{- fail (printf "This upgrade would fail requests, so nothing was changed.\n\n%s\n\n%sSee \"Adding a key and certificates to a running release\" in docs/deploy.md." (join "\n\n" .) $both) }}
{{- end }}
{{- end }}
