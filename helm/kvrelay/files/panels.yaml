# The dashboard, three panels to a row. A query's key is its legend, where <name> is a label.
# On an encode worker, the metrics of queued tokens and of the KV pool describe images. So
# kvrelay_worker_info, which is always 1, picks the pods for each panel that reads them.
- title: Time to first token
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(gen_ai_server_time_to_first_token_seconds_bucket{RELEASE}[$__rate_interval])))
    p95: histogram_quantile(0.95, sum by (le) (rate(gen_ai_server_time_to_first_token_seconds_bucket{RELEASE}[$__rate_interval])))
- title: Where that time goes, on average
  unit: s
  queries:
    <stage>: >-
      sum by (stage) (rate(kvrelay_first_token_stage_seconds_sum{RELEASE}[$__rate_interval]))
      / scalar(sum(rate(gen_ai_server_time_to_first_token_seconds_count{RELEASE}[$__rate_interval])))
- title: Gap between tokens
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(kvrelay_token_gap_seconds_bucket{RELEASE}[$__rate_interval])))
    p99: histogram_quantile(0.99, sum by (le) (rate(kvrelay_token_gap_seconds_bucket{RELEASE}[$__rate_interval])))
- title: Requests
  unit: reqps
  queries:
    served: sum(rate(gen_ai_server_request_duration_seconds_count{RELEASE, error_type=''}[$__rate_interval]))
    <error_type>: sum by (error_type) (rate(gen_ai_server_request_duration_seconds_count{RELEASE, error_type!=''}[$__rate_interval]))
- title: Tokens a second
  unit: short
  queries:
    <pool> computed: sum by (pool) (rate(kvrelay_prompt_tokens_computed_total{RELEASE}[$__rate_interval]))
    <pool> generated: sum by (pool) (rate(kvrelay_tokens_generated_total{RELEASE}[$__rate_interval]))
- title: Requests in progress
  unit: short
  queries:
    open: sum(kvrelay_requests_open{RELEASE})
    <pool> running: sum by (pool) (kvrelay_requests_running{RELEASE})
    <pool> waiting: sum by (pool) (kvrelay_requests_waiting{RELEASE})
- title: Queued prompt tokens
  unit: short
  queries:
    <pod>: >-
      sum by (pod) (kvrelay_queued_tokens{RELEASE})
      unless max by (pod) (kvrelay_worker_info{RELEASE, role='encode'})
- title: Time in a worker's queue, p95
  unit: s
  queries:
    <pool>: histogram_quantile(0.95, sum by (pool, le) (rate(kvrelay_queue_seconds_bucket{RELEASE}[$__rate_interval])))
- title: KV pool in use
  unit: percentunit
  queries:
    <pod>: >-
      max by (pod) (kvrelay_kv_usage_ratio{RELEASE})
      unless max by (pod) (kvrelay_worker_info{RELEASE, role='encode'})
- title: Transfer time, p95
  unit: s
  queries:
    <lane>: histogram_quantile(0.95, sum by (lane, le) (rate(kvrelay_transfer_seconds_bucket{RELEASE}[$__rate_interval])))
- title: KV and embeddings transferred
  unit: Bps
  queries:
    <lane>: sum by (lane) (rate(kvrelay_transfer_bytes_total{RELEASE}[$__rate_interval]))
- title: Each pair's speed
  unit: Bps
  queries:
    <source> to <pod> by <lane>: max by (pod, source, lane) (kvrelay_pair_bytes_per_second{RELEASE})
- title: Workers
  unit: short
  queries:
    <role> <state>: max by (role, state) (kvrelay_workers{RELEASE}) > 0
    broken pairs: max(kvrelay_broken_pairs{RELEASE})
- title: Workers needed and ready
  unit: short
  queries:
    <role> needed: sum by (role) (max by (role, worker_pool) (kvrelay_workers_needed{RELEASE}))
    <role> ready: max by (role) (kvrelay_workers{RELEASE, state='ready'})
- title: Interruptions
  unit: ops
  queries:
    "resumed: <reason>": sum by (reason) (rate(kvrelay_resumes_total{RELEASE}[$__rate_interval]))
    preemptions: sum(rate(kvrelay_preemptions_total{RELEASE}[$__rate_interval]))
    failed transfers: sum(rate(kvrelay_transfer_failures_total{RELEASE}[$__rate_interval]))
- title: Aborts
  unit: ops
  queries:
    <reason>: sum by (reason) (rate(kvrelay_aborts_total{RELEASE}[$__rate_interval]))
- title: Images and videos encoded
  unit: ops
  queries:
    <pool>: sum by (pool) (rate(kvrelay_media_encoded_total{RELEASE}[$__rate_interval]))
- title: Queued image tokens on encode workers
  unit: short
  queries:
    <pod>: >-
      sum by (pod) (kvrelay_queued_tokens{RELEASE})
      * max by (pod) (kvrelay_worker_info{RELEASE, role='encode'})
- title: Pool of embeddings in use
  unit: percentunit
  queries:
    <pod>: >-
      max by (pod) (kvrelay_kv_usage_ratio{RELEASE})
      * max by (pod) (kvrelay_worker_info{RELEASE, role='encode'})
