"""When a worker lends its cores to its neighbours: while idle, and between quick decode steps."""

from kvrelay_kernels.cores import Cores
from kvrelay_kernels.ops import Kernels


class Lending:
    """Few notice a gap that grows from 20 ms to 40, but the time can cut a second off a TTFT."""

    def __init__(self, kernels: Kernels, cores: Cores, pace_seconds: float) -> None:
        self._kernels = kernels
        self._cores = cores
        self._pace_seconds = pace_seconds
        self._has_prompt = False

    def before_step(self, has_prompt: bool) -> None:
        self._has_prompt = has_prompt
        if seat := self._cores.seat:
            seat.ask_for_time(has_prompt and self._cores.most > self._cores.own)

    def pause_after(self, step_seconds: float) -> float:
        """For how long to rest before the next step. Only a worker that borrows also gives time."""
        seat = self._cores.seat
        # A worker that died may have left its request, but its claim on the cores has lapsed.
        crowded = self._cores.most > max(self._kernels.threads(), self._cores.own)
        if self._has_prompt or not (seat and crowded and seat.anyone_asking()):
            return 0
        return max(min(step_seconds, self._pace_seconds - step_seconds), 0)

    def rest(self) -> None:
        self.before_step(has_prompt=False)
        self._kernels.rest()
