"""What bursts of requests cost the others: pauses, memory and false alarms.

python -m benchmarks.bursts, on an idle machine. It takes a few minutes.
"""

import itertools
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from kvrelay.client import Client
from tests.support import models
from tests.support.cluster import up

CONTEXT, PREFIX, CANCELS = 131_072, 100_000, 7000


def together(function, count, threads=None):
    with ThreadPoolExecutor(threads or count) as pool:
        return list(pool.map(function, range(count)))


def resident_mb(client, role):
    return round(psutil.Process(client.workers(role)[0]["pid"]).memory_info().rss / 1e6)


def longest_gap(client, during):
    """Of a stream that runs for as long as `during` does, in seconds."""
    times, over = [], threading.Event()

    def read():
        with Client(client.grpc_address) as caller:
            stream = caller.generate([1], max_tokens=CONTEXT - 1, ignore_eos=True)
            for _ in itertools.takewhile(lambda _: not over.is_set(), stream):
                times.append(time.perf_counter())
            stream.cancel()

    (reader := threading.Thread(target=read)).start()
    time.sleep(1)
    during()
    over.set()
    reader.join()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def on_one_prefix(client):
    prefix = "".join(random.Random(0).choices("abcdefgh ", k=PREFIX))

    def ask(number):
        client.complete(f"{prefix}{number}", max_tokens=2, ignore_eos=True, return_token_ids=False)

    ask(0)
    before = resident_mb(client, "decode")
    for _ in range(8):
        together(ask, 50)
    client.wait_until_idle()
    print(f"Idle decode: {before} MB, and {resident_mb(client, 'decode')} after 8 bursts of 50")
    gaps = [longest_gap(client, lambda: together(ask, 100)) for _ in range(3)]
    print("A stream's longest gap during 100 at once:", ", ".join(f"{g:.2f} s" for g in gaps))


def cancels(client):
    with Client(client.grpc_address) as caller:

        def cancel(number):
            rng = random.Random(number)
            prompt = rng.choices(range(256), k=rng.randint(1, 900))
            with caller.generate(prompt, max_tokens=500, ignore_eos=True):
                time.sleep(rng.uniform(0, 0.04))

        together(cancel, CANCELS, threads=6)
    client.wait_until_idle()
    print(f"Warnings after {CANCELS} cancels: {client.process.output().count('WARNING')}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = models.random_model(max_position_embeddings=CONTEXT).bfloat16()
        models.save(model, Path(folder))
        with up(folder, env={"KVRELAY_KV_TOKENS": str(2 * CONTEXT)}) as client:
            on_one_prefix(client)
            print("Workers declared lost:", client.process.output().count(": lost "))
        with up(folder) as client:
            cancels(client)


if __name__ == "__main__":
    main()
