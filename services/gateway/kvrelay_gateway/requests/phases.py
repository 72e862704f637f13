"""The phases of a request at its gateway, and the moves between them."""

from enum import Enum, auto


class Phase(Enum):
    QUEUED = auto()
    AWAITING_TURN = auto()
    RESERVING = auto()
    PREFILLING = auto()
    DECODING = auto()
    ENDED = auto()


class Move(Enum):
    AWAIT_TURN = auto()
    RESERVE = auto()
    PREFILL = auto()
    DECODE = auto()
    INTERRUPT = auto()
    END = auto()


_ATTEMPTING = (Phase.AWAITING_TURN, Phase.RESERVING, Phase.PREFILLING, Phase.DECODING)

NEXT: dict[tuple[Phase, Move], Phase] = {
    (Phase.QUEUED, Move.AWAIT_TURN): Phase.AWAITING_TURN,  # Prefill has other prompts.
    (Phase.AWAITING_TURN, Move.RESERVE): Phase.RESERVING,
    (Phase.RESERVING, Move.AWAIT_TURN): Phase.AWAITING_TURN,  # It gave up its turn to wait for KV.
    (Phase.QUEUED, Move.RESERVE): Phase.RESERVING,
    (Phase.QUEUED, Move.PREFILL): Phase.PREFILLING,  # Prefill alone can give one token.
    (Phase.QUEUED, Move.DECODE): Phase.DECODING,  # Colocated.
    (Phase.RESERVING, Move.PREFILL): Phase.PREFILLING,
    (Phase.RESERVING, Move.DECODE): Phase.DECODING,  # Decode lacks only a short tail.
    (Phase.PREFILLING, Move.DECODE): Phase.DECODING,
    **{(phase, Move.INTERRUPT): Phase.QUEUED for phase in _ATTEMPTING},
    **{(phase, Move.END): Phase.ENDED for phase in (Phase.QUEUED, *_ATTEMPTING)},
}
