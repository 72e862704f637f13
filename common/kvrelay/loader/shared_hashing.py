"""Divides the hashing of a checkpoint among ranks, and finds a host whose copy of it differs.

Each weight has one rank that hashes its whole tensors. That rank also hashes the slices that ranks
on other hosts load, and they do the same with their own copies. So every byte that any rank
computes with is known to be the one that went into the digest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import torch
import xxhash

from kvrelay.layers.weights import WeightSpec
from kvrelay.loader.source import TensorSlice, Weights
from kvrelay.loader.weight_map import WeightMap
from kvrelay.runtime.errors import StartupError

_Slices = Mapping[int, Sequence[TensorSlice]]
"""What each rank loads of one weight."""


class Report(TypedDict):
    tensors: dict[str, str]
    slices: dict[str, str]
    """By the numbers of two ranks: the one that hashes some weights, and one that loads them."""


def hash_share(maps: Sequence[WeightMap], rank: int, per_node: int) -> Report:
    """`maps` has every rank's. A lone rank has hashed its tensors already, as it read them."""
    weights, of_slices = maps[rank].stored, defaultdict[str, xxhash.xxh3_128](xxhash.xxh3_128)
    for owner, slices in _owners(maps, per_node) if maps[1:] else ():
        weights.hashes.enabled = owner == rank
        if owner == rank:
            for each in {s.name: s for own in slices.values() for s in own}.values():
                weights.read(each._replace(rows=each.rows[:1]))
        for reader, own in slices.items():
            if rank in (owner, reader) and owner // per_node != reader // per_node:
                _add(of_slices[f"{owner} {reader}"], weights, own)
    return Report(
        tensors={name: each.hex() for name, each in weights.hashes.digests.items()},
        slices={pair: each.hexdigest() for pair, each in of_slices.items()},
    )


def merged(reports: Sequence[Report], names: Sequence[str]) -> dict[str, bytes]:
    """Every tensor's hash. `names` are the ranks', for the error if their weights differ."""
    differing = [
        (owner, reader)
        for report in reports
        for pair in report["slices"]
        for owner, reader in [map(int, pair.split())]
        if reports[owner]["slices"][pair] != reports[reader]["slices"][pair]
    ]
    if differing:
        counts = Counter(rank for pair in differing for rank in pair)
        odd = max(counts, key=lambda rank: (counts[rank], rank))
        other = next(sum(pair) - odd for pair in differing if odd in pair)
        raise StartupError(f"{names[odd]} has other weights than {names[other]}")
    return {n: bytes.fromhex(each) for report in reports for n, each in report["tensors"].items()}


def _owners(maps: Sequence[WeightMap], per_node: int) -> Iterable[tuple[int, _Slices]]:
    """A weight that one host alone loads is hashed on another, so that two copies are compared."""
    by_spec = defaultdict[WeightSpec, dict[int, list[TensorSlice]]](dict)
    for rank, each in enumerate(maps):
        for spec, slices in (*each.matrices.items(), *each.floats.items()):
            by_spec[spec].setdefault(rank, []).extend(slices)
    loads = [0] * len(maps)
    for spec, of_ranks in by_spec.items():
        nodes = {rank // per_node for rank in of_ranks}
        elsewhere = [rank for rank in range(len(maps)) if rank // per_node not in nodes]
        owner = min((elsewhere if len(nodes) == 1 else ()) or of_ranks, key=loads.__getitem__)
        loads[owner] += getattr(spec, "size", 1)
        yield owner, of_ranks


def _add(digest: xxhash.xxh3_128, weights: Weights, slices: Sequence[TensorSlice]) -> None:
    for weight in map(weights.read, slices):
        for part in [weight] if isinstance(weight, torch.Tensor) else vars(weight).values():
            if isinstance(part, torch.Tensor):
                digest.update(part.contiguous().flatten().view(torch.uint8).numpy().data)
