"""`make soak`: load with cancels at random moments, while watching what the services hold."""

import argparse
import contextlib
import json
import random
import socket
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import psutil

from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support import models
from tests.support.cluster import up
from tests.support.streams import calm

CLIENTS, SAMPLES = 4, 10
REST_SECONDS = 0.2  # Between one client's requests.
ENDLESS = {"max_tokens": 600, "ignore_eos": True, "n": 2}
MEMORY_GROWTH_BYTES, HANDLE_GROWTH = 16 << 20, 4


def hang_up(client, stub, prompt, delay):
    body = json.dumps({"prompt": prompt, "stream": len(prompt) % 2 == 0} | ENDLESS)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(client.url).port)) as connection:
        connection.sendall((head + body).encode())
        time.sleep(delay)


def _generate(stub, prompt, timeout=None, **fields):
    request = pb.GenerateRequest(prompt_token_ids={"ids": prompt}, options=ENDLESS, **fields)
    return stub.Generate(request, timeout=timeout)


def cancel(client, stub, prompt, delay):
    call = _generate(stub, prompt)
    time.sleep(delay)
    call.cancel()


def deadline(client, stub, prompt, delay):
    with contextlib.suppress(grpc.RpcError):
        list(_generate(stub, prompt, timeout=delay))


def abort(client, stub, prompt, delay):
    """Returns whether the answer ended first, as it may if this process is starved."""
    request_id = str(uuid.uuid4())
    call = _generate(stub, prompt, request_id=request_id)
    time.sleep(delay)
    stub.Abort(pb.AbortRequest(request_id=request_id))
    with contextlib.suppress(grpc.RpcError):
        list(call)
    assert call.code() in (grpc.StatusCode.CANCELLED, grpc.StatusCode.OK)
    return call.code() == grpc.StatusCode.OK


def load(client, stub, seconds, expected, seed):
    rng, counts, end = random.Random(seed), Counter(), time.monotonic() + seconds
    while time.monotonic() < end:
        if rng.random() < 0.1:
            assert calm(client, max_tokens=20, min_tokens=20) == expected
            counts["finished"] += 1
        else:
            way = rng.choice([hang_up, cancel, deadline, abort])
            prompt = rng.choices(range(256), k=rng.randint(1, 500))
            delay = 10 ** rng.uniform(-4, -1.2)  # From before it is read, to decode.
            too_late = way(client, stub, prompt, delay)
            counts["too late" if too_late else way.__name__] += 1
        time.sleep(REST_SECONDS)
    return counts


def private_bytes(process):
    """Pages of files are left out. The kernel may drop them at any time, and so hide a leak."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # Only Linux counts them.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds = 60 * parser.parse_args().minutes / SAMPLES
    counts, samples = Counter(), []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = models.save(models.random_model().bfloat16(), folder)
        flags = "--kv-tokens 2048 --max-num-seqs 4 --chunk-tokens 64"
        client = stack.enter_context(up(model, prefill_args=flags, decode_args=flags))
        stub = InferenceStub(stack.enter_context(grpc.insecure_channel(client.grpc_address)))
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        services = psutil.Process(client.process.popen.pid).children()
        expected = calm(client, max_tokens=20, min_tokens=20)

        print("Private MB, threads and descriptors of the gateway, prefill and decode:")
        for sample in range(SAMPLES):
            for task in [
                pool.submit(load, client, stub, seconds, expected, f"{sample} {n}")
                for n in range(CLIENTS)
            ]:
                counts += task.result()
            client.wait_until_idle()
            samples.append([(private_bytes(s), s.num_threads(), s.num_fds()) for s in services])
            print(
                *(f"{size / 1e6:7.1f} {t:3} {fds:3} |" for size, t, fds in samples[-1]), flush=True
            )
        output = client.process.output()

    finished = counts.pop("finished", 0)
    print(f"{counts.total()} cancels {dict(counts)}; {finished} streams equal the calm run's")
    assert "Traceback" not in output, output
    assert 4 * counts["too late"] <= counts["abort"]
    for first, last in zip(samples[0], samples[-1], strict=True):
        memory, *handles = (after - before for before, after in zip(first, last, strict=True))
        assert memory < MEMORY_GROWTH_BYTES
        assert max(handles) <= HANDLE_GROWTH
    print("no block is held; memory, threads and descriptors stayed within their bounds")


if __name__ == "__main__":
    main()
