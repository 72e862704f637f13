# Each has a heading in docs/runbook.md.
KvrelayUnavailable:
  summary: No gateway can serve a request.
  severity: critical
  for: 2m
  expr: absent(kvrelay_ready{RELEASE} == 1)
KvrelayNoDecode: # Only where decode scales to zero, since gateways are then ready without it.
  summary: Requests have waited for a decode worker for as long as they may, and none is ready.
  severity: critical
  for: {{ (.Values.keda).workerWaitSeconds | default 600 }}s
  expr: >-
    max(kvrelay_workers_needed{RELEASE, role='decode', worker_pool=''}) > 0
    unless max(kvrelay_workers{RELEASE, role='decode', state='ready'}) > 0
KvrelayRequestsFailing:
  summary: Requests are failing through no fault of their callers.
  severity: critical
  for: 5m
  expr: >-
    sum(rate(gen_ai_server_request_duration_seconds_count{RELEASE, error_type=~'unavailable|failed|mismatched'}[5m]))
    / sum(rate(gen_ai_server_request_duration_seconds_count{RELEASE}[5m])) > {{ .Values.alerts.errorRatio }}
KvrelayOverloaded:
  summary: Requests are refused because queues are full.
  severity: warning
  for: 5m
  expr: >-
    sum(rate(gen_ai_server_request_duration_seconds_count{RELEASE, error_type='overloaded'}[5m]))
    / sum(rate(gen_ai_server_request_duration_seconds_count{RELEASE}[5m])) > {{ .Values.alerts.errorRatio }}
KvrelaySlowFirstToken:
  summary: One request in 20 waits over {{ .Values.alerts.firstTokenSeconds }} s for its first token.
  severity: warning
  for: 10m
  expr: >-
    histogram_quantile(0.95, sum by (le) (rate(gen_ai_server_time_to_first_token_seconds_bucket{RELEASE}[5m])))
    > {{ .Values.alerts.firstTokenSeconds }}
KvrelaySlowStreams:
  summary: One token in 100 comes over {{ .Values.alerts.tokenGapSeconds }} s after the last.
  severity: warning
  for: 10m
  expr: >-
    histogram_quantile(0.99, sum by (le) (rate(kvrelay_token_gap_seconds_bucket{RELEASE}[5m])))
    > {{ .Values.alerts.tokenGapSeconds }}
KvrelayNoPrefill:
  summary: No prefill worker is ready and paired, so prompts stall decode's streams.
  severity: warning
  for: 5m # monitoring.yaml changes this and the query where prefill scales to zero.
  expr: >-
    max(kvrelay_ready{RELEASE}) == 1 and max(kvrelay_workers{RELEASE, role='decode', state='ready'}) > 0
    unless (max(kvrelay_workers{RELEASE, role='prefill', state='ready'}) > 0 unless max(kvrelay_split{RELEASE}) == 0)
KvrelayWorkerDown:
  summary: A worker has been down or stalled for longer than a start may take.
  severity: warning
  for: 30m # monitoring.yaml raises this for pools of several nodes.
  expr: max(kvrelay_workers{RELEASE, state=~'down|stalled'}) > 0
KvrelayBrokenPair:
  summary: KV cannot cross between a prefill and a decode worker.
  severity: warning
  for: 5m
  expr: max(kvrelay_broken_pairs{RELEASE}) > 0
KvrelayPreempting:
  summary: A pool keeps running out of KV blocks, and requests pause to be recomputed.
  severity: warning
  for: 15m
  expr: sum by (pool) (rate(kvrelay_preemptions_total{RELEASE}[5m])) > 0
KvrelayEditRefused:
  summary: An edit of keys, tenants or certificates was refused, and new pods cannot start with it.
  severity: warning
  for: 2m
  expr: max(kvrelay_file_errors{RELEASE}) > 0
