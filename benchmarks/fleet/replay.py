"""Records all that one simulated gateway is told, and times another that is told the same.

In the simulation itself, hundreds of workers and gateways share a core, and push each other's data
out of its caches. A real gateway has a process to itself, as the second one has here.
"""

import time
from collections import Counter

from kvrelay_cli.plan.fleet import Gateway
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb


class Recording:
    def __init__(self, gateway):
        """The gateway must have no worker yet."""
        self._rules, self._entries, self._start = gateway.router.rules, [], 0

        def on_attach(worker, info, _):
            self._tap(worker, "take_status", lambda status: (worker.address, [status]))
            return worker.address, [info]

        self._tap(gateway, "receive", lambda worker, events: (worker.address, events))
        self._tap(gateway.dispatcher, "attach", on_attach)
        self._tap(gateway.dispatcher, "submit", lambda start, _: ("", [start]))
        self._tap(gateway.dispatcher, "tick", lambda: ("", []))

    def count_from_here(self):
        self._start = len(self._entries)

    def replay(self):
        """Counts the tokens and messages from decode, the requests, and the seconds they took."""
        gateway, counts, caller = Gateway(None, self._rules), Counter(), _Caller()
        workers, dispatcher = gateway.router.workers, gateway.dispatcher
        workers |= {a: Worker(a) for name, a, _ in self._entries if name == "attach"}
        calls = {
            "attach": lambda worker, given: dispatcher.attach(worker, given[0], lambda _: None),
            "receive": gateway.receive,
            "submit": lambda _, given: dispatcher.submit(given[0], caller),
            "tick": lambda *_: dispatcher.tick(),
            "take_status": lambda worker, given: worker.take_status(given[0]),
        }
        sent = 0
        for index, (name, address, encoded) in enumerate(self._entries):
            worker, given = workers.get(address), [kind.FromString(data) for kind, data in encoded]
            tokens = sum(each.HasField("token") for each in given) if name == "receive" else 0
            sent += tokens
            tokens *= bool(worker) and worker.info.role == pb.ROLE_DECODE
            began = time.perf_counter()
            calls[name](worker, given)
            seconds = time.perf_counter() - began
            if index >= self._start:
                counts["token seconds" if tokens else "other seconds"] += seconds
                counts.update(tokens=tokens, messages=bool(tokens), requests=name == "submit")
        assert caller.tokens == sent, "the second gateway has routed otherwise than the first"
        return counts

    def _tap(self, owner, name, describe):
        real = getattr(owner, name)

        def recorded(*arguments):
            address, messages = describe(*arguments)
            self._entries.append(
                (name, address, [(type(m), m.SerializeToString()) for m in messages])
            )
            return real(*arguments)

        setattr(owner, name, recorded)


class _Caller:
    tokens = 0

    def on_progress(self, news):
        pass

    def on_token(self, token):
        self.tokens += 1
        return bool(token.finish_reason)

    def on_end(self, error):
        assert not error
