"""Groups workers by system fingerprint, and describes how the groups differ."""

from collections.abc import Sequence
from typing import Any

Worker = dict[str, Any]
"""As in /status."""


def kinds_among(workers: Sequence[Worker]) -> list[list[Worker]]:
    kinds: dict[str, list[Worker]] = {}
    for worker in workers:
        if worker["state"] != "down" and (name := worker.get("system_fingerprint")):
            kinds.setdefault(name, []).append(worker)
    return list(kinds.values())


def describe(kinds: Sequence[Sequence[Worker]]) -> list[str]:
    """A line for each kind, with only the traits in which the kinds differ."""
    traits = [_traits(kind[0]) for kind in kinds]
    differing = [name for name in traits[0] if len({each[name] for each in traits}) > 1]
    return [
        f"{kind[0]['system_fingerprint']} ({', '.join(worker['id'] for worker in kind)}) has "
        + ", ".join(f"{name} {own[name]}" for name in differing)
        for kind, own in zip(kinds, traits, strict=True)
    ]


def _traits(worker: Worker) -> dict[str, str]:
    digests = {part: digest[:12] for part, digest in worker["fingerprint"].items()}
    flags = {"--model": worker["model"] or "unknown", "--lora": worker["adapter"] or "none"}
    return digests | {"numerics": worker["numerics_id"]} | flags
