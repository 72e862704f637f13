# Pools that follow the load through KEDA, down to no worker at all. The cluster needs KEDA and the
# Prometheus Operator. It installs, but has never run with either.
keda:
  enabled: true
  prometheusAddress: http://prometheus-operated.monitoring:9090
  workerWaitSeconds: 300 # Enough to start a pod and load the model.

common:
  modelCache: {persistentVolumeClaim: {claimName: models}} # Or each start downloads the model.
  autoscaling: {enabled: true}

workers:
  autoscaling: {minReplicas: 0, maxReplicas: 8}

serviceMonitor: {enabled: true}
dashboard: {enabled: true}
alerts: {enabled: true}
