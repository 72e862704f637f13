"""What sampling returns. It is plain data, so a scheduler can import it without numpy or torch."""

from typing import NamedTuple


class Logprobs(NamedTuple):
    """The model's own, before penalties, temperature and filters, unless they are `processed`."""

    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens with their logprobs, best first."""
    rank: int = 0
    """Only for a given token: 1 for the likeliest, with the lower id first among equals."""
    experts: bytes = b""
    """If asked for: the experts of the row whose logits these are. The runner adds them."""


class SamplerOutput(NamedTuple):
    tokens: list[int]
    """One for each sample. It is -1 if the logits are not finite, or if no token is left."""
    logprobs: dict[int, Logprobs]
    """By sample index, for the samples that asked for them and have a token."""
