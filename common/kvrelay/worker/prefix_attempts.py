"""Serves PART_PREFIX: lends a cached prefix, or takes one in from a worker that is draining.

These attempts bypass the scheduler. They take only blocks that are spare at that moment, and so
never wait: a busy worker lends at once, and two workers never wait for each other.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.cache.leases import Lease
from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.table import BlockTable
from kvrelay.cache.transfer.pull import Pull, TransferError
from kvrelay.scheduler.state import blocks_of
from kvrelay.worker.attempt import Attempt, Loan
from kvrelay.worker.context import WorkerContext
from kvrelay_proto.v1 import worker_pb2 as pb


@dataclass
class PrefixAttempts:
    context: WorkerContext
    spare_blocks: Callable[[], int]
    lend: Callable[[Attempt, BlockTable, int, Callable[[bool], None]], Lease]
    end: Callable[[Attempt], None]
    _filling: dict[Attempt, PromptBlocks] = field(default_factory=dict)

    def start(self, attempt: Attempt) -> None:
        whole = blocks_of(attempt.request, self.context.scheduling.cache)
        if attempt.lend_kv:
            self._load_and_lend(attempt, whole)
        elif attempt.pull_back and attempt.pull_back.tokens < whole.length:
            self._take_in(attempt, attempt.pull_back)
        else:
            self.end(attempt)

    def release(self, attempt: Attempt) -> None:
        """Gives back any blocks that it was filling."""
        if prefix := self._filling.pop(attempt, None):
            prefix.table.truncate()
            self.context.wake()

    def _load_and_lend(self, attempt: Attempt, whole: PromptBlocks) -> None:
        """What only a lower tier has is first loaded into the pool."""
        offload, size = self.context.offload, self.context.info.block_size
        cached = self.context.scheduling.cache.pool.cached
        hit = whole.hit_with(lambda key: key in cached or offload.holds(key))
        prefix = self._admit(attempt, hit * size) if hit > whole.find() else None
        blocks = prefix.loadable(offload.holds) if prefix else {}

        def loaded(count: int) -> None:
            attempt.cancel_fetch = None
            if prefix and count:
                prefix.receive(size * prefix.hit_with(set(list(blocks)[:count]).__contains__))
            self.release(attempt)
            self._lend(attempt, whole)

        if blocks:
            attempt.cancel_fetch = offload.start_load(list(blocks), list(blocks.values()), loaded)
        else:
            loaded(0)

    def _lend(self, attempt: Attempt, whole: PromptBlocks) -> None:
        pool, tokens = (
            self.context.scheduling.cache.pool,
            whole.find() * self.context.info.block_size,
        )
        free, table = pool.free, whole.share_prefix(tokens) if tokens else None
        if table and (pool.free == free or self.spare_blocks() >= 0):
            lease = self.lend(attempt, table, tokens, lambda _: self.end(attempt))
            self.context.leases.extend(lease, tokens)
            attempt.tell(leased=pb.Lease(id=lease.id, tokens=tokens))
            return
        if table:  # Holding it might preempt one of this worker's own requests.
            table.truncate()
        self.end(attempt)

    def _take_in(self, attempt: Attempt, loan: Loan) -> None:
        prefix = self._admit(attempt, loan.tokens)
        if not (prefix and prefix.computed < loan.tokens and prefix.reserve(loan.tokens)):
            self.end(attempt)
            return

        def pulled(failure: TransferError | None) -> None:
            attempt.cancel_fetch = None
            if not failure:
                prefix.receive(loan.tokens)
            self.end(attempt)

        blocks, positions = (
            prefix.table.to_transfer(loan.tokens),
            range(prefix.computed, loan.tokens),
        )
        pull = Pull(
            loan.peer,
            loan.lease_id,
            blocks,
            positions,
            attempt.record.on_transfer,
            same_blocks=True,
        )
        attempt.cancel_fetch = self.context.start_pull(pull, pulled)

    def _admit(self, attempt: Attempt, tokens: int) -> PromptBlocks | None:
        """Blocks for the prompt's first `tokens`, and for the one token that a hit must leave."""
        prefix = blocks_of(attempt.request, self.context.scheduling.cache, tokens + 1)
        if not prefix.admit(prefix.find(), self.spare_blocks()):
            return None
        self._filling[attempt] = prefix
        return prefix
