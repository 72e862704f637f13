"""Groups workers by system fingerprint, and describes how the groups differ."""

from collections.abc import Sequence
from typing import Any

Worker = dict[str, Any]
"""As in /status."""


def kinds_among(workers: Sequence[Worker]) -> list[list[Worker]]:
    """Of the workers that have a language model."""
    return _grouped([worker for worker in workers if worker["role"] != "encode"])


def encoder_kinds_among(workers: Sequence[Worker]) -> list[list[Worker]]:
    """Of the encode workers, which have only a vision tower."""
    return _grouped([worker for worker in workers if worker["role"] == "encode"])


def unusable_encoders(workers: Sequence[Worker]) -> list[str]:
    """A line for each kind of encode worker whose embeddings no other worker can take."""
    models, lines = [kind[0] for kind in kinds_among(workers)], []
    for kind in encoder_kinds_among(workers):
        if models and all(_parts_that_differ(kind[0], each) for each in models):
            own, other = _traits(kind[0]), _traits(models[0])
            differences = " and ".join(
                f"{part} ({own[part]} against {other[part]})"
                for part in _parts_that_differ(kind[0], models[0])
            )
            lines.append(
                f"{_ids(kind)} cannot encode for {models[0]['id']}: they differ in {differences}"
            )
    return lines


def describe(kinds: Sequence[Sequence[Worker]]) -> list[str]:
    """A line for each kind, with only the traits in which the kinds differ."""
    traits = [_traits(kind[0]) for kind in kinds]
    differing = [name for name in traits[0] if len({each[name] for each in traits}) > 1]
    return [
        f"{kind[0]['system_fingerprint']} ({_ids(kind)}) has "
        + ", ".join(f"{name} {own[name]}" for name in differing)
        for kind, own in zip(kinds, traits, strict=True)
    ]


def _grouped(workers: Sequence[Worker]) -> list[list[Worker]]:
    kinds: dict[str, list[Worker]] = {}
    for worker in workers:
        if worker["state"] != "down" and (name := worker.get("system_fingerprint")):
            kinds.setdefault(name, []).append(worker)
    return list(kinds.values())


def _parts_that_differ(encoder: Worker, other: Worker) -> list[str]:
    own, theirs = encoder["fingerprint"], other["fingerprint"]
    return [part for part in own if own[part] != theirs.get(part)]


def _ids(kind: Sequence[Worker]) -> str:
    return ", ".join(worker["id"] for worker in kind)


def _traits(worker: Worker) -> dict[str, str]:
    digests = {part: digest[:12] for part, digest in worker["fingerprint"].items()}
    digests.setdefault("tower", "none")
    flags = {"--model": worker["model"] or "unknown", "--lora": worker["adapter"] or "none"}
    return digests | {"numerics": worker["numerics_id"]} | flags
