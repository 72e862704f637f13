"""What a checkpoint costs to load and to hold, and a lone stream's speed, on a 1B shape."""

import contextlib
import itertools
import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import works
from benchmarks.servers import ours
from kvrelay.distributed.rank import Rank
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.config import build_decoder, read_config
from kvrelay.loader.random import RandomWeights
from kvrelay.loader.weight_map import WeightMap
from tests.support.models import save_tokenizer
from tests.support.shapes import save_shape

GROUP, SHARDS = 128, 3
SMALL = "--kv-tokens 512 --max-num-seqs 4"
BARE = {
    "num_hidden_layers": 1,
    "intermediate_size": 64,
    "num_attention_heads": 8,
    "hidden_size": 64,
}


def write(folder, *, packed=False, **changes):
    """As in published 4-bit checkpoints, the table stays in bf16."""
    folder.mkdir()
    if packed:
        changes["quantization_config"] = {"quant_method": "compressed-tensors"}
    checkpoint = save_shape(folder, "1b", **changes)
    save_tokenizer(folder, numbers=checkpoint.config["vocab_size"] - 259)
    source, tensors = RandomWeights(checkpoint.config), {}
    as_llama = Checkpoint(folder, checkpoint.config | {"model_type": "llama"})
    weights = WeightMap(build_decoder(as_llama, read_config(as_llama)), Rank(), source)
    for wanted in itertools.chain(*weights.matrices.values(), *weights.floats.values()):
        name = f"model.{wanted.name}"
        if packed and name.endswith("_proj.weight"):
            rows, inputs = wanted.shape
            tensors[f"{name}_packed"] = torch.randint(
                -(2**31), 2**31, (rows, inputs // 8), dtype=torch.int32
            )
            tensors[f"{name}_scale"] = torch.full(
                (rows, inputs // GROUP), inputs**-0.5 / 5
            ).bfloat16()
        else:
            tensors[name] = source.read(wanted)
    files = {
        name: f"model-{at * SHARDS // len(tensors)}.safetensors" for at, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    return str(folder)


def resident(server):
    """Now, and at the most."""
    status = Path(f"/proc/{server.service('decode').pid}/status").read_text()
    return [1024 * int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ("VmRSS", "VmHWM")]


async def by_weights(options):
    """Memory is counted beyond that of a worker with next to no weights."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        with ours("bare", write(Path(scratch, "bare"), **BARE), SMALL, prefill=0) as server:
            bare = resident(server)[0] - 2 * BARE["hidden_size"] * 128256
        floats, packed = write(Path(scratch, "bf16")), write(Path(scratch, "w4"), packed=True)
        forms = {
            "bf16": (floats, "auto"),
            "4-bit": (packed, "auto"),
            "4-bit, table too": (packed, "int4"),
        }
        forms |= {f"bf16 to {dtype}": (floats, dtype) for dtype in ("int4", "int8", "fp8")}
        # Ernie 4.5 has a Llama's sizes and tensors, but is not served natively.
        unlisted = {"model_type": "ernie4_5", "head_dim": 64, "architectures": None}
        forms["bf16, on transformers' code"] = write(Path(scratch, "other"), **unlisted), "auto"
        servers, held = [], {}
        for name, (folder, dtype) in forms.items():
            server = running.enter_context(
                ours(name, folder, f"{SMALL} --weights-dtype {dtype}", prefill=0)
            )
            held[name], peak = (size - bare for size in resident(server))
            servers.append(server)
            yield (
                name,
                {
                    "Ready after, s": server.start_seconds,
                    "Weights in memory, MB": held[name] / 1e6,
                    "Weights in memory, % of bf16": 100 * held[name] / held["bf16"],
                    "Peak while loading, times the weights": peak / held[name],
                },
            )
        for _ in range(2 * options.rounds - 1):
            gaps, waits = {}, {}
            for server in servers:
                async with server.turn() as client:
                    gaps[server.name] = (await works.alone(client, 8, 16)).mean_gap
                    waits[server.name] = works.ttft(await works.alone(client, 128, 2))
                ratios = {
                    "Lone stream by weights, tokens/s": 1 / gaps[server.name],
                    "Lone stream by weights, times bf16": gaps["bf16"] / gaps[server.name],
                    "Prefill by weights, times bf16": waits["bf16"] / waits[server.name],
                }
                yield server.name, ratios


PARTS = {"weights": by_weights}
