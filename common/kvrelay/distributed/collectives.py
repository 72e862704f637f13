"""Sets up a worker's process group, and gathers the ranks' slices of an activation."""

import os
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import distributed
from torch._C._distributed_c10d import TCPStore  # torch.distributed has it, but without its type.

from kvrelay.distributed.rank import Rank
from kvrelay.runtime.network import listen
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import Collective, Op

LOOPBACK = "127.0.0.1"
# Long, since a rank may be slow to load. Dead and stalled ranks are detected by other means.
TIMEOUT = timedelta(hours=1)
# torch 2.13 renamed this function.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


def start_store(port: int) -> TCPStore:
    """Starts the rendezvous store on a loopback socket. torch's would listen on every interface."""
    listening = listen(LOOPBACK, port, "--dist-port")
    port, descriptor = listening.getsockname()[1], listening.detach()
    return TCPStore(LOOPBACK, port, is_master=True, timeout=TIMEOUT, master_listen_fd=descriptor)


def join_ranks(port: int, rank: Rank, device: torch.device) -> None:
    """Joins the process group through the store at that port, and waits for the other ranks."""
    interface, on_gpu = "lo" if sys.platform == "linux" else "lo0", device.type == "cuda"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=TCPStore(LOOPBACK, port, timeout=TIMEOUT),
        rank=rank.number,
        world_size=rank.of,
        timeout=TIMEOUT,
        device_id=device if on_gpu else None,
    )


class Sharded:
    """An activation of which each rank computes some columns. With one rank, `own` is `whole`.

    Adjacent ranks may compute the same columns.
    """

    def __init__(
        self,
        batch: Batch,
        rank: Rank,
        columns: Sequence[range],
        whole: torch.Tensor | None = None,
        per_row: int = 1,
    ) -> None:
        def zeros(width: int, copies: int = 1) -> torch.Tensor:
            rows = copies * per_row * batch.max_rows
            return resident_zeros((rows, width), torch.float32, batch.device)

        self.own = self.whole = zeros(columns[-1].stop) if whole is None else whole
        self.gather: list[Op] = []
        """Ops that all-gather every rank's `own` into `whole`."""
        self.merge: list[Op] = []
        """Ops that all-reduce `whole`, whose rows are each non-zero on one rank, and fill `own`."""
        if rank.of == 1:
            return
        self._per_row = per_row
        self._columns, self._widths = columns[rank.number], list(map(len, columns))
        self._distinct = [columns.index(each) for each in dict.fromkeys(columns)]
        self.own, widest = zeros(len(self._columns)), max(self._widths)
        self._sent = self.own if len(self._columns) == widest else zeros(widest)
        self._received = zeros(widest, rank.of)
        self.gather = [Collective(batch, self._gather)]
        self.merge = [Collective(batch, self._merge)]

    def _gather(self, rows: int) -> None:
        rows *= self._per_row
        if self._sent is not self.own:
            self._sent[:rows, : len(self._columns)] = self.own[:rows]
        received = self._received[: len(self._widths) * rows]
        _all_gather(received, self._sent[:rows])
        pieces = [received[r * rows : (r + 1) * rows, : self._widths[r]] for r in self._distinct]
        torch.cat(pieces, dim=1, out=self.whole[:rows])

    def _merge(self, rows: int) -> None:
        distributed.all_reduce(self.whole[:rows].view(torch.int32))  # As floats, -0 would be lost.
        self.own[:rows] = self.whole[:rows, self._columns.start : self._columns.stop]
