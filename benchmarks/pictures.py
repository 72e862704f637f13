"""A picture's time to first token beside each peer's and transformers', with the same cores.

Servers take turns, and the others are frozen meanwhile. No picture is sent twice, except to ask a
second question about it. It also measures what pictures do to the gaps of kvrelay's other streams.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import signal
import statistics
import threading
import time

import numpy as np
import torch
import uvloop
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.compare import peer
from benchmarks.servers import ours
from benchmarks.tables import OURS
from tests.support.pictures import number, part

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FIRST, SECOND = "What number is in the picture?", "Which colour are its digits?"
TARGETS = {"peer": 1.25, "transformers": 2, "second": 0.1, "gaps": 1.5}
STREAMS, LONG_PROMPT_TOKENS = 4, 3000


def new_picture(size):
    """Its background is noisy, so that no two of its tiles are alike either."""
    clean = np.asarray(drawn := number(str(random.randrange(1000, 10_000)), size))
    drawn.frombytes(
        (clean & ~np.random.default_rng().integers(0, 8, clean.shape, np.uint8)).tobytes()
    )
    return drawn


def first_token(server, model, picture, question):
    """The seconds to an answer of one token, and the length of its prompt."""
    messages = [{"role": "user", "content": [part(picture), part(question)]}]
    asked, began = {"model": model, "messages": messages, "max_tokens": 1}, time.perf_counter()
    status, body = server.plain_client().request("/v1/chat/completions", asked)
    if status != 200:
        raise SystemExit(f"{server.name}: {body}")
    return time.perf_counter() - began, body["usage"]["prompt_tokens"]


class Transformers:
    def __init__(self, model, dtype):
        self.name = f"transformers {dtype}"
        self._processor = AutoProcessor.from_pretrained(model)
        self._model = AutoModelForImageTextToText.from_pretrained(
            model, dtype=getattr(torch, dtype)
        )

    def first_token(self, picture):
        began, content = time.perf_counter(), [{"type": "image"}, part(FIRST)]
        text = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = self._processor(text=text, images=[picture], return_tensors="pt")
        self._model.generate(**inputs, max_new_tokens=1)
        return time.perf_counter() - began, inputs["input_ids"].shape[1]


def gap_p99(server, load, seconds):
    """Of a few streams, while `load` is called over and over."""
    client, gaps, over = server.plain_client(), [], threading.Event()

    def stream(index):
        times = []
        for _ in client.stream([index + 100] * 8, max_tokens=4000, ignore_eos=True):
            times.append(time.perf_counter())
            if over.is_set():
                break
        gaps.extend(b - a for a, b in itertools.pairwise(times[1:]))

    threads = [threading.Thread(target=stream, args=[index]) for index in range(STREAMS)]
    for thread in threads:
        thread.start()
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        load()
    over.set()
    for thread in threads:
        thread.join()
    return float(np.percentile(gaps, 99))


async def compare(servers, options):
    model, size, own = options.model, tuple(options.size), servers[0]
    oracle, firsts, seconds = Transformers(model, options.transformers_dtype), {}, []
    for server in servers:  # A thin picture has few tiles, and warms up all the same.
        async with server.turn():
            await asyncio.to_thread(first_token, server, model, new_picture((400, 20)), FIRST)
    oracle.first_token(new_picture((400, 20)))
    for _ in range(options.rounds):
        for server in servers:
            async with server.turn():
                picture = new_picture(size)
                firsts.setdefault(server.name, []).append(
                    first_token(server, model, picture, FIRST)
                )
                if server is own:
                    seconds.append(first_token(server, model, picture, SECOND)[0])
        firsts.setdefault(oracle.name, []).append(oracle.first_token(new_picture(size)))
    medians = {name: statistics.median(took for took, _ in runs) for name, runs in firsts.items()}
    for name, runs in firsts.items():
        target = TARGETS["transformers" if name == oracle.name else "peer"]
        ratio = f", {medians[name] / medians[OURS]:.2f} times ours (target {target})" * (
            name != OURS
        )
        print(f"{name}: {[round(took, 1) for took, _ in runs]} s for {runs[0][1]} tokens{ratio}")
    second = statistics.median(seconds)
    print(
        f"A second question: {second:.3f} s, {second / medians[OURS]:.3f} of the first "
        f"(target {TARGETS['second']})"
    )

    def long_prompt():
        own.plain_client().complete(
            random.choices(range(100, 9000), k=LONG_PROMPT_TOKENS), max_tokens=2
        )

    async with own.turn():
        loads = long_prompt, lambda: first_token(own, model, new_picture(size), FIRST)
        text, pictures = (gap_p99(own, load, options.gap_seconds) for load in loads)
    print(
        f"Gap p99: {1000 * pictures:.0f} ms under pictures and {1000 * text:.0f} ms under long "
        f"prompts, a ratio of {pictures / text:.2f} (target {TARGETS['gaps']})"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pictures", description=__doc__)
    add, about_peers = parser.add_argument, "NAME=URL, or NAME=COMMAND with {port} in it"
    add("--model", default=MODEL)
    add("--peer", type=peer, action="append", default=[], help=about_peers)
    add("--size", type=int, nargs=2, default=(400, 300), metavar=("WIDTH", "HEIGHT"))
    add("--rounds", type=int, choices=range(1, 21), default=3, metavar="1..20")
    add("--gap-seconds", type=float, default=30)
    add(
        "--transformers-dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="the faster on this CPU",
    )
    options = parser.parse_args()
    for each in (signal.SIGTERM, signal.SIGHUP):  # The servers must be stopped.
        signal.signal(each, lambda *_: signal.raise_signal(signal.SIGINT))
    servers = [ours(OURS, options.model, "--kv-tokens 32768", encode=1), *options.peer]
    with contextlib.ExitStack() as started:
        uvloop.run(compare(list(map(started.enter_context, servers)), options))


if __name__ == "__main__":
    main()
