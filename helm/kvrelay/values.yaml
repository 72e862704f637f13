# docs/deploy.md explains these, and examples/ has whole files.

# No image is published. This is the name that `make image` gives.
image:
  repository: kvrelay
  tag: "" # The chart's appVersion, with -cuda for a pool on GPUs. To pin a digest: 0.2.0@sha256:...
  pullPolicy: IfNotPresent

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # On the hub, or a folder in `weights.volume` or `volumes`.
  revision: "" # Pin a commit, or pods that start at different times may load different weights.

# Adapters, and the checkpoints that /update_weights_from_disk loads.
weights:
  volume: {} # A volume source, such as {persistentVolumeClaim: {claimName: tuned}}. Read-only, at /weights.
  adapters: {} # Each one's name, and its folder in that volume: {sql: adapters/sql-v3}.

# Named pools of workers. Each has a `role` (encode, prefill or decode), and any key of `common` or
# `workers`, or `image`. Unless a prefill or decode pool is named, there is one of each. An encode
# pool, for images and video, exists only if it is named: {encode: {role: encode}}.
pools: {}

# For every pod. A pool is `common`, then `workers`, then its own keys; the gateway is `common`,
# then `gateway`. Lists are joined and maps merged, except that a later resources, affinity,
# strategy, modelCache, command or lifecycle replaces an earlier one whole.
common:
  command: [kvrelay] # The role and `args` follow it. A wrapper must pass SIGTERM on, as exec does.
  args: [] # Flags, as in `kvrelay decode --help`. An encode pool inherits only those that it has.
  env: [] # An entry replaces an earlier one of its name, the chart's included.
  envFrom: []
  labels: {} # Both go on the Deployment or LeaderWorkerSet, and on its pods.
  annotations: {}
  modelCache: {} # A volume source, such as {persistentVolumeClaim: {claimName: models}}. Else an emptyDir.
  sharedMemory: 256Mi # What is used of it counts toward the memory limit.
  volumes: []
  volumeMounts: []
  initContainers: []
  lifecycle: {} # The container's postStart and preStop hooks.
  preStopHookSeconds: 30 # What a preStop hook adds to the grace period. A sleep adds its own seconds.
  imagePullSecrets: []
  serviceAccountName: "" # In place of `serviceAccount`.
  automountServiceAccountToken: false
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: [] # With none, replicas prefer different nodes.
  runtimeClassName: ""
  priorityClassName: ""
  schedulerName: ""
  resourceClaims: []
  hostNetwork: false
  hostAliases: []
  dnsConfig: {}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
  # Half an hour to download and load the model.
  startupProbe: {periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 900}
  readinessProbe: {periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 3}
  # Gateways leave a stalled worker within seconds by themselves, so a restart can wait a minute.
  livenessProbe: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
  # A pod goes only once its replacement serves. That needs room for one more.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1 # Or give minAvailable, which then takes its place.
  # A pool follows the workers that it needs, through `keda` or else an HPA. See docs/autoscaling.md.
  autoscaling:
    enabled: false
    minReplicas: 1 # With KEDA, a pool may have 0.
    maxReplicas: 4
    # With a `target`, it keeps that average over its pods instead: of queued tokens for encode and
    # prefill, or the share of the KV pool in use for decode. The gateway's is 256 open requests.
    metrics: [] # An HPA's own, in place of either.
    behavior: {}

workers:
  replicas: 1
  # A worker has max(tensorParallel, expertParallel) * pipelineParallel ranks, which are processes that
  # divide the model. Its pods share them evenly. On GPUs, ask below for one for each rank of a pod.
  tensorParallel: 1
  expertParallel: 1 # This or tensorParallel must divide the other.
  pipelineParallel: 1
  nodes: 1 # Pods for each worker. Above 1, the pool is a LeaderWorkerSet, and needs that controller.
  # Threads and the KV pool follow these limits. Without them a worker takes the node as its own.
  # A pool that asks for an NVIDIA GPU computes on it.
  resources:
    limits: {cpu: 2, memory: 4Gi}
  drainSeconds: 30 # What is still running then moves to another worker.
  maxDrainSeconds: 86400 # A stream that no other worker can take stays, for up to this long in all.
  minReadySeconds: 60 # After a change of model, the gateways are replaced within this time.
  # Says that whoever can reach these pods is trusted. A pool that no NetworkPolicy covers needs this,
  # or else `--transport grpc` and one node.
  trustedNetwork: false
  # A worker's nodes meet on dist. UCX takes 32 ports from ucx on, for each rank of a pod.
  ports: {grpc: 8100, metrics: 8101, dist: 8102, ucx: 8110}

gateway:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 5Gi} # For a flood of large requests. With a vision model, give 8Gi.
  preStopSeconds: 10 # It goes on accepting for so long, while load balancers learn that it is going.
  drainSeconds: 86400 # A stream cannot move to another gateway. The drain ends with the last one.
  maxConnectionAgeSeconds: 300 # gRPC clients then reconnect, and so find new gateways.
  minReadySeconds: 10
  # All at once, so that no gateway of an old model outlasts that model's workers.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  ports: {http: 8000, grpc: 50051}
  autoscaling: {minReplicas: 2}

# Secrets in the release's namespace. The chart makes apiKeys and clusterTls unless you name your own,
# which you must with `helm template` or Argo CD. Edits to all but hubToken reach running pods.
secrets:
  apiKeys:
    name: ""
    key: keys # With commas between.
    required: true # With false they are ignored, so without tenants anyone may call the gateway.
  tenants: {name: "", key: tenants.yaml} # A tenants file. With one, the chart makes no apiKeys.
  # One key of an admin, for `helm test` and serviceMonitor. With no name, it is this entry of the
  # tenants' Secret, or without tenants the API key.
  adminKey: {name: "", key: admin-key}
  hubToken: {name: "", key: token}
  tls: {name: ""} # tls.crt and tls.key, for both of the gateway's APIs.
  clusterTls: # Mutual TLS between the pods.
    name: "" # tls.crt, tls.key and ca.crt.
    serverName: kvrelay # A DNS name in that certificate.
    enabled: true
    step: 0 # To turn it on in a running release, upgrade with 1, 2, 3 and then 0.

# For every pod. With no name, it is the one that the chart makes, or else the namespace's default.
serviceAccount:
  create: false
  name: ""
  annotations: {}

logFormat: json

tracing:
  endpoint: "" # An OTLP collector, such as http://collector.observability:4317.
  protocol: grpc # Or http/protobuf.

service:
  type: ClusterIP
  ports: {http: 8000, grpc: 50051}
  annotations: {}
  loadBalancerClass: ""
  loadBalancerSourceRanges: []
  externalTrafficPolicy: ""

# Only this release's pods may reach its workers.
networkPolicy:
  enabled: true
  metricsFrom: [] # Peers that may scrape workers. With none: any pod if serviceMonitor is on.
  extraIngress: []

ingress:
  enabled: false
  className: ""
  host: ""
  hosts: [] # More, each {host, paths: [{path, pathType}]}. With no paths, a host has those of the API.
  grpcHost: "" # A second Ingress, for gRPC.
  tlsSecretName: "" # One certificate for every host.
  tls: [] # Or several, each {secretName, hosts}.
  annotations: {}

# The Gateway API's route, for both HTTP and gRPC.
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  annotations: {}

serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  tlsConfig: {} # For a gateway with secrets.tls. With none, its certificate is not checked, so it is sent no key.

# KEDA's ScaledObjects in place of HPAs, for the gateway and pools that have autoscaling.enabled.
keda:
  enabled: false
  prometheusAddress: "" # Such as http://prometheus-operated.monitoring:9090.
  triggerMetadata: {} # More settings of its Prometheus trigger, such as authModes or customHeaders.
  authenticationRef: {} # A TriggerAuthentication: {name: prometheus}.
  workerWaitSeconds: 600 # While decode is at zero, a request waits this long for a worker.

# A ConfigMap for Grafana's sidecar. It and the alerts read the labels that serviceMonitor sets.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

alerts:
  enabled: false
  labels: {}
  runbookUrl: docs/runbook.md # Where your copy is. Each alert links to its own heading.
  firstTokenSeconds: 2 # At the 95th percentile.
  tokenGapSeconds: 0.25 # At the 99th.
  errorRatio: 0.01
  disabled: [] # Names of alerts.

fullnameOverride: ""
commonLabels: {} # On every object and pod, and in no selector.
extraObjects: [] # More objects, each a map or a string. Both may hold templates.
