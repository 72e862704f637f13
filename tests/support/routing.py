"""A real router, over workers that exist only as what they report."""

from collections import Counter

from kvrelay_gateway.routing.request import RoutingRequest
from kvrelay_gateway.routing.router import Router, RoutingConfig
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import kv_pb2
from kvrelay_proto.v1 import worker_pb2 as pb

MODEL = kv_pb2.Fingerprint(weights="w" * 32, config="c" * 32, tokenizer="t" * 32)
SIZES = {"max_context": 1 << 20, "max_sequences": 256, "block_size": 16, "kv_blocks_total": 1 << 17}


def start_of(prompt, **fields):
    return pb.Start(prompt=prompt, choices=[{}], sampling={"max_tokens": 9}, **fields)


class SimulatedFleet:
    def __init__(self, prefills, decodes, state_blocks=0, **rules):
        self.router, self.commands, self._news = (
            Router(MODEL, RoutingConfig(**rules)),
            [],
            Counter(),
        )
        for name, role, count in (
            ("prefill", pb.ROLE_PREFILL, prefills),
            ("decode", pb.ROLE_DECODE, decodes),
        ):
            for index in range(count):
                worker = self.router.workers[f"{name}{index}"] = Worker(f"{name}{index}")
                info = pb.WorkerInfo(role=role, fingerprint=MODEL, cache_space=b"space", **SIZES)
                info.id, info.state_blocks = worker.address, state_blocks
                worker.attach(info, self.commands.append)
                worker.state = pb.Condition.STATE_READY
                self.router.placement.update_cache(worker, pb.CacheNews(whole=True))

    def __getitem__(self, name):
        return self.router.workers[name]

    def holds(self, name, prompt):
        marks = RoutingRequest(start_of([*prompt, 0])).marks(self[name].info, None)
        self.reports(name, [mark for _, mark in marks])

    def reports(self, name, landmarks):
        self._news[name] += 1
        news = pb.CacheNews(sequence=self._news[name], stored=landmarks)
        self.router.placement.update_cache(self[name], news)

    def pair_for(self, prompt, keep=False, **fields):
        """With `keep`, the request stays on both."""
        start = start_of(prompt, **fields)
        decode, booking = self.router.route(RoutingRequest(start))
        if keep:
            decode.start(start, print)
            self.commands.clear()
        else:
            self.router.placement.release(booking)
        return booking.worker.address, decode.address
