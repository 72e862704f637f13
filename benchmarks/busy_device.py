"""How busy a worker and a gateway keep a device: python -m benchmarks.busy_device MODEL.

The device only takes time, so MODEL gives no more than its tokenizer. Streams end at different
times, and each is replaced at once by a new request, whose prompt the same worker computes.
"""

import argparse
import contextlib
import json
import random
import socket
import statistics
import time

import numpy as np

from benchmarks.clusters import timed_cluster
from benchmarks.timed_device import STEP_SECONDS

PROMPT_TOKENS, ANSWER_TOKENS = 100, range(500, 1500)
READ_SECONDS = 0.05  # The callers share the machine, so they read seldom and parse nothing.
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["a", "b"]}}
SCHEMA = {"type": "array", "items": {"type": "object", "properties": _PERSON}}
SCHEMA["items"] |= {"required": list(_PERSON), "additionalProperties": False}


class Caller:
    """Streams one completion after another."""

    def __init__(self, port, has_grammar):
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._options = {"stream": True, "temperature": 1}
        self._options |= (
            {"structured_outputs": {"json": SCHEMA}} if has_grammar else {"ignore_eos": True}
        )
        self.tokens = 0
        self._ask(random.randrange(1, ANSWER_TOKENS.stop))

    def read(self):
        with contextlib.suppress(BlockingIOError):
            data = self._socket.recv(1 << 20, socket.MSG_DONTWAIT)
            assert data, "the gateway hung up"
            assert b'{"error"' not in data, data
            self.tokens += data.count(b"\n\n")
            if data.endswith(b"\r\n0\r\n\r\n"):
                self.tokens -= 1  # For [DONE].
                self._ask(random.choice(ANSWER_TOKENS))

    def close(self):
        self._socket.close()

    def _ask(self, tokens):
        prompt = random.choices(range(300, 3000), k=PROMPT_TOKENS)
        body = json.dumps(self._options | {"prompt": prompt, "max_tokens": tokens})
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        self._socket.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


def measure(callers, processes, totals, seconds):
    def counts():
        cpu = (sum(each.cpu_times()[:2]) for each in processes)
        return np.array([time.monotonic(), *totals, sum(each.tokens for each in callers), *cpu])

    before = counts()
    while time.monotonic() < before[0] + seconds:
        time.sleep(READ_SECONDS)
        for caller in callers:
            caller.read()
    elapsed, steps, samples, tokens, worker, gateway = counts() - before
    return {
        "busy, %": 100 * steps * STEP_SECONDS / elapsed,
        "samples in a step": samples / steps,
        "tokens delivered a second": tokens / elapsed,
        "the worker's CPU for a step, ms": 1000 * worker / steps,
        "the gateway's CPU for a token, µs": 1e6 * gateway / tokens,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--grammars", type=float, nargs="+", default=[0, 0.25], help="their share")
    parser.add_argument("--seconds", type=float, default=4, help="of each round")
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    worker = f"decode --max-num-seqs {asked.streams} --kv-tokens {asked.streams * 2000}"
    with timed_cluster(asked.model, "fixed", [worker]) as (port, *watched):
        for share in asked.grammars:
            callers = [Caller(port, i < share * asked.streams) for i in range(asked.streams)]
            rounds = [measure(callers, *watched, asked.seconds) for _ in range(1 + asked.rounds)]
            print(f"With grammars on {share:.0%} of {asked.streams} streams:")
            for name in rounds[0]:
                values = sorted(each[name] for each in rounds[1:])  # The first is a warm-up.
                spread = f"{values[0]:,.1f} to {values[-1]:,.1f}"
                print(f"  {name}: {statistics.median(values):,.1f} ({spread})", flush=True)
            for caller in callers:
                caller.close()


if __name__ == "__main__":
    main()
