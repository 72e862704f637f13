"""Sixteen streams on eight adapters beside sixteen on the base model, and the memory that
a thousand adapters take. The adapters have random weights in every linear layer.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from transformers import AutoModelForCausalLM

from tests.support.adapters import adapt
from tests.support.cluster import up

STREAMS, ADAPTERS = 16, 8


def write_adapters(model, folder, count, rank):
    """They share one file of tensors. Their alphas differ, so each has a digest of its own."""
    adapt(AutoModelForCausalLM.from_pretrained(model), first := folder / "first", r=rank)
    config = (first / "adapter_config.json").read_text()
    for number in range(count):
        (own := folder / str(number)).mkdir()
        (own / "adapter_model.safetensors").hardlink_to(first / "adapter_model.safetensors")
        alpha = f'"lora_alpha": {1 + number / count}'
        (own / "adapter_config.json").write_text(config.replace('"lora_alpha": 8', alpha))


def tokens_per_second(client, models, tokens):
    def stream(index):
        options = {"max_tokens": tokens, "ignore_eos": True, "model": models[index % len(models)]}
        return [time.monotonic() for _ in client.stream([100 + index] * 8, **options)]

    with ThreadPoolExecutor(STREAMS) as threads:
        times = list(threads.map(stream, range(STREAMS)))
    began, ended = max(each[1] for each in times), min(each[-1] for each in times)  # All stream.
    return sum(began < at <= ended for each in times for at in each) / (ended - began)


def memory_mib(client):
    """Of each worker, and then of the gateway, without the weights that they map."""
    workers = [psutil.Process(each["pid"]) for each in client.workers()]
    children = psutil.Process(client.process.popen.pid).children()
    gateway = [each for each in children if "gateway" in each.cmdline()]
    return [(m.rss - m.shared) >> 20 for m in map(psutil.Process.memory_info, workers + gateway)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="of each stream")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--registered", type=int, default=1000)
    parser.add_argument("--cache-mib", type=int, default=256)
    parser.add_argument("--worker-args", default="")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_adapters(options.model, Path(folder), options.registered, options.rank)
        names = list(map(str, range(options.registered)))
        modules = "--lora-modules " + " ".join(f"{name}={folder}/{name}" for name in names)
        flags = f"--adapter-cache-gib {options.cache_mib / 1024} {options.worker_args}"
        own = {"prefill_args": flags, "decode_args": flags, "gateway_args": modules}
        with up(options.model, **own) as client:
            tokens_per_second(client, [None], 8)
            before, ratios = memory_mib(client), []
            tokens_per_second(client, names[:ADAPTERS], 24)
            for _ in range(options.rounds):
                base, adapted = (
                    tokens_per_second(client, models, options.tokens)
                    for models in ([None], names[:ADAPTERS])
                )
                ratios.append(adapted / base)
                print(f"base {base:.0f} tokens/s, adapters {adapted:.0f}: {ratios[-1]:.0%}")
            print(f"median {statistics.median(ratios):.0%}", flush=True)
            began = time.monotonic()
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(lambda name: client.choice([1], max_tokens=2, model=name), names))
            grown = [after - each for after, each in zip(memory_mib(client), before, strict=True)]
            print(f"{len(names)} adapters, each used once, in {time.monotonic() - began:.0f} s")
            print(f"MiB more on prefill, decode and the gateway: {grown}, for {options.cache_mib}")


if __name__ == "__main__":
    main()
