"""Simulated workers behind the real router and request life cycle, in simulated time."""

import copy
import itertools
from array import array
from collections.abc import Callable, Iterable

from kvrelay.runtime.keepalive import MOST_IDLE_PERIODS, PERIOD_SECONDS
from kvrelay.scheduler.events import Sampled
from kvrelay.worker.attempt import Link
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.role import Role
from kvrelay_cli.bench.results import Result
from kvrelay_cli.bench.workload import Shape
from kvrelay_cli.plan.clock import SimulatedClock
from kvrelay_cli.plan.kinds import Kind
from kvrelay_cli.plan.worker import MESSAGE_SECONDS, MODEL, VOCABULARY, SimulatedWorker
from kvrelay_decode.role import DecodeRole
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.requests.dispatcher import Dispatcher
from kvrelay_gateway.requests.events import RequestEvent
from kvrelay_gateway.routing.router import Router, RoutingConfig
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.inference_pb2 import FINISH_REASON_LENGTH

HTTP_SECONDS = 0.003  # To take a short request in, and to write its first token to the caller.
WAIT_PERIODS = 60
# After so long with no request, a fleet stands still until the next.
SETTLE_PERIODS = MOST_IDLE_PERIODS + 2


class QuietDecodeRole(DecodeRole):
    """Sends only an answer's first token and its end, since the others would take most of the time.

    So a stream that has to move starts over.
    """

    def on_sampled(self, event: Sampled) -> None:
        if len(event.choices) == 1 and len(event.choices[0].generated) == 1:
            super().on_sampled(event)
        for index in event.finishes:
            if attempt := self.attempts.get(event.choices[index].request):
                length = len(attempt.request.prompt)
                attempt.tell(
                    token=pb.Token(position=length + 1, finish_reason=FINISH_REASON_LENGTH)
                )


class Gateway:
    def __init__(self, clock: SimulatedClock, rules: RoutingConfig) -> None:
        self.router, self._clock = Router(MODEL, rules), clock
        self.dispatcher = Dispatcher(
            self.router, new_wait_periods=WAIT_PERIODS, resume_wait_periods=WAIT_PERIODS
        )
        self._links: dict[SimulatedWorker, Link] = {}

    def attach(self, simulated: SimulatedWorker) -> None:
        worker = self.router.workers[simulated.info.id] = Worker(simulated.info.id)
        later, outbox = self._clock.call_later, list[pb.Event]()

        def send(event: pb.Event) -> None:
            if not outbox:
                later(MESSAGE_SECONDS, self.receive, worker, outbox)
            outbox.append(event)

        def obey(command: pb.Command) -> None:
            if simulated in self._links:
                simulated.role.obey(link, command)
                simulated.wake()

        link = self._links[simulated] = Link(send)
        simulated.role.attach(link)
        info = copy.copy(simulated.info)
        self.dispatcher.attach(worker, info, lambda command: later(MESSAGE_SECONDS, obey, command))

    def detach(self, simulated: SimulatedWorker) -> None:
        simulated.role.detach(self._links.pop(simulated))
        self.dispatcher.detach(self.router.workers.pop(simulated.info.id))

    def receive(self, worker: Worker, outbox: list[pb.Event]) -> None:
        """One message."""
        events, outbox[:] = outbox[:], []
        for event in events if worker.attached else ():
            self.dispatcher.receive(worker, event)

    def hear_from(self, simulated: SimulatedWorker, status: pb.WorkerStatus, period: int) -> None:
        """A keepalive, if one is due."""
        worker, link = self.router.workers[simulated.info.id], self._links[simulated]
        if not period % worker.keepalive_periods():
            simulated.role.add_other_gateways(link, status := copy.copy(status))
            worker.take_status(status)
            simulated.role.flush_cache_news(link)


class Fleet:
    def __init__(
        self,
        gap_seconds: float = 0.1,
        coarser: int = 1,
        gateways: int = 1,
        rules: RoutingConfig | None = None,
    ) -> None:
        self.clock = SimulatedClock()
        self.workers: dict[str, SimulatedWorker] = {}
        self.gateways = [Gateway(self.clock, rules or RoutingConfig()) for _ in range(gateways)]
        self.results: list[Result] = []
        self._options = gap_seconds, coarser
        self._numbers, self._periods, self._periods_left = itertools.count(), 0, 0

    def add(self, role: Callable[[WorkerContext], Role], kind: Kind) -> SimulatedWorker:
        name = f"worker{next(self._numbers)}"
        worker = SimulatedWorker(name, role, kind, self.clock, self.workers, *self._options)
        self.workers[name] = worker
        for gateway in self.gateways:
            gateway.attach(worker)
        self._keep_ticking()
        return worker

    def send(self, shapes: Iterable[Shape]) -> None:
        """Each when it is due, through the gateways in turn. They must be in that order."""
        remaining = iter(shapes)

        def arrive(shape: Shape | None) -> None:
            if shape:
                self._submit(shape)
            if following := next(remaining, None):
                self.clock.call_later(max(following.due - self.clock.time(), 0), arrive, following)

        arrive(None)

    def _submit(self, shape: Shape) -> None:
        self._keep_ticking()
        number = len(self.results)
        self.results.append(result := Result(self.clock.time(), shape.output_tokens))
        start = pb.Start(
            request_id=str(number),
            arrival_unix_ns=int(1e9 * result.due),
            prompt=_prompt(shape, number),
            choices=[pb.Start.Choice()],
            sampling=pb.Sampling(max_tokens=shape.output_tokens),
        )
        gateway = self.gateways[number % len(self.gateways)]
        gateway.dispatcher.submit(start, _Caller(self.clock, result, shape.prompt_tokens))

    def _keep_ticking(self) -> None:
        if not self._periods_left:
            self.clock.call_later(PERIOD_SECONDS, self._tick)
        self._periods_left = SETTLE_PERIODS

    def _tick(self) -> None:
        self._periods_left -= not any(each.dispatcher.requests for each in self.gateways)
        if self._periods_left:
            self.clock.call_later(PERIOD_SECONDS, self._tick)
        self._periods += 1
        for name, worker in list(self.workers.items()):
            worker.tick()
            status = worker.status()
            for gateway in self.gateways:
                gateway.hear_from(worker, status, self._periods)
            if worker.lifecycle.shutting_down and worker.lifecycle.is_idle:
                del self.workers[name]
                for gateway in self.gateways:
                    gateway.detach(worker)
        for gateway in self.gateways:
            gateway.dispatcher.tick()


class _Caller:
    """Keeps the times of the first and the last token."""

    def __init__(self, clock: SimulatedClock, result: Result, prompt_tokens: int) -> None:
        self._clock, self._result = clock, result
        result.prompt_tokens = prompt_tokens

    def on_progress(self, news: RequestEvent) -> None:
        if isinstance(news, pb.Event.Prefilled) and self._result.cached_tokens is None:
            self._result.cached_tokens = news.cached_tokens

    def on_scored(self, token: pb.Token) -> None:
        pass

    def on_token(self, token: pb.Token) -> bool:
        self._result.events[1:] = [self._clock.time() + HTTP_SECONDS]
        return bool(token.finish_reason)

    def on_end(self, error: ApiError | None) -> None:
        result = self._result
        result.ended, result.error = self._clock.time(), str(error) if error else None
        result.output_tokens = None if error else result.asked_tokens


def _prompt(shape: Shape, number: int) -> "array[int]":
    """Each of a trace's blocks is its id, repeated. The rest is the request's own."""
    prompt, half = array("I"), VOCABULARY // 2
    for position, block_id in enumerate(shape.block_ids):
        size = round((position + 1) * shape.block_tokens) - len(prompt)
        prompt += array("I", [block_id % half]) * size
    del prompt[shape.prompt_tokens :]
    return prompt + array("I", [half + number]) * (shape.prompt_tokens - len(prompt))
