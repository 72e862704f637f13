"""Simulated processes and wires around the real roles, schedulers, leases and life cycles."""

import copy
from collections import deque

from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.leases import Leases
from kvrelay.cache.pool import Watcher
from kvrelay.cache.proto import describe_capacity
from kvrelay.cache.transfer.pull import TransferError
from kvrelay.runtime import protocol
from kvrelay.worker.attempt import Link
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.lifecycle import WorkerLifecycle
from kvrelay_decode.role import DecodeRole
from kvrelay_decode.speculation.speculator import Speculator
from kvrelay_prefill.role import PrefillRole
from kvrelay_proto.v1 import kv_pb2
from kvrelay_proto.v1 import worker_pb2 as pb
from tests.support.symbolic import (
    VOCABULARY,
    Oracle,
    SymbolicRunner,
    context_for,
    not_finite,
    spans_of,
    speculate,
    true_answer,
)

MODEL = kv_pb2.Fingerprint(weights="w")
STALL_PERIODS, DRAIN_PERIODS = 3, 2


class Disk(Watcher):
    """A lower tier, which outlives its worker."""

    def __init__(self):
        self.blocks, self.node = {}, None

    def serve(self, node):
        self.node = node
        node.pool.watchers.append(self)
        for key in self.blocks:
            node.landmarks.add(key)

    def on_cached(self, key, block):
        if key not in self.blocks:
            self.blocks[key] = dict(self.node.runner.blocks[block])
            self.node.landmarks.add(key)

    def on_spoiled(self, key):
        if self.blocks.pop(key, None):
            self.node.landmarks.remove(key)


class Node:
    """One run of a worker process. Each method that returns True has changed something."""

    def __init__(self, world, address, role_type, capacity, max_waiting, disk):
        self.world, self.address, self.disk, rng = world, address, disk, world.rng
        self.recipe = (world, address, role_type, capacity, max_waiting, disk)
        self.alive, self.frozen, self.woken, self.corrupt = True, False, False, False
        self.cannot_pull = False
        self.step, self.progress, self.fetches = None, 0, []
        self.runner, self.landmarks = SymbolicRunner(capacity), Landmarks()
        mixed, most = rng.choice(["skip", "shared", "1", "fair"]), rng.choice([None, 1])
        scheduling = context_for(capacity, self.runner, mixed=mixed, most_per_prompt=most)
        scheduling.cost.observe(1, 1)
        self.pool, self.leases = scheduling.cache.pool, Leases(capacity.block_size)
        self.pool.watchers.append(self.landmarks)
        numerics, caches = rng.choice("aaaaab"), disk or rng.random() < 0.9
        self.info = pb.WorkerInfo(
            id=address,
            boot_id=str(next(world.boots)),
            role=role_type.kind,
            fingerprint=MODEL,
            protocol=protocol.OURS,
            numerics_id=numerics,
            cache_space=f"{numerics}{capacity.block_size}{capacity.groups}".encode()
            if caches
            else b"",
            vocabulary=VOCABULARY,
        )
        self.info.MergeFrom(describe_capacity(capacity, min(capacity.state_blocks, 1)))
        self.writing = False
        state = self.info, scheduling, self.leases, self.landmarks
        context = WorkerContext(*state, self.start_pull, self, self.wake, max_waiting)
        roles = [PrefillRole(context), decode := DecodeRole(context)]
        self.speculator = rng.choice([None, Speculator(decode.scheduler, Oracle(rng, 0.7), 3)])
        signs = lambda: self.progress, lambda: scheduling.cache.stepping
        roles = roles if role_type is PrefillRole else roles[::-1]
        self.lifecycle = WorkerLifecycle(*roles, *signs, STALL_PERIODS, DRAIN_PERIODS)
        if disk:
            disk.serve(self)

    @property
    def role(self):
        return self.lifecycle.role

    @property
    def scheduler(self):
        return self.role.scheduler

    def wake(self):
        self.woken = True

    def start_pull(self, pull, done):
        ticket = pb.Lease(id=pull.lease_id, address=pull.peer.address)
        lent = self.world.nodes[ticket.address].role.attempts.values()
        if any(e.part == pb.PART_PREFIX and e.lease and e.lease.id == ticket.id for e in lent):
            self.world.reuses["hand on" if pull.same_blocks else "lend a prefix"] += 1
        return self._start(Pull(self, ticket, pull, done))

    def start_load(self, keys, blocks, done):
        return self._start(Load(self, keys, blocks, done))

    def holds(self, key):
        return bool(self.disk) and key in self.disk.blocks

    def is_writing(self):
        return self.writing

    def _start(self, fetch):
        self.fetches.append(fetch)
        return lambda: self.fetches.remove(fetch) or fetch.close()

    def advance(self):
        """Half a turn of the engine's loop, so that anything can happen in mid-step."""
        if self.step and not self.frozen:
            (scheduler, output), self.step, self.woken = self.step, None, True
            sampled = self.runner.run(output)
            self.progress += 1
            if self.corrupt and sampled.tokens and any(r.arrival for r, *_ in spans_of(output)):
                self.world.injuries += 1  # Probes have no arrival, and hurt no one.
            scheduler.update(output, not_finite(sampled) if self.corrupt else sampled)
        elif self.woken and not self.step:
            self.woken = False
            speculate(self.speculator)
            if output := self.scheduler.schedule():
                self.step = self.scheduler, output
                self.world.reuses["draft"] += any(chunk.drafts for chunk in output.chunks)
        else:
            return False
        self.lifecycle.publish()
        return True


class Load:
    """Takes a block at a time from the disk, and may stop short at any of them."""

    def __init__(self, node, keys, blocks, done):
        self.node, self.done, self.count = node, done, 0
        self.wanted = deque(zip(keys, blocks, strict=True))

    def advance(self):
        if not (self.wanted and (content := self.node.disk.blocks.get(self.wanted[0][0]))):
            return self.finish("")
        self.node.runner.blocks[self.wanted.popleft()[1]] = dict(content)
        self.node.world.reuses["load"] += 1
        self.count += 1
        return True

    def renew(self):
        pass

    close = renew

    def finish(self, failure):
        self.node.fetches.remove(self)
        self.done(self.count)
        return True


class Pull:
    """The reader's protocol without its checksums, so that the lease alone must keep KV right."""

    def __init__(self, node, ticket, pull, done):
        self.node, self.ticket, self.blocks, self.done = node, ticket, pull.blocks, done
        positions, self.grain = pull.positions, node.info.block_size if pull.same_blocks else 1
        self.source = self.lease = None
        self.stored, self.length, self.announced = positions.start, positions.stop, 0
        if node.role.kind == pb.ROLE_PREFILL:
            node.world.reuses["pull back"] += 1
        elif positions.start:
            node.world.reuses["pull the rest"] += 1

    def advance(self):
        if self.lease is None:
            self.source = self.node.world.nodes[self.ticket.address]
            self.lease = self.source.leases.get(self.ticket.id)
            return bool(self.lease) or self.finish("no such lease")
        if self.node.cannot_pull:
            if self.node.runner.state_blocks:
                self.node.runner.write_state(self.blocks[-1], None)
            return self.finish("damaged")
        # The read is one-sided: it cannot know if the lease holds.
        if self.stored < self.announced:
            for spec, theirs, ours in zip(
                self.node.runner.groups, self.lease.blocks, self.blocks, strict=False
            ):
                first = spec.first_needed(self.length) // self.grain * self.grain
                for position in range(max(self.stored, first), self.announced):
                    self.node.runner.write(
                        ours, position, self.source.runner.read(theirs, position)
                    )
            if self.node.runner.state_blocks and self.announced == self.length:
                label = self.source.runner.read_state(self.lease.blocks[-1])
                self.node.runner.write_state(self.blocks[-1], label)
                self.node.world.reuses["state", self.node.role.kind] += 1
            self.stored = self.announced
            return True
        if not self.source.alive:
            return self.finish("the source died")
        if self.stored == self.length:
            return self.finish(
                "" if self.source.leases.end(self.lease, delivered=True) else "lapsed"
            )
        if not self.source.leases.get(self.lease.id):
            return self.finish("the lease ended")
        self.announced = self.lease.ready
        return self.stored < self.announced

    def renew(self):
        if self.lease:
            self.source.leases.renew(self.lease)

    def close(self):
        if self.lease and self.source.alive:
            self.source.leases.end(self.lease)

    def finish(self, failure):
        self.node.fetches.remove(self)
        self.close()
        self.done(TransferError(failure) if failure else None)
        return True


class Stream:
    """An Attach stream. Each direction keeps its order, and each end notices a break on its own."""

    def __init__(self, dispatcher, worker, node):
        self.dispatcher, self.worker, self.node = dispatcher, worker, node
        self.commands, self.events, self.past = deque(), deque(), []
        self.broken, self.gateway_open, self.worker_open = False, True, True
        self.link = Link(self.events.append)
        node.role.attach(self.link)
        dispatcher.attach(worker, copy.copy(node.info), self.commands.append)

    def to_worker(self):
        if not (self.worker_open and self.node.alive):
            return False
        if self.commands:
            self.past.append((self.commands, self.commands[0]))
            self.node.role.obey(self.link, self.commands.popleft())
        elif self.broken:
            self.worker_open = False
            self.node.role.detach(self.link)
        else:
            return False
        self.node.wake()
        return True

    def to_gateway(self):
        if not self.gateway_open:
            return False
        if self.events and not self.broken:
            if self.events[0].attempt or self.events[0].cache.removed:
                self.past.append((self.events, self.events[0]))
            self.dispatcher.receive(self.worker, self.events.popleft())
        elif self.broken:
            self.gateway_open = False
            self.dispatcher.detach(self.worker)
        else:
            return False
        return True


class Caller:
    """Checks each token as it comes. `stop_after` plays the part of a stop string."""

    def __init__(self, start, stop_after):
        self.start, self.stop_after = start, stop_after
        self.tokens = [[] for _ in start.choices]
        self.endings, self.excuses = [], set()
        self.unscored = list(range(start.score_from or len(start.prompt), len(start.prompt)))

    def on_progress(self, news):
        pass

    def on_scored(self, token):
        assert not self.endings, "a score after the end"
        assert token.position == self.unscored.pop(0), "a score out of order"
        assert [token.rank] == true_answer(self.start.prompt[: token.position], 0, 1), (
            "a wrong score"
        )

    def on_token(self, token):
        assert not self.unscored, "a token ahead of the prompt's scores"
        own = self.tokens[token.choice]
        own.append(token.token_id)
        assert not self.endings, "a token after the end"
        assert own == true_answer(self.start.prompt, token.choice, len(own)), "a wrong token"
        assert len(own) <= self.stop_after[token.choice], "a token after the choice ended"
        return bool(token.finish_reason) or len(own) == self.stop_after[token.choice]

    def on_end(self, error):
        self.endings.append(error)
