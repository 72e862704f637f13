# Prefill on H100s, and decode on pairs of L4s. No L4 and no second GPU has ever run kvrelay.
model:
  name: meta-llama/Llama-3.1-8B-Instruct

secrets:
  hubToken: {name: hub-token}

# Pools that ask for GPUs run the image of `make image TARGET=cuda`.
workers:
  args: [--max-model-len, 16384]
  sharedMemory: 2Gi
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  h100:
    role: prefill
    args: [--chunk-tokens, 8192]
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    resources:
      limits: {nvidia.com/gpu: 1, cpu: 8, memory: 64Gi}
  l4:
    role: decode
    tensorParallel: 2
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
    resources:
      limits: {nvidia.com/gpu: 2, cpu: 4, memory: 24Gi}
    autoscaling: {enabled: true, minReplicas: 4, maxReplicas: 12}

# The autoscaler's adapter reads from Prometheus how many workers the pool needs.
serviceMonitor: {enabled: true}
dashboard: {enabled: true}
alerts: {enabled: true}
