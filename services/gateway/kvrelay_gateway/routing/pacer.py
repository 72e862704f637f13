"""Bounds the messages that a gateway gets, however large the fleet. No I/O or clock."""

import math
import secrets
from collections.abc import Iterable

from kvrelay.runtime.keepalive import ENOUGH_TOKENS, MOST_HOLD_MS, MOST_IDLE_PERIODS, SILENT_PERIODS
from kvrelay_gateway.routing.router import Router
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

KEEPALIVES_A_PERIOD = 32  # On streams with no attempt. A fleet up to this size is not slowed.
SMALL_MESSAGES_A_SECOND = 4000  # About a quarter of a core.
HOLD_STEP_MS = 10


class Pacer:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._id = secrets.token_hex(8)
        self._hold_ms = self._alert_periods = 0

    def greet(self, worker: Worker) -> None:
        """For a new stream."""
        worker.pace = pb.Pace()
        self._tell([worker])

    def check_on_all(self) -> None:
        """After a loss, since a dead worker's idle neighbours would take requests for long."""
        self._alert_periods = 2 * SILENT_PERIODS

    def give_up_seat(self) -> None:
        """For a gateway that is draining, so that the others divide its workers among them."""
        self._id = ""

    def tick(self) -> None:
        self._alert_periods = max(self._alert_periods - 1, 0)
        workers = self._router.workers.values()
        decodes = (each for each in workers if each.info.role == pb.ROLE_DECODE)
        # Each of these sends a small message with every step, unless it is held.
        sparse = sum(0 < each.open_attempts < ENOUGH_TOKENS for each in decodes)
        hold_ms = min(1000 * sparse / SMALL_MESSAGES_A_SECOND, MOST_HOLD_MS)
        if abs(hold_ms - self._hold_ms) >= HOLD_STEP_MS or not sparse:
            self._hold_ms = int(hold_ms)
        self._tell(workers)

    def _tell(self, workers: Iterable[Worker]) -> None:
        idle = min(math.ceil(len(self._router.workers) / KEEPALIVES_A_PERIOD), MOST_IDLE_PERIODS)
        idle = 1 if self._alert_periods else idle
        pace = pb.Pace(gateway_id=self._id, idle_periods=idle, hold_ms=self._hold_ms)
        for worker in workers:
            if worker.pace != pace and worker.attached and worker.info.protocol.version >= 2:
                worker.pace = pace
                worker.send(pb.Command(pace=pace))
