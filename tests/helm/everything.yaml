# Every optional object, and every pod field, for the API server to judge.
image: {repository: team/kvrelay, tag: "7"}
model: {revision: abc123}
weights:
  volume: {persistentVolumeClaim: {claimName: tuned}}
  adapters: {sql: adapters/sql, team/chat: /cache/chat}
secrets:
  apiKeys: {name: keys}
  tenants: {name: teams}
  adminKey: {name: operator, key: token}
  hubToken: {name: hub}
  tls: {name: front}
  clusterTls: {name: inner}
tracing: {endpoint: "http://collector:4318", protocol: http/protobuf}
service: {type: LoadBalancer, ports: {http: 443}, annotations: {a: b}, externalTrafficPolicy: Local}
networkPolicy:
  metricsFrom: [{podSelector: {matchLabels: {app: prometheus}}}]
  extraIngress: [{from: [{ipBlock: {cidr: 192.0.2.0/24}}]}]
ingress:
  enabled: true
  className: nginx
  host: llm.test
  hosts: [{host: chat.test, paths: [{path: /v1/chat/completions, pathType: Exact}]}]
  grpcHost: grpc.llm.test
  tlsSecretName: edge
  tls: [{secretName: chat, hosts: [chat.test]}]
httpRoute: {enabled: true, parentRefs: [{name: edge}], hostnames: [llm.test]}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true}
alerts: {enabled: true}
commonLabels: {cost-centre: "42"}
serviceAccount: {create: true, annotations: {a: b}}
extraObjects:
  - {apiVersion: v1, kind: ConfigMap, metadata: {name: "{{ .Release.Name }}-map"}}
  - |
    apiVersion: v1
    kind: ConfigMap
    metadata: {name: {{ include "kvrelay.fullname" . }}-string}

common:
  labels: {team: search}
  annotations: {note: common}
  env: [{name: HOME, value: /cache}, {name: LAYER, value: common}]
  envFrom: [{configMapRef: {name: settings}}]
  imagePullSecrets: [{name: pull}]
  automountServiceAccountToken: true
  priorityClassName: serving
  schedulerName: packer
  hostAliases: [{ip: 192.0.2.1, hostnames: [mirror.test]}]
  dnsConfig: {options: [{name: ndots, value: "3"}]}
  modelCache: {persistentVolumeClaim: {claimName: models}}
  tolerations: [{key: common, operator: Exists}]
  podSecurityContext: {runAsUser: 1000680000}
  autoscaling: {enabled: true}

gateway:
  disruptionBudget: {minAvailable: 50%}
  preStopSeconds: 20
  drainSeconds: 600

workers:
  args: [--kv-tokens, 2000000]

pools:
  pictures:
    role: encode
    command: [nice, kvrelay]
    lifecycle: {postStart: {exec: {command: ["true"]}}, preStop: {sleep: {seconds: 5}}}
  prompts:
    role: prefill
    strategy: {type: Recreate}
    autoscaling: {target: 1000, behavior: {scaleDown: {stabilizationWindowSeconds: 600}}}
  answers:
    role: decode
    image: {tag: "8"}
    args: [--block-size=32]
    env: [{name: LAYER, value: pool}]
    labels: {tier: fast}
    ports: {grpc: 9100, metrics: 9101, ucx: 9200}
    drainSeconds: 100
    maxDrainSeconds: 900
    resources: {requests: {cpu: 8}}
    modelCache: {emptyDir: {sizeLimit: 20Gi}}
    serviceAccountName: default
    runtimeClassName: sandbox
    nodeSelector: {disk: fast}
    tolerations: [{key: pool, operator: Exists}]
    affinity:
      podAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          - {topologyKey: zone, labelSelector: {matchLabels: {kvrelay/pool: prompts}}}
    topologySpreadConstraints: [{topologyKey: zone, maxSkew: 2, whenUnsatisfiable: DoNotSchedule}]
    resourceClaims: [{name: device, resourceClaimName: device}]
    volumes: [{name: extra, emptyDir: {}}]
    volumeMounts: [{name: extra, mountPath: /extra}]
    initContainers:
      - name: fetch
        image: fetcher
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  spare:
    role: decode
    replicas: 0
    automountServiceAccountToken: false
    autoscaling: {enabled: false}
    disruptionBudget: {enabled: false}
