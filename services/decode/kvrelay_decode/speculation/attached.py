"""Drafts with a drafter that is attached to the model, and whose cache is part of the model's."""

import time
from collections.abc import Mapping

from kvrelay.cache.manager import CacheManager
from kvrelay.drafters.dflash import About
from kvrelay.engine.runner import Runner
from kvrelay.scheduler.output import SCORED_PER_STEP, Chunk, Decodes, Sample, SchedulerOutput
from kvrelay.scheduler.step_cost import StepCost
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_decode.speculation.speculator import Drafter, Drafts, expected_hits
from kvrelay_decode.state import Stream


class StepwiseDrafter(Drafter):
    """For MTP and EAGLE. Each token of a draft takes a step, and the step that checks it overwrites
    what those wrote. All of them are begun at once, so the blocks stay if a stream ends meanwhile.
    """

    def __init__(self, runner: Runner, cache: CacheManager) -> None:
        self._runner, self._cache, self._cost = runner, cache, StepCost()
        self._steps: list[tuple[list[Stream], SchedulerOutput]] = []
        self._streams: list[Stream] = []

    def estimate(self, stream: Stream, streams: int) -> tuple[float, float]:
        return expected_hits(stream), self._cost.seconds(streams) / streams

    def prepare(self, wanted: Mapping[Stream, int]) -> None:
        lengths = {stream: stream.pin_draft_states(count) for stream, count in wanted.items()}
        self._streams = list(wanted)
        for order in range(max(lengths.values(), default=0)):
            streams = [stream for stream, length in lengths.items() if order < length]
            chunks = [
                Chunk(s.request, s.index, s.generated[-1:], s.position + order, s.table, ())
                for s in streams
            ]
            self._steps.append((streams, SchedulerOutput.begin(self._cache, Decodes(), chunks)))

    def draft(self, wanted: Mapping[Stream, int]) -> Drafts:
        drafts: dict[Stream, list[int]] = {stream: [] for stream in wanted}
        for streams, output in self._steps:
            chunks = [
                chunk._replace(
                    tokens=drafts[stream][-1:] or chunk.tokens,
                    samples=[Sample(stream.index, stream.generated, drafts[stream][:])],
                )
                for stream, chunk in zip(streams, output.chunks, strict=True)
            ]
            began = time.perf_counter()
            tokens = self._runner.draft(output._replace(chunks=chunks)).tokens
            self._cost.observe(len(chunks), time.perf_counter() - began)
            for stream, token in zip(streams, tokens, strict=True):
                drafts[stream].append(max(token, 0))  # Logits that are not finite make a bad guess.
        return drafts

    def finish(self) -> None:
        for _ in self._steps:
            self._cache.end_step()
        for stream in self._streams:
            stream.forget_draft_states()
        self._steps, self._streams = [], []


class BlockDrafter(StepwiseDrafter):
    """For DFlash. One step takes each stream's last token and a block of masks after it."""

    def __init__(self, runner: Runner, scheduler: DecodeScheduler, about: About) -> None:
        super().__init__(runner, scheduler.cache)
        self._scheduler, self._about = scheduler, about

    def estimate(self, stream: Stream, streams: int) -> tuple[float, float]:
        rows = streams * self._about.block_size
        return expected_hits(stream), self._cost.seconds(rows) / rows

    def prepare(self, wanted: Mapping[Stream, int]) -> None:
        """It was trained on whole blocks, so even a short draft takes one if there is room."""
        about, chunks, self._streams = self._about, [], list(wanted)
        rows = min(self._cache.capacity.chunk_tokens, SCORED_PER_STEP) // max(len(wanted), 1)
        for stream, count in wanted.items():
            most = min(about.block_size - 1, rows, stream.final_position - stream.length)
            masks = [about.mask_token_id] * self._scheduler.make_room(stream, most)
            drafted = range(min(count, len(masks) + about.sample_from_anchor))
            samples = [Sample(stream.index, stream.generated, masks[:n]) for n in drafted]
            tokens = [stream.generated[-1], *masks]
            own = stream.request, stream.index, tokens, stream.position, stream.table
            chunks.append(Chunk(*own, samples, drafts=len(masks)))
        if chunks:
            self._steps = [(self._streams, SchedulerOutput.begin(self._cache, Decodes(), chunks))]

    def draft(self, wanted: Mapping[Stream, int]) -> Drafts:
        drafts: dict[Stream, list[int]] = {}
        for streams, output in self._steps:
            began = time.perf_counter()
            tokens = self._runner.draft(output).tokens
            self._cost.observe(output.token_count, time.perf_counter() - began)
            for stream, indices in zip(streams, output.sample_ranges(), strict=True):
                drafts[stream] = [max(tokens[index], 0) for index in indices]
        return drafts
