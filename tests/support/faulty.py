"""Runs a real service with switches for the faults that no signal can cause.

A switch is a file in a folder: `<service name>.<fault>`. The product knows nothing of them.
The file `replies` there scripts what every worker says: see replies.py.
"""

import asyncio
import contextlib
import ctypes
import gc
import json
import os
import signal
import socket
import sys
import time
from collections import Counter
from pathlib import Path

# Imported once here, so that a service forked from this module starts in a moment.
import torch
import transformers.models.auto.tokenization_auto
import transformers.models.gemma3.configuration_gemma3
import transformers.models.llama.configuration_llama  # noqa: F401
import uvloop  # noqa: F401

import kvrelay.worker.server
import kvrelay_decode.speculation.setup  # noqa: F401
import kvrelay_encode.server  # noqa: F401
import kvrelay_gateway.server  # noqa: F401
from kvrelay.cache import leases
from kvrelay.cache.leases import Leases
from kvrelay.cache.manager import CacheChanges
from kvrelay.cache.offload import tier
from kvrelay.cache.offload.disk import DiskStore
from kvrelay.cache.specs import FULL
from kvrelay.cache.transfer import grpc_transport, reader, source, staging
from kvrelay.cache.transfer.grpc_transport import GrpcTransport
from kvrelay.cache.transfer.ucx_transport import UcxTransport
from kvrelay.distributed import experts, traits
from kvrelay.distributed import link as rank_link
from kvrelay.engine.grammars import _Guide
from kvrelay.engine.runner import Runner
from kvrelay.layers import attention
from kvrelay.loader.weights_cache import code_digest
from kvrelay.runtime import clock, tasks
from kvrelay.runtime.keepalive import LEASE_PERIODS, periods_in
from kvrelay.runtime.protocol import OURS
from kvrelay.scheduler.state import RequestState
from kvrelay.vision.embedder import Embedder
from kvrelay.worker import leading, pull_times
from kvrelay.worker.role import Role
from kvrelay_cli.main import main
from kvrelay_decode.speculation import speculator
from kvrelay_gateway.cluster import balancer, link
from kvrelay_gateway.routing import placement
from kvrelay_gateway.text.stops import TextStream
from kvrelay_kernels.cpu.library import ffi
from kvrelay_kernels.low_rank import LowRankTable
from tests.support.replies import Replies
from tests.support.symbolic import not_finite, spans_of

with contextlib.suppress(ImportError):
    import nixl_cu13  # noqa: F401
ffi(), code_digest()  # These remember their results.
gc.freeze()  # Or a collection would copy every page that a service shares.

POISON = [13, 13, 13]  # A prompt that kills any worker which generates from it.
STEP_SECONDS = 0.004  # The tiny model is so quick that a fault would seldom find a stream running.
SLOWDOWN, SLOWEST_STEP_SECONDS = 20, 1
HELD_AFTER_TOKENS = 30  # While the file `hold` exists, no stream gets further on any worker.
STUCK_AFTER_TOKENS = 128
LONG_STEP_SECONDS = 6
INTAKE_SECONDS = 0.1
CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUTS, CLONE_NEWNET = 0x20000, 0x8000000, 0x4000000, 0x40000000
MS_REC, MS_PRIVATE = 0x4000, 0x40000


def run_service(name, arguments, folder, env, namespace):
    log = os.open(Path(folder, f"{name}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    # UCX spins for 0.4 s as it hooks mmap. The tests of `kvrelay up` leave that on.
    os.environ.update({"UCX_MEM_EVENTS": "n"} | env)
    if namespace:
        _become_a_host(name, namespace)

    def is_on(fault):
        return Path(folder, f"{name}.{fault}").exists()

    def take(fault):
        """For faults that happen once."""
        with contextlib.suppress(FileNotFoundError):
            Path(folder, f"{name}.{fault}").unlink()
            return True

    if is_on("no_nixl"):
        sys.modules["nixl_cu13._bindings"] = None
    if is_on("always_drafts"):  # How much a worker drafts would otherwise depend on its timings.
        speculator._best_length = lambda hits, misses, price, most: min(most, 5) * bool(hits)
        speculator.FULL_SHARE = speculator.ALLOWANCE = speculator.MOST_CREDIT = 1e9
    if is_on("prints_drafts"):
        draft = Runner.draft

        def printing(runner, output):
            sampled, [chunk] = draft(runner, output), output.chunks
            print(
                "drafted",
                chunk.start,
                list(chunk.tokens),
                "at",
                float(runner.logits[0].max()),
                flush=True,
            )
            return sampled

        Runner.draft = printing
    leading.MOST_STALLED_SECONDS = 1
    if is_on("slow_start"):  # As while a model's files are downloaded.
        real_open = kvrelay.worker.server.open_checkpoint
        kvrelay.worker.server.open_checkpoint = lambda *a: time.sleep(5) or real_open(*a)
    if is_on("fixed_sizes"):  # As inside a CUDA graph.
        experts._in_graph = lambda tensor: True
    if is_on("other_version"):
        traits.code_digest = lambda: "0" * 32
    if is_on("keeps_every_position"):  # As workers did before there were cache groups.
        attention.CacheSpec = lambda window: FULL
    if is_on("protocol"):
        OURS.version, OURS.oldest = map(int, Path(folder, f"{name}.protocol").read_text().split())
    if is_on("hasty"):
        balancer.WINDOW_PERIODS, balancer.WINDOWS_IN_A_ROW = 4, 2
    if not is_on("real_timing"):  # Or a moment's starvation could change what a test sees.
        staging.TIMEOUT_SECONDS = tier.MIN_READ_TIMEOUT_SECONDS = link.STATUS_TIMEOUT_SECONDS = 600
        rank_link.SILENT_PERIODS = periods_in(600)
        placement._slownesses = lambda speeds: dict.fromkeys(speeds, 1)
        pull_times._seconds = lambda peer, tokens: 0
    if is_on("tolerates_silence"):
        tasks.SILENT_PERIODS = periods_in(600)
        grpc_transport.READ_TIMEOUT_SECONDS = 600
        longest_lease = periods_in(reader.LEASE_MS[-1] / 1000)
        leases.LEASE_PERIODS = reader.LEASE_PERIODS = source.LEASE_PERIODS = longest_lease
    if is_on("slow_clock"):
        clock._EPOCH_NS -= 3600 * 10**9
    if is_on("counts_objects"):
        _count_objects(Path(folder, f"{name}.objects"))
    if "--model" in arguments:
        Replies(folder).replace_samples(Runner, arguments[arguments.index("--model") + 1])
    _break_gateway(is_on, take)
    _break_steps(is_on, take, Path(folder, "hold"))
    _break_prompts(take)
    _hold_tower(is_on)
    _break_adapters(take)
    _break_intake(is_on)
    _break_grammars(is_on)
    _break_disk(is_on)
    _break_transfers(is_on, take)
    _resolve_from(Path(folder, "dns"))
    main(arguments)


def _become_a_host(name, namespace):
    """It gets that network, and a name, shared memory, scratch files and caches of its own."""
    libc = ctypes.CDLL(None)
    assert libc.setns(os.open(namespace, os.O_RDONLY), CLONE_NEWNET) == 0
    assert libc.unshare(CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS) == 0
    assert libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None) == 0
    assert libc.mount(b"own", b"/dev/shm", b"tmpfs", 0, None) == 0
    socket.sethostname(name)
    os.environ.update(TMPDIR="/dev/shm", KVRELAY_WEIGHTS_CACHE="off")


def _hold_tower(is_on):
    real = Embedder.embed

    async def embed(self, *arguments):
        print("encoding a medium", flush=True)
        await tasks.until(lambda: not is_on("tower_held"))
        return await real(self, *arguments)

    Embedder.embed = embed


def _is_held(hold, generated):
    """A test may write another count into the file. The file `held` says that a stream waits."""
    try:
        held = generated >= int(hold.read_text() or HELD_AFTER_TOKENS)
    except FileNotFoundError:
        return False
    if held:
        hold.with_name("held").touch()
    return held


def _break_steps(is_on, take, hold):
    real = Runner.run

    def run(self, output, following=None):
        began, spans = time.monotonic(), spans_of(output)
        furthest = max((start - len(request.prompt) for request, _, start, _ in spans), default=0)
        time.sleep(STEP_SECONDS)
        if furthest >= 2 and take("killed_midway"):
            os.kill(os.getpid(), signal.SIGKILL)
        if furthest >= 2 and take("gpu_lost"):
            raise torch.AcceleratorError("CUDA error: unspecified launch failure\nSearch for it")
        if furthest >= 2 and take("gpu_full"):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        while is_on("frozen") or _is_held(hold, furthest):
            time.sleep(0.01)
        if any(choice is not None and list(r.prompt[:4]) == POISON for r, choice, *_ in spans):
            os._exit(13)
        sampled = real(self, output, following)
        if is_on("slow"):  # As a ratio, which holds however busy the machine is.
            time.sleep(min(SLOWDOWN * (time.monotonic() - began), SLOWEST_STEP_SECONDS))
        if take("long_step"):
            deadline = time.monotonic() + LONG_STEP_SECONDS
            while time.monotonic() < deadline:
                real(self, output._replace(changes=CacheChanges()))
                time.sleep(0.05)
        return not_finite(sampled) if is_on("nan") else sampled

    def launch(self, step):
        """A follower calls only this."""
        while is_on("frozen_rank"):
            time.sleep(0.01)
        real_launch(self, step)

    real_launch, Runner.run, Runner.launch = Runner.launch, run, launch


def _count_objects(path):
    """Turns the collector of cycles off. SIGUSR1 then writes how many of each type are alive."""

    def count(*_):
        counts = Counter(type(each).__name__ for each in gc.get_objects())
        path.with_suffix(".new").write_text(json.dumps(counts))
        path.with_suffix(".new").replace(path)

    gc.enable = gc.disable
    signal.signal(signal.SIGUSR1, count)


def _break_gateway(is_on, take):
    def buggy(owner, method, is_due):
        real = getattr(owner, method)

        def broken(*arguments, **options):
            if is_due():
                raise ZeroDivisionError
            return real(*arguments, **options)

        setattr(owner, method, broken)

    if is_on("may_have_bugs"):
        buggy(TextStream, "push", lambda: take("bug_in_a_token"))
        for method in ("update_cache", "forget"):
            buggy(placement.Placement, method, lambda: is_on("bug_in_the_index"))


def _break_prompts(take):
    """One prompt stops partway for good, and the worker's other work goes on."""
    real, stuck = RequestState.prompt_chunk, []

    def prompt_chunk(self, *limits):
        if self.prompt.computed >= STUCK_AFTER_TOKENS and take("stuck_prompt"):
            stuck.append(self)
        return None if self in stuck else real(self, *limits)

    RequestState.prompt_chunk = prompt_chunk


def _break_adapters(take):
    """An adapter's first matrix is installed, and there is no memory for the second."""
    real = LowRankTable.put

    def put(self, index, parts):
        real(self, index, parts)
        if take("adapter_out_of_memory"):
            raise torch.OutOfMemoryError

    LowRankTable.put = put


def _break_intake(is_on):
    """Each new request blocks the event loop, as a very long prompt does."""
    real = Role.obey

    def obey(self, link, command):
        if command.HasField("start") and is_on("slow_intake"):
            time.sleep(INTAKE_SECONDS)
            print("took in a prompt", flush=True)
        real(self, link, command)

    Role.obey = obey


def _break_grammars(is_on):
    real = _Guide.masks

    def masks(self, news):
        while "stuck" in self.sampling.grammar and is_on("stuck_grammar"):
            time.sleep(0.01)
        return real(self, news)

    _Guide.masks = masks


def _break_disk(is_on):
    real = DiskStore.write

    def write(self, key, data):
        while is_on("stuck_disk"):
            time.sleep(0.01)
        real(self, key, data)

    DiskStore.write = write


def _break_transfers(is_on, take):
    def faulty(real):
        async def read(self, source, blocks, into):
            if take("late"):
                while not take("arrive"):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            await real(self, source, blocks, into)
            if take("damage_once") or is_on("damage"):
                into[-1, 7] ^= 0x10

        return read

    for transport in (UcxTransport, GrpcTransport):
        transport.read = faulty(transport.read)

    obey = Role.obey  # A deaf worker never hears of a cancel, as if it were still on its way.
    Role.obey = lambda self, link, command: (
        None if command.HasField("cancel") and is_on("deaf") else obey(self, link, command)
    )

    tick = Leases.tick
    Leases.tick = lambda self: [
        tick(self) for _ in range(LEASE_PERIODS + 1 if take("lapse") else not is_on("no_lapse"))
    ]


def _resolve_from(records):
    """The name `workers.test` stands for the addresses in a file.

    Without the file a lookup fails, and with an empty one the name does not exist.
    """
    real = socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        hosts = records.read_text().split() if host == "workers.test" else [host]
        if not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [entry for each in hosts for entry in real(each, *arguments, **options)]

    socket.getaddrinfo = getaddrinfo
