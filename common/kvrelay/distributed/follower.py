"""The main program of a follower: a rank other than rank 0, which is the leader."""

import gc
import os
import sys
import threading
from multiprocessing.connection import Connection

import orjson
import torch

from kvrelay.cache.specs import Capacity
from kvrelay.distributed.collectives import join_ranks
from kvrelay.distributed.followers import receive_step, waiting_for_the_cause
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.runner import Runner
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.sizing import share_cores
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime import host
from kvrelay_kernels.backends import open_kernels
from kvrelay_kernels.shared_memory import MemoryHandle, open_shared


def follow(leader: Connection) -> None:
    setup = orjson.loads(leader.recv_bytes())
    checkpoint, settings = open_checkpoint(setup["model"]), EngineSettings(**setup["settings"])
    profile = MemoryProfile(checkpoint, settings, setup["backend"], leads=False)
    rank, device = profile.ranks[setup["rank"]], profile.devices[setup["rank"]]
    torch.set_num_threads(1)
    kernels = open_kernels(setup["backend"], share_cores(settings, host.usable_cores()), device)
    model = profile.loader.load(kernels, rank)
    host.return_freed_memory()
    cache = profile.cache_over(open_shared(MemoryHandle(*setup["memory"])).zero_(), rank)
    capacity = Capacity(**setup["capacity"] | {"groups": profile.loader.cache_groups.specs})
    runner = Runner(model, kernels, cache, capacity)
    gc.freeze()  # A full collection would scan torch's objects, and every rank would wait for it.
    with waiting_for_the_cause():
        join_ranks(setup["port"], rank, device)
        while True:
            runner.launch(receive_step(leader))
            kernels.release_cores()


def _end_with_leader() -> None:
    os.read(0, 1)  # Nothing is ever written, so this returns when the leader's end closes.
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_leader, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    try:
        follow(connection)
    except Exception as error:
        connection.send_bytes(f"{type(error).__name__}: {error}".encode(errors="replace"))
    finally:
        os._exit(1)
