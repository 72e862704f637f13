# DeepSeek V3, whose FP8 weights take about 690 GB: prefill on H100s, and decode on H200s. It has
# never run on GPUs. The cluster needs the LeaderWorkerSet controller.
model:
  name: deepseek-ai/DeepSeek-V3

common:
  # A volume that every host can mount. Download the model to it first.
  modelCache: {persistentVolumeClaim: {claimName: models}}
  # Two hours to find hosts and load. The gateways have it too, since their rollout waits for a worker.
  startupProbe: {failureThreshold: 3600}

workers:
  args: [--max-model-len, 32768]
  tensorParallel: 8
  sharedMemory: 16Gi
  resources:
    limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi} # For each pod.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  # Eight H100s hold 640 GB, so a worker is two hosts, with half of the layers on each. They talk over
  # the pod network. rdma.yaml shows what a faster one needs.
  h100:
    role: prefill
    nodes: 2
    pipelineParallel: 2
    expertParallel: 8 # It saves traffic only in prefill's large steps.
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 3}
  # Eight H200s hold 1,128 GB, so a worker is one host, and no decode step crosses the network.
  h200:
    role: decode
    replicas: 2
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}

# The autoscaler's adapter reads from Prometheus how many workers the pool needs.
serviceMonitor: {enabled: true}
dashboard: {enabled: true}
alerts: {enabled: true}
