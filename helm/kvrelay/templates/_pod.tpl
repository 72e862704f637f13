{{/* Each takes (list ROOT COMPONENT). */}}

{{/* Settings are variables rather than flags, so that `kubectl exec ... kvrelay` has them too. */}}
{{- define "kvrelay.env" -}}
{{- $root := first . }}
{{- $c := last . }}
{{- $v := $root.Values }}
{{- $set := dict
  "HOME" "/tmp" "HF_HOME" "/cache" "KVRELAY_HOST" "0.0.0.0" "KVRELAY_MODEL" $v.model.name
  "KVRELAY_LOG_FORMAT" $v.logFormat "KVRELAY_DRAIN_SECONDS" $c.drainSeconds }}
{{- $secrets := dict "HF_TOKEN" $v.secrets.hubToken }}
{{- with $v.model.revision }}{{ $_ := set $set "KVRELAY_REVISION" . }}{{ end }}
{{- if and ($v.weights).volume (ne $c.role "encode") }}{{ $_ := set $set "KVRELAY_WEIGHTS_ROOT" "/weights" }}{{ end }}

{{- if eq $c.role "gateway" }}
  {{- $workers := list }}
  {{- $components := include "kvrelay.components" $root | fromJson }}
  {{- range omit $components "gateway" }}
    {{- if or $c.clusterTls (not .isCopy) }}
      {{- $workers = append $workers (printf "%s.%s.svc:%v" .name $root.Release.Namespace .ports.grpc) }}
    {{- end }}
  {{- end }}
  {{- $set = mergeOverwrite $set (dict
    "KVRELAY_WORKERS" (join "," $workers) "KVRELAY_HTTP_PORT" $c.ports.http "KVRELAY_GRPC_PORT" $c.ports.grpc
    "KVRELAY_PRE_STOP_SECONDS" $c.preStopSeconds "KVRELAY_MAX_CONNECTION_AGE_SECONDS" $c.maxConnectionAgeSeconds) }}
  {{- with include "kvrelay.workerWaitSeconds" (list $root $components) }}
    {{- $set = merge $set (dict "KVRELAY_MIN_WORKERS" "0" "KVRELAY_WORKER_WAIT_SECONDS" .) }}
  {{- end }}
  {{- $keys := (include "kvrelay.credentials" . | fromJson).apiKeys }}
  {{- $tenants := include "kvrelay.tenants" $root | fromJson }}
  {{- if (include "kvrelay.keyFile" . | fromJson).name }}
    {{- $_ := set $set "KVRELAY_API_KEY_FILE" "/secrets/api-keys/keys" }}
  {{- else if $keys.required }}
    {{- $_ := set $secrets "KVRELAY_API_KEY" (pick $keys "name" "key") }}
  {{- else if not $tenants.name }}
    {{- $_ := set $set "KVRELAY_TRUSTED_NETWORK" true }}
  {{- end }}
  {{- if $tenants.name }}{{ $_ := set $set "KVRELAY_TENANTS_FILE" (print "/secrets/tenants/" $tenants.key) }}{{ end }}
  {{- with include "kvrelay.loraModules" . }}{{ $_ := set $set "KVRELAY_LORA_MODULES" . }}{{ end }}
  {{- if $v.secrets.tls.name }}
    {{- $set = merge $set (dict "KVRELAY_TLS_CERT" "/secrets/tls/tls.crt" "KVRELAY_TLS_KEY" "/secrets/tls/tls.key") }}
  {{- end }}
{{- else }}
  {{- $set = mergeOverwrite $set (dict
    "KVRELAY_WORKER_ID" "$(POD_NAME)" "KVRELAY_PORT" $c.ports.grpc "KVRELAY_METRICS_PORT" $c.ports.metrics
    "KVRELAY_POOL" $c.workerPool "KVRELAY_MAX_DRAIN_SECONDS" $c.maxDrainSeconds
    "UCX_TCP_PORT_RANGE" (printf "%v-%v" $c.ports.ucx $c.lastUcxPort) "KVRELAY_NO_REFERENCE_KERNELS" true) }}
  {{- with $c.tensorParallel }}{{ $_ := set $set "KVRELAY_TENSOR_PARALLEL" . }}{{ end }}
  {{- range $name, $count := dict "KVRELAY_PIPELINE_PARALLEL" $c.pipelineParallel "KVRELAY_EXPERT_PARALLEL" $c.expertParallel }}
    {{- if gt (int $count) 1 }}{{ $_ := set $set $name $count }}{{ end }}
  {{- end }}
  {{- if $c.isGroup }}
    {{- /* The controller puts its LWS_ variables first. All of a worker's pods take the leader's name as their ID. */}}
    {{- $set = mergeOverwrite $set (dict
      "KVRELAY_NNODES" $c.nodes "KVRELAY_NODE_RANK" "$(LWS_WORKER_INDEX)"
      "KVRELAY_DIST_ADDRESS" (printf "$(LWS_LEADER_ADDRESS):%v" $c.ports.dist)
      "KVRELAY_WORKER_ID" (print $c.groupName "-$(GROUP_INDEX)")) }}
  {{- end }}
  {{- if $c.cuda }}{{ $_ := set $set "KVRELAY_DEVICE" "cuda" }}{{ end }}
  {{- if include "kvrelay.trustsNetwork" . }}{{ $_ := set $set "KVRELAY_TRUSTED_NETWORK" true }}{{ end }}
{{- end }}

{{- if $c.clusterTls.name }}
  {{- $set = mergeOverwrite $set (dict
    "KVRELAY_CLUSTER_CERT" "/secrets/cluster-tls/tls.crt" "KVRELAY_CLUSTER_KEY" "/secrets/cluster-tls/tls.key"
    "KVRELAY_CLUSTER_CA" "/secrets/cluster-tls/ca.crt" "KVRELAY_CLUSTER_NAME" $c.clusterTls.serverName) }}
{{- end }}
{{- if $v.tracing.endpoint }}
  {{- $set = mergeOverwrite $set (dict
    "OTEL_EXPORTER_OTLP_ENDPOINT" $v.tracing.endpoint "OTEL_EXPORTER_OTLP_PROTOCOL" $v.tracing.protocol
    "OTEL_RESOURCE_ATTRIBUTES" (printf "k8s.namespace.name=%s,k8s.pod.name=$(POD_NAME)" $root.Release.Namespace)) }}
{{- end }}

{{- $all := list (dict "name" "POD_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.name"))) }}
{{- if $c.isGroup }}
  {{- $label := dict "fieldPath" "metadata.labels['leaderworkerset.sigs.k8s.io/group-index']" }}
  {{- $all = append $all (dict "name" "GROUP_INDEX" "valueFrom" (dict "fieldRef" $label)) }}
{{- end }}
{{- range $name, $value := $set }}
  {{- $all = append $all (dict "name" $name "value" (toString $value)) }}
{{- end }}
{{- range $name, $secret := $secrets }}
  {{- if $secret.name }}{{ $all = append $all (dict "name" $name "valueFrom" (dict "secretKeyRef" $secret)) }}{{ end }}
{{- end }}

{{- /* Server-side apply refuses a name that comes twice, so keep the last. */}}
{{- $env := list }}
{{- $seen := dict }}
{{- range concat $all ($c.env | default list) | reverse }}
  {{- if not (hasKey $seen .name) }}{{ $env = prepend $env . }}{{ end }}
  {{- $_ := set $seen .name true }}
{{- end }}
{{- toYaml $env }}
{{- end }}

{{- define "kvrelay.image" -}}
{{- $image := (last .).image }}
{{- $usual := print (first .).Chart.AppVersion (empty (last .).cuda | ternary "" "-cuda") }}
{{- printf "%s:%s" $image.repository ($image.tag | default $usual) }}
{{- end }}

{{/* What the test's pod shares with the others: where it may run, and as whom. */}}
{{- define "kvrelay.placement" -}}
{{- $c := last . -}}
# A Service named kvrelay would set KVRELAY_PORT.
enableServiceLinks: false
automountServiceAccountToken: {{ $c.automountServiceAccountToken | default false }}
securityContext: {{- toYaml $c.podSecurityContext | nindent 2 }}
{{- range $key, $value := pick $c "imagePullSecrets" "serviceAccountName" "nodeSelector" "tolerations" "runtimeClassName" "priorityClassName" "schedulerName" "hostAliases" "dnsConfig" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvrelay.podTemplate" -}}
{{- $c := last . -}}
metadata:
  labels: {{- toYaml $c.labels | nindent 4 }}
  {{- with $c.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec: {{- include "kvrelay.pod" . | nindent 2 }}
{{- end }}

{{- define "kvrelay.pod" -}}
{{- $secrets := (first .).Values.secrets }}
{{- $c := last . }}
{{- $gateway := eq $c.role "gateway" }}
{{- /* Each is a whole folder, since the kubelet never updates a subPath. */}}
{{- $mounted := dict }}
{{- with $c.clusterTls.name }}{{ $_ := set $mounted "cluster-tls" (dict "secretName" .) }}{{ end }}
{{- with and $gateway $secrets.tls.name }}{{ $_ := set $mounted "tls" (dict "secretName" .) }}{{ end }}
{{- $keys := include "kvrelay.keyFile" . | fromJson }}
{{- with and $gateway $keys.name }}
  {{- $_ := set $mounted "api-keys" (dict "secretName" . "items" (list (dict "key" $keys.key "path" "keys"))) }}
{{- end }}
{{- with and $gateway (include "kvrelay.tenants" (first .) | fromJson).name }}
  {{- $_ := set $mounted "tenants" (dict "secretName" .) }}
  {{- /* For `kubectl exec`. As KVRELAY_API_KEY, the gateway would go on taking it once it was revoked. */}}
  {{- $admin := include "kvrelay.adminKey" (first $) | fromJson }}
  {{- $_ = set $mounted "admin" (dict "secretName" $admin.name "optional" true "items" (list (dict "key" $admin.key "path" "key"))) }}
{{- end }}
{{- $weights := include "kvrelay.weightsVolume" . | fromJson }}
{{- include "kvrelay.placement" . }}
{{- /* The grace period begins before a preStop hook, and SIGTERM comes after it. */}}
{{- $hookSeconds := 0 }}
{{- with ($c.lifecycle).preStop }}{{ $hookSeconds = dig "sleep" "seconds" (dig "preStopHookSeconds" 30 $c) . }}{{ end }}
{{- $command := $c.command | default (list "kvrelay") }}
{{- if has (last $command) (list "gateway" "encode" "prefill" "decode") }}
  {{- fail (printf "%s has a command that ends in %s: leave that out, since the chart adds the role" $c.pool (last $command)) }}
{{- end }}
terminationGracePeriodSeconds: {{ add $hookSeconds $c.preStopSeconds (max $c.drainSeconds $c.maxDrainSeconds) 15 }}
{{- if $c.hostNetwork }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
{{- range $key, $value := pick $c "affinity" "topologySpreadConstraints" "initContainers" "resourceClaims" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- if not $c.topologySpreadConstraints }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- toYaml $c.selector | nindent 8 }}
{{- end }}
containers:
  - name: {{ $c.role }}
    image: {{ include "kvrelay.image" . | quote }}
    imagePullPolicy: {{ $c.image.pullPolicy }}
    command: {{ append $command $c.role | toJson }}
    {{- with $c.args }}
    args:
      {{- range . }}
      - {{ kindIs "string" . | ternary . (toJson .) | quote }}
      {{- end }}
    {{- end }}
    env: {{- include "kvrelay.env" . | nindent 6 }}
    {{- with $c.envFrom }}
    envFrom: {{- toYaml . | nindent 6 }}
    {{- end }}
    ports:
      {{- range $name, $port := omit $c.ports "ucx" }}
      - {name: {{ $name }}, containerPort: {{ $port }}}
      {{- end }}
    {{- range $probe, $path := dict "startupProbe" "/health" "livenessProbe" "/health" "readinessProbe" "/ready" }}
    {{ $probe }}:
      httpGet:
        path: {{ $path }}
        port: {{ $gateway | ternary "http" "metrics" }}
        scheme: {{ hasKey $mounted "tls" | ternary "HTTPS" "HTTP" }}
      {{- with get $c $probe }}{{ toYaml . | nindent 6 }}{{ end }}
    {{- end }}
    {{- with $c.lifecycle }}
    lifecycle: {{- toYaml . | nindent 6 }}
    {{- end }}
    resources: {{- toYaml $c.resources | nindent 6 }}
    securityContext: {{- toYaml $c.securityContext | nindent 6 }}
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      - {name: shm, mountPath: /dev/shm}
      - {name: model-cache, mountPath: /cache}
      {{- range $name, $_ := $mounted }}
      - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
      {{- end }}
      {{- if $weights }}
      - {name: weights, mountPath: /weights, readOnly: true}
      {{- end }}
      {{- with $c.volumeMounts }}{{ toYaml . | nindent 6 }}{{ end }}
volumes:
  {{- /* On disk and with no limit, since packed weights and copies of adapters take gibibytes. */}}
  - {name: tmp, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $c.sharedMemory }}}}
  - name: model-cache
    {{- $c.modelCache | default (dict "emptyDir" dict) | toYaml | nindent 4 }}
  {{- range $name, $secret := $mounted }}
  - {name: {{ $name }}, secret: {{ toJson $secret }}}
  {{- end }}
  {{- with $weights }}
  - name: weights
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $c.volumes }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
