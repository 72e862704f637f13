"""A few layers of large models at their full width, beside their peers.

Peers need the same checkpoint, which `python -m benchmarks.large SHAPE FOLDER` writes.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.servers import ours
from benchmarks.tables import LARGE, OURS, SPARSE_STEP, figures_of
from benchmarks.turns import PROMPT, started, stream_at, turns
from kvrelay.runtime.flags import DEFAULT_MODEL
from tests.support.models import edit_json, save_tokenizer
from tests.support.shapes import SHAPES

LAYERS, LONG = 4, 64_000


def fill(tensor, draw):
    """Repeats a million draws, since making billions would take minutes."""
    pool = draw(1_000_003).to(tensor.dtype)
    for part in tensor.view(-1).split(len(pool)):
        part.copy_(pool[: len(part)])


def to_mxfp4(experts):
    for name in ("gate_up_proj", "down_proj"):
        count, inputs, outputs = getattr(experts, name).shape
        delattr(experts, name)
        blocks = torch.empty(count, outputs, inputs // 32, 16, dtype=torch.uint8)
        fill(blocks, lambda size: torch.randint(256, (size,)))
        experts.register_buffer(f"{name}_blocks", blocks)
        experts.register_buffer(f"{name}_scales", torch.full_like(blocks[..., 0], 120))


def random_model(shape, **changes):
    """Its weights are in the form in which they are published."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[shape] | changes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model = model.to_empty(device="cpu").requires_grad_(False)
    for layer in model.model.layers if "quantization_config" in SHAPES[shape] else ():
        to_mxfp4(layer.mlp.experts)
    for name, weight in model.named_parameters():
        fill(weight, torch.ones if "norm" in name else lambda size: torch.randn(size) / 50)
    model.tie_weights()
    return model


def save_layers(shape, folder):
    """Returns how many bytes a token reads."""
    model = random_model(shape, num_hidden_layers=LAYERS)
    model.save_pretrained(folder, max_shard_size="1GB")
    config = model.config
    return sum(
        tensor.nbytes * (config.num_experts_per_tok / len(tensor) if ".experts." in name else 1)
        for name, tensor in model.state_dict().items()
        if "embed_tokens" not in name
    )


async def beside_peers(options):
    for shape in LARGE:
        with tempfile.TemporaryDirectory() as folder:
            read = save_layers(shape, folder)
            save_tokenizer(folder, numbers=SHAPES[shape]["vocab_size"] - 259)
            own = ours(OURS, folder, "--max-model-len 4096 --kv-tokens 8192")
            async with started(own, options, shape) as servers:
                async for server, ttft, gap, _, bandwidth in turns(servers * options.rounds):
                    values = PROMPT / ttft, 1 / gap, 100 * read / gap / bandwidth
                    yield server, dict(zip(figures_of(shape), values, strict=True))


async def sparse_beside_dense(options):
    """One of DeepSeek's attention layers, with next to nothing around it."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 320}
    steps = [
        stream_at(LONG, "deepseek-v3.2", model_type=kind, **sizes)
        for kind in ("deepseek_v32", "deepseek_v3")
    ]
    for _ in range(options.rounds):
        sparse, dense = (step() for step in steps)
        figure = "An attention layer's step at 64,000, ms"
        yield OURS, {figure: 1000 * sparse, SPARSE_STEP: 100 * sparse / dense}
        yield "dense", {figure: 1000 * dense}


if __name__ == "__main__":
    save_layers(*sys.argv[1:])
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(sys.argv[2])
    if "q_lora_rank" in SHAPES[sys.argv[1]]:  # llama.cpp knows V2 Lite only by its 27 layers.
        edit_json(Path(sys.argv[2], "config.json"), q_lora_rank=0)
