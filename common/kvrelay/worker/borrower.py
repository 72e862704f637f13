"""Pulls the start of a prompt from another worker's cache, where that is quicker than computing it.

A decode worker lends what it has as it reserves room, such as a chat's previous answer. Any other
worker's prefix is only offered, and has to be asked for. Whatever fails, the prompt is computed.
"""

import logging
from collections.abc import Callable

from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.transfer.pull import LeaseEndedError, OnPulled, TransferError
from kvrelay.worker.attempt import Attempt, Loan
from kvrelay.worker.context import WorkerContext
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)


class Borrower:
    def __init__(
        self,
        context: WorkerContext,
        pull: Callable[[Attempt, Loan, PromptBlocks, OnPulled], None],
        proceed: Callable[[Attempt, PromptBlocks], None],
    ) -> None:
        """`proceed` is called once for each `begin`, unless the attempt ends first."""
        self._context, self._pull, self._proceed = context, pull, proceed
        self._asking: dict[Attempt, PromptBlocks] = {}

    def begin(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        """The prompt has what this worker's own caches have."""
        lent, (boot_id, offered) = attempt.pull_back, attempt.offer
        lent = lent if lent and self._gains(prompt, lent.peer.boot_id, lent.tokens) else None
        if offered > (lent.tokens if lent else 0) and self._gains(prompt, boot_id, offered):
            self._asking[attempt] = prompt
            attempt.tell(prefix_wanted=pb.Event.PrefixWanted())
        else:
            self._borrow(attempt, prompt, lent)

    def on_prefix(self, attempt: Attempt, lease: pb.Lease) -> None:
        if prompt := self._asking.pop(attempt, None):
            loans = filter(None, [attempt.pull_back, attempt.link.loan(lease)])
            useful = (each for each in loans if self._gains(prompt, each.peer.boot_id, each.tokens))
            self._borrow(attempt, prompt, max(useful, key=lambda each: each.tokens, default=None))

    def forget(self, attempt: Attempt) -> None:
        self._asking.pop(attempt, None)

    def _gains(self, prompt: PromptBlocks, boot_id: str, tokens: int) -> bool:
        context, more = self._context, tokens - prompt.computed
        if not context.info.block_size <= more <= len(prompt.lacking):
            return False
        return context.pull_times.is_quicker(boot_id, more, context.scheduling.cost.per_token)

    def _borrow(self, attempt: Attempt, prompt: PromptBlocks, loan: Loan | None) -> None:
        if not (loan and prompt.reserve(loan.tokens)):
            self._proceed(attempt, prompt)
            return

        def pulled(failure: TransferError | None) -> None:
            if failure and not isinstance(failure, LeaseEndedError):  # A cancel ends a lease too.
                self._context.pull_times.note_failure(loan.peer.boot_id)
                message = "for a minute, no prefix is pulled from %s: %s"
                log.warning(message, loan.peer.address, failure)
            self._proceed(attempt, prompt)

        self._pull(attempt, loan, prompt, pulled)
