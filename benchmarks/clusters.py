"""Starts a gateway and its workers as plain processes, on the CPU or on devices that take time."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.timed_device import TOTALS
from kvrelay.loader.checkpoint import open_checkpoint
from tests.support.cluster import Client, free_ports, wait_until

SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
SHAPE |= {"hidden_size": 16, "head_dim": 16, "intermediate_size": 16}


@contextlib.contextmanager
def running(*words):
    """A Python module, until the block ends."""
    with subprocess.Popen([sys.executable, "-m", *map(str, words)]) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@contextlib.contextmanager
def gateway(model, worker_ports):
    """Yields its port and its process, once every worker is ready."""
    http_port, grpc_port = free_ports(2)
    addresses = ",".join(f"127.0.0.1:{port}" for port in worker_ports)
    flags = f"--workers {addresses} --min-workers {len(worker_ports)} --log-level error"
    flags += f" --http-port {http_port} --grpc-port {grpc_port}"
    with running("kvrelay_cli", "gateway", "--model", model, *flags.split()) as process:
        wait_until(Client(http_port, grpc_port).is_ready, 300)
        yield http_port, process


@contextlib.contextmanager
def cluster(model, workers, program="kvrelay_cli"):
    """Each of `workers` is a role and flags. Yields the port, and the processes, gateway last."""
    ports, processes = free_ports(len(workers)), []
    with contextlib.ExitStack() as stack:
        for worker, port in zip(workers, ports, strict=True):
            words = f"{program} {worker} --port {port} --log-level error".split()
            processes.append(stack.enter_context(running(*words, "--model", model)))
        http_port, process = stack.enter_context(gateway(model, ports))
        yield http_port, [*processes, process]


@contextlib.contextmanager
def timed_cluster(model, timing, workers):
    """The model gives only its tokenizer. Also yields the devices' totals."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, totals = open_checkpoint(model), Path(folder, "totals")
        for file in checkpoint.folder.glob("*.json"):
            shutil.copyfile(file, Path(folder, file.name))
        Path(folder, "config.json").write_text(json.dumps({**checkpoint.config, **SHAPE}))
        np.zeros(len(TOTALS)).tofile(totals)
        workers = [f"{each} --transport grpc" for each in workers]
        with cluster(folder, workers, f"benchmarks.timed_device {totals} {timing}") as started:
            yield *started, np.memmap(totals, float, "r")
