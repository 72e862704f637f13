"""The host's time for a decode step, with the kernels left out: python -m benchmarks.host_step.

A step is the scheduler's choice, the runner's preparation, sampling's metadata and the update.
Turning its tokens into protobuf messages is timed apart.
"""

import argparse
import gc
import random
import statistics
import time
from array import array
from pathlib import Path

from kvrelay.cache.landmarks import Landmarks
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay.worker.wire import sampled_event
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_kernels.backends import available_backends

# So small that 256 streams of 32,000 tokens fit in memory. Its forward pass is never run.
CONFIG = {"model_type": "llama", "vocab_size": 256, "max_position_embeddings": 1 << 16}
CONFIG |= {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "hidden_size": 2,
    "intermediate_size": 2,
}
OPTIONS = {
    "greedy": {},
    "sampled": {"temperature": 1},
    "penalties": {"temperature": 1, "repetition_penalty": 1.1, "frequency_penalty": 0.1},
}
STEPS, ROUNDS = 32, 15  # In each round, every stream fills two blocks.


class Load:
    def __init__(self, streams, context, options):
        tokens = streams * (context + STEPS * (ROUNDS + 2))
        settings = EngineSettings(
            load_format="random", threads=1, kv_tokens=tokens, max_num_seqs=streams
        )
        engine = Engine(Checkpoint(Path(), CONFIG), settings, available_backends()[0])
        self.scheduler, self.runner = DecodeScheduler(engine.context), engine.runner
        self.runner._programs, self._in_kernels = [lambda: None], 0.0
        self._leave_out_native_calls(self.runner.kernels)
        self.scheduler.pool.watchers.append(Landmarks())
        for seed in range(streams):
            prompt = array("I", list(random.randbytes(context + seed % 16)))
            sampling = SamplingParams(max_tokens=STEPS * (ROUNDS + 2), seed=seed, **options)
            request = EngineRequest(prompt, sampling, cache_root=b"root", computes_from=len(prompt))
            self.scheduler.submit(request)
            self.scheduler.receive_prompt(request, len(prompt))
            self.scheduler.receive_first_token(request, 0, 1)
        assert len(self.scheduler.running) == streams
        self.scheduler.events.clear()
        self.round()

    def round(self):
        """The mean seconds of a step, and of encoding its tokens."""
        scheduler, stepping, encoding, self._in_kernels = self.scheduler, 0.0, 0.0, 0.0
        for _ in range(STEPS):
            began = time.perf_counter()
            output = scheduler.schedule()
            scheduler.update(output, self.runner.run(output))
            events, scheduler.events = scheduler.events, []
            stepped = time.perf_counter()
            [sampled_event(1, choice.index, *token) for each in events for choice, *token in each]
            stepping, encoding = (
                stepping + stepped - began,
                encoding + time.perf_counter() - stepped,
            )
        return (stepping - self._in_kernels) / STEPS, encoding / STEPS

    def _leave_out_native_calls(self, kernels):
        call = kernels._call

        def timed(*arguments):
            began = time.perf_counter()
            call(*arguments)
            self._in_kernels += time.perf_counter() - began

        kernels._call = timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 32_000])
    asked = parser.parse_args()
    for name, options in OPTIONS.items():
        loads = [Load(asked.streams, context, options) for context in asked.contexts]
        gc.freeze()  # As a worker does once it has loaded.
        rounds = [[load.round() for load in loads] for _ in range(ROUNDS)]
        for context, own in zip(asked.contexts, zip(*rounds, strict=True), strict=True):
            step, encoding = (1000 * statistics.median(each) for each in zip(*own, strict=True))
            print(f"{name}, at {context:,} tokens: {step:.3f} ms, and {encoding:.3f} ms to encode")


if __name__ == "__main__":
    main()
