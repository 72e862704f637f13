{{/*
Who may reach what. `helm upgrade --reuse-values` renders with the defaults of the chart that a release
was installed from, so a value that chart 0.1.0 lacks has its default here as well as in values.yaml.
*/}}

{{/*
How far the release is on the way to mutual TLS. Each step changes one thing:
  0  Nothing has TLS.
  1  Each pool has a copy with TLS, which is idle.
  2  The gateways have TLS, and so use the copies.
  3  The pools have TLS too.
  4  The copies are gone.
*/}}
{{- define "kvrelay.tlsStep" -}}
{{- $tls := .Values.secrets.clusterTls }}
{{- if dig "enabled" true $tls }}{{ $tls.step | default 4 }}{{ else }}0{{ end }}
{{- end }}

{{/* Takes a component or a container. Gives its settings by variable name, in JSON. A flag wins. */}}
{{- define "kvrelay.given" -}}
{{- $given := dict }}
{{- range .env }}{{ $_ := set $given .name (.value | default "") }}{{ end }}
{{- $awaitingValue := "" }}
{{- range .args }}
  {{- $word := toString . }}
  {{- if hasPrefix "--" $word }}
    {{- $parts := splitn "=" 2 $word }}
    {{- $variable := $parts._0 | replace "--" "KVRELAY_" | replace "-" "_" | upper }}
    {{- $_ := set $given $variable ($parts._1 | default "") }}
    {{- $awaitingValue = contains "=" $word | ternary "" $variable }}
  {{- else if $awaitingValue }}
    {{- $_ := set $given $awaitingValue $word }}
    {{- $awaitingValue = "" }}
  {{- end }}
{{- end }}
{{- toJson $given }}
{{- end }}

{{/* Gives the name and key of the Secret that holds the tenants file, in JSON. It may have no name. */}}
{{- define "kvrelay.tenants" -}}
{{- merge dict (.Values.secrets.tenants | default dict) (dict "key" "tenants.yaml") | toJson }}
{{- end }}

{{/* The same for an admin's key. It has no name where the API keys, which are then admins', stand in. */}}
{{- define "kvrelay.adminKey" -}}
{{- $usual := dict "name" (include "kvrelay.tenants" . | fromJson).name "key" "admin-key" }}
{{- merge dict (.Values.secrets.adminKey | default dict) $usual | toJson }}
{{- end }}

{{/*
Takes (list ROOT GATEWAY). Gives the Secrets that hold the API keys and the cluster's certificates, in
JSON. One is `generated` if the chart makes it, and has no name if `args`, `env` or tenants stand in for it.
*/}}
{{- define "kvrelay.credentials" -}}
{{- $root := first . }}
{{- $given := include "kvrelay.given" (last .) | fromJson }}
{{- $prefix := include "kvrelay.fullname" $root }}
{{- $keys := pick $root.Values.secrets.apiKeys "name" "key" }}
{{- if not (or $keys.name (hasKey $given "KVRELAY_API_KEY")) }}
  {{- $name := print $prefix "-api-keys" }}
  {{- /* Tenants have keys of their own, but callers may still hold one that was made before. */}}
  {{- if or (not (include "kvrelay.tenants" $root | fromJson).name) (lookup "v1" "Secret" $root.Release.Namespace $name) }}
    {{- $keys = dict "name" $name "key" "keys" "generated" true }}
  {{- end }}
{{- end }}
{{- $_ := set $keys "required" (dig "required" true $root.Values.secrets.apiKeys) }}
{{- $tls := pick $root.Values.secrets.clusterTls "name" "serverName" }}
{{- if not (or $tls.name (hasKey $given "KVRELAY_CLUSTER_CERT") (eq (include "kvrelay.tlsStep" $root) "0")) }}
  {{- $tls = dict "name" (print $prefix "-cluster-tls") "serverName" "kvrelay" "generated" true }}
{{- end }}
{{- dict "apiKeys" $keys "clusterTls" $tls | toJson }}
{{- end }}

{{/*
Takes (list ROOT GATEWAY). Gives the name and key of the Secret that it mounts as --api-key-file, in JSON.
There is none if its `args` or `env` give keys, which replace the Secret, or take that flag for another file.
*/}}
{{- define "kvrelay.keyFile" -}}
{{- $keys := (include "kvrelay.credentials" . | fromJson).apiKeys }}
{{- $own := pick (last .).given "KVRELAY_API_KEY" "KVRELAY_API_KEY_FILE" }}
{{- and $keys.required (empty $own) | ternary (pick $keys "name" "key") dict | toJson }}
{{- end }}

{{/* Takes (list ROOT POOL). Says why no NetworkPolicy covers its pods, or nothing if one does. */}}
{{- define "kvrelay.whyUncovered" -}}
{{- $c := last . }}
{{- $networks := list }}
{{- range $name, $value := pick ($c.annotations | default dict) "k8s.v1.cni.cncf.io/networks" "v1.multus-cni.io/default-network" "networking.gke.io/interfaces" }}
  {{- if $value }}{{ $networks = append $networks $name }}{{ end }}
{{- end }}
{{- range $name, $_ := $c.devices }}
  {{- if regexMatch "(?i)rdma|roce|infiniband|sriov|hostdev|mlnx|mellanox|/efa$|networking\\.gke\\.io" $name }}
    {{- $networks = append $networks $name }}
  {{- end }}
{{- end }}
{{- range $c.volumes }}
  {{- if dig "hostPath" "path" "" . | hasPrefix "/dev/infiniband" }}{{ $networks = append $networks .hostPath.path }}{{ end }}
{{- end }}
{{- if get $c.given "KVRELAY_REQUIRE_LANE" | lower | contains "rdma" }}{{ $networks = append $networks "--require-lane rdma" }}{{ end }}
{{- if not (first .).Values.networkPolicy.enabled -}}
networkPolicy.enabled is false
{{- else if $c.hostNetwork -}}
it has hostNetwork
{{- else if $networks -}}
it is on a second network ({{ first $networks }})
{{- end }}
{{- end }}

{{/* Takes (list ROOT POOL). Gives "true" if its workers need --trusted-network, and fails if they may not have it. */}}
{{- define "kvrelay.trustsNetwork" -}}
{{- $c := last . }}
{{- $ucx := get $c.given "KVRELAY_TRANSPORT" | lower | ne "grpc" }}
{{- $tls := or $c.clusterTls.name (hasKey $c.given "KVRELAY_CLUSTER_CERT") }}
{{- if or $c.isGroup $ucx (not $tls) }}
  {{- $why := include "kvrelay.whyUncovered" . }}
  {{- if and $why (not $c.trustedNetwork) $c.isGroup }}
    {{- fail (printf `No NetworkPolicy covers the pool %s, because %s, and with nodes %v its ranks talk with no authentication or encryption, even under mutual TLS. Do one of these:
  - If only trusted parties can reach these pods, say so: set trustedNetwork to true on the pool, or in workers.
  - Keep the pool on the pod network alone, with networkPolicy.enabled.`
      $c.pool $why $c.nodes) }}
  {{- else if and $why (not $c.trustedNetwork) }}
    {{- fail (printf `No NetworkPolicy covers the pool %s, because %s, and %s. Do one of these:
  - If only trusted parties can reach these pods, say so: set trustedNetwork to true on the pool, or in workers.
  - Send KV over mutual TLS: add [--transport, grpc] to workers.args%s.
  - Keep the pool on the pod network alone, with networkPolicy.enabled.`
      $c.pool $why
      ($ucx | ternary "whoever reaches its UCX ports can read and write a worker's memory" "its workers have no mutual TLS")
      (empty $tls | ternary ", once secrets.clusterTls is enabled and past its steps" "")) }}
  {{- end -}}
true
{{- end }}
{{- end }}

{{/* Takes (list ROOT SECRET). Gives the command that prints its keys. */}}
{{- define "kvrelay.readKey" -}}
kubectl -n {{ (first .).Release.Namespace }} get secret {{ (last .).name }} -o go-template='{{ printf "{{index .data %q | base64decode}}" (last .).key }}'
{{- end }}
