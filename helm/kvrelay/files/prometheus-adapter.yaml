# Values for prometheus-adapter's own chart. Its default rules already serve these metrics, so this is
# needed only where rules.default is false.
rules:
  custom:
    - seriesQuery: '{__name__=~"kvrelay_(pool_workers_needed|requests_open|queued_tokens|kv_usage_ratio)", namespace!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          service: {resource: service}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})
