"""Says a request's `reasoning_effort` in the variables and the words that a chat template knows."""

import re
from collections.abc import Callable
from typing import Any

LEVELS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_READS_THINKING = re.compile(r"\bthinking is (un)?defined")  # As in DeepSeek's and Kimi's.


class Efforts:
    def __init__(self, source: str, takes: Callable[[dict[str, Any]], bool]) -> None:
        """`takes` says whether the template renders with these variables."""
        self._is_read = "reasoning_effort" in source
        self._taken = [e for e in LEVELS if self._is_read and takes({"reasoning_effort": e})]
        self._switch = None
        if "enable_thinking" in source:
            self._switch = "enable_thinking"
        elif _READS_THINKING.search(source):
            self._switch = "thinking"

    def variables(self, effort: str) -> dict[str, Any]:
        found: dict[str, Any] = {self._switch: effort != "none"} if self._switch else {}
        return found | ({"reasoning_effort": self._nearest(effort)} if self._is_read else {})

    def _nearest(self, effort: str) -> str:
        """Of two that are as near, the higher. A request that wants thinking never gets "none"."""
        if effort not in LEVELS:
            return effort
        taken = (each for each in reversed(self._taken) if each != "none" or effort == "none")
        asked = LEVELS.index(effort)
        return min(taken, key=lambda each: abs(LEVELS.index(each) - asked), default=effort)
