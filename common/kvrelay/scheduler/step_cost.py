"""How long a step takes, fitted to the steps so far. It is told their times, and has no clock."""

LEARNING_RATE = 0.5
MOST_SURPRISE = 3.0  # A step that was interrupted says little about the next.
FIXED_IN_TOKENS = 8  # The first guess at the fixed part.


class StepCost:
    """A fixed time, plus a time for each token. Both are zero until there has been a step."""

    def __init__(self) -> None:
        self.fixed = 0.0
        self.per_token = 0.0
        self.steps = 0
        self.total_seconds = 0.0

    def seconds(self, tokens: int) -> float:
        return self.fixed + self.per_token * tokens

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
