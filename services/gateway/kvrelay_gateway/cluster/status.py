"""The body of /status."""

import asyncio
from dataclasses import asdict
from typing import Any

from kvrelay.cache.proto import capacity_of
from kvrelay.runtime import protocol
from kvrelay.runtime.fingerprint import system_fingerprint
from kvrelay.runtime.network import join_address
from kvrelay.worker.names import ROLES, state_name
from kvrelay_gateway.cluster.cluster import Cluster
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb


async def status_of(cluster: Cluster) -> dict[str, Any]:
    links = sorted(cluster.links(), key=lambda link: (link.worker.info.role, link.worker.info.id))
    statuses = await asyncio.gather(*(link.fresh_status() for link in links))
    colocated = "colocated" if cluster.router.decoders() else None
    pairs = [
        {"prefill": source.info.id, "decode": link.worker.info.id}
        | {"lane": pulled.lane, "bytes_per_second": round(pulled.bytes_per_second)}
        for link, status in zip(links, statuses, strict=True)
        if status and link.worker.info.role == pb.ROLE_DECODE
        for pulled in status.sources
        if (source := cluster.router.workers.get(pulled.address))
        if source.info.role != pb.ROLE_ENCODE
    ]
    return {
        "mode": "split" if cluster.is_split() else colocated,
        "protocol": _fields(protocol.OURS, "version oldest"),
        "not_ready": str(cluster.readiness_error() or "") or None,
        "broken_pairs": [[w.info.id for w in pair] for pair in cluster.router.broken_pairs()],
        "workers": [_describe(link.worker, s) for link, s in zip(links, statuses, strict=True)],
        "pairs": pairs,
    }


def _fields(message: object, names: str) -> dict[str, Any]:
    return {name: getattr(message, name) for name in names.split()}


def _describe(worker: Worker, status: pb.WorkerStatus | None) -> dict[str, Any]:
    info, counts = worker.info, status or pb.WorkerStatus()
    metrics = join_address(worker.address.rpartition(":")[0].strip("[]"), info.metrics_port)
    switch_seconds, drafts = round(counts.pressure.switch_seconds, 3), counts.acceptance
    steps = counts.steps
    acceptance = {"drafted": drafts.drafted[:], "accepted": drafts.accepted[:]}
    return {
        "id": info.id,
        "address": worker.address,
        "role": ROLES.get(info.role),
        "generation": info.generation,
        "last_switch_seconds": switch_seconds if info.generation else None,
        "state": "down" if status is None else state_name(status.condition.state),
        "connection_error": worker.connection_error or None,
        "metrics_url": f"http://{metrics}/metrics" if status else None,
        "pid": info.pid or None,
        "protocol": _fields(info.protocol, "version oldest") if status else None,
        **_fields(info, "kernels device tensor_parallel numerics_id"),
        "pipeline_parallel": info.pipeline_parallel or 1,
        "expert_parallel": info.expert_parallel or 1,
        "ranks": [_fields(rank, "node host pid stage weights_bytes") for rank in info.ranks],
        "model": info.model or None,
        "adapter": info.adapter or None,
        "weight_version": info.weights.version or None,
        "weights_error": counts.weights_error or None,
        **_fields(counts, "adapters adapter_bytes"),
        "fingerprint": {part.name: digest for part, digest in info.fingerprint.ListFields()},
        "system_fingerprint": system_fingerprint(info, info) if info.boot_id else None,
        **_fields(info, "transport block_size kv_blocks_total"),
        **_fields(counts, "kv_blocks_held kv_blocks_cached kv_bytes_received"),
        **_fields(counts, "threads progress running waiting queued_tokens"),
        **_fields(counts, "prompt_tokens_computed prompt_tokens_cached tokens_generated"),
        **_fields(counts, "media_encoded"),
        "max_image_tokens": info.vision.max_image_tokens,
        "prompt_tokens_per_second": round(counts.prompt_tokens_per_second) or None,
        "answer_tokens_per_second": round(counts.answer_tokens_per_second) or None,
        "pool": info.pool or ROLES.get(info.role),
        "hardware": info.hardware or None,
        "capacity": asdict(capacity_of(info)) | {"block_bytes": info.block_bytes},
        "steps": {"totals": steps.totals[:], "moments": steps.moments[:], "prompts": steps.prompts},
        "speculation": info.speculation or None,
        "acceptance": acceptance | {"streams": drafts.streams}
        if counts.HasField("acceptance")
        else None,
        "tiers": [
            {field.name: getattr(tier, field.name) for field in tier.DESCRIPTOR.fields}
            for tier in counts.tiers
        ],
    }
