"""Says when each queued prompt could be computed, so that only then does decode make room for it.

A prompt's turn comes when little work is left on the prompts that rank ahead of it. Prompts that
are much longer do not count, since steps take the shortest first.
"""

import bisect
from collections import defaultdict

from kvrelay.engine.job import Job
from kvrelay.engine.scheduler import Scheduler

STEPS_AHEAD = 2  # A turn comes this many steps early, which hides the round trip to decode.


class Turns:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._tokens: dict[Job, int] = {}
        self._lines = defaultdict[int, list[Job]](list)  # For each size class, in order of rank.
        self._called: set[Job] = set()  # They keep their place until the real attempt starts.

    def __contains__(self, job: Job) -> bool:
        return job in self._tokens

    @property
    def waiting(self) -> int:
        return len(self._tokens) - len(self._called)

    @property
    def tokens(self) -> int:
        return sum(self._tokens.values())

    def add(self, job: Job) -> None:
        tokens = self._tokens[job] = self._scheduler.uncached_tokens(job)
        bisect.insort(self._lines[_size_class(tokens)], job, key=lambda each: each.rank)

    def remove(self, job: Job) -> None:
        if job in self._called:
            self._called.remove(job)
        elif job in self._tokens:
            self._lines[_size_class(self._tokens[job])].remove(job)
        self._tokens.pop(job, None)

    def call(self) -> list[Job]:
        """The jobs whose turn has just come."""
        called = []
        for size_class, line in sorted(self._lines.items()):
            while line and self._is_due(line[0], size_class):
                called.append(line.pop(0))
                self._called.add(called[-1])
        return called

    def _is_due(self, job: Job, size_class: int) -> bool:
        scheduler, rank = self._scheduler, job.rank
        step = scheduler.capacity.chunk_tokens
        each_takes = min(scheduler.policy.most_per_prompt or step, step)
        under_way = [(r.job, r.prompt_left) for r in (*scheduler.running, *scheduler.waiting)]
        under_way += [(other, self._tokens[other]) for other in self._called]
        ahead = sum(
            min(tokens, STEPS_AHEAD * each_takes)
            for other, tokens in under_way
            if _size_class(tokens) <= size_class + 1 and other.rank <= rank
        )
        return ahead < STEPS_AHEAD * step


def _size_class(tokens: int) -> int:
    """Each class is twice as long as the last."""
    return tokens.bit_length()
