# The least that shows a split server: three pods that request 1.1 cores and 3.5 GiB. For kind or
# minikube, after `make image` and loading kvrelay:0.2.0 onto the node.
logFormat: text

gateway:
  replicas: 1
  minReadySeconds: 0
  resources:
    requests: {cpu: 100m}

workers:
  minReadySeconds: 0
  args: [--kv-tokens, 8192]
  resources:
    requests: {cpu: 500m}
    limits: {cpu: 1, memory: 1536Mi}
