from collections.abc import Sequence

from kvrelay.kv.pool import room_per_choice
from kvrelay_proto.v1 import worker_pb2 as pb


def room_on(info: pb.WorkerInfo, prompt: int, choices: int) -> int:
    """How many tokens each choice can add to a prompt on this decode worker."""
    blocks, size = info.kv_blocks_total, info.block_size
    if info.protocol.version == 1:  # Its choices must all fit at once.
        shared = prompt // size
        blocks, choices = shared + (blocks - shared) // choices, 1
    return room_per_choice(prompt, choices, blocks, size)


class Limits:
    """What every worker can serve, so that a request can be resumed on any of them."""

    def __init__(self, workers: Sequence[pb.WorkerInfo]) -> None:
        decoders = [info for info in workers if info.role == pb.ROLE_DECODE]
        self.vocabulary = min(info.vocabulary for info in workers)
        self.context = min(info.max_context for info in workers)
        self.short_context = min(info.short_context or info.max_context for info in workers)
        """Beyond this, a LongRoPE model takes its long factors. Any other has only `context`."""
        self.choices = min(info.max_sequences for info in decoders)
        decoders.sort(key=lambda info: -info.kv_blocks_total)
        self._smallest = {(info.block_size, info.protocol.version): info for info in decoders}

    def pool_room(self, prompt: int, choices: int) -> int:
        return min(room_on(info, prompt, choices) for info in self._smallest.values())
