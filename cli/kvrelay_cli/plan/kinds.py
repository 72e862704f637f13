"""Kinds of worker, each with the costs of its steps, and the file that keeps them."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvrelay.cache.specs import CacheSpec, Capacity
from kvrelay.planning.costs import Terms, step_terms
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.yaml_files import read_yaml

MOST_KINDS = 16

_Count = Annotated[int, Field(ge=1, le=1 << 40)]
_Seconds = Annotated[float, Field(ge=0, le=3600)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class StepSeconds(_Strict):
    """As `Terms`."""

    stream_step: _Seconds = 0
    prompt_step: _Seconds = 0
    prompt_token: _Seconds = 0
    prompt_context: _Seconds = 0
    stream: _Seconds = 0
    stream_context: _Seconds = 0
    beyond_64: _Seconds = 0
    beyond_128: _Seconds = 0
    beyond_256: _Seconds = 0
    beyond_512: _Seconds = 0


class Kind(_Strict):
    hardware: str = ""
    price: Annotated[float, Field(gt=0, le=1e12)] | None = None
    """Of one worker for an hour, in any one currency."""
    devices: _Count = 1
    """A worker's GPUs or cores, which stand in for a price."""
    step_seconds: StepSeconds
    kv_blocks: _Count
    block_size: _Count = 16
    block_bytes: _Count
    windows: list[Annotated[int, Field(ge=0)]] = Field([0], max_length=256)
    """Of each cache group. Zero is full attention."""
    state_blocks: int = Field(0, ge=0)
    max_model_len: int = Field(ge=2, le=1 << 24)
    max_num_seqs: int = Field(ge=1, le=1 << 16)
    chunk_tokens: _Count
    link_bytes_per_second: float = Field(1e10, gt=0, le=1e15)
    values: dict[str, Any] = {}
    """Helm values for a pool of these."""

    @property
    def costs(self) -> Terms:
        return Terms(**self.step_seconds.model_dump())

    @property
    def computes_prompts(self) -> bool:
        costs = self.costs
        return any((costs.prompt_step, costs.prompt_token, costs.prompt_context))

    @property
    def generates(self) -> bool:
        costs = self.costs
        return any((costs.stream_step, costs.stream, costs.stream_context))

    def prompt_seconds(self, tokens: int) -> float:
        """For a prompt that has a worker to itself."""
        size, costs = self.chunk_tokens, self.costs
        chunks = ((at, min(size, tokens - at)) for at in range(0, tokens, size))
        return sum(costs.dot(step_terms((), [chunk])) for chunk in chunks)

    def capacity(self, coarser: int = 1) -> Capacity:
        """With `coarser`, so many blocks count as one, which is quicker to simulate."""
        sizes = self.max_model_len, self.max_num_seqs, self.chunk_tokens
        groups, state = tuple(map(CacheSpec, self.windows)), math.ceil(self.state_blocks / coarser)
        capacity = Capacity(
            self.kv_blocks // coarser, self.block_size * coarser, *sizes, groups, state
        )
        return replace(capacity, max_context=capacity.longest_request())


class _File(_Strict):
    version: Literal[1]
    kinds: dict[Annotated[str, Field(coerce_numbers_to_str=True, pattern=r"^\P{C}+$")], Kind] = (
        Field(min_length=1, max_length=MOST_KINDS)
    )


def read_kinds(path: str) -> dict[str, Kind]:
    try:
        return _File.model_validate(read_yaml(path, "--costs") or {}).kinds
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        value = "" if isinstance(first["input"], dict | list) else f" is {first['input']!r:.40}"
        raise StartupError(f"in --costs {path}, {where}{value}: {first['msg'].lower()}") from None


def write_kinds(kinds: dict[str, Kind], path: str) -> None:
    Path(path).write_text(
        yaml.safe_dump(_File(version=1, kinds=kinds).model_dump(), sort_keys=False)
    )
