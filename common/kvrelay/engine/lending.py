"""Decides when a worker lends its cores to others on its host: while idle, and between steps."""

from dataclasses import dataclass

from kvrelay_kernels.cores import Cores
from kvrelay_kernels.ops import Kernels


@dataclass
class CoreLending:
    """Pausing decode lengthens a token gap, say from 20 ms to 40, but can cut a second off TTFT."""

    kernels: Kernels
    cores: Cores
    pace_seconds: float
    _has_prompt: bool = False

    def before_step(self, has_prompt: bool) -> None:
        self._has_prompt = has_prompt
        if slot := self.cores.slot:
            slot.ask_for_time(has_prompt and self.cores.most > self.cores.own)

    def pause_after(self, step_seconds: float) -> float:
        """How long to pause before the next step. Only a worker that may borrow cores pauses."""
        slot = self.cores.slot
        # A dead worker's request for time may remain, so check that its cores are really in use.
        crowded = self.cores.most > max(self.kernels.threads(), self.cores.own)
        if self._has_prompt or not (slot and crowded and slot.anyone_asking()):
            return 0
        return max(min(step_seconds, self.pace_seconds - step_seconds), 0)

    def rest(self) -> None:
        self.before_step(has_prompt=False)
        self.kernels.release_cores()
