"""How long a step takes, fitted to the steps so far. It is told their times, and has no clock."""

LEARNING_RATE = 0.5
MOST_SURPRISE = 3.0  # A step that was interrupted says little about the next.
FIXED_IN_TOKENS = 8  # The first guess at the fixed part.
USUAL_STEPS = 64  # The usual cost is a geometric mean of the fits of about so many steps.


class StepCost:
    """A fixed time, plus a time for each token. Both are zero until there has been a step.

    They follow the last few steps, which is right for planning the next one.
    """

    def __init__(self) -> None:
        self.fixed = 0.0
        self.per_token = 0.0
        self.steps = 0
        self.total_seconds = 0.0
        self._usual_fixed = self._usual_per_token = 1.0

    def seconds(self, tokens: int) -> float:
        return self.fixed + self.per_token * tokens

    def usual_seconds(self, tokens: int) -> float:
        """For comparing workers. A moment's contention must not make one seem slow, or gateways
        would avoid it, and it would have no further steps to correct that.
        """
        return self._usual_fixed + self._usual_per_token * tokens

    def observe(self, tokens: int, seconds: float) -> None:
        """Each term takes its share of the error, as a ratio, so that neither can turn negative."""
        if not (tokens and seconds > 0):
            return
        if not self.steps:
            self.per_token = seconds / (FIXED_IN_TOKENS + tokens)
            self.fixed = FIXED_IN_TOKENS * self.per_token
        self.steps += 1
        self.total_seconds += seconds
        expected = self.seconds(tokens)
        ratio = min(max(seconds / expected, 1 / MOST_SURPRISE), MOST_SURPRISE)
        fixed_share = self.fixed / expected
        self.fixed *= ratio ** (LEARNING_RATE * fixed_share)
        self.per_token *= ratio ** (LEARNING_RATE * (1 - fixed_share))
        weight = 2 / (min(self.steps, USUAL_STEPS) + 1)
        self._usual_fixed *= (self.fixed / self._usual_fixed) ** weight
        self._usual_per_token *= (self.per_token / self._usual_per_token) ** weight
