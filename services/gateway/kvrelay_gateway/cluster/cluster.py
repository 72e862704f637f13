"""The gateway's workers: its links to them, and whether they can serve."""

import asyncio
import logging
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

from kvrelay.runtime.keepalive import periods_in
from kvrelay.runtime.rpc import REFUSED
from kvrelay.runtime.tasks import every_period, first_of, until
from kvrelay.runtime.tls import cluster_tls
from kvrelay.worker.names import ROLES
from kvrelay_gateway.cluster.adapters import Adapters
from kvrelay_gateway.cluster.balancer import Balancer
from kvrelay_gateway.cluster.catalog import GatewayCatalog
from kvrelay_gateway.cluster.demand import Demand
from kvrelay_gateway.cluster.link import WorkerLink, run_logging_errors
from kvrelay_gateway.cluster.membership import RESOLVE_SECONDS, follow_members
from kvrelay_gateway.errors import ApiError, Problem, invalid
from kvrelay_gateway.requests.dispatcher import Dispatcher
from kvrelay_gateway.requests.pair_probes import Probe
from kvrelay_gateway.requests.phases import Phase
from kvrelay_gateway.routing.limits import Limits
from kvrelay_gateway.routing.router import Router, RoutingConfig
from kvrelay_gateway.routing.worker import Worker
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint

log = logging.getLogger(__name__)

PROBE_TOKENS = 256  # Enough KV for its speed to mean something.
PROBE_SECONDS = 60
SPREAD_SECONDS = 5  # A gateway that takes longer to hear of a change is cut off, or about to be.


class Cluster:
    def __init__(self, settings: GatewaySettings, fingerprint: Fingerprint) -> None:
        rules = RoutingConfig(
            local_prefill=not settings.no_local_prefill,
            local_prefill_tokens=settings.local_prefill_tokens,
            pull_back=not settings.no_pull_back,
            round_robin=settings.routing == "round-robin",
        )
        self.router = Router(fingerprint, rules)
        self.dispatcher = Dispatcher(
            self.router,
            new_wait_periods=periods_in(settings.worker_wait_seconds),
            resume_wait_periods=periods_in(settings.resume_wait_seconds),
        )
        self.demand = Demand(self.router.workers.values(), settings.target_ttft_ms / 1000)
        self.catalog = GatewayCatalog()
        self.adapters = Adapters(settings, self.catalog, self.dispatcher, self._until_known)
        self.on_change: Callable[[], None] = lambda: None
        self.leaving = False
        """/ready fails, but new requests are still served until `draining` is set."""
        self.draining = False
        self._settings = settings
        self.tls = cluster_tls(settings)
        self._started = self._has_looked = False
        self._may_check = asyncio.Event()  # Whether requests can be checked, or else refused.
        self._was_split = False
        self._mismatch = ""
        self._weights_served = 0
        self._links: dict[str, tuple[WorkerLink, asyncio.Task[None]]] = {}
        self._tasks = asyncio.TaskGroup()
        self._probing = asyncio.Lock()

    async def run(self) -> None:
        async with self._tasks:
            names = self._settings.worker_addresses()
            self._tasks.create_task(follow_members(names, self._set_members, self._is_attached))
            asyncio.get_running_loop().call_later(RESOLVE_SECONDS, self._note_first_look)
            ticks = [
                self._tick_links,
                self.dispatcher.tick,
                self.demand.tick,
                self._drop_retired,
                self._notice_change,
            ]
            if self._settings.balance_roles:
                workers, needed = self.router.workers.values(), self._settings.no_local_prefill
                ticks.append(Balancer(workers, self._take_role, needs_prefill=needed).tick)
            await every_period(*(partial(run_logging_errors, tick) for tick in ticks))

    def readiness_error(self) -> ApiError | None:
        """Why no request can be served now, or None. A full queue does not make it unready."""
        if self.leaving:
            return ApiError(Problem.UNAVAILABLE, "this gateway is shutting down")
        if not self._started:
            message = (
                f"starting: waiting for {self._settings.min_workers or 'its'} workers to be ready"
            )
            if lost := [each for each in self.router.workers.values() if each.connection_error]:
                message += f"; {lost[0].address}: {lost[0].connection_error}"
            return ApiError(Problem.UNAVAILABLE, message)
        serves = self.router.decoders() or self.router.is_updating_to(self.catalog.weights)
        return None if serves or self._is_scaled_to_zero() else self.router.unavailable()

    def lacks_limits(self) -> bool:
        """It has started with no worker, so it cannot yet check a request."""
        is_waiting = self._started and not (self._settings.min_workers or self.draining)
        return is_waiting and not self.router.limits

    async def wait_for_limits(self) -> None:
        await first_of(self._may_check.wait(), asyncio.sleep(self._settings.worker_wait_seconds))

    def limits(self) -> Limits:
        """Raises unless a request can be served, or waiting for a worker is likely to help."""
        limits, readiness_error = self.router.limits, self.readiness_error()
        serving = self._started and not self.draining and limits
        # A mismatch among workers that once paired is most likely a rollout, so requests wait.
        mistaken = (
            readiness_error
            and readiness_error.problem is Problem.MISMATCHED
            and not self._was_split
        )
        if readiness_error and (not serving or mistaken):
            raise readiness_error
        if not limits:
            raise self.router.unavailable()
        return limits

    def is_split(self) -> bool:
        return any(map(self.router.is_paired, self.router.decoders()))

    def links(self) -> list[WorkerLink]:
        return [link for link, _ in self._links.values()]

    async def probe(self, prefill_id: str, decode_id: str) -> dict[str, Any]:
        """Sends a prompt's KV from one worker to the other, after which /status has its speed."""
        pair = self._named("prefill", prefill_id), self._named("decode", decode_id)
        if self._probing.locked():
            raise ApiError(Problem.OVERLOADED, "another probe is running")
        tokens = max(min(PROBE_TOKENS, *(worker.info.max_context - 2 for worker in pair)), 1)
        async with self._probing:
            probe = Probe(self.router, *pair, tokens)
            try:
                if not probe.try_route():
                    return {"error": self.router.mismatch() or "they are not both ready"}
                ended = until(lambda: probe.request.phase is Phase.ENDED)
                await first_of(ended, asyncio.sleep(PROBE_SECONDS))
                if probe.request.phase is not Phase.ENDED:  # A transfer has shorter timeouts.
                    raise ApiError(Problem.OVERLOADED, f"they had no room in {PROBE_SECONDS} s")
            finally:
                probe.request.end(ApiError(Problem.ABORTED, "no longer needed"))
        return {"error": probe.failure or None}

    async def measure_links(self, worker_id: str) -> dict[str, Any]:
        found = [e for e in self.links() if e.worker.attached and e.worker.info.id == worker_id]
        if not found:
            raise invalid("worker", f"is {reprlib.repr(worker_id)}, which is no worker's id")
        if self._probing.locked():
            raise ApiError(Problem.OVERLOADED, "another probe is running")
        async with self._probing:
            measured = await found[0].measure_links(PROBE_SECONDS)
        if measured is None:
            message = f"{worker_id} was lost, or did not answer in {PROBE_SECONDS} s"
            raise ApiError(Problem.UNAVAILABLE, message)
        names = [each.name for each in pb.MeasureLinksResponse.Link.DESCRIPTOR.fields]
        return {"links": [{name: getattr(each, name) for name in names} for each in measured.links]}

    async def _until_known(self, stamp: int) -> None:
        """Waits until every worker says that all of its gateways have this change."""

        async def ask(link: WorkerLink) -> None:
            while (status := await link.fresh_status()) and status.catalog_stamp < stamp:  # noqa: ASYNC110
                await asyncio.sleep(0.005)

        able = [each for each in self.links() if each.worker.info.protocol.version >= 2]
        await first_of(asyncio.gather(*map(ask, able)), asyncio.sleep(SPREAD_SECONDS))

    def _note_first_look(self) -> None:
        self._has_looked = True

    def _has_enough_workers(self) -> bool:
        """With --min-workers 0 and no decode worker, every address must be attached or refuse
        connections. Any other error, such as one of TLS, must stop a rollout.
        """
        workers, least = self.router.workers.values(), self._settings.min_workers
        if least or self.router.decoders():
            return sum(each.ready for each in workers) >= least
        return self._has_looked and all(
            w.attached or w.connection_error == REFUSED for w in workers
        )

    def _is_scaled_to_zero(self) -> bool:
        """With --min-workers 0 it is usual to have no decode worker, until a request wants one."""
        workers = self.router.workers.values()
        serving = (each for each in workers if each.ready and each.info.role == pb.ROLE_DECODE)
        return not (self._settings.min_workers or any(serving))

    def _take_role(self, worker: Worker, role: pb.Role.ValueType) -> None:
        link, _ = self._links[worker.address]
        self._tasks.create_task(link.take_role(role))

    def _named(self, role: str, name: str) -> Worker:
        for worker in self.router.workers.values():
            if worker.attached and (ROLES.get(worker.info.role), worker.info.id) == (role, name):
                return worker
        raise invalid(role, f"is {reprlib.repr(name)}, which is no {role} worker's id")

    def _is_attached(self, address: str) -> bool:
        return address in self.router.workers and self.router.workers[address].attached

    def _set_members(self, addresses: list[str]) -> None:
        for address in addresses:
            if address not in self._links:
                worker = self.router.workers[address] = Worker(address)
                link = WorkerLink(
                    worker,
                    self.dispatcher,
                    self.catalog,
                    self.adapters.files,
                    self.tls,
                    self._notice_change,
                )
                self._links[address] = link, self._tasks.create_task(link.run())
            # Reinserted, so that ties are broken in the configured order, not by DNS timing.
            self.router.workers[address] = self.router.workers.pop(address)
        for address, worker in self.router.workers.items():
            worker.retired = address not in addresses
        self.router.refresh()

    def _tick_links(self) -> None:
        for link in self.links():
            link.tick()

    def _drop_retired(self) -> None:
        for address, (link, task) in list(self._links.items()):
            if link.worker.retired and not link.worker.open_attempts:
                task.cancel()
                del self._links[address], self.router.workers[address]

    def _notice_change(self) -> None:
        self.router.update_limits()
        self._started = self._started or self._has_enough_workers()
        if self.router.limits or self.draining:
            self._may_check.set()
        # During an update, workers differ for a moment.
        if not self.router.is_updating_to(self.catalog.weights):
            self._log_differences()
        self.on_change()

    def _log_differences(self) -> None:
        known, self._mismatch = self._mismatch, self.router.mismatch()
        if self._mismatch not in ("", known):
            log.error("%s", self._mismatch)
        if len(models := self.router.weights_served()) > max(self._weights_served, 1):
            named = " and ".join(models)
            log.warning("%s have different weights, so equal requests get unequal answers", named)
        self._weights_served = len(models)
        if self.router.decoders():
            if self._was_split and not self.is_split() and not self.draining:
                log.warning("no prefill worker can serve, so decode workers compute prompts")
            self._was_split = self.is_split()
