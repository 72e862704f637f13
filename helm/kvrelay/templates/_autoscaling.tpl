{{/* What scales each pool, and on what. autoscaling.yaml renders the objects. */}}

{{/*
Takes (list ROOT COMPONENT), and refuses an autoscaler that could not work. Sets:
  scaler    "hpa", "keda", or "" for none.
  follows   "need" for kvrelay_workers_needed, "load" for an average over its pods, or "metrics" for its own.
  fewest    The fewest replicas that it may have.
  sleeps    Whether it scales to zero and back.
*/}}
{{- define "kvrelay.resolveScaling" -}}
{{- $v := (first .).Values }}
{{- $c := last . }}
{{- $scaling := $c.autoscaling | default dict }}
{{- $scaler := "" }}
{{- $follows := "" }}
{{- if $scaling.enabled }}
  {{- $scaler = empty ($v.keda).enabled | ternary "hpa" "keda" }}
  {{- $follows = "need" }}
  {{- if $scaling.metrics }}
    {{- $scaler = "hpa" }}
    {{- $follows = "metrics" }}
  {{- else if or $scaling.target (eq $c.role "gateway") }}
    {{- $follows = "load" }}
  {{- else if and (eq $scaler "hpa") (not $v.serviceMonitor.enabled) }}
    {{- /* An HPA gets the need from a PrometheusRule, which only the Prometheus Operator reads. */}}
    {{- $follows = "load" }}
  {{- end }}
{{- end }}
{{- $_ := set $c "scaler" $scaler }}
{{- $_ = set $c "follows" $follows }}
{{- $_ = set $c "fewest" (empty $scaler | ternary (dig "replicas" 1 $c) (dig "minReplicas" 1 $scaling) | int) }}
{{- $_ = set $c "sleeps" (and (ne $scaler "") (eq $c.fewest 0)) }}

{{- if $c.sleeps }}
  {{- $has := print $c.pool " has autoscaling.minReplicas 0" }}
  {{- if eq $c.role "gateway" }}
    {{- fail (print $has ", but only a gateway can see a request and ask for workers: give it 1 or more") }}
  {{- else if or $scaling.metrics $scaling.target }}
    {{- fail (print $has ", but its autoscaling.target or metrics could not start it again: remove them, or give it 1 or more") }}
  {{- else if ne $scaler "keda" }}
    {{- fail (print $has ", but an HPA cannot scale to zero: set keda.enabled, or give it 1 or more") }}
  {{- end }}
{{- end }}
{{- if eq $scaler "keda" }}
  {{- if not $v.keda.prometheusAddress }}
    {{- fail (printf "KEDA scales %s, and must ask Prometheus: give its URL in keda.prometheusAddress" $c.pool) }}
  {{- else if and $v.networkPolicy.enabled (not (or $v.serviceMonitor.enabled $v.networkPolicy.metricsFrom)) }}
    {{- fail (printf "KEDA scales %s, but nothing scrapes this release: set serviceMonitor.enabled, or name your own Prometheus in networkPolicy.metricsFrom" $c.pool) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list COMPONENTS ROLE). Gives "true" if that role may have no worker until a request wants one. */}}
{{- define "kvrelay.roleSleeps" -}}
{{- $sleeps := false }}
{{- $fewest := 0 }}
{{- range first . }}
  {{- if eq .role (last $) }}
    {{- $sleeps = or $sleeps .sleeps }}
    {{- $fewest = add $fewest .fewest }}
  {{- end }}
{{- end }}
{{- if and $sleeps (not $fewest) }}true{{ end }}
{{- end }}

{{/* Takes (list ROOT COMPONENTS). Gives the seconds that a request waits for a pool at zero, or nothing if none need wait. */}}
{{- define "kvrelay.workerWaitSeconds" -}}
{{- $components := last . }}
{{- $given := $components.gateway.given }}
{{- $needsPrefill := has (dig "KVRELAY_NO_LOCAL_PREFILL" "false" $given | lower) (list "false" "0" "no" "off") | not }}
{{- if or (include "kvrelay.roleSleeps" (list $components "decode")) (and $needsPrefill (include "kvrelay.roleSleeps" (list $components "prefill"))) }}
  {{- if dig "KVRELAY_MIN_WORKERS" "0" $given | ne "0" }}
    {{- fail "gateway sets KVRELAY_MIN_WORKERS in its args or env, so with pools at zero it would get no request to start them: remove that, or raise a pool's autoscaling.minReplicas" }}
  {{- end }}
  {{- if hasKey $given "KVRELAY_WORKER_WAIT_SECONDS" }}
    {{- fail "gateway sets KVRELAY_WORKER_WAIT_SECONDS in its args or env, and its pools scale to zero: set the value keda.workerWaitSeconds instead" }}
  {{- end }}
  {{- (first .).Values.keda.workerWaitSeconds | default 600 }}
{{- end }}
{{- end }}

{{/*
Takes (list ROOT POOL). Gives the PromQL for how many workers it needs. That is the first of these that exists:
  1. Its own series, one for each role that its ready workers have.
  2. The last value of that, if above 0, so that a pool whose workers all restart keeps its size.
  3. 1, while requests want its role and no pool serves it.
  4. 1, if that was so since it last had a ready worker, so that a start outlasts the requests that caused it.
  5. 0.
2 and 4 look back as far as a start may take. There is no result, and so the pool stays as it is, while no
gateway reports, or while the role has a ready worker of version 0.1.0, since gateways then give no series for it.
*/}}
{{- define "kvrelay.needQuery" -}}
{{- $c := last . }}
{{- $release := include "kvrelay.matchers" (first .) }}
{{- $metric := print "kvrelay_workers_needed{" $release }}
{{- $own := printf "sum(max by (role) (%s, worker_pool='%s'}))" $metric $c.workerPool }}
{{- $wanted := printf "max(%s, worker_pool='', role='%s'}) > 0" $metric $c.role }}
{{- $any := printf "max(%s})" $metric }}
{{- $unnamed := printf "max(kvrelay_workers{%s, role='%s', state='ready'}) > 0 unless max(%s, worker_pool!='', role='%[2]s'})" $release $c.role $metric }}
{{- $lately := printf "[%vs:15s]" $c.startSeconds }}
{{- $cases := list
  $own
  (printf "last_over_time(%s%s) > 0" $own $lately)
  $wanted
  (printf "last_over_time((%s or %s)%s)" $own $wanted $lately)
  "vector(0)" }}
{{- printf "(%s) and %s unless (%s)" (join " or " $cases) $any $unnamed }}
{{- end }}

{{/*
Takes (list ROOT COMPONENT METRIC TARGET). Gives the PromQL for that metric's sum over its pods. A pod that
cannot be scraped adds nothing, so while there is one, a sum that would shrink the pool gives no result.
*/}}
{{- define "kvrelay.loadQuery" -}}
{{- $pods := printf "{%s, pool='%s'}" (include "kvrelay.matchers" (first .)) (index . 1).pool }}
{{- $sum := printf "sum(%s%s)" (index . 2) $pods }}
{{- printf "%[1]s unless (%[1]s < %[2]s * count(up%[3]s) and min(up%[3]s) == 0)" $sum (last .) $pods }}
{{- end }}
