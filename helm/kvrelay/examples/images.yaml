# A model that takes images and video, with encode workers of its own. It has never run on a GPU node.
model:
  name: Qwen/Qwen3-VL-8B-Instruct

gateway:
  # Without this, callers must send each file's bytes.
  args: [--allowed-media-domains, "images.example.com,*.cdn.example.com"]
  resources:
    requests: {cpu: 2, memory: 2Gi}
    limits: {memory: 8Gi} # A request with media may be four times as large as one of text.

# The encode pool gets --max-image-tokens, but not --max-model-len, which `kvrelay encode` lacks.
workers:
  args: [--max-model-len, 32768, --max-image-tokens, 2048]
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  resources:
    limits: {nvidia.com/gpu: 1, cpu: 8, memory: 64Gi}

# An encode pool is added beside the default prefill and decode pools.
pools:
  encode:
    role: encode
    replicas: 2
    args: [--media-cache-gib, 4]
    # It loads only the vision tower, so a small GPU will do. Its cores decode the files.
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
    resources:
      limits: {nvidia.com/gpu: 1, cpu: 4, memory: 16Gi}
