"""Parts of `make gpu-check`: an 8B Llama shape with random weights, through the real services.

python -m benchmarks.gpu_serving bf16
"""

import asyncio
import statistics
import sys
import tempfile

from benchmarks import works
from benchmarks.gpu import LLAMA, ON_GPU, PROMPT, ROUNDS
from benchmarks.servers import ours
from kvrelay_cli.bench.summary import summarize
from tests.support.models import save_tokenizer
from tests.support.shapes import save_shape

STREAMS, TOKENS_EACH_WAY, LONE_TOKENS = (256, 1000, 200) if ON_GPU else (2, 3, 3)
TARGETS = {
    ("bf16", "A lone stream"): 175,
    ("fp8", f"Prefill of {PROMPT:,}"): 55_000,
    ("fp8", f"{TOKENS_EACH_WAY:,} in and out"): 15_000,
}


async def speeds(client):
    await works.together(client, 2, 4, 2)
    gaps = [(await works.alone(client, 4, LONE_TOKENS)).mean_gap for _ in range(ROUNDS)]
    yield "A lone stream", 1 / statistics.median(gaps)
    run = await works.together(client, 4 * ROUNDS, PROMPT, 1)
    yield f"Prefill of {PROMPT:,}", PROMPT * len(run.results) / max(map(works.ttft, run.results))
    run = await works.together(client, STREAMS, TOKENS_EACH_WAY, TOKENS_EACH_WAY)
    yield f"{TOKENS_EACH_WAY:,} in and out", summarize(run).output_tokens_per_second


async def main(dtype):
    """The worker is colocated."""
    with tempfile.TemporaryDirectory() as folder:
        config = LLAMA | {"vocab_size": max(LLAMA["vocab_size"], 10_240)}
        save_shape(folder, "8b", **config)
        save_tokenizer(folder, numbers=config["vocab_size"] - 259)
        flags = f"--device cuda --load-format random --weights-dtype {dtype}"
        flags += f" --max-num-seqs {STREAMS}" + " --kv-tokens 256 --stall-seconds 600" * (
            not ON_GPU
        )
        with ours("kvrelay", folder, flags, prefill=0) as server:
            print(f"Ready after {server.start_seconds:.0f} s")
            async with server.turn() as client:
                async for work, speed in speeds(client):
                    target = TARGETS.get((dtype, work))
                    beside = f"; the target is {target:,}" if target else ""
                    print(f"{work}, in {dtype}: {speed:,.0f} tokens/s{beside}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
