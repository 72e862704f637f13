# KV over RDMA, between CPU workers. It has never run on RDMA hardware.
#
# IPC_LOCK is outside the restricted and baseline pod security levels, so the namespace must be
# privileged. The network's and the resource's names are those of your Multus attachment and RDMA
# device plugin.
workers:
  # No NetworkPolicy covers a second network, and UCX has no authentication. This says that only
  # workers are on it.
  trustedNetwork: true
  annotations: {k8s.v1.cni.cncf.io/networks: rdma}
  # RDMA pins the KV pool in memory, and an added capability reaches only root. If the container
  # runtime's memlock limit is unlimited, leave this out.
  securityContext:
    capabilities: {add: [IPC_LOCK]}
    runAsUser: 0
    runAsNonRoot: false
  resources:
    limits: {rdma/hca: 1, cpu: 16, memory: 32Gi}

pools:
  prefill:
    role: prefill
  decode:
    role: decode
    replicas: 2
    args: [--require-lane, rdma] # Or UCX would fall back to TCP without a word.
