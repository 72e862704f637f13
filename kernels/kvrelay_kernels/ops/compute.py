"""The base class of ops. It reads an op's annotations, and checks its operands against them."""

import math
import re
from dataclasses import field
from operator import attrgetter
from typing import ClassVar, get_args

from torch import Tensor

from kvrelay_kernels.batch import Batch
from kvrelay_kernels.checks import require, require_apart, require_indices, require_tensor
from kvrelay_kernels.ops.operands import MOST_PIECES, CacheLayer, Frozen, Norm, Routes

ROWS = "batch.max_rows"
OPS: list[type["Compute"]] = []
"""Every op, in the order of declaration."""


class Compute(Frozen):
    """An op over a batch's rows. Its tensors are float32, and `out` overlaps none of the others.

    A tensor or a norm is annotated with its shape. Each size there is an attribute of the op, or
    else a new name, which takes its value from the first operand that has it.
    """

    name: ClassVar[str]
    operands: ClassVar[dict[str, tuple[object, tuple[str, ...]]]] = {"batch": (Batch, ())}
    """Each operand's type and shape."""
    size_names: ClassVar[list[str]]
    one: ClassVar[int] = 1
    """The width of an operand that has one number for each row."""
    batch: Batch
    sizes: dict[str, int] = field(init=False, default_factory=dict)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = re.sub(r"\B([A-Z])", r"_\1", cls.__name__).lower()
        for name, hint in cls.__annotations__.items():
            kind, *shape = get_args(hint) if hasattr(hint, "__metadata__") else [hint]
            cls.operands = cls.operands | {name: (kind, tuple(shape))}
        sizes = dict.fromkeys(size for _, shape in cls.operands.values() for size in shape)
        known = {*cls.operands, *dir(cls)}
        cls.size_names = [size for size in sizes if size.partition(".")[0] not in known]
        if not cls.name.startswith("_"):
            OPS.append(cls)

    def __post_init__(self) -> None:
        for name, (_, shape) in self.operands.items():
            self._check_operand(name, getattr(self, name), shape)
        self.sizes.update(dict.fromkeys(self.size_names, 0) | self.sizes)  # Of absent operands.
        self.check()

    def check(self) -> None:
        """Checks what the shapes cannot express."""

    def _check_operand(self, name: str, value: object, shape: tuple[str, ...]) -> None:
        match value:
            case Tensor():
                new = zip(shape, (*value.shape, *[0] * len(shape)), strict=False)
                self.sizes.update({k: n for k, n in new if k in self.size_names} | self.sizes)
                sizes = (self.sizes[k] if k in self.sizes else attrgetter(k)(self) for k in shape)
                require_tensor(name, value, self.batch.device, *sizes)
                if name != "out" and hasattr(self, "out"):
                    require_apart(value, self.out)
            case Routes():
                require(value.batch is self.batch, "the routes are another batch's")
            case CacheLayer():
                require_indices("cache group", [value.group], self.batch.tables.groups)
                require(0 < value.pieces <= min(value.span, MOST_PIECES), f"{value} is not valid")
                aligned = math.gcd(value.rate, self.batch.cache.layout.block_size)
                require(value.rate > 0 and 0 <= value.lane < aligned, f"{value} leaves its block")
                alone = value.lead == value.rate - 1 and not value.lane
                require(alone or not value.lead, f"{value} has no entry at position 0")
                ends = value.index, value.index + value.span - 1
                require_indices("layer", ends, self.batch.cache.layout.layers)
            case Norm() | tuple():
                for part in (value.weight, value.bias) if isinstance(value, Norm) else value:
                    self._check_operand(name, part, shape)
