"""More from the same hardware: compact KV, speculation, and workers that change roles."""

import contextlib
import inspect
import random
import statistics
import textwrap
import time

import torch
from tokenizers import Tokenizer

from benchmarks.perplexity import perplexity, prose
from benchmarks.servers import ours
from benchmarks.step import BLOCK_SIZE, CHUNK, Step
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.loader.source import KV_DTYPES
from kvrelay_kernels.backends import choose_backend
from kvrelay_kernels.batch import Span
from tests.simulation import economy

KINDS = ("bf16", "fp8", "turbo4", "turbo3")
CONTEXT, FACTS = 4000, 10
ANIMALS = ("fox", "owl", "bear", "frog", "wolf", "duck", "lion", "crab", "goat", "swan")


async def compact_kv(options):
    values = [perplexity(options.model, torch.bfloat16, 32, KV_DTYPES[kind]) for kind in KINDS]
    for kind, value in zip(KINDS, values, strict=True):
        yield f"{kind} KV", {"Perplexity by KV dtype, % above bf16": 100 * (value / values[0] - 1)}
    with contextlib.ExitStack() as running:
        servers = [
            running.enter_context(
                ours(f"{kind} KV", options.model, f"--kv-dtype {kind} --kv-tokens 9000")
            )
            for kind in KINDS
        ]
        text, questions = _haystack(options.model)
        for server in servers:
            async with server.turn():
                yield server.name, _recall(server.plain_client(), text, questions)
        for round_ in range(5 * options.rounds):
            speeds = {}
            for server in servers[:: -1 if round_ % 2 else 1]:
                async with server.turn():
                    speeds[server.name] = _tokens_a_second(server.plain_client(), text, 32)
            for name, speed in speeds.items():
                yield name, {f"Stream at {CONTEXT:,}, times bf16 KV": speed / speeds["bf16 KV"]}


def _haystack(model):
    """Prose with a fact at each tenth of it. Each question begins one of them again."""
    tokenizer = Tokenizer.from_file(str(open_checkpoint(model).folder / "tokenizer.json"))
    rng, text, questions = random.Random(0), [], []
    passages = iter([token for passage in prose(model) for token in passage])
    for animal in ANIMALS[:FACTS]:
        opening, number = (
            f"\nThe secret number of the {animal} is",
            f" {rng.randrange(1000, 10000)}",
        )
        fact = tokenizer.encode(f"{opening}{number}.\n").ids
        text += fact + [next(passages) for _ in range(CONTEXT // FACTS - len(fact))]
        questions.append((tokenizer.encode(opening).ids, number))
    return text, questions


def _recall(client, text, questions):
    began = time.perf_counter()
    client.complete(text, max_tokens=2)
    seconds, moved = time.perf_counter() - began, client.total("kv_bytes_received", "decode")
    found = (
        client.choice(text + asked, max_tokens=6)["text"].startswith(fact)
        for asked, fact in questions
    )
    return {
        f"Facts recalled from {CONTEXT:,} tokens, of {FACTS}": sum(found),
        "Bytes moved for each token": moved / len(text),
        f"Prefill of {CONTEXT:,} by KV dtype, tokens/s": len(text) / seconds,
    }


def _tokens_a_second(client, prompt, most, **options):
    options = {"ignore_eos": True} | options
    times = [time.perf_counter() for _ in client.stream(prompt, max_tokens=most, **options)]
    return (len(times) - 1) / (times[-1] - times[0])


def _chat(question, opening=""):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"


CODE = inspect.getsource(textwrap.shorten) + inspect.getsource(textwrap.fill)
PASSAGE = " ".join(textwrap.dedent.__doc__.split())
TASKS = {
    "Copying": _chat(f"Repeat this text exactly:\n\n{PASSAGE}", PASSAGE[:17]),
    "Editing": _chat(
        f"Rename `text` to `line` in this code:\n```python\n{CODE}```",
        "```python\ndef shorten(line",
    ),
}
STORIES = [_chat(f"Write a long story about a {animal}.") for animal in ANIMALS]


async def speculation(options):
    """Each figure is a ratio to the same model without speculation, in the same round."""
    larger = options.larger_model
    for model, drafters in ((options.model, ["ngram"]), (larger, ["ngram", options.model])):
        with contextlib.ExitStack() as running:
            flags = {"": ""} | {name: f"--speculate {name}" for name in drafters}
            servers = {
                name: running.enter_context(
                    ours(name, model, f"--kv-tokens 8192 {flag}", prefill=0)
                )
                for name, flag in flags.items()
            }
            for round_ in range(2 * options.rounds + 1):
                speeds = {name: {} for name in servers}
                for task in (*TASKS, "Free prose", "16 streams"):
                    for name in list(servers)[:: -1 if round_ % 2 else 1]:
                        async with servers[name].turn() as client:
                            speeds[name][task] = await _speed_at(task, client, round_)
                for name in drafters:
                    ratios = {
                        f"{task}, times no speculation": speed / speeds[""][task]
                        for task, speed in speeds[name].items()
                    }
                    yield f"{model.rpartition('/')[2]} by {name.rpartition('/')[2]}", ratios


async def _speed_at(task, client, round_):
    plain = client.server.plain_client()
    if task in TASKS:
        return _tokens_a_second(plain, TASKS[task], 100, ignore_eos=False)
    sampled = {"temperature": 0.8, "top_p": 0.95, "seed": round_}
    if task == "Free prose":
        return _tokens_a_second(plain, STORIES[round_ % len(STORIES)], 100, **sampled)
    began = time.perf_counter()
    plain.complete(STORIES[round_ % len(STORIES)], n=16, max_tokens=32, ignore_eos=True, **sampled)
    return 1 / (time.perf_counter() - began)


async def roles(options):
    step = Step(options.model, choose_backend(), torch.bfloat16, threads=1, most_outputs=16)
    run, blocks = step.kernels.record(step.ops), range(512 // BLOCK_SIZE)

    def seconds(spans, outputs):
        step.batch.load(spans)
        step.outputs.load(outputs, range(len(outputs)))
        times = []
        for _ in range(5):
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    streams = [Span([0], 255, range(16 * index, 16 * index + 16)) for index in range(16)]
    one, many = seconds(streams[:1], streams[:1]), seconds(streams, streams)
    stream = (many - one) / 15
    prompt = seconds([Span([0] * CHUNK, 128, blocks)], streams[:1])
    costs = economy.Costs(one - stream, (prompt - one) / CHUNK, stream)
    yield (
        "one core",
        {f"Step cost, {name}, ms": 1000 * cost for name, cost in costs._asdict().items()},
    )
    fixed, balanced, switches = economy.compare(costs)
    for prefills, share in fixed.items():
        yield f"{prefills} of 16 prefill", {"Simulated goodput, %": 100 * share}
    yield "balanced", {"Simulated goodput, %": 100 * balanced, "Switches": len(switches)}


PARTS = {"compact": compact_kv, "speculation": speculation, "roles": roles}
