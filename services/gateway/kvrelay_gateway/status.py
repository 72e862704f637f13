"""The body of /status."""

import asyncio
from typing import Any

from kvrelay import protocol
from kvrelay.fingerprint import system_fingerprint
from kvrelay.network import join_address
from kvrelay.worker.names import ROLES, state_name
from kvrelay_gateway.cluster import Cluster
from kvrelay_gateway.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Protocol


async def status_of(cluster: Cluster) -> dict[str, Any]:
    links = sorted(cluster.links(), key=lambda link: (link.worker.info.role, link.worker.info.id))
    statuses = await asyncio.gather(*(link.fresh_status() for link in links))
    return {
        "mode": "split"
        if cluster.is_split()
        else "colocated"
        if cluster.router.decoders()
        else None,
        "protocol": _versions(protocol.OURS),
        "not_ready": str(cluster.trouble() or "") or None,
        "broken_pairs": [[w.info.id for w in pair] for pair in cluster.router.broken_pairs()],
        "workers": [_describe(link.worker, s) for link, s in zip(links, statuses, strict=True)],
        "pairs": [
            {"prefill": source.info.id, "decode": link.worker.info.id}
            | {"lane": pulled.lane, "bytes_per_second": round(pulled.bytes_per_second)}
            for link, status in zip(links, statuses, strict=True)
            for pulled in (
                status.sources if status and link.worker.info.role == pb.ROLE_DECODE else ()
            )
            if (source := cluster.router.workers.get(pulled.address))
        ],
    }


def _versions(spoken: Protocol) -> dict[str, int]:
    return {"version": spoken.version, "oldest": spoken.oldest}


def _describe(worker: Worker, status: pb.WorkerStatus | None) -> dict[str, Any]:
    info, counts = worker.info, status or pb.WorkerStatus()
    host = worker.address.rpartition(":")[0].strip("[]")
    return {
        "id": info.id,
        "address": worker.address,
        "role": ROLES.get(info.role),
        "generation": info.generation,
        "last_switch_seconds": round(counts.pressure.switch_seconds, 3)
        if info.generation
        else None,
        "state": "down" if status is None else state_name(status.condition.state),
        "connection_error": worker.connection_error or None,
        "metrics_url": f"http://{join_address(host, info.metrics_port)}/metrics"
        if status
        else None,
        "pid": info.pid or None,
        "protocol": _versions(info.protocol) if status else None,
        "kernels": info.kernels,
        "device": info.device,
        "tensor_parallel": info.tensor_parallel,
        "numerics_id": info.numerics_id,
        "model": info.model or None,
        "adapter": info.adapter or None,
        "fingerprint": {part.name: digest for part, digest in info.fingerprint.ListFields()},
        "system_fingerprint": system_fingerprint(info, info) if info.boot_id else None,
        "transport": info.transport,
        "threads": counts.threads,
        "progress": counts.progress,
        "running": counts.running,
        "waiting": counts.waiting,
        "queued_tokens": counts.queued_tokens,
        "block_size": info.block_size,
        "kv_blocks_total": info.kv_blocks_total,
        "kv_blocks_held": counts.kv_blocks_held,
        "kv_blocks_cached": counts.kv_blocks_cached,
        "prompt_tokens_computed": counts.prompt_tokens_computed,
        "prompt_tokens_cached": counts.prompt_tokens_cached,
        "prompt_tokens_per_second": round(counts.prompt_tokens_per_second) or None,
        "answer_tokens_per_second": round(counts.answer_tokens_per_second) or None,
        "tokens_generated": counts.tokens_generated,
        "kv_bytes_received": counts.kv_bytes_received,
        "speculation": info.speculation or None,
        "acceptance": {
            "drafted": list(counts.acceptance.drafted),
            "accepted": list(counts.acceptance.accepted),
            "streams": counts.acceptance.streams,
        }
        if counts.HasField("acceptance")
        else None,
        "tiers": [
            {field.name: getattr(tier, field.name) for field in tier.DESCRIPTOR.fields}
            for tier in counts.tiers
        ],
    }
