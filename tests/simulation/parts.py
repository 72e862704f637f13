"""Simulated processes and wires around the real roles, schedulers, leases and life cycles."""

from collections import deque

from kvrelay.engine.scheduler import Scheduler
from kvrelay.kv.leases import Leases
from kvrelay.kv.pool import BlockPool
from kvrelay.worker.role import Equipment, Link
from kvrelay.worker.upkeep import Upkeep
from kvrelay_proto.v1 import kv_pb2
from kvrelay_proto.v1 import worker_pb2 as pb
from tests.support.symbolic import VOCABULARY, SymbolicRunner, true_answer

MODEL = kv_pb2.Fingerprint(weights="w")
STALL_PERIODS, DRAIN_PERIODS = 3, 2


class ShreddingPool(BlockPool):
    """Spoils each block as it becomes free, as its next owner might at any moment."""

    def __init__(self, total, runner):
        super().__init__(total)
        self.runner = runner

    def release(self, blocks):
        super().release(blocks)
        for block in blocks:
            if not self._holders[block]:
                self.runner.blocks[block] = dict.fromkeys(range(self.runner.block_size), (0, None))


class Node:
    """One run of a worker process. Each method that returns True has changed something."""

    def __init__(self, world, address, role_type, capacity, max_waiting):
        self.world, self.address = world, address
        self.recipe = (world, address, role_type, capacity, max_waiting)
        self.alive, self.frozen, self.woken, self.corrupt = True, False, False, False
        self.cannot_pull = False
        self.plan, self.progress, self.pulls = None, 0, []
        self.scheduler, self.leases = Scheduler(capacity), Leases(capacity.block_size)
        self.runner = SymbolicRunner(capacity.block_size)
        self.scheduler.pool = ShreddingPool(capacity.blocks, self.runner)
        self.role = role_type(
            Equipment(
                self.scheduler, self.leases, self.start_pull, self.wake, VOCABULARY, max_waiting
            )
        )
        self.upkeep = Upkeep(self.role, lambda: self.progress, STALL_PERIODS, DRAIN_PERIODS)
        self.info = pb.WorkerInfo(
            id=address,
            boot_id=str(next(world.boots)),
            role=self.role.kind,
            fingerprint=MODEL,
            max_context=capacity.max_context,
            max_sequences=capacity.max_sequences,
            block_size=capacity.block_size,
            kv_blocks_total=capacity.blocks,
        )

    def wake(self):
        self.woken = True

    def start_pull(self, peer, lease_id, blocks, length, done, report):
        pull = Pull(self, pb.Lease(id=lease_id, address=peer.address), blocks, length, done)
        self.pulls.append(pull)
        return lambda: self.pulls.remove(pull) or pull.close()

    def advance(self):
        """Half a turn of the engine's loop, so that anything can happen in mid-step."""
        if self.plan and not self.frozen:
            plan, self.plan, self.woken = self.plan, None, True
            picks = self.runner.run(plan)
            self.progress += 1
            if self.corrupt and any((c.draws or c.scored) and c.job.arrival for c in plan.chunks):
                self.world.injuries += 1  # Probes have no arrival, and hurt no one.
            self.scheduler.record(plan, [[None] * len(p) for p in picks] if self.corrupt else picks)
        elif self.woken and not self.plan:
            self.woken = False
            self.plan = self.scheduler.plan()
        else:
            return False
        self.role.publish()
        return True


class Pull:
    """The reader's protocol without its checksums, so that the lease alone must keep KV right."""

    def __init__(self, node, ticket, blocks, length, done):
        self.node, self.ticket, self.blocks, self.length, self.done = (
            node,
            ticket,
            blocks,
            length,
            done,
        )
        self.source = self.lease = None
        self.stored = self.announced = 0

    def advance(self):
        if self.lease is None:
            self.source = self.node.world.nodes[self.ticket.address]
            self.lease = self.source.leases.get(self.ticket.id)
            return bool(self.lease) or self.finish("no such lease")
        if self.node.cannot_pull:
            return self.finish("damaged")
        # The read is one-sided: it cannot know if the lease holds.
        if self.stored < self.announced:
            for position in range(self.stored, self.announced):
                content = self.source.runner.read(self.lease.blocks, position)
                self.node.runner.write(self.blocks, position, content)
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
        self.node.pulls.remove(self)
        self.close()
        self.done(failure)
        return True


class Stream:
    """An Attach stream. Each direction keeps its order, and each end notices a break on its own."""

    def __init__(self, dispatcher, worker, node):
        self.dispatcher, self.worker, self.node = dispatcher, worker, node
        self.commands, self.events, self.past = deque(), deque(), []
        self.broken, self.gateway_open, self.worker_open = False, True, True
        self.link = Link(self.events.append)
        node.role.attach(self.link)
        dispatcher.attach(worker, node.info, self.commands.append)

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
            if self.events[0].attempt:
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
