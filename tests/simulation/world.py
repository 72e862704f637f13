"""One seeded schedule: a small cluster, a few requests, and faults at random moments.

After the faults stop, the world must come to rest by itself, with every request ended once and
every block free. Any state that a schedule reaches is therefore shown to have a way out.
"""

import itertools
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

from kvrelay.cache import snapshots
from kvrelay.cache.specs import Capacity
from kvrelay.runtime.keepalive import LEASE_PERIODS
from kvrelay_decode.role import DecodeRole
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.requests import dispatcher as dispatching
from kvrelay_gateway.requests import lifecycle
from kvrelay_gateway.requests.dispatcher import Dispatcher
from kvrelay_gateway.routing.router import Router, RoutingConfig
from kvrelay_gateway.routing.worker import Worker
from kvrelay_prefill.role import PrefillRole
from kvrelay_proto.v1 import worker_pb2 as pb
from tests.simulation.parts import MODEL, STALL_PERIODS, Caller, Disk, Node, Pull, Stream
from tests.support.symbolic import groups_of, true_answer

PATIENCE_PERIODS = 20
QUEUE = 2


class World:
    def __init__(self, seed, reuses):
        self.reuses = reuses
        self.rng = rng = random.Random(seed)
        self.nodes, self.streams, self.callers, self.injuries = {}, [], [], 0
        self.boots = itertools.count()
        # With windows, requests are longer, so that blocks are left behind.
        groups = groups_of(*rng.choice([[0], [0], [0], [2], [0, 2], [0, 3, 3]]))
        state_blocks = rng.choice([0, 0, 1, 2])
        groups = () if state_blocks and rng.random() < 0.25 else groups
        self.scale = 3 if state_blocks or groups[-1].window else 1
        block_size, first_blocks = rng.choice([(1, 8), (2, 4), (3, 4)])
        spare_states = rng.choice([0, 1, 3, 9])
        for role, count in (
            (PrefillRole, rng.choice([0, 1, 1, 1, 2])),
            (DecodeRole, rng.choice([1, 1, 2])),
        ):
            for index in range(count):
                size = rng.choice([1, 2]) if role is PrefillRole else block_size
                blocks = 12 // size if role is PrefillRole else first_blocks
                blocks -= index * rng.choice([0, 0, 2])  # Too small for some requests.
                tokens = self.scale * blocks * size
                of_state = state_blocks * (3 - size if role is PrefillRole else 1)
                capacity = Capacity(0, size, tokens, 4, rng.choice([2, 8]), groups, of_state)
                spare = of_state * (rng.choice([0, 1, 3, 9]) if index else spare_states)
                capacity = replace(capacity, blocks=capacity.blocks_needed(tokens) + spare)
                if role is DecodeRole and not index:
                    self.largest = capacity
                address = f"w{len(self.nodes)}"
                self.nodes[address] = Node(
                    self, address, role, capacity, QUEUE, rng.choice([None, Disk()])
                )
        self.gateways = [self._new_gateway() for _ in range(rng.choice([1, 1, 2]))]
        self.aborted = []
        self.reconnect()
        for stream in self.streams:
            stream.to_gateway()

    def _new_gateway(self):
        rules = RoutingConfig(
            local_prefill_tokens=self.rng.choice([0, 0, 2]), pull_back=self.rng.random() < 0.9
        )
        router = Router(MODEL, rules)
        router.workers = {address: Worker(address) for address in self.nodes}
        return router, Dispatcher(
            router, new_wait_periods=PATIENCE_PERIODS, resume_wait_periods=PATIENCE_PERIODS
        )

    def run(self):
        rng = self.rng
        faults = [getattr(self, name) for name in FAULTS]
        script = [self.submit] * rng.randint(1, 3) + rng.choices(faults, k=rng.randint(0, 4))
        rng.shuffle(script)
        for event in (self.submit, *script):
            event()
            self.work(rng.choice([12, 12, 80]) * rng.randint(0, 12) // 12)
        self.heal()
        self.check()
        return Counter(
            c.endings[0].problem.name if c.endings[0] else "FINISHED" for c in self.callers
        )

    def work(self, limit):
        """Lets up to `limit` things happen, in a random order. Returns whether all is at rest."""
        actions, random_number = self._actions, self.rng.random
        fetches = [node.fetches for node in self.nodes.values()]
        for _ in range(limit):
            pending = actions + [fetch.advance for own in fetches for fetch in own]
            while pending and not pending.pop(int(random_number() * len(pending)))():
                if not pending:
                    return True
            self.note_switches()
        return False

    def reconnect(self):
        self.streams = [
            s for s in self.streams if s.gateway_open or (s.worker_open and s.node.alive)
        ]
        for router, dispatcher in self.gateways:
            for address, worker in router.workers.items():
                if not worker.attached:
                    self.streams.append(Stream(dispatcher, worker, self.nodes[address]))
        self._actions = [node.advance for node in self.nodes.values()]
        self._actions += [way for s in self.streams for way in (s.to_worker, s.to_gateway)]

    def submit(self):
        rng = self.rng
        prompt, n = rng.choices(range(99), k=rng.randint(1, 4 * self.scale)), rng.choice([1, 1, 2])
        if self.callers and rng.random() < 0.7:  # A chat's next turn, or a part of it.
            earlier = list(rng.choice(self.callers).start.prompt)
            prompt = [*earlier, *true_answer(earlier, 0, 3), *prompt][
                : rng.randint(2, 5 * self.scale)
            ]
        n = n if self.largest.longest_request(n) > len(prompt) else 1
        most = rng.randint(1, min(self.largest.longest_request(n) - len(prompt), 5 * self.scale))
        scored = len(prompt) > 1 and rng.random() < 0.4
        most = rng.choice([0, most, most]) if scored else most
        start = pb.Start(
            score_from=int(scored),
            request_id=f"r{len(self.callers)}",
            arrival_unix_ns=len(self.callers) + 1,
            priority=rng.choice([0, 0, 0, -1]),
            cache_salt=rng.choice(["", "", "", "", "salt"]),
            tenant="ab"[len(prompt) % 2],
            tenant_weight=1 + 2 * (len(prompt) % 2),
            retention_seconds=len(self.callers) % 3,
            prompt=prompt,
            choices=[pb.Start.Choice(index=index) for index in range(n)],
            sampling=pb.Sampling(max_tokens=most),
        )
        caller = Caller(start, [min(most, rng.randint(1, 9 * self.scale)) for _ in range(n)])
        caller.dispatcher = rng.choice(self.gateways)[1]
        self.callers.append(caller)
        try:
            caller.request = caller.dispatcher.submit(start, caller)
        except ApiError as error:
            caller.on_end(error)

    def tick(self):
        for node in self.nodes.values():
            node.progress += not node.frozen
            for fetch in node.fetches:
                fetch.renew()
            node.lifecycle.tick()
        for _, dispatcher in self.gateways:
            dispatcher.tick()
        self.reconnect()

    def hang_up(self):
        caller = self.rng.choice(self.callers)
        if not caller.endings:
            caller.request.end(ApiError(Problem.ABORTED, "the caller left"))
            caller.excuses.add(Problem.ABORTED)

    def abort(self):
        """Through any gateway, and perhaps ahead of the request."""
        self.aborted.append(f"r{self.rng.randint(0, len(self.callers))}")
        self.rng.choice(self.gateways)[1].abort(self.aborted[-1])

    def duplicate(self):
        if past := self.rng.choice(self.streams).past:
            queue, message = self.rng.choice(past)
            queue.append(message)

    def cut_stream(self):
        stream = self.rng.choice(self.streams)
        stream.broken = True
        if self.rng.random() < 0.5:
            stream.commands.clear()
        self.injuries += 1

    def crash_worker(self):
        node = self._any_node()
        node.alive = False
        for fetch in node.fetches:
            fetch.close()
        for stream in self.streams:
            stream.broken |= stream.node is node
        self.nodes[node.address] = Node(*node.recipe)
        self.injuries += 1
        self.reconnect()

    def crash_gateway(self):
        index = self.rng.randrange(len(self.gateways))
        dispatcher, self.gateways[index] = self.gateways[index][1], self._new_gateway()
        for stream in self.streams:
            if stream.dispatcher is dispatcher:
                stream.broken, stream.gateway_open = True, False
        for caller in self.callers:
            if caller.dispatcher is dispatcher and not caller.endings:
                caller.on_end(ApiError(Problem.UNAVAILABLE, "the gateway died"))
                caller.excuses.add(Problem.UNAVAILABLE)
        self.reconnect()

    def freeze_engine(self):
        self._any_node().frozen = True
        self.work(6)
        for _ in range(STALL_PERIODS + 1):
            self.tick()
        self.injuries += 1

    def lapse_leases(self):
        """Often just ahead of a read, which is the moment that matters."""
        for _ in range(self.rng.choice([0, 40])):
            pulls = (f for node in self.nodes.values() for f in node.fetches if isinstance(f, Pull))
            if any(pull.stored < pull.announced for pull in pulls) or self.work(1):
                break
        for node in self.nodes.values():
            for _ in range(LEASE_PERIODS + 1):
                node.leases.tick()

    def fail_transfers(self):
        for node in self.nodes.values():
            for fetch in list(node.fetches):
                fetch.finish("damaged")

    def spoil_a_reader(self):
        self._any_node().cannot_pull = True
        self.work(60)

    def corrupt_logits(self):
        self._any_node().corrupt = True

    def cordon(self):
        self._any_node().lifecycle.cordon()

    def drain_the_most_used(self):
        for _ in range(2):
            self.work(200)
            self.submit()
        self.work(self.rng.choice([12, 200]))
        max(self.nodes.values(), key=lambda n: len(n.role.popular._prefixes)).lifecycle.cordon()

    def switch_role(self):
        """By an operator, or by a gateway whose view may be stale."""
        node = self._any_node()
        node.writing = self.rng.random() < 0.3
        if self.rng.random() < 0.7:
            node.lifecycle.switch()
        else:
            worker = self.rng.choice(self.gateways)[0].workers[node.address]
            worker.send(pb.Command(switch_role={"generation": worker.info.generation}))

    def note_switches(self):
        """Counts each phase of a request that meets each stage of a change of role."""
        for address, node in self.nodes.items():
            if not (node.lifecycle.switching or node.info.generation):
                continue
            for caller in self.callers:
                known = caller.dispatcher._router.workers[address]
                if known.info.generation < node.info.generation:
                    stage, left = "unannounced", known.info.role
                elif node.lifecycle.switching:
                    heard = known.state == pb.Condition.STATE_SWITCHING
                    stage, left = "finishing" if heard else "unnoticed", node.info.role
                else:
                    stage, left = "done", pb.ROLE_PREFILL + pb.ROLE_DECODE - node.info.role
                if request := getattr(caller, "request", None):
                    self.reuses[left, stage, request.phase] += 1

    def heal(self):
        for node in self.nodes.values():
            node.frozen = node.corrupt = node.cannot_pull = node.writing = False
            node.lifecycle.uncordon()
        for _ in range(PATIENCE_PERIODS):
            assert self.work(5000), "the world does not come to rest"
            # Requests are sized for the first decode worker, so it must be one again.
            largest = next(node for node in self.nodes.values() if node.recipe[2] is DecodeRole)
            if largest.role.kind != pb.ROLE_DECODE:
                largest.lifecycle.switch()
            elif self._at_peace():
                return
            self.tick()
        raise AssertionError("a request or a worker is stuck")

    def _at_peace(self):
        return all(caller.endings for caller in self.callers) and all(
            not router.broken_pairs() and all(worker.ready for worker in router.workers.values())
            for router, _ in self.gateways
        )

    def check(self):
        for caller in self.callers:
            [error] = caller.endings
            if error is None:
                assert list(map(len, caller.tokens)) == caller.stop_after, "it ended short"
                assert not caller.unscored, "it ended with scores missing"
                continue
            excuses = set(caller.excuses)
            excuses |= {Problem.ABORTED} if caller.start.request_id in self.aborted else set()
            excuses |= {Problem.UNAVAILABLE, Problem.FAILED} if self.injuries >= 3 else set()
            excuses |= (
                {Problem.OVERLOADED}
                if len(self.callers) > QUEUE and not caller.start.resumed
                else set()
            )
            assert error.problem in excuses, f"it failed for no good reason: {error}"
        for node in self.nodes.values():
            assert node.scheduler.pool.held == 0, "blocks leaked"
            assert not any((node.role.attempts, node.fetches, node.scheduler.waiting)), (
                "work leaked"
            )
            node.scheduler.pool.check()
        for router, dispatcher in self.gateways:
            assert not dispatcher.requests
            for address, worker in router.workers.items():
                assert not any((worker.open_attempts, worker.bookings, worker.booked_tokens))
                assert not worker.started_tokens
                index = router.placement._indexes[worker.info.role]._held.get(worker, {})
                assert index == dict.fromkeys(self.nodes[address].landmarks.copies, 1), (
                    "stale index"
                )

    def _any_node(self):
        return self.rng.choice(list(self.nodes.values()))


FAULTS = (
    *("tick", "hang_up", "abort", "duplicate", "duplicate", "cut_stream", "crash_worker"),
    *(
        "crash_gateway",
        "freeze_engine",
        "lapse_leases",
        "fail_transfers",
        "corrupt_logits",
        "spoil_a_reader",
        "cordon",
        *["drain_the_most_used"] * 3,
        *["switch_role"] * 3,
    ),
)


def simulate(seeds, reuses=None):
    """Counts how the requests ended, and in `reuses` how KV was. A failure names its seed."""
    endings, reuses = Counter(), Counter() if reuses is None else reuses
    for seed in seeds:
        try:
            with (
                mock.patch.object(dispatching, "RESUMES_AT_ONCE", (1, 2, 16)[seed % 3]),
                mock.patch.object(lifecycle, "BACKLOG_TOKENS", 1),
                mock.patch.multiple(snapshots, MOST_GAP=4, LEAST_BEFORE_END=1, MOST_BEFORE_END=2),
            ):
                endings += World(seed, reuses).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
    return endings
