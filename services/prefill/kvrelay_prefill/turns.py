"""Signals when a queued prompt is about to be computed, so that decode reserves blocks only then.

A prompt's turn comes when little work is left on the prompts that are ahead of it. Prompts that
are much longer do not count, since the scheduler takes the shortest first. Nor do other tenants',
since it divides its steps among them.
"""

import bisect
from collections import defaultdict

from kvrelay.scheduler.request import EngineRequest
from kvrelay_prefill.scheduler import PrefillScheduler

STEPS_AHEAD = 2  # A turn comes this many steps early, which hides the round trip to decode.


class Turns:
    def __init__(self, scheduler: PrefillScheduler) -> None:
        self._scheduler = scheduler
        self._tokens: dict[EngineRequest, int] = {}
        self._with_media: set[EngineRequest] = set()
        # In queue order. Prompts with media to encode are apart, so that they hold up no others.
        self._queues = defaultdict[tuple[int, bool, str], list[EngineRequest]](list)
        # These have had their turn. They count as work until the gateway starts the real attempt.
        self._called: set[EngineRequest] = set()
        # Those that lack room to wait for media, and the tokens of later ones that have had it.
        self._overtaken_by: dict[EngineRequest, int] = {}

    def __contains__(self, request: EngineRequest) -> bool:
        return request in self._tokens

    @property
    def waiting(self) -> int:
        return len(self._tokens) - len(self._called)

    @property
    def tokens(self) -> int:
        return sum(self._tokens.values())

    def add(self, request: EngineRequest) -> None:
        self._tokens[request], misses_media = self._scheduler.uncached(request)
        if misses_media:
            self._with_media.add(request)
        bisect.insort(self._queue_of(request), request, key=lambda each: each.queue_order)

    def remove(self, request: EngineRequest) -> None:
        if request in self._called:
            self._called.remove(request)
        elif request in self._tokens:
            self._queue_of(request).remove(request)
        self._with_media.discard(request)
        self._overtaken_by.pop(request, None)
        self._tokens.pop(request, None)

    def call(self) -> list[EngineRequest]:
        """The requests whose turn has just come."""
        called = []
        for key, queue in sorted(self._queues.items()):
            while queue and self._is_due(queue[0], size_class=key[0]) and self._take_room(queue[0]):
                called.append(queue.pop(0))
                self._called.add(called[-1])
            if not queue:
                del self._queues[key]
        return called

    def _queue_of(self, request: EngineRequest) -> list[EngineRequest]:
        size_class = _size_class(self._tokens[request])
        return self._queues[size_class, request in self._with_media, request.tenant]

    def _take_room(self, request: EngineRequest) -> bool:
        """To wait for media, if it has any. As in admission, one that lacks room is overtaken by
        at most its own size in all.
        """
        if request not in self._with_media:
            return True
        scheduler, overtaken, size = self._scheduler, self._overtaken_by, len(request.prompt)
        coming = [s.request for s in scheduler.waiting if s.request.media]
        if not scheduler.may_await_media(request, [*coming, *self._called & self._with_media]):
            overtaken.setdefault(request, 0)
            return False
        earlier = [each for each in overtaken if each.queue_order < request.queue_order]
        if any(overtaken[each] + size >= len(each.prompt) for each in earlier):
            return False
        overtaken.update({each: overtaken[each] + size for each in earlier})
        overtaken.pop(request, None)
        return True

    def _is_due(self, request: EngineRequest, size_class: int) -> bool:
        scheduler, order = self._scheduler, request.queue_order
        step = scheduler.capacity.chunk_tokens
        each_takes = min(scheduler.context.options.most_per_prompt or step, step)
        under_way = [(s.request, s.computable) for s in (*scheduler.running, *scheduler.waiting)]
        under_way += [(other, self._tokens[other]) for other in self._called]
        steps = STEPS_AHEAD + scheduler.context.options.stages - 1
        ahead = sum(
            min(tokens, steps * each_takes)
            for other, tokens in under_way
            if other.tenant == request.tenant
            and _size_class(tokens) <= size_class + 1
            and other.queue_order <= order
        )
        return ahead < steps * step


def _size_class(tokens: int) -> int:
    """Each class covers prompts twice as long as those of the class before it."""
    return tokens.bit_length()
