"""The process of a rank other than the first."""

import gc
import os
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import orjson
import torch

from kvrelay import host
from kvrelay.checkpoint import Checkpoint, read_json
from kvrelay.engine.collectives import join_ranks, visit_rendezvous
from kvrelay.engine.followers import blaming_the_first_to_fail, receive_step
from kvrelay.engine.footprint import Footprint
from kvrelay.engine.runner import Runner
from kvrelay.engine.scheduler import Capacity
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.sizing import share_cores
from kvrelay_kernels.shared_memory import Ticket, open_shared
from kvrelay_kernels.tiers import open_kernels


def follow(leader: Connection) -> None:
    orders = orjson.loads(leader.recv_bytes())
    folder, settings = Path(orders["folder"]), EngineSettings(**orders["settings"])
    checkpoint = Checkpoint(folder, read_json(folder / "config.json"))
    footprint = Footprint(checkpoint, settings, orders["tier"], leads=False)
    rank, device = footprint.ranks[orders["rank"]], footprint.devices[orders["rank"]]
    torch.set_num_threads(1)
    kernels = open_kernels(orders["tier"], share_cores(settings, host.usable_cores()), device)
    model = footprint.loader.load(kernels, rank)
    host.return_freed_memory()
    cache = footprint.cache_over(open_shared(Ticket(*orders["ticket"])), rank)
    runner = Runner(model, kernels, cache, Capacity(**orders["capacity"]))
    gc.freeze()  # Every rank would wait while a full collection walked torch.
    with blaming_the_first_to_fail():
        join_ranks(visit_rendezvous(orders["port"]), rank, device)
        while True:
            runner.launch(receive_step(leader))
            kernels.rest()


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
