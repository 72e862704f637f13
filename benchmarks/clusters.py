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
def cluster(model, workers, program="kvrelay_cli"):
    """Each of `workers` is a role and flags. Yields the port, and the processes, gateway last."""
    http_port, grpc_port, *ports = free_ports(2 + len(workers))
    commands = [f"{program} {each} --port {p}" for each, p in zip(workers, ports, strict=True)]
    addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
    gateway = f"kvrelay_cli gateway --workers {addresses} --min-workers {len(ports)}"
    commands.append(f"{gateway} --http-port {http_port} --grpc-port {grpc_port}")
    with contextlib.ExitStack() as running:
        processes = []
        for command in commands:
            words = [sys.executable, "-m", *command.split(), "--model", model]
            process = running.enter_context(subprocess.Popen([*words, "--log-level", "error"]))
            running.callback(process.kill)
            processes.append(psutil.Process(process.pid))
        wait_until(Client(http_port, grpc_port).is_ready)
        yield http_port, processes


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
