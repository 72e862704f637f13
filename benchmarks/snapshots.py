"""Prefix hits of a hybrid model, beside those of attention alone in as many bytes.

    python -m benchmarks.snapshots conversation.jsonl

It replays Mooncake's conversation trace at full length through prefill's real scheduler and pool,
one prompt after another, with no model behind them.
"""

import argparse
from pathlib import Path

from kvrelay.cache.specs import Capacity
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.trace import read_trace
from kvrelay_kernels.backends import REFERENCE
from kvrelay_prefill.scheduler import PrefillScheduler
from tests.support.shapes import SHAPES
from tests.support.symbolic import context_for, run_without_a_model

HYBRID = SHAPES["qwen3.5-1b"]
MODELS = {
    "hybrid": HYBRID,
    "attention in every layer": HYBRID | {"full_attention_interval": 1},
    "only its attention layers": HYBRID | {"full_attention_interval": 1, "num_hidden_layers": 6},
}


def hit_share(config, pool_bytes, prompts):
    settings = EngineSettings(load_format="random")
    profile = MemoryProfile(Checkpoint(Path(), config), settings, REFERENCE)
    blocks, context = int(pool_bytes // profile.layout.block_bytes), profile.shape.context
    capacity = Capacity(blocks, 16, context, 1, 8192, profile.groups, profile.state_blocks)
    scheduler = PrefillScheduler(context_for(capacity))
    for prompt in prompts:
        run_without_a_model(scheduler, EngineRequest(prompt, SamplingParams(1), cache_root=b"root"))
        scheduler.events.clear()
    return scheduler.context.prompt_tokens_cached / sum(map(len, prompts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--gib", type=float, nargs="+", default=[16, 64, 256], help="of the pool")
    options = parser.parse_args()
    prompts = [spec.prompt for spec in workload.with_prompts(read_trace(options.trace))]
    for gib in options.gib:
        shares = {name: hit_share(each, gib * 2**30, prompts) for name, each in MODELS.items()}
        print(
            f"{gib:g} GiB:",
            "; ".join(f"{name} {share:.1%}" for name, share in shares.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
