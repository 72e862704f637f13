"""Each slot's sampling options and token counts, kept between steps.

A token depends only on its request and on the tokens before it, and all that is kept here is
rebuilt from those when a sequence joins a slot. So any worker can take over at any position.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.scheduler.output import Sample, SchedulerOutput
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.sampling import (
    Constraints,
    SamplingMetadata,
    TokenCounts,
    default_params,
    uniforms,
)

_OPTIONS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


class Sampler:
    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self._counts = TokenCounts(slots, vocabulary, device)
        self._params = default_params(slots)
        self._seeds, self._choices = np.zeros((2, slots), np.uint64)
        self._counted = np.zeros(slots, np.int32)
        """The position up to which each slot's tokens are in the counts."""
        self._has_constraints, self._reports_experts = np.zeros((2, slots), np.bool_)
        self.wants_experts: list[int] = []
        """The indices of the latest metadata's samples that report their experts."""
        self.lacks_mask: list[int] = []
        """And of those whose grammar's mask has not come in time."""

    def _join(self, slot: int, request: EngineRequest, choice: int) -> None:
        sampling, params = request.sampling, self._params[slot]
        for name in (*_OPTIONS, *_PENALTIES):
            params[name] = getattr(sampling, name)
        params["top_logprobs"] = -1 if sampling.top_logprobs is None else sampling.top_logprobs
        params["processed"] = sampling.processed_logprobs
        self._reports_experts[slot] = sampling.routed_experts
        penalized = [getattr(sampling, name) for name in _PENALTIES] != [1, 0, 0]
        params["counts_row"] = slot if penalized else -1
        if penalized:
            self._counts.reset(slot, request.prompt if sampling.repetition_penalty != 1 else ())
        self._seeds[slot], self._choices[slot] = sampling.seed, choice
        self._counted[slot] = len(request.prompt)
        bans = sampling.min_tokens or sampling.banned_after or sampling.allowed or sampling.grammar
        self._has_constraints[slot] = bool(bans or sampling.logit_bias or sampling.given)

    def metadata(self, output: SchedulerOutput, rows: NDArray[np.int32]) -> SamplingMetadata:
        """`rows` are the step's rows as `Batch.take` has them, with the decodes' real tokens."""
        for joined in output.joined:
            self._join(*joined)
        decoding = output.decodes.choices
        tokens, positions, _, slots, _ = rows[:, : len(decoding)]
        params, positions = self._params.take(slots), positions + 1
        params["row"] = np.arange(len(decoding))
        constraints, self.wants_experts = {}, self._reports_experts[slots].nonzero()[0].tolist()
        self.lacks_mask = []
        for index in self._has_constraints[slots].nonzero()[0].tolist():
            if (choice := decoding[index]).masks is None:
                self.lacks_mask.append(index)
            else:
                sampling = choice.request.sampling
                constraints[index] = _constrain(params[index], sampling, choice.sample())
        if (penalized := params["counts_row"] >= 0).any():
            # Nearly always, only the token that this step computes is yet to be counted.
            one_behind = penalized & (self._counted[slots] == positions - 1)
            self._counts.add(slots[one_behind], tokens[one_behind])
            self._counted[slots[one_behind]] += 1
            for index in (penalized & ~one_behind).nonzero()[0].tolist():
                self._count(slots[index], decoding[index].request, decoding[index].generated)
        if params["temperature"].any():
            params["uniform"] = uniforms(self._seeds[slots], self._choices[slots], positions)
        if output.chunks:
            params = np.concatenate([params, *self._of_chunks(output, constraints)])
        return SamplingMetadata(params, constraints, self._counts)

    def _of_chunks(
        self, output: SchedulerOutput, constraints: dict[int, Constraints]
    ) -> list[NDArray[np.void]]:
        records, row = [], len(output.decodes.choices)
        slots, ranges = output.slots[row:], output.sample_ranges()
        for chunk, slot, indices in zip(output.chunks, slots, ranges, strict=True):
            request, scored, samples = chunk.request, chunk.scored, chunk.samples
            self.wants_experts += indices if request.sampling.routed_experts else ()
            records.append(params := default_params(len(scored)))
            params["row"] = range(row, row := row + len(scored))
            params["given"] = request.prompt[scored.start : scored.stop]
            params["top_logprobs"] = request.sampling.top_prompt_logprobs
            records.append(params := self._params[slot].repeat(len(samples)))
            for record, sample, index in zip(params, samples, indices[len(scored) :], strict=True):
                self._count(slot, request, sample.generated)
                record["row"] = row + len(sample.draft) if chunk.drafts else row
                constraints[index] = _constrain(record, request.sampling, sample)
            positions = [len(request.prompt) + len(s.generated) + len(s.draft) for s in samples]
            keys = [request.sampling.seed] * len(samples), [s.choice for s in samples], positions
            params["uniform"] = uniforms(*np.array(keys, np.uint64))
            row += chunk.sample_rows
        return records

    def _count(self, slot: int, request: EngineRequest, generated: Sequence[int]) -> None:
        if self._params["counts_row"][slot] >= 0:
            new = np.array(generated[self._counted[slot] - len(request.prompt) :], np.int32)
            self._counts.add(np.full(len(new), slot), new)
            self._counted[slot] += len(new)


def _constrain(params: np.void, sampling: SamplingParams, sample: Sample) -> Constraints:
    """What may change from token to token. It also sets the given token, if there is one."""
    choice, generated, draft, allowed = sample
    count, banned = len(generated) + len(draft), set[int]()
    if sampling.given:
        params["given"] = sampling.given[choice][count]
    if count < sampling.min_tokens:
        banned |= sampling.stop_tokens
    for length, endings in sampling.banned_after.items():
        if length <= count:
            recent = (*generated[max(count - length, 0) :], *draft)
            banned.update(endings.get(recent[len(recent) - length :], ()))
    bias = {**sampling.logit_bias, **dict.fromkeys(banned, -math.inf)}
    return Constraints(bias, allowed or sampling.allowed, draft)
