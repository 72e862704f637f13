"""Reads one rank's share of an adapter that is served unmerged."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from kvrelay.layers.weights import Linear
from kvrelay.loader.adapter_config import DOWN, TENSORS_FILE, UP, AdapterConfig
from kvrelay.loader.adapter_names import AdapterNames
from kvrelay.loader.parameters import in_order
from kvrelay.loader.shards import FLOATS, Shards
from kvrelay.loader.source import TensorSlice
from kvrelay.loader.stored import FOR_IMAGES
from kvrelay.loader.weight_map import WeightMap
from kvrelay.runtime import host
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.low_rank import Factors
from kvrelay_kernels.memory import Arena

_ALIGNMENT = 64

Share = list[list[Factors | None]]
"""For each of a rank's targets, the factors of each projection, in host memory."""


class Target(NamedTuple):
    """A matrix that adapters can change, and the rank's slice of each of its projections."""

    linear: Linear
    slices: Sequence[TensorSlice]


def factors_dtype(model_floats: torch.dtype) -> torch.dtype:
    return torch.float32 if model_floats == torch.float32 else torch.bfloat16


def targets_of(weight_map: WeightMap) -> list[Target]:
    """Not the embeddings and the LM head, nor matrices with a part for each expert or head."""
    return [
        Target(linear, slices)
        for linear, slices in weight_map.matrices.items()
        if linear in weight_map.model.weights
        and not (linear.stacked or linear.head_rows or linear.kernel)
    ]


class FactorReader:
    def __init__(
        self,
        own: list[Target],
        every: Iterable[Target],
        floats: torch.dtype,
        model_type: str,
        has_tower: bool,
    ) -> None:
        """`every` has all ranks' targets, and `floats` is the dtype of the model's weights."""
        self.targets, self._has_tower = own, has_tower
        self.dtype = factors_dtype(floats)
        self._slices = [each for target in every for each in target.slices]
        self._model_type = model_type

    @cached_property
    def _weights(self) -> dict[str, TensorSlice]:
        """By each name that an adapter may give its module. Finding the names takes 70 ms."""
        names = AdapterNames(self._model_type)
        return {module: each for each in self._slices for module in names.of_module(each.name)}

    def read(self, config: str, path: Path) -> Share:
        """Raises StartupError for an adapter that does not fit the model, on any rank."""
        shards = Shards([path], digest=False)
        tensors = shards.read_all()
        changed = self._check(AdapterConfig.model_validate_json(config), shards, tensors)
        # One mapping, which the system gets back whole. Small allocations would stay with malloc.
        sizes = [math.prod(header.shape) for header in shards.headers.values()]
        arena = Arena(sum(self.dtype.itemsize * size + _ALIGNMENT for size in sizes))
        downs: dict[str, torch.Tensor] = {}  # Projections that are stored together share theirs.

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            if arena.bytes_left >= self.dtype.itemsize * tensor.numel():
                return arena.take(tensor.shape, self.dtype).copy_(tensor)
            return tensor.to(self.dtype, copy=True).contiguous()

        def factors(wanted: TensorSlice, order: Sequence[int]) -> Factors | None:
            if wanted.name not in changed:
                return None
            module, scale = changed[wanted.name]
            if module not in downs:
                downs[module] = keep(tensors[module + DOWN])
            up = tensors[module + UP][wanted.row_index].float() * scale
            return Factors(downs[module], keep(in_order(up, order).T))

        share = [
            [
                factors(each, part.order)
                for each, part in zip(slices, linear.projections, strict=True)
            ]
            for linear, slices in self.targets
        ]
        host.return_freed_memory()
        return share

    def _check(
        self, config: AdapterConfig, shards: Shards, tensors: dict[str, torch.Tensor]
    ) -> dict[str, tuple[str, float]]:
        """For each weight that it changes, returns its name for the module, and the scale."""
        changed: dict[str, tuple[str, float]] = {}
        for name, header in shards.headers.items():
            module = name.removesuffix(DOWN).removesuffix(UP)
            if FOR_IMAGES.fullmatch(name) and not self._has_tower:
                continue
            if module not in self._weights:
                raise StartupError(
                    f"{header.stored_name} changes no weight that an unmerged adapter can change: "
                    "see that it is for this model, or merge it with --lora"
                )
            down = shards.headers.get(module + DOWN)
            if not (down and module + UP in shards.headers):
                raise StartupError(f"{TENSORS_FILE} has {header.stored_name}, but not its partner")
            (outputs, inputs), rank = self._weights[module].shape, max([*down.shape[:1], 1])
            shape = (rank, inputs) if header is down else (outputs, rank)
            if header.dtype not in FLOATS or header.shape != shape:
                raise StartupError(
                    f"{header.stored_name} is {header.dtype} {list(header.shape)}, but this model "
                    f"calls for floats of shape {list(shape)}"
                )
            scale, weight = config.scale(header.stored_name, rank), self._weights[module].name
            if changed.setdefault(weight, (module, scale))[0] != module:
                raise StartupError(f"{TENSORS_FILE} changes {weight} twice, under two names")
            if not (tensors[name].float().sum() * scale).isfinite():
                raise StartupError(f"{header.stored_name} has numbers that are not finite")
        if not changed:
            raise StartupError(f"{TENSORS_FILE} changes nothing in the text model")
        return changed
